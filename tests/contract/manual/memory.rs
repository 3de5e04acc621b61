//! Memory use as reported by `stats().bytes()`. `tests/isolated/limits.rs` measures resident
//! memory.

use shardwheel::Key;

use crate::support::{HOUR, SLOTS_PER_PAGE, ShardedBackend, TimerBackend, ms, secs};

const SPIKE_SIZE: usize = 40 * SLOTS_PER_PAGE;
const MIB: usize = 1 << 20;

fn read_memory_bytes(backend: &ShardedBackend<u64>) -> usize {
    backend.timers.stats().bytes()
}

fn schedule_spike(backend: &mut ShardedBackend<u64>) -> Vec<Key> {
    let keys = Vec::from_iter(
        (0..SPIKE_SIZE as u64).map(|n| backend.schedule_at_offset(HOUR + ms(n % 60_000), n)),
    );
    backend.run_event_loop(ms(0), ms(0));
    keys
}

#[test]
fn schedule_with_u64_takes_at_most_32_bytes() {
    let mut backend = ShardedBackend::new();
    schedule_spike(&mut backend);
    let min_bytes = SPIKE_SIZE * 24;
    assert!(
        (min_bytes..=SPIKE_SIZE * 32).contains(&read_memory_bytes(&backend)),
        "{} bytes",
        read_memory_bytes(&backend)
    );
}

#[test]
fn schedule_of_few_timers_takes_little_memory() {
    let mut backend = ShardedBackend::new();
    for n in 0..100 {
        backend.schedule_at_offset(secs(n), n);
    }
    backend.run_event_loop(ms(0), secs(50));
    assert!(read_memory_bytes(&backend) < MIB / 3, "{} bytes", read_memory_bytes(&backend));
}

#[test]
fn cancel_frees_slot_without_shard_poll() {
    let mut backend = ShardedBackend::new();
    backend.schedule_at_offset(HOUR, 0);
    let before = read_memory_bytes(&backend);
    for n in 0..20 * SLOTS_PER_PAGE as u64 {
        let key = backend.schedule_at_offset(HOUR, n);
        assert_eq!(backend.cancel(key), Some(n));
    }
    assert!(
        read_memory_bytes(&backend) < before + 16 * 1024,
        "{} bytes",
        read_memory_bytes(&backend)
    );
}

#[test]
fn reset_takes_no_memory() {
    let mut backend = ShardedBackend::new();
    let keys = Vec::from_iter((0..2000).map(|n| backend.schedule_at_offset(HOUR, n)));
    let mut reset_repeatedly = |rounds| {
        for round in 0..rounds {
            backend.timers.reset_many(&keys, [HOUR, secs(1), 2 * HOUR, ms(9)][round % 4]);
            backend.run_event_loop(ms(0), ms(0));
        }
        read_memory_bytes(&backend)
    };
    assert_eq!(reset_repeatedly(8), reset_repeatedly(200));
}

#[test]
fn page_release_happens_within_five_seconds() {
    let mut backend = ShardedBackend::new();
    let keys = schedule_spike(&mut backend);
    let survivor = keys[SPIKE_SIZE / 2];
    keys.iter().filter(|&&key| key != survivor).for_each(|&key| _ = backend.cancel(key));
    backend.run_event_loop(ms(0), secs(5));
    assert!(read_memory_bytes(&backend) < MIB, "{} bytes", read_memory_bytes(&backend));
    assert_eq!(backend.run_event_loop(secs(5), 2 * HOUR).fired.len(), 1);
}

#[test]
fn page_release_proceeds_while_short_timers_churn() {
    let mut backend = ShardedBackend::new();
    let mut keys = schedule_spike(&mut backend);
    fastrand::Rng::with_seed(1).shuffle(&mut keys);
    keys.iter().for_each(|&key| _ = backend.cancel(key));
    for now in 0..500 {
        backend.poll(ms(10 * now));
        (0..200).for_each(|n| _ = backend.schedule_at_offset(ms(10 * now + 100), n));
    }
    assert!(read_memory_bytes(&backend) < MIB, "{} bytes", read_memory_bytes(&backend));
}

#[test]
fn drop_shard_releases_pages_while_handles_exist() {
    let mut backend = ShardedBackend::new();
    schedule_spike(&mut backend);
    backend.shards.clear();
    assert!(read_memory_bytes(&backend) < MIB / 3, "{} bytes", read_memory_bytes(&backend));
}
