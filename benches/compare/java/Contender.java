import static java.util.concurrent.TimeUnit.NANOSECONDS;

import io.netty.util.HashedWheelTimer;
import io.netty.util.Timeout;
import io.netty.util.TimerTask;
import java.util.concurrent.Future;
import java.util.concurrent.ScheduledThreadPoolExecutor;

/** A JVM timer. Neither has a reset. A process uses only one, so the JIT inlines these calls. */
interface Contender {
    /** A Runnable that Netty takes without a wrapper. */
    interface Task extends Runnable, TimerTask {
        @Override
        default void run(Timeout timeout) {
            run();
        }
    }

    Object schedule(Task task, long delayNanos);

    /** Whether the timer was pending. */
    boolean cancel(Object handle);

    static Contender forName(String name, long tickNanos) {
        return switch (name) {
            case "netty" -> new Netty(tickNanos);
            case "jdk" -> new Jdk();
            default -> throw new IllegalArgumentException("unknown contender " + name);
        };
    }

    final class Netty implements Contender {
        /** One rotation exceeds the 60 s timeout, so the worker does not visit timers that are not due. */
        private static final int BUCKETS = 65_536;

        private final HashedWheelTimer timer;

        Netty(long tickNanos) {
            timer = new HashedWheelTimer(tickNanos, NANOSECONDS, BUCKETS);
            timer.start();
        }

        @Override
        public Object schedule(Task task, long delayNanos) {
            return timer.newTimeout(task, delayNanos, NANOSECONDS);
        }

        @Override
        public boolean cancel(Object handle) {
            return ((Timeout) handle).cancel();
        }
    }

    final class Jdk implements Contender {
        private final ScheduledThreadPoolExecutor executor = new ScheduledThreadPoolExecutor(1);

        Jdk() {
            // Otherwise every cancelled task stays in the heap until its deadline.
            executor.setRemoveOnCancelPolicy(true);
        }

        @Override
        public Object schedule(Task task, long delayNanos) {
            return executor.schedule(task, delayNanos, NANOSECONDS);
        }

        @Override
        public boolean cancel(Object handle) {
            return ((Future<?>) handle).cancel(false);
        }
    }
}
