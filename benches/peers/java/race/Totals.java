package race;

import java.util.ArrayList;
import java.util.Collection;
import java.util.Comparator;
import java.util.List;
import java.util.PriorityQueue;
import java.util.stream.LongStream;

/** Cents by customer, in open addressing, so that a peer's time does not go to boxing in a HashMap. */
public final class Totals {
    /** A line of the top ten. */
    public record Revenue(long customer, long cents) {}

    static final Comparator<Revenue> LARGEST_FIRST =
            Comparator.comparingLong(Revenue::cents).reversed().thenComparingLong(Revenue::customer);

    /** Pairs of customer and cents. No customer has the id 0, which marks a free slot. */
    private long[] slots = new long[1 << 13];
    private int size;

    public void add(long customer, long cents) {
        int mask = slots.length - 2;
        int at = (int) (customer * 0x9E3779B97F4A7C15L >>> 32) & mask;
        while (slots[at] != customer && slots[at] != 0) {
            at = (at + 2) & mask;
        }
        slots[at + 1] += cents;
        if (slots[at] == 0) {
            slots[at] = customer;
            if (++size > slots.length / 4) {
                grow();
            }
        }
    }

    /** Adds pairs of customer and cents. */
    public void addAll(long[] pairs) {
        for (int at = 0; at < pairs.length; at += 2) {
            if (pairs[at] != 0) {
                add(pairs[at], pairs[at + 1]);
            }
        }
    }

    public void addAll(Totals other) {
        addAll(other.slots);
    }

    /** The ten largest as pairs of customer and cents, the cheapest form to send. */
    public long[] topPairs() {
        return top().stream().flatMapToLong(line -> LongStream.of(line.customer, line.cents)).toArray();
    }

    /** The ten largest, largest first, and ties by lower id. */
    public List<Revenue> top() {
        PriorityQueue<Revenue> best = new PriorityQueue<>(LARGEST_FIRST.reversed());
        for (int at = 0; at < slots.length; at += 2) {
            if (slots[at] != 0 && (best.size() < 10 || slots[at + 1] >= best.peek().cents)) {
                best.add(new Revenue(slots[at], slots[at + 1]));
                if (best.size() > 10) {
                    best.poll();
                }
            }
        }
        List<Revenue> top = new ArrayList<>(best);
        top.sort(LARGEST_FIRST);
        return top;
    }

    /** Joins the results of {@link #topPairs} over parts that share no customer. */
    public static Totals of(Collection<long[]> parts) {
        Totals totals = new Totals();
        parts.forEach(totals::addAll);
        return totals;
    }

    private void grow() {
        long[] old = slots;
        slots = new long[old.length * 4];
        size = 0;
        addAll(old);
    }
}
