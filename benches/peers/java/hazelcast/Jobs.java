package hazelcast;

import com.hazelcast.aggregation.Aggregator;
import com.hazelcast.core.HazelcastInstance;
import com.hazelcast.core.ReadOnly;
import com.hazelcast.map.EntryProcessor;
import com.hazelcast.map.IMap;
import com.hazelcast.nio.ObjectDataInput;
import com.hazelcast.nio.ObjectDataOutput;
import java.io.IOException;
import java.util.Map;
import java.util.concurrent.Callable;
import race.Customer;
import race.Summary;
import race.Totals;
import race.Workload;

/** What runs on the members. */
final class Jobs {
    /** The member in this process. */
    static volatile HazelcastInstance member;

    private Jobs() {}

    /** The top ten. It is cut to ten only when it leaves a member, by when it has seen whole partitions. */
    static final class Top implements Aggregator<Map.Entry<Rows.InvoiceKey, Rows.Invoice>, long[]> {
        private static final long serialVersionUID = 1;
        private final transient Totals totals = new Totals();

        @Override
        public void accumulate(Map.Entry<Rows.InvoiceKey, Rows.Invoice> entry) {
            Rows.Invoice invoice = entry.getValue();
            totals.add(invoice.customerId, invoice.cents);
        }

        @Override
        @SuppressWarnings("rawtypes") // The interface has the raw type.
        public void combine(Aggregator other) {
            totals.addAll(((Top) other).totals);
        }

        @Override
        public long[] aggregate() {
            return totals.topPairs();
        }

        static void write(ObjectDataOutput out, Top top) throws IOException {
            out.writeLongArray(top.aggregate());
        }

        static Top read(ObjectDataInput in) throws IOException {
            Top top = new Top();
            top.totals.addAll(in.readLongArray());
            return top;
        }
    }

    /** A customer's summary, on the partition's own thread, where the invoices are read without a hand-off. */
    record SummaryProcessor() implements EntryProcessor<Long, Customer, Summary>, ReadOnly {
        @Override
        public Summary process(Map.Entry<Long, Customer> entry) {
            return summarize(entry.getKey(), entry.getValue());
        }

        @Override
        public EntryProcessor<Long, Customer, Summary> getBackupProcessor() {
            return null;
        }
    }

    /** A customer's summary, on an executor's thread. */
    record SummaryTask(long id) implements Callable<Summary> {
        @Override
        public Summary call() {
            return summarize(id, member.<Long, Customer>getMap(Rows.CUSTOMERS).get(id));
        }
    }

    private static Summary summarize(long id, Customer customer) {
        IMap<Rows.InvoiceKey, Rows.Invoice> invoices = member.getMap(Rows.INVOICES);
        long cents = 0;
        for (int seq = 1; seq <= Workload.INVOICES_EACH; seq++) {
            cents += invoices.get(Rows.InvoiceKey.of(id, seq)).cents;
        }
        return new Summary(customer.name, customer.country, Workload.INVOICES_EACH, cents);
    }
}
