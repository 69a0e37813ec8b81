package race;

import java.io.IOException;
import java.io.PrintStream;
import java.util.ArrayList;
import java.util.Arrays;
import java.util.Comparator;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.Objects;
import java.util.function.DoubleFunction;
import java.util.function.LongFunction;
import java.util.stream.Stream;
import javax.management.JMException;

/** Takes a peer through every work at every size, and prints a JSON line of samples for each variant. */
public final class Race {
    private static final int CALLERS = 64;
    /** The windows that a measurement is cut into. A slow report gets fewer, once it has overrun this many times. */
    private static final int WINDOWS = 5;
    private static final int OVERRUN_MAX = 6;
    /** Warm-up ends once the compilers of all four JVMs together work for less than this share of a window. */
    private static final double JIT_SHARE_WARM = 0.1;
    /** Loads up to this size warm the JIT and are repeated. A larger one is timed once. */
    private static final long SMALL_CUSTOMERS_MAX = 100_000;

    /** A variant of a work, and how to run it for some seconds. */
    private record Entry(String work, String variant, DoubleFunction<Window.Outcome> run) {
        boolean isRate() {
            return work.endsWith("_throughput");
        }

        boolean isReport() {
            return !isRate() && !work.endsWith("_latency");
        }
    }

    private final Peer peer;
    private final PrintStream figures;
    private final double warmSecondsMax;
    private final double seconds;
    private final int repeats;
    private final List<Double> startups = new ArrayList<>();
    /** The best variant of each work at the first size, which alone runs at the others. */
    private final Map<String, String> winners = new HashMap<>();
    private Nodes nodes;
    private long customers;

    private Race(Peer peer, PrintStream figures, String[] args) {
        this.peer = peer;
        this.figures = figures;
        this.warmSecondsMax = Double.parseDouble(args[2]);
        this.seconds = Double.parseDouble(args[3]);
        this.repeats = peer.lightest() ? Integer.parseInt(args[4]) : 1;
    }

    /** The arguments are `SETUP SIZES WARM_SECONDS SECONDS REPEATS`, or `SETUP node NUMBER`. It does not return. */
    public static void main(Peer peer, String[] args) {
        // The products write their banners to standard output.
        PrintStream out = System.out;
        System.setOut(System.err);
        int status = 1;
        try {
            if (args[1].equals("node")) {
                Node.serve(peer, Integer.parseInt(args[2]), out);
            } else {
                new Race(peer, out, args).run(args[0], Stream.of(args[1].split(",")).map(Long::valueOf).toList());
            }
            status = 0;
        } catch (IOException | InterruptedException | JMException | RuntimeException | Error error) {
            error.printStackTrace();
        }
        Runtime.getRuntime().halt(status);
    }

    public static void check(Object answer, Object right) {
        if (!Objects.equals(answer, right)) {
            throw new IllegalStateException("the answer is " + answer + ", and should be " + right);
        }
    }

    private void run(String setup, List<Long> sizes) throws IOException, InterruptedException {
        for (int start = 0; start < repeats; start++) {
            if (nodes != null) {
                peer.disconnect();
                nodes.close();
            }
            long began = System.nanoTime();
            nodes = new Nodes(peer.getClass(), setup);
            peer.connect();
            startups.add(secondsSince(began) * 1e3);
        }
        nodes.growHeaps();
        if (peer.lightest() && sizes.get(0) > SMALL_CUSTOMERS_MAX) {
            loads(SMALL_CUSTOMERS_MAX);
        }
        for (long size : sizes) {
            customers = size;
            fill();
            if (winners.isEmpty()) {
                warmUp();
            }
            compete(entries());
            checkPuts();
            figures.println("{\"finished\":" + size + "}");
        }
        nodes.close();
    }

    private void fill() throws IOException, InterruptedException {
        List<Double> loads = List.of(load(customers));
        if (!peer.lightest()) {
            nodes.growHeaps();
            return;
        }
        print("startup", "three nodes at once", startups, "");
        print("memory", "heap shrunk to what is live", List.of(nodes.leastResidentMebibytes()), "");
        if (customers <= SMALL_CUSTOMERS_MAX) {
            // The first round is for the JIT.
            loads(customers);
            loads = loads(customers);
        }
        print("load", peer.loader(), loads, "");
    }

    private List<Double> loads(long size) {
        return Stream.generate(() -> load(size)).limit(repeats).toList();
    }

    private double load(long size) {
        peer.reset();
        long began = System.nanoTime();
        peer.load(size);
        double millis = secondsSince(began) * 1e3;
        check(peer.rows(), size * (1 + Workload.INVOICES_EACH));
        return millis;
    }

    /** Puts come last, since they change the answers. */
    private List<Entry> entries() {
        return Stream.of(reports(), requests("call", Workload::summary), requests("get", Workload::customer),
                requests("put", id -> null)).flatMap(List::stream).toList();
    }

    private List<Entry> reports() {
        List<?> topTen = Workload.topTen(customers);
        List<?> star = Workload.starReport(customers);
        return peer.reports().stream().map(report -> {
            List<?> right = report.work().equals("star_sql") ? star : topTen;
            return new Entry(report.work(), report.variant(),
                    time -> new Window(time, customers, id -> right).blocking(1, id -> report.ask().get()));
        }).toList();
    }

    private List<Entry> requests(String work, LongFunction<?> right) {
        DoubleFunction<Window> window = time -> new Window(time, customers, right);
        // Many callers go first, as they warm the JIT sooner.
        return peer.requests().stream().filter(request -> request.work().equals(work)).flatMap(request -> Stream.of(
                new Entry(work + "_throughput", request.variant() + ", asynchronous",
                        time -> window.apply(time).async(CALLERS, request.async())),
                new Entry(work + "_throughput", request.variant() + ", a thread a caller",
                        time -> window.apply(time).blocking(CALLERS, request.blocking())),
                new Entry(work + "_latency", request.variant(),
                        time -> window.apply(time).blocking(1, request.blocking())))).toList();
    }

    private void checkPuts() {
        for (Peer.Request request : peer.requests()) {
            if (request.work().equals("put")) {
                request.blocking().apply(customers);
                check(peer.customer(customers), Workload.renamed(customers));
            }
        }
    }

    private void compete(List<Entry> entries) {
        Map<Entry, Double> costs = new HashMap<>();
        for (Entry entry : entries) {
            if (winners.getOrDefault(entry.work, entry.variant).equals(entry.variant)) {
                warmUp(entry);
                costs.put(entry, measure(entry));
            }
        }
        costs.keySet().stream().sorted(Comparator.comparing(costs::get))
                .forEach(entry -> winners.putIfAbsent(entry.work, entry.variant));
    }

    /** Everything runs before anything is measured, since one work can undo what the JIT assumed for another. */
    private void warmUp() {
        List<Entry> entries = entries();
        entries.forEach(entry -> entry.run.apply(Math.min(1, warmSecondsMax)));
        if (entries.stream().anyMatch(entry -> entry.work.startsWith("put"))) {
            load(customers);
        }
    }

    private void warmUp(Entry entry) {
        long began = System.nanoTime();
        double jitShare;
        do {
            long compiled = nodes.compileMillis();
            long window = System.nanoTime();
            entry.run.apply(Math.min(1, warmSecondsMax));
            jitShare = jitShareSince(compiled, window);
        } while (jitShare > JIT_SHARE_WARM && secondsSince(began) < warmSecondsMax);
    }

    /** Prints the entry's samples, and returns a cost to rank it by. */
    private double measure(Entry entry) {
        long compiled = nodes.compileMillis();
        long began = System.nanoTime();
        List<Window.Outcome> windows = new ArrayList<>();
        do {
            windows.add(entry.run.apply(seconds / WINDOWS));
        } while (windows.size() < WINDOWS && secondsSince(began) < OVERRUN_MAX * seconds);
        double jitShare = jitShareSince(compiled, began);
        long[] nanos = windows.stream().flatMapToLong(window -> Arrays.stream(window.nanos())).sorted().toArray();
        List<Double> samples = entry.isReport()
                ? Arrays.stream(nanos).mapToObj(time -> time / 1e6).toList()
                : windows.stream()
                        .map(window -> entry.isRate() ? window.perSecond() : percentile(window.nanos(), 50) / 1e3)
                        .sorted().toList();
        print(entry.work, entry.variant, samples,
                ",\"p99_us\":" + percentile(nanos, 99) / 1e3 + ",\"jit_share\":" + jitShare);
        double median = samples.get(samples.size() / 2);
        return entry.isRate() ? -median : median;
    }

    private void print(String work, String variant, List<Double> samples, String more) {
        figures.printf(
                "{\"version\":\"%s\",\"customers\":%s,\"work\":\"%s\",\"variant\":\"%s; %s\",\"samples\":%s%s}%n",
                peer.version(), customers, work, peer.storage(), variant, samples, more);
    }

    private double jitShareSince(long compiledMillis, long nanos) {
        return (nodes.compileMillis() - compiledMillis) / 1e3 / secondsSince(nanos);
    }

    private static long percentile(long[] sorted, int percent) {
        return sorted[(int) ((long) sorted.length * percent / 100)];
    }

    private static double secondsSince(long nanos) {
        return (System.nanoTime() - nanos) / 1e9;
    }
}
