import java.lang.ref.Reference;
import java.util.Arrays;
import java.util.StringJoiner;
import java.util.concurrent.TimeUnit;
import java.util.concurrent.atomic.LongAdder;
import java.util.function.ToLongFunction;

/**
 * The measuring process for JVM timers. Its workloads mirror those in src/workloads, and it prints
 * the same sample.
 *
 * <p>Arguments: contender, workload, timers, threads, tick in ns, window in ns, quick.
 */
public final class Compare {
    static final long MILLISECOND = 1_000_000;
    static final long SECOND = 1_000 * MILLISECOND;
    private static final ToLongFunction<Rng> LONG_DELAY = rng -> 600 * SECOND;

    final Contender timer;
    final int timers;
    final int threads;
    final long window;
    final LongAdder early = new LongAdder();
    final LongAdder lost = new LongAdder();
    final LongAdder doubled = new LongAdder();
    /** Shared by all timers that should not fire, so that none pays for a task of its own. */
    final Contender.Task countEarlyExpiry = early::increment;

    private final boolean quick;
    private final StringJoiner values = new StringJoiner(",");

    private Compare(String[] arguments) {
        timer = Contender.forName(arguments[0], Long.parseLong(arguments[4]));
        timers = Integer.parseInt(arguments[2]);
        threads = Integer.parseInt(arguments[3]);
        window = Long.parseLong(arguments[5]);
        quick = Boolean.parseBoolean(arguments[6]);
    }

    public static void main(String[] arguments) {
        // The timers' threads would keep the process alive, so it is halted either way.
        try {
            System.out.println(new Compare(arguments).run(arguments[1]));
        } catch (Throwable error) {
            error.printStackTrace();
            Runtime.getRuntime().halt(1);
        }
        Runtime.getRuntime().halt(0);
    }

    private String run(String workload) throws Exception {
        switch (workload) {
            case "rpc" -> new Throughput(this).measureRpc(Throughput.FIXED);
            case "rpc-mixed" -> new Throughput(this).measureRpc(Throughput.MIXED);
            case "rpc-cross" -> new Throughput(this).cancelAcrossThreads();
            case "reset-earlier" -> new Throughput(this).resetEarlier();
            case "lateness" -> measureLateness();
            case "idle" -> measureIdle();
            case "memory" -> measureMemory();
            default -> throw new IllegalArgumentException("unknown workload " + workload);
        }
        String faults = "\"early\":" + early + ",\"lost\":" + lost + ",\"doubled\":" + doubled;
        return "{\"values\":{" + values + "},\"faults\":{" + faults + "}}";
    }

    private void measureLateness() throws Exception {
        for (int round = 0; round < 3; round++) {
            ExpiryLog.scheduleAndCheck(this, Math.min(timers, 100_000), scaleDuration(150 * MILLISECOND));
        }
        ExpiryLog expiryLog = new ExpiryLog(this, timers);
        System.gc();

        long lifetimeCpu = ProcessStats.readCpuNanos();
        long first = System.nanoTime() + 100 * MILLISECOND + 700L * timers;
        long span = Math.min(Math.max(10_000L * timers, 2 * SECOND), 10 * SECOND);
        expiryLog.schedule(first, scaleDuration(span));
        TimeUnit.NANOSECONDS.sleep(first - System.nanoTime());
        long firingCpu = ProcessStats.readCpuNanos();
        expiryLog.await();
        double cpu = ProcessStats.readCpuNanos();
        reportMetric("lifetime_cpu_ns", (cpu - lifetimeCpu) / timers);
        reportMetric("firing_cpu_ns", (cpu - firingCpu) / timers);

        long[] lateness = expiryLog.checkExpiries();
        String[] keys = {"late_p50_ms", "late_p99_ms", "late_p999_ms", "late_max_ms"};
        double[] quantiles = {0.5, 0.99, 0.999, 1.0};
        for (int i = 0; i < keys.length && lateness.length > 0; i++) {
            reportMetric(keys[i], lateness[(int) ((lateness.length - 1) * quantiles[i])] / 1e6);
        }
    }

    private void measureIdle() throws Exception {
        fill(LONG_DELAY);
        pause(SECOND);
        long sleeps = ProcessStats.countBackgroundWakeups();
        // The first reading loads classes, which must not count.
        ProcessStats.readCpuNanos();
        long cpu = ProcessStats.readCpuNanos();
        long started = System.nanoTime();
        pause(4 * SECOND);
        double seconds = (System.nanoTime() - started) / 1e9;
        long cpuSpent = ProcessStats.readCpuNanos() - cpu;
        reportMetric("wake_ups", (ProcessStats.countBackgroundWakeups() - sleeps) / seconds);
        reportMetric("idle_cpu_us", cpuSpent / 1e3 / seconds);
        ExpiryLog.scheduleAndCheck(this, 1_000, 0);
    }

    private void measureMemory() throws Exception {
        double before = ProcessStats.readLiveHeapBytes();
        Object[] handles = fill(LONG_DELAY);
        pause(SECOND);
        double peak = ProcessStats.readLiveHeapBytes();
        Arrays.stream(handles).forEach(this::cancel);
        Arrays.fill(handles, null);
        pause(6 * SECOND);
        double drained = ProcessStats.readLiveHeapBytes();
        Reference.reachabilityFence(handles);
        handles = null;
        double retained = ProcessStats.readLiveHeapBytes();

        double array = drained - retained;
        reportMetric("bytes", (peak - array - before) / timers);
        reportMetric("handle_bytes", Math.round(array / timers));
        reportMetric("left_bytes", Math.max(retained - before, 0) / timers);
    }

    Object[] fill(ToLongFunction<Rng> delays) {
        Rng rng = new Rng(-1);
        Object[] handles = new Object[timers];
        Arrays.setAll(handles, id -> timer.schedule(countEarlyExpiry, delays.applyAsLong(rng)));
        return handles;
    }

    void cancel(Object handle) {
        if (!timer.cancel(handle)) {
            lost.increment();
        }
    }

    /** Returns the duration unchanged, or divided by 20 in a quick run. */
    long scaleDuration(long nanos) {
        return quick ? nanos / 20 : nanos;
    }

    private void pause(long nanos) throws InterruptedException {
        TimeUnit.NANOSECONDS.sleep(scaleDuration(nanos));
    }

    void reportMetric(String key, double value) {
        values.add("\"" + key + "\":" + value);
    }
}
