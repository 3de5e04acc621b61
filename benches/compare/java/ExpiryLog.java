import java.util.Arrays;
import java.util.concurrent.TimeUnit;
import java.util.concurrent.atomic.AtomicLongArray;
import java.util.function.IntToLongFunction;

/** A set of timers that are expected to fire, and the time at which each fired. */
final class ExpiryLog {
    private static final long NOT_FIRED = 0;
    private static final long LOSS_TIMEOUT = 5 * Compare.SECOND;

    private final Compare run;
    private final AtomicLongArray firedAt;
    private final int[] order;
    private final Contender.Task[] tasks;
    private IntToLongFunction deadline;

    ExpiryLog(Compare run, int count) {
        this.run = run;
        firedAt = new AtomicLongArray(count);
        order = new Rng(0).shuffle(count);
        tasks = new Contender.Task[count];
        Arrays.setAll(tasks, position -> createTask(order[position]));
    }

    private Contender.Task createTask(int id) {
        return () -> {
            if (firedAt.getAndSet(id, System.nanoTime()) != NOT_FIRED) {
                run.doubled.increment();
            }
        };
    }

    /** Spreads the deadlines evenly over `span`, and schedules them in shuffled order. */
    void schedule(long first, long span) {
        deadline = id -> first + id * span / order.length;
        for (int position = 0; position < order.length; position++) {
            long delay = deadline.applyAsLong(order[position]) - System.nanoTime();
            run.timer.schedule(tasks[position], Math.max(delay, 0));
        }
    }

    /** Waits until all have fired, or are lost. */
    void await() throws InterruptedException {
        long last = deadline.applyAsLong(order.length - 1);
        TimeUnit.NANOSECONDS.sleep(last - System.nanoTime());
        for (int id = 0; id < order.length; id++) {
            while (firedAt.get(id) == NOT_FIRED && System.nanoTime() - last < LOSS_TIMEOUT) {
                Thread.sleep(2);
            }
        }
    }

    /** Counts the faults, and returns the lateness of each expiry in ascending order. */
    long[] checkExpiries() {
        long[] lateness = new long[order.length];
        int fired = 0;
        for (int id = 0; id < order.length; id++) {
            if (firedAt.get(id) == NOT_FIRED) {
                run.lost.increment();
                continue;
            }
            long late = firedAt.get(id) - deadline.applyAsLong(id);
            if (late < 0) {
                run.early.increment();
            }
            lateness[fired++] = Math.max(late, 0);
        }
        Arrays.sort(lateness, 0, fired);
        return Arrays.copyOf(lateness, fired);
    }

    /** Fires `count` timers over `span` nanoseconds, to check them and to warm up the JIT. */
    static void scheduleAndCheck(Compare run, int count, long span) throws InterruptedException {
        ExpiryLog expiryLog = new ExpiryLog(run, count);
        expiryLog.schedule(System.nanoTime() + 5 * Compare.MILLISECOND, span);
        expiryLog.await();
        expiryLog.checkExpiries();
    }
}
