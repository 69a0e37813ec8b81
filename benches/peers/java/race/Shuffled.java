package race;

import java.util.Arrays;
import java.util.Random;
import java.util.stream.IntStream;

/**
 * The order of a load, which is that of `Shuffled` in host/workload. A tenth of the invoices are first loaded as
 * drafts, so the reports give the right answers only once those have been overwritten.
 */
public final class Shuffled {
    /** The rows of one request that overwrites drafts. */
    public static final int OVERWRITES_AT_ONCE = 1000;

    private static final int DRAFT_EVERY = 10;
    private static final long DRAFT_CENTS = 100;

    /** Takes an invoice. */
    public interface Invoices {
        void add(long customer, int seq, long cents);
    }

    private final int[] customers;
    private final int[] invoices;
    private final int[] drafts;

    Shuffled(long size) {
        customers = shuffled((int) size);
        invoices = shuffled((int) size * Workload.INVOICES_EACH);
        drafts = Arrays.stream(invoices).filter(number -> number % DRAFT_EVERY == 0).toArray();
    }

    public int customers() {
        return customers.length;
    }

    public int invoices() {
        return invoices.length;
    }

    public int overwrites() {
        return drafts.length;
    }

    /** The id of the customer at this place in the order. */
    public long customer(int at) {
        return customers[at] + 1;
    }

    /** Hands over the invoice at this place in the order, as it is first loaded. */
    public void invoice(int at, Invoices to) {
        give(invoices[at], invoices[at] % DRAFT_EVERY == 0, to);
    }

    /** Hands over the invoice that replaces a draft. */
    public void overwrite(int at, Invoices to) {
        give(drafts[at], false, to);
    }

    private static void give(int number, boolean draft, Invoices to) {
        long customer = number / Workload.INVOICES_EACH + 1;
        int seq = number % Workload.INVOICES_EACH + 1;
        to.add(customer, seq, draft ? DRAFT_CENTS : Workload.cents(customer, seq));
    }

    private static int[] shuffled(int count) {
        int[] numbers = IntStream.range(0, count).toArray();
        Random random = new Random(count);
        for (int last = count - 1; last > 0; last--) {
            int other = (int) (Integer.toUnsignedLong(random.nextInt()) * (last + 1) >>> 32);
            int moved = numbers[last];
            numbers[last] = numbers[other];
            numbers[other] = moved;
        }
        return numbers;
    }
}
