package hazelcast;

import static hazelcast.Rows.CUSTOMERS;
import static hazelcast.Rows.INVOICES;
import static race.Workload.PARTITIONS;

import com.hazelcast.client.HazelcastClient;
import com.hazelcast.config.InMemoryFormat;
import com.hazelcast.core.Hazelcast;
import com.hazelcast.core.HazelcastInstance;
import com.hazelcast.core.IExecutorService;
import com.hazelcast.instance.BuildInfoProvider;
import com.hazelcast.map.IMap;
import com.hazelcast.query.Predicate;
import com.hazelcast.query.Predicates;
import com.hazelcast.sql.SqlResult;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.concurrent.CompletableFuture;
import java.util.function.BiConsumer;
import java.util.function.Function;
import java.util.function.LongFunction;
import race.Bank;
import race.Customer;
import race.Peer;
import race.Race;
import race.Shuffled;
import race.Star;
import race.Summary;
import race.Threads;
import race.Totals;
import race.Workload;

/** Hazelcast. The setup `binary` suits moving rows; `object` suits computing on them, and has SQL. */
public final class Driver implements Peer {
    private static final int ROWS_PER_BATCH = 8192;
    /** Two for each core, so that one makes a batch while the other waits. */
    private static final int LOADING_THREADS = 2 * Threads.CORES;
    /** The planner joins to a bare map by a get for each row. The empty branch makes it build a hash table. */
    private static final String HASH_JOIN = """
            join (select __key, countryCode from customers
                  union all select cast(null as bigint), __key from countries where __key = '')""";

    private final InMemoryFormat format;
    private HazelcastInstance client;
    private IMap<Long, Customer> customers;
    private IMap<Rows.InvoiceKey, Rows.Invoice> invoices;

    private Driver(InMemoryFormat format) {
        this.format = format;
    }

    public static void main(String[] args) {
        Race.main(new Driver(args[0].equals("binary") ? InMemoryFormat.BINARY : InMemoryFormat.OBJECT), args);
    }

    @Override
    public String version() {
        return BuildInfoProvider.getBuildInfo().getVersion();
    }

    @Override
    public String storage() {
        return format + " maps";
    }

    @Override
    public boolean lightest() {
        return format == InMemoryFormat.BINARY;
    }

    @Override
    public void startNode(int number) {
        Jobs.member = Hazelcast.newHazelcastInstance(Settings.member(number, format, !lightest()));
    }

    @Override
    public void connect() {
        client = HazelcastClient.newHazelcastClient(Settings.client());
        Threads.await("the members", () -> client.getCluster().getMembers().size() == Workload.NODES);
        customers = client.getMap(CUSTOMERS);
        customers.set(1L, Workload.customer(1));
        Race.check(customer(1), Workload.customer(1));
    }

    @Override
    public void disconnect() {
        client.shutdown();
    }

    @Override
    public void reset() {
        List.of(CUSTOMERS, INVOICES).forEach(name -> client.getMap(name).destroy());
        customers = client.getMap(CUSTOMERS);
        invoices = client.getMap(INVOICES);
        if (!lightest()) {
            map(CUSTOMERS, "__key bigint, countryCode varchar", Long.class, Customer.class);
            map(INVOICES, "customerId bigint external name \"this.customerId\", cents bigint, genreCode varchar",
                    Rows.InvoiceKey.class, Rows.Invoice.class);
            dimension("countries", Workload.COUNTRIES);
            dimension("genres", Workload.GENRES);
        }
    }

    @Override
    public void load(Shuffled order) {
        Threads.runs(LOADING_THREADS, order.customers(), ROWS_PER_BATCH, run -> {
            Map<Long, Customer> some = new HashMap<>(2 * ROWS_PER_BATCH);
            run.mapToLong(order::customer).forEach(id -> some.put(id, Workload.customer(id)));
            customers.setAll(some);
        });
        setInvoices(order.invoices(), ROWS_PER_BATCH, order::invoice);
    }

    @Override
    public void overwrite(Shuffled order) {
        setInvoices(order.overwrites(), Shuffled.OVERWRITES_AT_ONCE, order::overwrite);
    }

    @Override
    public String loader() {
        return "setAll from several threads";
    }

    @Override
    public long rows() {
        return customers.size() + invoices.size();
    }

    @Override
    public Customer customer(long id) {
        return customers.get(id);
    }

    @Override
    public List<Report> reports() {
        if (lightest()) {
            return List.of(
                    eachPartition("pull", "values of all partitions at once", part -> topOf(invoices.values(part))),
                    new Report("pull", "values", () -> Totals.of(List.of(topOf(invoices.values()))).top()));
        }
        return List.of(
                new Report("broadcast", "aggregator",
                        () -> Totals.of(List.of(invoices.aggregate(new Jobs.Top()))).top()),
                eachPartition("partitions", "aggregator", partition -> invoices.aggregate(new Jobs.Top(), partition)),
                star("totals first, hash join", Star.TOTALS_FIRST.replace("join customers", HASH_JOIN)));
    }

    @Override
    public List<Request> requests() {
        Request processor = new Request("call", "read-only entry processor",
                id -> customers.executeOnKey(id, new Jobs.SummaryProcessor()),
                id -> customers.submitToKey(id, new Jobs.SummaryProcessor()));
        if (!lightest()) {
            return List.of(processor);
        }
        IExecutorService executor = client.getExecutorService("default");
        LongFunction<CompletableFuture<Summary>> submit =
                id -> (CompletableFuture<Summary>) executor.submitToKeyOwner(new Jobs.SummaryTask(id), id);
        return List.of(
                processor,
                new Request("call", "executor", id -> submit.apply(id).join(), submit::apply),
                new Request("get", "get", customers::get, customers::getAsync),
                new Request("put", "set", id -> {
                    customers.set(id, Workload.renamed(id));
                    return null;
                }, id -> customers.setAsync(id, Workload.renamed(id))));
    }

    @Override
    public Bank bank() {
        return new Accounts(client);
    }

    private void setInvoices(int count, int atOnce, BiConsumer<Integer, Shuffled.Invoices> invoice) {
        Threads.runs(LOADING_THREADS, count, atOnce, run -> {
            Map<Rows.InvoiceKey, Rows.Invoice> some = new HashMap<>(2 * atOnce);
            Shuffled.Invoices add =
                    (id, seq, cents) -> some.put(Rows.InvoiceKey.of(id, seq), Rows.Invoice.of(id, seq, cents));
            run.forEach(at -> invoice.accept(at, add));
            invoices.setAll(some);
        });
    }

    /** SQL cannot read a ReplicatedMap, so these are maps like the others. */
    private void dimension(String name, List<Workload.Named> rows) {
        rows.forEach(row -> client.getMap(name).set(row.code(), row.name()));
        map(name, "__key varchar, this varchar", String.class, String.class);
    }

    private void map(String name, String columns, Class<?> key, Class<?> value) {
        client.getSql().executeUpdate("""
                create or replace mapping %s (%s) type IMap
                options ('keyFormat' = 'java', 'keyJavaClass' = '%s',
                         'valueFormat' = 'java', 'valueJavaClass' = '%s')"""
                .formatted(name, columns, key.getName(), value.getName()));
    }

    private Report star(String variant, String query) {
        // A key or a value that is not an object cannot be given a name of its own.
        String text = query.replaceAll("\\.(id|code)\\b", ".__key").replace(".name", ".this");
        return new Report("star_sql", variant, () -> {
            try (SqlResult rows = client.getSql().execute(text)) {
                return rows.stream().map(row -> new Workload.StarLine(
                        row.getObject(0), row.getObject(1), row.<Number>getObject(2).longValue())).toList();
            }
        });
    }

    private Report eachPartition(
            String work, String variant, Function<Predicate<Rows.InvoiceKey, Rows.Invoice>, long[]> top) {
        // A predicate names its partition by any key that falls in it.
        Map<Integer, Long> keys = new HashMap<>();
        for (long key = 0; keys.size() < PARTITIONS; key++) {
            keys.putIfAbsent(client.getPartitionService().getPartition(key).getPartitionId(), key);
        }
        return new Report(work, variant, () -> Totals.of(Threads.each(PARTITIONS,
                at -> top.apply(Predicates.partitionPredicate(keys.get(at), Predicates.alwaysTrue())))).top());
    }

    private static long[] topOf(Iterable<Rows.Invoice> invoices) {
        Totals totals = new Totals();
        invoices.forEach(invoice -> totals.add(invoice.customerId, invoice.cents));
        return totals.topPairs();
    }
}
