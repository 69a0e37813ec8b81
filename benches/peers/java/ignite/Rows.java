package ignite;

import static race.Workload.PARTITIONS;

import java.util.LinkedHashMap;
import java.util.List;
import java.util.Set;
import org.apache.ignite.cache.CacheMode;
import org.apache.ignite.cache.CacheWriteSynchronizationMode;
import org.apache.ignite.cache.QueryEntity;
import org.apache.ignite.cache.affinity.AffinityKeyMapped;
import org.apache.ignite.cache.affinity.rendezvous.RendezvousAffinityFunction;
import org.apache.ignite.configuration.CacheConfiguration;
import race.Customer;
import race.Threads;
import race.Workload;

/** The caches, and what they hold. */
final class Rows {
    static final String CUSTOMERS = "customers";
    static final String INVOICES = "invoices";

    /** Places an invoice with its customer. */
    static final class InvoiceKey {
        final long invoiceId;
        @AffinityKeyMapped
        final long customerId;

        InvoiceKey(long customer, int seq) {
            invoiceId = Workload.invoiceId(customer, seq);
            customerId = customer;
        }

        @Override
        public boolean equals(Object other) {
            return other instanceof InvoiceKey that && invoiceId == that.invoiceId && customerId == that.customerId;
        }

        @Override
        public int hashCode() {
            return Long.hashCode(invoiceId);
        }
    }

    static final class Invoice {
        final String description;
        final long cents;
        final String genreCode;
        final String mediaTypeCode;

        Invoice(long customer, int seq, long cents) {
            description = Workload.description(customer, seq);
            this.cents = cents;
            genreCode = Workload.genre(customer, seq).code();
            mediaTypeCode = Workload.mediaType(customer, seq);
        }
    }

    private Rows() {}

    static <K, V> CacheConfiguration<K, V> partitioned(String name) {
        return new CacheConfiguration<K, V>(name).setBackups(1)
                .setWriteSynchronizationMode(CacheWriteSynchronizationMode.FULL_SYNC)
                .setAffinity(new RendezvousAffinityFunction(false, PARTITIONS));
    }

    static CacheConfiguration<Object, Object> customersTable() {
        QueryEntity table = table(CUSTOMERS, Long.class, Customer.class, "id", "name country countryCode");
        return withTable(partitioned(CUSTOMERS), table.setKeyFieldName("id"));
    }

    static CacheConfiguration<Object, Object> invoicesTable() {
        QueryEntity table = table(INVOICES, InvoiceKey.class, Invoice.class,
                "customerId invoiceId cents", "description genreCode mediaTypeCode");
        return withTable(partitioned(INVOICES), table.setKeyFields(Set.of("customerId", "invoiceId")));
    }

    /** A replicated table of codes and names. */
    static CacheConfiguration<Object, Object> dimensionTable(String name) {
        QueryEntity table = table(name, String.class, String.class, "", "code name");
        return new CacheConfiguration<>(name).setCacheMode(CacheMode.REPLICATED).setSqlSchema("PUBLIC")
                .setWriteSynchronizationMode(CacheWriteSynchronizationMode.FULL_SYNC)
                .setQueryEntities(List.of(table.setKeyFieldName("code").setValueFieldName("name")));
    }

    private static CacheConfiguration<Object, Object> withTable(
            CacheConfiguration<Object, Object> cache, QueryEntity table) {
        return cache.setSqlSchema("PUBLIC").setQueryEntities(List.of(table))
                .setQueryParallelism(Math.max(1, Threads.CORES / Workload.NODES));
    }

    private static QueryEntity table(String name, Class<?> key, Class<?> value, String longs, String strings) {
        LinkedHashMap<String, String> fields = new LinkedHashMap<>();
        List.of(longs.split(" ")).forEach(field -> fields.put(field, Long.class.getName()));
        List.of(strings.split(" ")).forEach(field -> fields.put(field, String.class.getName()));
        fields.remove("");
        return new QueryEntity(key.getName(), value.getName()).setTableName(name).setFields(fields);
    }
}
