import java.util.ArrayList;
import java.util.List;
import java.util.concurrent.Callable;
import java.util.concurrent.ExecutorService;
import java.util.concurrent.Executors;
import java.util.concurrent.Future;
import java.util.concurrent.atomic.AtomicLong;
import java.util.function.IntFunction;
import java.util.function.IntSupplier;
import java.util.function.ToLongFunction;
import java.util.stream.IntStream;

/** The workloads that schedule and cancel a Runnable over and over. */
final class Throughput {
    static final ToLongFunction<Rng> FIXED = rng -> 60 * Compare.SECOND;
    static final ToLongFunction<Rng> MIXED =
            rng -> (30_000 + rng.nextBelow(270_000)) * Compare.MILLISECOND;

    private static final int BATCH_SIZE = 1024;
    private static final long WARM_UP = 400 * Compare.MILLISECOND;

    private final Compare run;
    private Object[] handles;

    Throughput(Compare run) {
        this.run = run;
    }

    void measureRpc(ToLongFunction<Rng> timeouts) throws Exception {
        handles = run.fill(timeouts);
        measure(createWorkers(threadIndex -> {
            Rng rng = new Rng(threadIndex);
            int first = firstIndexOf(threadIndex);
            int length = firstIndexOf(threadIndex + 1) - first;
            return () -> {
                for (int done = 0; done < BATCH_SIZE; done++) {
                    replace(first + rng.nextBelow(length), timeouts.applyAsLong(rng));
                }
                return BATCH_SIZE;
            };
        }));
    }

    /** Uses the same delay sequence as ResetEarlier in src/workloads/steady.rs. */
    void resetEarlier() throws Exception {
        handles = run.fill(rng -> 600 * Compare.SECOND);
        measure(createWorkers(threadIndex -> new IntSupplier() {
            final int first = firstIndexOf(threadIndex);
            final Rng rng = new Rng(threadIndex);
            int[] order = rng.shuffle(firstIndexOf(threadIndex + 1) - first);
            int[] otherOrder = rng.shuffle(order.length);
            int next = 0;
            long seconds = 595;

            @Override
            public int getAsInt() {
                for (int done = 0; done < BATCH_SIZE; done++) {
                    if (next == order.length) {
                        next = 0;
                        int[] finished = order;
                        order = otherOrder;
                        otherOrder = finished;
                        seconds = seconds > 105 ? seconds - 5 : 600;
                    }
                    replace(first + order[next++], seconds * Compare.SECOND);
                }
                return BATCH_SIZE;
            }
        }));
    }

    /** One thread cancels batches of timers, at most four batches ahead of the rescheduling thread. */
    void cancelAcrossThreads() throws Exception {
        handles = run.fill(FIXED);
        int[] order = new Rng(0).shuffle(run.timers);
        int batchSize = Math.max(1, Math.min(run.timers / 16, 256));
        int ahead = Math.min(4 * batchSize, run.timers);
        AtomicLong cancelled = new AtomicLong();
        AtomicLong refilled = new AtomicLong();
        IntSupplier canceller = () -> {
            long from = cancelled.get();
            if (from + batchSize > refilled.get() + ahead) {
                Thread.yield();
                return 0;
            }
            for (int done = 0, at = (int) (from % order.length); done < batchSize; done++) {
                run.cancel(handles[order[at]]);
                at = at + 1 == order.length ? 0 : at + 1;
            }
            cancelled.set(from + batchSize);
            return 0;
        };
        IntSupplier scheduler = () -> {
            long from = refilled.get();
            if (from == cancelled.get()) {
                Thread.yield();
                return 0;
            }
            for (int done = 0, at = (int) (from % order.length); done < batchSize; done++) {
                handles[order[at]] = run.timer.schedule(run.countEarlyExpiry, FIXED.applyAsLong(null));
                at = at + 1 == order.length ? 0 : at + 1;
            }
            refilled.set(from + batchSize);
            return batchSize;
        };
        measure(List.of(canceller, scheduler));
    }

    private void replace(int id, long delay) {
        run.cancel(handles[id]);
        handles[id] = run.timer.schedule(run.countEarlyExpiry, delay);
    }

    private int firstIndexOf(int threadIndex) {
        return (int) ((long) run.timers * threadIndex / run.threads);
    }

    private List<IntSupplier> createWorkers(IntFunction<IntSupplier> batchOf) {
        return IntStream.range(0, run.threads).mapToObj(batchOf).toList();
    }

    /** Runs each of `batches` on its own thread. Each returns its operation count. */
    private void measure(List<IntSupplier> batches) throws Exception {
        ExecutorService pool = Executors.newFixedThreadPool(batches.size());
        long warmedUp = 0;
        do {
            warmedUp += repeat(pool, batches, run.scaleDuration(WARM_UP));
        } while (warmedUp < run.timers);
        awaitBacklog();

        long cpu = ProcessStats.readCpuNanos();
        long started = System.nanoTime();
        // Twice the window, to reduce the effect of a single garbage collection.
        double operations = repeat(pool, batches, 2 * run.window);
        run.reportMetric("wall_ns", (System.nanoTime() - started) / operations);
        awaitBacklog();
        run.reportMetric("cpu_ns", (ProcessStats.readCpuNanos() - cpu) / operations);
        ExpiryLog.scheduleAndCheck(run, 1_000, 0);
    }

    /** Netty's worker takes new timers in order, so it has caught up once a new one has fired. */
    private void awaitBacklog() throws InterruptedException {
        ExpiryLog.scheduleAndCheck(run, 1, 0);
    }

    private static long repeat(ExecutorService pool, List<IntSupplier> batches, long nanos)
            throws Exception {
        long end = System.nanoTime() + nanos;
        List<Callable<Long>> loops = new ArrayList<>();
        for (IntSupplier batch : batches) {
            loops.add(() -> {
                long operations = 0;
                do {
                    operations += batch.getAsInt();
                } while (System.nanoTime() - end < 0);
                return operations;
            });
        }
        long total = 0;
        for (Future<Long> loop : pool.invokeAll(loops)) {
            total += loop.get();
        }
        return total > 0 ? total : repeat(pool, batches, nanos);
    }
}
