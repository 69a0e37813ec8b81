package race;

import java.time.Duration;
import java.util.List;
import java.util.concurrent.CompletableFuture;
import java.util.concurrent.ExecutorService;
import java.util.concurrent.Executors;
import java.util.concurrent.atomic.AtomicInteger;
import java.util.concurrent.locks.LockSupport;
import java.util.function.BooleanSupplier;
import java.util.function.Consumer;
import java.util.function.IntFunction;
import java.util.stream.IntStream;

/** Running things side by side, and waiting for them. */
public final class Threads {
    public static final int CORES = Runtime.getRuntime().availableProcessors();

    private static final Duration WAIT_MAX = Duration.ofMinutes(5);
    private static final Duration LOOK_EVERY = Duration.ofMillis(25);
    private static final ExecutorService POOL = Executors.newCachedThreadPool();

    private Threads() {}

    /** Runs the task for 0 to `count - 1`, each on a thread of its own. */
    public static <T> List<T> each(int count, IntFunction<T> task) {
        List<CompletableFuture<T>> running = IntStream.range(0, count)
                .mapToObj(number -> CompletableFuture.supplyAsync(() -> task.apply(number), POOL)).toList();
        return running.stream().map(CompletableFuture::join).toList();
    }

    /** Cuts 0 to `count - 1` into runs of this length, which some threads take in order. */
    public static void runs(int threads, int count, int length, Consumer<IntStream> task) {
        AtomicInteger next = new AtomicInteger();
        each(threads, thread -> {
            for (int first; (first = next.getAndAdd(length)) < count;) {
                task.accept(IntStream.range(first, Math.min(count, first + length)));
            }
            return null;
        });
    }

    public static void await(String what, BooleanSupplier done) {
        long start = System.nanoTime();
        while (!done.getAsBoolean()) {
            if (System.nanoTime() - start > WAIT_MAX.toNanos()) {
                throw new IllegalStateException("waited " + WAIT_MAX.toSeconds() + " s in vain for " + what);
            }
            LockSupport.parkNanos(LOOK_EVERY.toNanos());
        }
    }
}
