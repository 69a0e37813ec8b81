package hazelcast;

import com.hazelcast.core.HazelcastInstance;
import com.hazelcast.core.IExecutorService;
import com.hazelcast.transaction.TransactionOptions;
import com.hazelcast.transaction.TransactionalMap;
import java.util.List;
import java.util.concurrent.Callable;
import java.util.concurrent.CompletableFuture;
import java.util.stream.Collectors;
import java.util.stream.LongStream;
import race.Bank;

/** A map of cents. Keys are locked in their order, so there are no deadlocks. */
record Accounts(HazelcastInstance client) implements Bank {
    static final String NAME = "accounts";

    /** `ONE_PHASE` is faster, but leaves half a transfer if a member is lost while it commits. */
    private static final TransactionOptions TWO_PHASE =
            new TransactionOptions().setTransactionType(TransactionOptions.TransactionType.TWO_PHASE).setDurability(1);

    /** Runs a transfer on the member of the account that pays. */
    record OnOwner(long from, long to) implements Callable<Void> {
        @Override
        public Void call() {
            transfer(Jobs.member, from, to);
            return null;
        }
    }

    @Override
    public void open(long accounts) {
        client.<Long, Long>getMap(NAME).setAll(
                LongStream.rangeClosed(1, accounts).boxed().collect(Collectors.toMap(id -> id, id -> OPENING_CENTS)));
    }

    @Override
    public List<Way> ways() {
        IExecutorService executor = client.getExecutorService(NAME);
        Async onOwner = (from, to) -> (CompletableFuture<Void>) executor.submitToKeyOwner(new OnOwner(from, to), from);
        return List.of(
                new Way("two-phase", (from, to) -> transfer(client, from, to), null),
                new Way("two-phase, on the payer's member",
                        (from, to) -> onOwner.transfer(from, to).toCompletableFuture().join(), onOwner));
    }

    @Override
    public List<Long> balances() {
        return List.copyOf(client.<Long, Long>getMap(NAME).values());
    }

    @Override
    public void close() {
        client.getMap(NAME).destroy();
    }

    private static void transfer(HazelcastInstance grid, long from, long to) {
        grid.executeTransaction(TWO_PHASE, context -> {
            TransactionalMap<Long, Long> accounts = context.getMap(NAME);
            long lower = accounts.getForUpdate(Math.min(from, to));
            long higher = accounts.getForUpdate(Math.max(from, to));
            accounts.set(from, Bank.debited(from < to ? lower : higher));
            accounts.set(to, (from < to ? higher : lower) + TRANSFER_CENTS);
            return null;
        });
    }
}
