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
import java.util.concurrent.ThreadLocalRandom;
import java.util.function.DoubleFunction;
import java.util.function.LongFunction;
import java.util.function.LongUnaryOperator;
import java.util.stream.Collectors;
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
    /** Transfers are between as many accounts as the first size has customers, up to this, and then between a few. */
    private static final long ACCOUNTS_MAX = 100_000;
    private static final long HOT_ACCOUNTS = 100;
    private static final boolean ONLY_FEED = "feed".equals(System.getenv("RACE_ONLY"));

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
    /** The best variant of each work at the first size alone runs at the others. */
    private final Winners winners;
    private Nodes nodes;
    private long customers;

    private Race(Peer peer, PrintStream figures, String[] args) throws IOException {
        this.peer = peer;
        this.winners = new Winners(peer.getClass().getPackageName(), args[0]);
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
        for (int start = 0; start < (ONLY_FEED ? 1 : repeats); start++) {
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
        if (ONLY_FEED) {
            peer.reset();
            for (long size : sizes) {
                customers = size;
                finish();
            }
            nodes.close();
            return;
        }
        if (peer.lightest() && sizes.get(0) > SMALL_CUSTOMERS_MAX) {
            loads(new Shuffled(SMALL_CUSTOMERS_MAX));
        }
        for (long size : sizes) {
            customers = size;
            boolean first = size == sizes.get(0);
            Shuffled order = new Shuffled(size);
            fill(order);
            if (first) {
                warmUp(order);
            }
            compete(entries());
            checkPuts();
            if (first && peer.lightest()) {
                transfers("transfer", Math.min(Math.max(size, HOT_ACCOUNTS), ACCOUNTS_MAX));
                transfers("hot_transfer", HOT_ACCOUNTS);
            }
            finish();
        }
        nodes.close();
    }

    /** Times the change feeds, which have caches of their own, and says that the size has all its figures. */
    private void finish() {
        for (Peer.Feed feed : peer.feeds()) {
            // The first rounds are for the JIT.
            long began = System.nanoTime();
            do {
                feed.watchedLoad().applyAsDouble(Math.min(customers, SMALL_CUSTOMERS_MAX));
            } while (secondsSince(began) < warmSecondsMax / 2);
            List<Double> rates =
                    Stream.generate(() -> customers / feed.watchedLoad().applyAsDouble(customers)).limit(repeats).toList();
            print("feed_throughput", feed.variant(), rates, "");
        }
        figures.println("{\"finished\":" + customers + "}");
    }

    private void fill(Shuffled order) throws IOException, InterruptedException {
        List<Double> loads = List.of(load(order));
        if (!peer.lightest()) {
            nodes.growHeaps();
            return;
        }
        print("startup", "three nodes at once", startups, "");
        print("memory", "heap shrunk to what is live", List.of(nodes.leastMebibytes()), "");
        if (customers <= SMALL_CUSTOMERS_MAX) {
            // The first round is for the JIT.
            loads(order);
            loads = loads(order);
        }
        print("load", peer.loader(), loads, "");
    }

    private List<Double> loads(Shuffled order) {
        return Stream.generate(() -> load(order)).limit(repeats).toList();
    }

    /** Times a load, and then overwrites the drafts. */
    private double load(Shuffled order) {
        peer.reset();
        long began = System.nanoTime();
        peer.load(order);
        double millis = secondsSince(began) * 1e3;
        peer.overwrite(order);
        check(peer.rows(), (long) order.customers() + order.invoices());
        return millis;
    }

    /** Puts come last, since they change the answers. */
    private List<Entry> entries() {
        return entering(Stream.of(reports(), requests("call", Workload::summary), requests("get", Workload::customer),
                requests("put", id -> null)).flatMap(List::stream).toList());
    }

    private List<Entry> entering(List<Entry> entries) {
        entries.stream().collect(Collectors.groupingBy(Entry::work, Collectors.mapping(Entry::variant, Collectors.toSet())))
                .forEach(winners::checkKnown);
        return entries.stream().filter(entry -> winners.enters(entry.work, entry.variant)).toList();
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
        return peer.requests().stream().filter(request -> request.work().equals(work))
                .flatMap(request -> entries(request, time -> new Window(time, customers, right))).toList();
    }

    /** Many callers go first, as they warm the JIT sooner. */
    private static Stream<Entry> entries(Peer.Request request, DoubleFunction<Window> window) {
        return Stream.of(
                new Entry(request.work() + "_throughput", request.variant() + ", asynchronous",
                        time -> window.apply(time).async(CALLERS, request.async())),
                new Entry(request.work() + "_throughput", request.variant() + ", a thread a caller",
                        time -> window.apply(time).blocking(CALLERS, request.blocking())),
                new Entry(request.work() + "_latency", request.variant(),
                        time -> window.apply(time).blocking(1, request.blocking())))
                .skip(request.async() == null ? 1 : 0);
    }

    /** Times transfers between two random accounts, and checks that money moved and that none was made or lost. */
    private void transfers(String work, long accounts) {
        Bank bank = peer.bank();
        bank.open(accounts);
        LongUnaryOperator other = id -> (id + ThreadLocalRandom.current().nextLong(accounts - 1)) % accounts + 1;
        List<Entry> entries = entering(bank.ways().stream()
                .map(way -> new Peer.Request(work, way.variant(), id -> {
                    way.blocking().transfer(id, other.applyAsLong(id));
                    return null;
                }, way.async() == null ? null : id -> way.async().transfer(id, other.applyAsLong(id))))
                .flatMap(request -> entries(request, time -> new Window(time, accounts, id -> null))).toList());
        entries.forEach(this::runOnce);
        compete(entries);
        List<Long> balances = bank.balances();
        check(balances.stream().mapToLong(Long::longValue).sum(), accounts * Bank.OPENING_CENTS);
        check(balances.stream().anyMatch(cents -> cents != Bank.OPENING_CENTS), true);
        bank.close();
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
            warmUp(entry);
            costs.put(entry, measure(entry));
        }
        costs.keySet().stream().sorted(Comparator.<Entry, Double>comparing(costs::get).reversed())
                .forEach(entry -> winners.keepOnly(entry.work, entry.variant));
    }

    /** Everything runs before anything is measured, since one work can undo what the JIT assumed for another. */
    private void warmUp(Shuffled order) {
        List<Entry> entries = entries();
        entries.forEach(this::runOnce);
        if (entries.stream().anyMatch(entry -> entry.work.startsWith("put"))) {
            load(order);
        }
    }

    private void runOnce(Entry entry) {
        entry.run.apply(Math.min(1, warmSecondsMax));
    }

    private void warmUp(Entry entry) {
        long began = System.nanoTime();
        double jitShare;
        do {
            long compiled = nodes.compileMillis();
            long window = System.nanoTime();
            runOnce(entry);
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
