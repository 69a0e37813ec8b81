package race;

import java.io.File;
import java.io.IOException;
import java.io.UncheckedIOException;
import java.lang.management.ManagementFactory;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.ArrayList;
import java.util.List;

/** The client's handle on the nodes' processes. They get the client's own JVM options, and log in its folder. */
final class Nodes implements AutoCloseable {
    /** The collector hands memory back to the system in the background. */
    private static final long UNCOMMIT_MILLIS = 1500;

    private final List<Process> processes = new ArrayList<>();
    private volatile boolean closing;

    Nodes(Class<?> main, String setup) throws IOException {
        for (int number = 0; number < Workload.NODES; number++) {
            List<String> command = new ArrayList<>(List.of(System.getProperty("java.home") + "/bin/java"));
            command.addAll(ManagementFactory.getRuntimeMXBean().getInputArguments());
            // Small at first, so that the heap can shrink to what is live when memory is measured.
            command.addAll(List.of("-Xms64m", "-cp", System.getProperty("java.class.path")));
            command.addAll(List.of(main.getName(), setup, "node", Integer.toString(number)));
            File log = new File("node-" + number + ".log").getAbsoluteFile();
            Process process = new ProcessBuilder(command).redirectError(log).start();
            process.onExit().thenRun(() -> {
                if (!closing) {
                    System.err.println("a node ended; see " + log);
                    Runtime.getRuntime().halt(1);
                }
            });
            processes.add(process);
        }
    }

    /** The time that the compilers of the nodes and the client have worked so far. */
    long compileMillis() {
        return order(Node.Order.REPORT) + Node.compileMillis();
    }

    /** Gives each node a large heap, with its pages touched. */
    void growHeaps() {
        order(Node.Order.GROW_HEAP);
    }

    /** The nodes' MiB, with shared pages counted once, when each has handed back all that it can. */
    double leastMebibytes() throws IOException, InterruptedException {
        order(Node.Order.SHRINK_HEAP);
        Thread.sleep(UNCOMMIT_MILLIS);
        long kibibytes = 0;
        for (Process process : processes) {
            kibibytes += Files.readAllLines(Path.of("/proc/" + process.pid() + "/smaps_rollup")).stream()
                    .filter(line -> line.startsWith("Pss:"))
                    .mapToLong(line -> Long.parseLong(line.replaceAll("\\D", ""))).sum();
        }
        growHeaps();
        return kibibytes / 1024.0;
    }

    @Override
    public void close() {
        closing = true;
        processes.forEach(Process::destroyForcibly);
        processes.forEach(process -> process.onExit().join());
    }

    private long order(Node.Order order) {
        return Threads.each(processes.size(), number -> {
            Process process = processes.get(number);
            try {
                process.outputWriter().append(order + "\n").flush();
                return Long.parseLong(process.inputReader().readLine());
            } catch (IOException error) {
                throw new UncheckedIOException(error);
            }
        }).stream().mapToLong(Long::longValue).sum();
    }
}
