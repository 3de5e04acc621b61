import java.io.IOException;
import java.lang.management.ManagementFactory;
import java.lang.management.MemoryType;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.List;

/** CPU time, heap and context-switch statistics of this process. */
final class ProcessStats {
    private static final String CONTEXT_SWITCH_FIELD = "voluntary_ctxt_switches:";

    private ProcessStats() {}

    /** CPU time of all threads. The JVM's own figure moves in steps of 10 ms. */
    static long readCpuNanos() throws IOException {
        long total = 0;
        for (Path thread : listThreads()) {
            total += Long.parseLong(Files.readString(thread.resolve("schedstat")).split(" ")[0]);
        }
        return total;
    }

    /** Sums the voluntary context switches of all threads except the caller. */
    static long countBackgroundWakeups() throws IOException {
        Path caller = Path.of("/proc/thread-self").toRealPath().getFileName();
        long total = 0;
        for (Path thread : listThreads()) {
            for (String line : Files.readAllLines(thread.resolve("status"))) {
                if (line.startsWith(CONTEXT_SWITCH_FIELD) && !thread.endsWith(caller)) {
                    total += Long.parseLong(line.substring(CONTEXT_SWITCH_FIELD.length()).trim());
                }
            }
        }
        return total;
    }

    static long readLiveHeapBytes() {
        System.gc();
        return ManagementFactory.getMemoryPoolMXBeans().stream()
                .filter(pool -> pool.getType() == MemoryType.HEAP)
                .mapToLong(pool -> pool.getCollectionUsage().getUsed())
                .sum();
    }

    private static List<Path> listThreads() throws IOException {
        try (var threads = Files.list(Path.of("/proc/self/task"))) {
            return threads.toList();
        }
    }
}
