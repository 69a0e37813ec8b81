package ignite;

import java.util.Arrays;
import javax.cache.Cache;
import org.apache.ignite.Ignite;
import org.apache.ignite.IgniteCache;
import org.apache.ignite.Ignition;
import org.apache.ignite.binary.BinaryField;
import org.apache.ignite.binary.BinaryObject;
import org.apache.ignite.cache.CachePeekMode;
import org.apache.ignite.cache.query.ScanQuery;
import org.apache.ignite.lang.IgniteCallable;
import race.Summary;
import race.Totals;
import race.Workload;

/** What runs on the nodes. Rows stay in binary form, and only the fields that are needed are read. */
final class Jobs {
    private Jobs() {}

    /** The top ten of a node's primary partitions, which it scans side by side. */
    static final class NodeTop implements IgniteCallable<long[]> {
        private static final long serialVersionUID = 1;

        @Override
        public long[] call() {
            Ignite ignite = Ignition.ignite();
            int[] partitions = ignite.affinity(Rows.INVOICES).primaryPartitions(ignite.cluster().localNode());
            return Totals.of(Arrays.stream(partitions).parallel().mapToObj(at -> new PartitionTop(at).call()).toList())
                    .topPairs();
        }
    }

    /** The top ten of a node's primary entries, without the query machinery. */
    static final class LocalEntriesTop implements IgniteCallable<long[]> {
        private static final long serialVersionUID = 1;

        @Override
        public long[] call() {
            return topOf(Jobs.<BinaryObject>binary(Rows.INVOICES).localEntries(CachePeekMode.PRIMARY));
        }
    }

    /** The top ten of one local partition. */
    static final class PartitionTop implements IgniteCallable<long[]> {
        private static final long serialVersionUID = 1;
        private final int partition;

        PartitionTop(int partition) {
            this.partition = partition;
        }

        @Override
        public long[] call() {
            ScanQuery<BinaryObject, BinaryObject> scan = new ScanQuery<>(partition);
            return topOf(Jobs.<BinaryObject>binary(Rows.INVOICES).query(scan.setLocal(true)));
        }
    }

    /** Reads a customer and their invoices by key, from local memory. */
    static final class Summarize implements IgniteCallable<Summary> {
        private static final long serialVersionUID = 1;
        private final long id;

        Summarize(long id) {
            this.id = id;
        }

        @Override
        public Summary call() {
            BinaryObject customer = binary(Rows.CUSTOMERS).localPeek(id);
            IgniteCache<Object, BinaryObject> invoices = binary(Rows.INVOICES);
            long cents = 0;
            for (int seq = 1; seq <= Workload.INVOICES_EACH; seq++) {
                cents += invoices.localPeek(new Rows.InvoiceKey(id, seq)).<Long>field("cents");
            }
            return new Summary(customer.field("name"), customer.field("country"), Workload.INVOICES_EACH, cents);
        }
    }

    /** Totals invoices, on a node or in the client. A cursor closes itself at its end. */
    static long[] topOf(Iterable<Cache.Entry<BinaryObject, BinaryObject>> invoices) {
        Totals totals = new Totals();
        BinaryField customer = null;
        BinaryField cents = null;
        for (Cache.Entry<BinaryObject, BinaryObject> invoice : invoices) {
            if (customer == null) {
                customer = invoice.getKey().type().field("customerId");
                cents = invoice.getValue().type().field("cents");
            }
            totals.add(customer.<Long>value(invoice.getKey()), cents.<Long>value(invoice.getValue()));
        }
        return totals.topPairs();
    }

    private static <K> IgniteCache<K, BinaryObject> binary(String cache) {
        return Ignition.ignite().cache(cache).withKeepBinary();
    }
}
