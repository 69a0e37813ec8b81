package hazelcast;

import com.hazelcast.nio.ObjectDataInput;
import com.hazelcast.nio.ObjectDataOutput;
import com.hazelcast.partition.PartitionAware;
import java.io.IOException;
import race.Customer;
import race.Summary;
import race.Workload;

/** What the maps hold, and its form on the wire: bare fields, with no schema or class name. */
public final class Rows {
    static final String CUSTOMERS = "customers";
    static final String INVOICES = "invoices";

    /** Places an invoice with its customer. */
    public record InvoiceKey(long invoiceId, long customerId) implements PartitionAware<Long> {
        static InvoiceKey of(long customer, int seq) {
            return new InvoiceKey(Workload.invoiceId(customer, seq), customer);
        }

        @Override
        public Long getPartitionKey() {
            return customerId;
        }
    }

    /** It repeats the customer's id, so that a scan need not decode keys. SQL reads its public fields. */
    public static final class Invoice {
        public final long customerId;
        public final String description;
        public final long cents;
        public final String genreCode;
        public final String mediaTypeCode;

        Invoice(long customerId, String description, long cents, String genreCode, String mediaTypeCode) {
            this.customerId = customerId;
            this.description = description;
            this.cents = cents;
            this.genreCode = genreCode;
            this.mediaTypeCode = mediaTypeCode;
        }

        static Invoice of(long customer, int seq, long cents) {
            return new Invoice(customer, Workload.description(customer, seq), cents,
                    Workload.genre(customer, seq).code(), Workload.mediaType(customer, seq));
        }
    }

    private Rows() {}

    static void write(ObjectDataOutput out, InvoiceKey key) throws IOException {
        out.writeLong(key.invoiceId);
        out.writeLong(key.customerId);
    }

    static InvoiceKey readKey(ObjectDataInput in) throws IOException {
        return new InvoiceKey(in.readLong(), in.readLong());
    }

    static void write(ObjectDataOutput out, Invoice invoice) throws IOException {
        out.writeLong(invoice.customerId);
        out.writeString(invoice.description);
        out.writeLong(invoice.cents);
        out.writeString(invoice.genreCode);
        out.writeString(invoice.mediaTypeCode);
    }

    static Invoice readInvoice(ObjectDataInput in) throws IOException {
        return new Invoice(in.readLong(), in.readString(), in.readLong(), in.readString(), in.readString());
    }

    static void write(ObjectDataOutput out, Customer customer) throws IOException {
        out.writeString(customer.name);
        out.writeString(customer.country);
        out.writeString(customer.countryCode);
    }

    static Customer readCustomer(ObjectDataInput in) throws IOException {
        return new Customer(in.readString(), in.readString(), in.readString());
    }

    static void write(ObjectDataOutput out, Summary summary) throws IOException {
        out.writeString(summary.name);
        out.writeString(summary.country);
        out.writeInt(summary.invoices);
        out.writeLong(summary.cents);
    }

    static Summary readSummary(ObjectDataInput in) throws IOException {
        return new Summary(in.readString(), in.readString(), in.readInt(), in.readLong());
    }
}
