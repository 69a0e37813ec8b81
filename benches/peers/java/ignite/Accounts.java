package ignite;

import static org.apache.ignite.transactions.TransactionConcurrency.OPTIMISTIC;
import static org.apache.ignite.transactions.TransactionConcurrency.PESSIMISTIC;
import static org.apache.ignite.transactions.TransactionIsolation.REPEATABLE_READ;
import static org.apache.ignite.transactions.TransactionIsolation.SERIALIZABLE;

import java.util.List;
import java.util.Map;
import java.util.Set;
import java.util.TreeMap;
import java.util.TreeSet;
import javax.cache.Cache;
import javax.cache.processor.MutableEntry;
import org.apache.ignite.Ignite;
import org.apache.ignite.IgniteCache;
import org.apache.ignite.IgniteDataStreamer;
import org.apache.ignite.Ignition;
import org.apache.ignite.cache.CacheAtomicityMode;
import org.apache.ignite.cache.CacheEntryProcessor;
import org.apache.ignite.cache.query.ScanQuery;
import org.apache.ignite.lang.IgniteRunnable;
import org.apache.ignite.transactions.Transaction;
import org.apache.ignite.transactions.TransactionOptimisticException;
import race.Bank;

/** A transactional cache of cents. Keys are locked in their order, so there are no deadlocks. */
record Accounts(Ignite client) implements Bank {
    private static final String NAME = "accounts";

    /** Runs a transfer on the node of the account that pays. */
    private static final class OnOwner implements IgniteRunnable {
        private static final long serialVersionUID = 1;
        private final long from;
        private final long to;

        OnOwner(long from, long to) {
            this.from = from;
            this.to = to;
        }

        @Override
        public void run() {
            pessimistic(Ignition.ignite(), from, to);
        }
    }

    /** Its argument is the account that pays. */
    private static final class Move implements CacheEntryProcessor<Long, Long, Void> {
        private static final long serialVersionUID = 1;

        @Override
        public Void process(MutableEntry<Long, Long> account, Object... from) {
            account.setValue(account.getValue() + (account.getKey().equals(from[0]) ? -1 : 1) * TRANSFER_CENTS);
            return null;
        }
    }

    @Override
    public void open(long accounts) {
        client.createCache(Rows.partitioned(NAME).setAtomicityMode(CacheAtomicityMode.TRANSACTIONAL));
        try (IgniteDataStreamer<Long, Long> streamer = client.dataStreamer(NAME)) {
            for (long id = 1; id <= accounts; id++) {
                streamer.addData(id, OPENING_CENTS);
            }
        }
    }

    @Override
    public List<Way> ways() {
        IgniteCache<Long, Long> cache = client.cache(NAME);
        return List.of(
                new Way("pessimistic", (from, to) -> pessimistic(client, from, to), null),
                new Way("optimistic", this::optimistic, null),
                new Way("pessimistic, on the payer's node",
                        (from, to) -> client.compute().affinityRun(NAME, from, new OnOwner(from, to)),
                        (from, to) -> Driver.stage(client.compute().affinityRunAsync(NAME, from, new OnOwner(from, to)))),
                new Way("invokeAll, with no check for an overdraft",
                        (from, to) -> cache.invokeAll(keys(from, to), new Move(), from),
                        (from, to) -> Driver.stage(cache.invokeAllAsync(keys(from, to), new Move(), from))
                                .thenApply(results -> null)));
    }

    @Override
    public List<Long> balances() {
        return client.cache(NAME).query(new ScanQuery<Long, Long>()).getAll().stream().map(Cache.Entry::getValue).toList();
    }

    @Override
    public void close() {
        client.destroyCache(NAME);
    }

    private static void pessimistic(Ignite ignite, long from, long to) {
        try (Transaction transaction = ignite.transactions().txStart(PESSIMISTIC, REPEATABLE_READ)) {
            move(ignite.cache(NAME), from, to);
            transaction.commit();
        }
    }

    private void optimistic(long from, long to) {
        while (true) {
            try (Transaction transaction = client.transactions().txStart(OPTIMISTIC, SERIALIZABLE)) {
                move(client.cache(NAME), from, to);
                transaction.commit();
                return;
            } catch (TransactionOptimisticException conflict) {
                continue;
            }
        }
    }

    private static void move(IgniteCache<Long, Long> cache, long from, long to) {
        Map<Long, Long> cents = new TreeMap<>(cache.getAll(keys(from, to)));
        cents.put(from, Bank.debited(cents.get(from)));
        cents.put(to, cents.get(to) + TRANSFER_CENTS);
        cache.putAll(cents);
    }

    private static Set<Long> keys(long from, long to) {
        return new TreeSet<>(List.of(from, to));
    }
}
