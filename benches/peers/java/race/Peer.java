package race;

import java.util.List;
import java.util.concurrent.CompletionStage;
import java.util.function.LongFunction;
import java.util.function.LongToDoubleFunction;
import java.util.function.Supplier;

/** One product in one setup. The client's process and each node's process make one. */
public interface Peer {
    /** A way to do `broadcast`, `partitions`, `pull` or `star_sql`. */
    record Report(String work, String variant, Supplier<List<?>> ask) {}

    /** A way to do `call`, `get` or `put` for a customer. A put answers null. */
    record Request(String work, String variant, LongFunction<?> blocking, LongFunction<CompletionStage<?>> async) {}

    /** A way to load customers into a new cache. It gives the seconds until one listener has had them all. */
    record Feed(String variant, LongToDoubleFunction watchedLoad) {}

    /** The product's release. */
    String version();

    /** How the rows are stored. */
    String storage();

    /** Whether this is the product's lightest setup, which enters for `startup`, `load`, `memory` and transfers. */
    boolean lightest();

    /** Starts a node in this process. They are numbered from 0. */
    void startNode(int number);

    /** Connects, waits for all the nodes, and returns once it has written a customer and read it back. */
    void connect();

    void disconnect();

    /** Makes all the caches anew, with `countries` and `genres` filled if the setup has SQL. */
    void reset();

    /** Loads the customers, then their invoices. */
    void load(Shuffled order);

    /** Replaces the drafts by ordinary writes. */
    void overwrite(Shuffled order);

    /** How the rows are loaded. */
    String loader();

    /** How many customers and invoices there are, together. */
    long rows();

    /** Reads a customer, to check what was put. */
    Customer customer(long id);

    List<Report> reports();

    List<Request> requests();

    Bank bank();

    /** A setup that has none stays out of `feed_throughput`. */
    default List<Feed> feeds() {
        return List.of();
    }
}
