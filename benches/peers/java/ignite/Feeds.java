package ignite;

import java.util.BitSet;
import java.util.concurrent.CompletableFuture;
import java.util.concurrent.TimeUnit;
import java.util.concurrent.atomic.AtomicLong;
import javax.cache.event.CacheEntryEvent;
import org.apache.ignite.Ignite;
import org.apache.ignite.IgniteCache;
import org.apache.ignite.IgniteDataStreamer;
import org.apache.ignite.cache.query.ContinuousQuery;
import org.apache.ignite.cache.query.QueryCursor;
import race.Customer;
import race.Race;
import race.Threads;
import race.Workload;

/** A continuous query beside a load. */
final class Feeds {
    private static final String WATCHED = "watched";
    /** By default Ignite sends each event by itself. */
    private static final int PAGE_EVENTS = 4096;
    private static final long PAGE_MILLIS_MAX = 10;
    private static final long STALL_SECONDS_MAX = 60;

    private Feeds() {}

    /** The seconds from the start of a load into a new cache until the listener has had every customer. */
    static double watchedLoad(Ignite client, long count) {
        IgniteCache<Long, Customer> cache = client.createCache(Rows.<Long, Customer>partitioned(WATCHED));
        // An event may come twice.
        BitSet known = new BitSet();
        AtomicLong seen = new AtomicLong();
        AtomicLong idSum = new AtomicLong();
        CompletableFuture<Long> done = new CompletableFuture<>();
        ContinuousQuery<Long, Customer> query = new ContinuousQuery<>();
        query.setPageSize(PAGE_EVENTS).setTimeInterval(PAGE_MILLIS_MAX).setLocalListener(events -> {
            long some = 0;
            long ids = 0;
            for (CacheEntryEvent<? extends Long, ? extends Customer> event : events) {
                int id = Math.toIntExact(event.getKey());
                boolean isNew;
                synchronized (known) {
                    isNew = !known.get(id);
                    known.set(id);
                }
                some += isNew ? 1 : 0;
                ids += isNew && event.getValue() != null ? id : 0;
            }
            idSum.addAndGet(ids);
            if (seen.addAndGet(some) >= count) {
                done.complete(System.nanoTime());
            }
        });
        QueryCursor<?> cursor = cache.query(query);
        long began = System.nanoTime();
        try (IgniteDataStreamer<Long, Customer> streamer = client.dataStreamer(WATCHED)) {
            // Without it, the listener never hears of some rows.
            streamer.allowOverwrite(true);
            streamer.perNodeBufferSize(Driver.STREAMER_BUFFER_ROWS);
            Threads.each(Threads.CORES, thread -> {
                for (long id = 1 + thread; id <= count; id += Threads.CORES) {
                    streamer.addData(id, Workload.customer(id));
                }
                return null;
            });
        }
        long ended = done.orTimeout(STALL_SECONDS_MAX, TimeUnit.SECONDS).join();
        cursor.close();
        cache.destroy();
        Race.check(idSum.get(), count * (count + 1) / 2);
        return (ended - began) / 1e9;
    }
}
