package ignite;

import static ignite.Rows.CUSTOMERS;
import static ignite.Rows.INVOICES;
import static race.Workload.PARTITIONS;

import java.util.Comparator;
import java.util.List;
import java.util.Map;
import java.util.TreeMap;
import java.util.concurrent.CompletableFuture;
import java.util.concurrent.CompletionStage;
import java.util.function.Function;
import java.util.function.IntFunction;
import java.util.stream.IntStream;
import javax.cache.Cache;
import org.apache.ignite.Ignite;
import org.apache.ignite.IgniteCache;
import org.apache.ignite.IgniteCompute;
import org.apache.ignite.IgniteDataStreamer;
import org.apache.ignite.Ignition;
import org.apache.ignite.binary.BinaryObject;
import org.apache.ignite.cache.query.ScanQuery;
import org.apache.ignite.cache.query.SqlFieldsQuery;
import org.apache.ignite.client.ClientCache;
import org.apache.ignite.client.ClientException;
import org.apache.ignite.client.IgniteClient;
import org.apache.ignite.lang.IgniteFuture;
import race.Bank;
import race.Customer;
import race.Peer;
import race.Race;
import race.Shuffled;
import race.Star;
import race.Threads;
import race.Totals;
import race.Workload;

/** Apache Ignite. The setup `plain` has no SQL indexes to keep up; `calcite` and `h2` have tables on that engine. */
public final class Driver implements Peer {
    private static final int PAGE_ROWS = 8192;
    static final int STREAMER_BUFFER_ROWS = 4096;

    private final String setup;
    private IgniteClient thin;
    private Ignite thick;

    private Driver(String setup) {
        this.setup = setup;
    }

    public static void main(String[] args) {
        Race.main(new Driver(args[0]), args);
    }

    @Override
    public String version() {
        return thick.version().major() + "." + thick.version().minor() + "." + thick.version().maintenance();
    }

    @Override
    public String storage() {
        return lightest() ? "caches without SQL" : "tables on the " + setup + " engine";
    }

    @Override
    public boolean lightest() {
        return setup.equals("plain");
    }

    @Override
    public void startNode(int number) {
        Ignition.start(Settings.node(number));
    }

    /** By the thin client, which starts much sooner than the thick one. */
    @Override
    public void connect() {
        Threads.await("the nodes", () -> {
            try (IgniteClient probe = Ignition.startClient(Settings.thinClient())) {
                return probe.cluster().forServers().nodes().size() == Workload.NODES;
            } catch (ClientException notYet) {
                return false;
            }
        });
        if (!lightest()) {
            // This waits until the nodes have settled. Ignite 2.17 can fail if a cache is created sooner.
            thick = Ignition.start(Settings.thickClient());
        }
        thin = Ignition.startClient(Settings.thinClient());
        thin.createCache(CUSTOMERS).put(1L, Workload.customer(1));
        Race.check(customer(1), Workload.customer(1));
    }

    @Override
    public void disconnect() {
        thin.close();
    }

    @Override
    public void reset() {
        if (thick == null) {
            thick = Ignition.start(Settings.thickClient());
            // The first connection may have been made before every node listened for thin clients.
            thin.close();
            thin = Ignition.startClient(Settings.thinClient());
        }
        thick.destroyCaches(thick.cacheNames());
        if (lightest()) {
            thick.createCaches(List.of(Rows.partitioned(CUSTOMERS), Rows.partitioned(INVOICES)));
            return;
        }
        thick.createCaches(List.of(Rows.customersTable(), Rows.invoicesTable(),
                Rows.dimensionTable("countries"), Rows.dimensionTable("genres")));
        Workload.COUNTRIES.forEach(row -> thick.cache("countries").put(row.code(), row.name()));
        Workload.GENRES.forEach(row -> thick.cache("genres").put(row.code(), row.name()));
    }

    @Override
    public void load(Shuffled order) {
        try (IgniteDataStreamer<Long, Customer> customers = thick.dataStreamer(CUSTOMERS);
                IgniteDataStreamer<Rows.InvoiceKey, Rows.Invoice> invoices = thick.dataStreamer(INVOICES)) {
            customers.perNodeBufferSize(STREAMER_BUFFER_ROWS);
            invoices.perNodeBufferSize(STREAMER_BUFFER_ROWS);
            Shuffled.Invoices add =
                    (id, seq, cents) -> invoices.addData(new Rows.InvoiceKey(id, seq), new Rows.Invoice(id, seq, cents));
            Threads.each(Threads.CORES, thread -> {
                for (int at = thread; at < order.customers(); at += Threads.CORES) {
                    customers.addData(order.customer(at), Workload.customer(order.customer(at)));
                }
                for (int at = thread; at < order.invoices(); at += Threads.CORES) {
                    order.invoice(at, add);
                }
                return null;
            });
        }
    }

    @Override
    public void overwrite(Shuffled order) {
        Threads.runs(Threads.CORES, order.overwrites(), Shuffled.OVERWRITES_AT_ONCE, run -> {
            // In the keys' order, as Ignite asks of batches that run side by side.
            Map<Rows.InvoiceKey, Rows.Invoice> some = new TreeMap<>(Comparator.comparingLong(key -> key.invoiceId));
            run.forEach(at -> order.overwrite(at,
                    (id, seq, cents) -> some.put(new Rows.InvoiceKey(id, seq), new Rows.Invoice(id, seq, cents))));
            thick.cache(INVOICES).putAll(some);
        });
    }

    @Override
    public String loader() {
        return "data streamers, thick client";
    }

    @Override
    public long rows() {
        return thick.cache(CUSTOMERS).sizeLong() + thick.cache(INVOICES).sizeLong();
    }

    @Override
    public Customer customer(long id) {
        return thin.<Long, Customer>cache(CUSTOMERS).get(id);
    }

    @Override
    public List<Report> reports() {
        if (!lightest()) {
            return List.of(
                    star("as written", new SqlFieldsQuery(Star.PLAIN)),
                    star("join order enforced", new SqlFieldsQuery(Star.PLAIN).setEnforceJoinOrder(true)),
                    star("totals first", new SqlFieldsQuery(Star.TOTALS_FIRST).setEnforceJoinOrder(true)));
        }
        IgniteCompute compute = thick.compute();
        IgniteCache<BinaryObject, BinaryObject> byThick = thick.cache(INVOICES).withKeepBinary();
        ClientCache<BinaryObject, BinaryObject> byThin = thin.cache(INVOICES).withKeepBinary();
        return List.of(
                new Report("broadcast", "local partition scans",
                        () -> Totals.of(compute.broadcast(new Jobs.NodeTop())).top()),
                new Report("broadcast", "localEntries",
                        () -> Totals.of(compute.broadcast(new Jobs.LocalEntriesTop())).top()),
                new Report("partitions", "affinityCall with a local scan", () -> {
                    List<IgniteFuture<long[]>> calls = IntStream.range(0, PARTITIONS)
                            .mapToObj(at -> compute.affinityCallAsync(List.of(INVOICES), at, new Jobs.PartitionTop(at)))
                            .toList();
                    return Totals.of(calls.stream().map(IgniteFuture::get).toList()).top();
                }),
                pull("thick client", byThick::query),
                pull("thin client", byThin::query));
    }

    @Override
    public List<Request> requests() {
        if (!lightest()) {
            return List.of();
        }
        IgniteCompute compute = thick.compute();
        IgniteCache<Long, Customer> byThick = thick.cache(CUSTOMERS);
        ClientCache<Long, Customer> byThin = thin.cache(CUSTOMERS);
        // The first read asks for the type's layout. An asynchronous one would ask on the I/O thread, and wait for ever.
        byThin.get(1L);
        return List.of(
                new Request("call", "affinityCall, thick client",
                        id -> compute.affinityCall(CUSTOMERS, id, new Jobs.Summarize(id)),
                        id -> stage(compute.affinityCallAsync(CUSTOMERS, id, new Jobs.Summarize(id)))),
                new Request("get", "thick client", byThick::get, id -> stage(byThick.getAsync(id))),
                new Request("get", "thin client", byThin::get, byThin::getAsync),
                new Request("put", "thick client", id -> {
                    byThick.put(id, Workload.renamed(id));
                    return null;
                }, id -> stage(byThick.putAsync(id, Workload.renamed(id)))),
                new Request("put", "thin client", id -> {
                    byThin.put(id, Workload.renamed(id));
                    return null;
                }, id -> byThin.putAsync(id, Workload.renamed(id))));
    }

    @Override
    public Bank bank() {
        return new Accounts(thick);
    }

    @Override
    public List<Feed> feeds() {
        if (!lightest()) {
            return List.of();
        }
        return List.of(new Feed("continuous query, data streamer", count -> Feeds.watchedLoad(thick, count)));
    }

    private Report star(String variant, SqlFieldsQuery query) {
        return new Report("star_sql", variant, () -> thick.cache(INVOICES).query(query).getAll().stream()
                .map(row -> new Workload.StarLine(
                        (String) row.get(0), (String) row.get(1), ((Number) row.get(2)).longValue()))
                .toList());
    }

    private static Report pull(String client,
            Function<ScanQuery<BinaryObject, BinaryObject>, Iterable<Cache.Entry<BinaryObject, BinaryObject>>> query) {
        IntFunction<long[]> top =
                at -> Jobs.topOf(query.apply(new ScanQuery<BinaryObject, BinaryObject>(at).setPageSize(PAGE_ROWS)));
        return new Report("pull", "all partitions scanned at once, " + client,
                () -> Totals.of(Threads.each(PARTITIONS, top)).top());
    }

    static <T> CompletionStage<T> stage(IgniteFuture<T> future) {
        CompletableFuture<T> stage = new CompletableFuture<>();
        future.listen(done -> {
            try {
                stage.complete(done.get());
            } catch (RuntimeException error) {
                stage.completeExceptionally(error);
            }
        });
        return stage;
    }
}
