/** The generator of src/random.rs, so that Java and Rust select the same timers. */
final class Rng {
    private static final long ODD = 0x9E3779B97F4A7C15L;
    private long state;

    Rng(long seed) {
        long spread = (seed + 1) * ODD;
        state = (spread ^ (spread >>> 32)) * ODD;
    }

    int nextBelow(int bound) {
        state = state * 6364136223846793005L + 1442695040888963407L;
        return (int) (((state >>> 32) * bound) >>> 32);
    }

    int[] shuffle(int count) {
        int[] items = new int[count];
        for (int last = 1; last < count; last++) {
            int other = nextBelow(last + 1);
            items[last] = items[other];
            items[other] = last;
        }
        return items;
    }
}
