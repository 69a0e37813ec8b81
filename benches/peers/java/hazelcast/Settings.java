package hazelcast;

import com.hazelcast.client.config.ClientConfig;
import com.hazelcast.config.Config;
import com.hazelcast.config.InMemoryFormat;
import com.hazelcast.config.JoinConfig;
import com.hazelcast.config.NetworkConfig;
import com.hazelcast.config.SerializationConfig;
import com.hazelcast.config.SerializerConfig;
import com.hazelcast.nio.ObjectDataInput;
import com.hazelcast.nio.ObjectDataOutput;
import com.hazelcast.nio.serialization.StreamSerializer;
import java.io.IOException;
import java.util.List;
import java.util.stream.IntStream;
import race.Customer;
import race.Summary;
import race.Threads;
import race.Workload;

/** Members and a client that know each other by a fixed list, and use nothing but loopback. */
final class Settings {
    private static final String LOOPBACK = "127.0.0.1";
    private static final String CLUSTER = "race";
    private static final int PORT = 25701;
    private static final int TRANSFER_THREADS = 32;
    private static final List<String> MEMBERS =
            IntStream.range(0, Workload.NODES).mapToObj(number -> LOOPBACK + ":" + (PORT + number)).toList();

    private interface Writer<T> {
        void write(ObjectDataOutput out, T value) throws IOException;
    }

    private interface Reader<T> {
        T read(ObjectDataInput in) throws IOException;
    }

    private record Codec<T>(int getTypeId, Writer<T> writer, Reader<T> reader) implements StreamSerializer<T> {
        @Override
        public void write(ObjectDataOutput out, T value) throws IOException {
            writer.write(out, value);
        }

        @Override
        public T read(ObjectDataInput in) throws IOException {
            return reader.read(in);
        }
    }

    private Settings() {}

    static Config member(int number, InMemoryFormat format, boolean sql) {
        Config config = new Config().setClusterName(CLUSTER).setSerializationConfig(serialization())
                .setProperty("hazelcast.phone.home.enabled", "false")
                .setProperty("hazelcast.socket.bind.any", "false")
                .setProperty("hazelcast.partition.count", Integer.toString(Workload.PARTITIONS))
                .setProperty("hazelcast.wait.seconds.before.join", "0")
                // It copies and merges totals, which pays only if there are cores to spare.
                .setProperty("hazelcast.aggregation.accumulation.parallel.evaluation",
                        Boolean.toString(Threads.CORES > Workload.NODES));
        NetworkConfig network = config.getNetworkConfig().setPort(PORT + number).setPortAutoIncrement(false);
        network.getInterfaces().setEnabled(true).addInterface(LOOPBACK);
        JoinConfig join = network.getJoin();
        join.getAutoDetectionConfig().setEnabled(false);
        join.getMulticastConfig().setEnabled(false);
        join.getTcpIpConfig().setEnabled(true).setMembers(MEMBERS);
        if (number > 0) {
            // Members that start together otherwise spend seconds choosing who founds the cluster.
            join.getTcpIpConfig().setRequiredMember(MEMBERS.get(0));
        } else {
            join.getTcpIpConfig().setMembers(MEMBERS.subList(0, 1));
        }
        config.getMapConfig("default").setBackupCount(1).setInMemoryFormat(format).setStatisticsEnabled(false);
        config.getExecutorConfig("default").setStatisticsEnabled(false);
        // A transfer holds its thread while it waits for other members.
        config.getExecutorConfig(Accounts.NAME).setStatisticsEnabled(false).setPoolSize(TRANSFER_THREADS);
        config.getMetricsConfig().setEnabled(false);
        config.getJetConfig().setEnabled(sql);
        return config;
    }

    /** It connects to all members, and sends each request straight to its key's owner. */
    static ClientConfig client() {
        ClientConfig config = new ClientConfig().setClusterName(CLUSTER).setSerializationConfig(serialization());
        config.getNetworkConfig().setAddresses(MEMBERS).getAutoDetectionConfig().setEnabled(false);
        config.getConnectionStrategyConfig().getConnectionRetryConfig()
                .setInitialBackoffMillis(50).setMultiplier(1).setClusterConnectTimeoutMillis(300_000);
        config.getMetricsConfig().setEnabled(false);
        return config;
    }

    private static SerializationConfig serialization() {
        SerializationConfig config = new SerializationConfig().setAllowUnsafe(true).setUseNativeByteOrder(true);
        add(config, Rows.InvoiceKey.class, Rows::write, Rows::readKey);
        add(config, Rows.Invoice.class, Rows::write, Rows::readInvoice);
        add(config, Customer.class, Rows::write, Rows::readCustomer);
        add(config, Summary.class, Rows::write, Rows::readSummary);
        add(config, Jobs.Top.class, Jobs.Top::write, Jobs.Top::read);
        add(config, Jobs.SummaryProcessor.class, (out, processor) -> { }, in -> new Jobs.SummaryProcessor());
        add(config, Jobs.SummaryTask.class,
                (out, task) -> out.writeLong(task.id()), in -> new Jobs.SummaryTask(in.readLong()));
        add(config, Accounts.OnOwner.class, (out, task) -> {
            out.writeLong(task.from());
            out.writeLong(task.to());
        }, in -> new Accounts.OnOwner(in.readLong(), in.readLong()));
        return config;
    }

    private static <T> void add(SerializationConfig config, Class<T> type, Writer<T> writer, Reader<T> reader) {
        Codec<T> codec = new Codec<>(config.getSerializerConfigs().size() + 1, writer, reader);
        config.addSerializerConfig(new SerializerConfig().setTypeClass(type).setImplementation(codec));
    }
}
