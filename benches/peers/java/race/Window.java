package race;

import java.util.Arrays;
import java.util.List;
import java.util.concurrent.CompletableFuture;
import java.util.concurrent.CompletionStage;
import java.util.concurrent.ThreadLocalRandom;
import java.util.concurrent.TimeUnit;
import java.util.function.LongFunction;
import java.util.stream.LongStream;
import java.util.stream.Stream;

/** A stretch of time in which callers ask for random customers, one at a time each, and at least once. */
final class Window {
    /** How long each request took, in order of length, and how many were answered a second. */
    record Outcome(long[] nanos, double perSecond) {}

    private static final long STALL_SECONDS_MAX = 60;

    private final long customers;
    private final LongFunction<?> right;
    private final long start = System.nanoTime();
    private final long end;

    Window(double seconds, long customers, LongFunction<?> right) {
        this.customers = customers;
        this.right = right;
        this.end = start + (long) (seconds * 1e9);
    }

    /** Each caller is a thread. */
    Outcome blocking(int callers, LongFunction<?> request) {
        return outcome(Threads.each(callers, number -> {
            Caller caller = new Caller();
            Object answer;
            do {
                answer = request.apply(caller.next());
            } while (caller.answered(answer));
            return caller;
        }));
    }

    /** Each caller is a chain of callbacks. */
    Outcome async(int callers, LongFunction<CompletionStage<?>> request) {
        List<Caller> all = Stream.generate(Caller::new).limit(callers).toList();
        all.forEach(caller -> caller.chain(request));
        all.forEach(caller -> caller.done.orTimeout(STALL_SECONDS_MAX, TimeUnit.SECONDS).join());
        return outcome(all);
    }

    private Outcome outcome(List<Caller> callers) {
        double seconds = (System.nanoTime() - start) / 1e9;
        long[] nanos = callers.stream().flatMapToLong(caller -> caller.times.build()).toArray();
        Arrays.sort(nanos);
        return new Outcome(nanos, nanos.length / seconds);
    }

    private final class Caller {
        final LongStream.Builder times = LongStream.builder();
        final CompletableFuture<Void> done = new CompletableFuture<>();
        private long id;
        private long asked;

        long next() {
            id = ThreadLocalRandom.current().nextLong(1, customers + 1);
            asked = System.nanoTime();
            return id;
        }

        /** Says whether there is time for another request. */
        boolean answered(Object answer) {
            long now = System.nanoTime();
            times.add(now - asked);
            Race.check(answer, right.apply(id));
            return now < end;
        }

        void chain(LongFunction<CompletionStage<?>> request) {
            // On the thread that has the answer: a hand-off to a pool would be charged to the peer.
            request.apply(next()).whenCompleteAsync((answer, error) -> {
                try {
                    if (error != null) {
                        done.completeExceptionally(error);
                    } else if (answered(answer)) {
                        chain(request);
                    } else {
                        done.complete(null);
                    }
                } catch (RuntimeException wrong) {
                    done.completeExceptionally(wrong);
                }
            }, Runnable::run);
        }
    }
}
