package ignite;

import java.nio.file.Path;
import java.util.List;
import java.util.stream.IntStream;
import org.apache.ignite.configuration.ClientConfiguration;
import org.apache.ignite.configuration.ClientConnectorConfiguration;
import org.apache.ignite.configuration.DataRegionConfiguration;
import org.apache.ignite.configuration.DataStorageConfiguration;
import org.apache.ignite.configuration.IgniteConfiguration;
import org.apache.ignite.spi.communication.tcp.TcpCommunicationSpi;
import org.apache.ignite.spi.discovery.tcp.TcpDiscoverySpi;
import org.apache.ignite.spi.discovery.tcp.ipfinder.vm.TcpDiscoveryVmIpFinder;
import race.Workload;

/** Nodes and clients that know each other by a fixed list, and use nothing but loopback. */
final class Settings {
    private static final String LOOPBACK = "127.0.0.1";
    // Below the ports that the system hands out, and away from those of an Ignite that may be running.
    private static final int DISCOVERY_PORT = 27500;
    private static final int COMMUNICATION_PORT = 27100;
    private static final int THIN_PORT = 27800;
    /** Pages become resident only when they are used. */
    private static final long OFF_HEAP_BYTES_MAX = 4L << 30;
    /** A node that is short of processor time must not be taken for dead. */
    private static final long FAILURE_MILLIS = 120_000;

    private Settings() {}

    static IgniteConfiguration node(int number) {
        DataRegionConfiguration region = new DataRegionConfiguration().setMaxSize(OFF_HEAP_BYTES_MAX);
        return member(number)
                .setDataStorageConfiguration(new DataStorageConfiguration().setDefaultDataRegionConfiguration(region))
                .setClientConnectorConfiguration(new ClientConnectorConfiguration()
                        .setHost(LOOPBACK).setPort(THIN_PORT + number).setPortRange(0));
    }

    static IgniteConfiguration thickClient() {
        return member(Workload.NODES).setClientMode(true).setClientConnectorConfiguration(null);
    }

    static ClientConfiguration thinClient() {
        return new ClientConfiguration().setAddresses(addresses(THIN_PORT).toArray(String[]::new))
                .setClusterDiscoveryEnabled(false).setPartitionAwarenessEnabled(true)
                .setAsyncContinuationExecutor(Runnable::run);
    }

    private static IgniteConfiguration member(int number) {
        TcpDiscoverySpi discovery = new TcpDiscoverySpi().setLocalAddress(LOOPBACK)
                .setLocalPort(DISCOVERY_PORT + number).setLocalPortRange(0).setReconnectDelay(100)
                .setIpFinder(new TcpDiscoveryVmIpFinder().setAddresses(addresses(DISCOVERY_PORT)));
        TcpCommunicationSpi communication = new TcpCommunicationSpi();
        communication.setLocalAddress(LOOPBACK).setLocalPort(COMMUNICATION_PORT + number);
        return new IgniteConfiguration().setLocalHost(LOOPBACK)
                .setDiscoverySpi(discovery).setCommunicationSpi(communication)
                .setConnectorConfiguration(null).setWorkDirectory(Path.of("work-" + number).toAbsolutePath().toString())
                .setFailureDetectionTimeout(FAILURE_MILLIS).setClientFailureDetectionTimeout(FAILURE_MILLIS)
                .setMetricsLogFrequency(0).setAsyncContinuationExecutor(Runnable::run);
    }

    private static List<String> addresses(int firstPort) {
        return IntStream.range(0, Workload.NODES).mapToObj(number -> LOOPBACK + ":" + (firstPort + number)).toList();
    }
}
