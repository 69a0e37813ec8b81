package race;

import java.util.List;
import java.util.concurrent.CompletionStage;

/** Accounts, numbered from 1, in a cache whose transactions survive the loss of a node. */
public interface Bank {
    /** So much that no account runs dry. */
    long OPENING_CENTS = 100_000_000;
    long TRANSFER_CENTS = 100;

    /** Moves {@link #TRANSFER_CENTS} between two accounts, and tries again after a conflict. */
    interface Blocking {
        void transfer(long from, long to);
    }

    /** The same without waiting. It answers null. */
    interface Async {
        CompletionStage<?> transfer(long from, long to);
    }

    /** A way to transfer. `async` is null where the product binds a transaction to its thread. */
    record Way(String variant, Blocking blocking, Async async) {}

    /** Makes the accounts anew. */
    void open(long accounts);

    List<Way> ways();

    /** Every account's cents. */
    List<Long> balances();

    void close();

    /** What an account holds after a transfer from it. */
    static long debited(long cents) {
        if (cents < TRANSFER_CENTS) {
            throw new IllegalStateException("not enough money");
        }
        return cents - TRANSFER_CENTS;
    }
}
