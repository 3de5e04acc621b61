//! A shard that always has something due.

use crate::support::{HOUR, SLOTS_PER_PAGE, ShardedBackend, TimerBackend, ms, secs};

#[test]
fn expire_is_delivered_ahead_of_mass_expiry() {
    let mut backend = ShardedBackend::<&str>::new();
    (0..50_000).for_each(|n| _ = backend.schedule_at_offset(ms(10 + n % 100), "due"));
    let victim = backend.schedule_at_offset(HOUR, "evicted");
    let now = backend.at(secs(1));
    assert_eq!(backend.pop_from(0, now).unwrap().value, "due");

    assert!(backend.timers.expire(victim));
    assert_eq!(backend.pop_from(0, now).unwrap().value, "evicted");
    assert_eq!(backend.poll(secs(1)), ["due"; 49_999]);
}

#[test]
fn memory_is_released_under_sustained_overload() {
    let mut backend = ShardedBackend::<u64>::new();
    backend.schedule_at_offset(ms(1), 0);
    let before = backend.timers.stats().bytes();
    let keys =
        Vec::from_iter((0..40 * SLOTS_PER_PAGE).map(|_| backend.schedule_at_offset(HOUR, 0)));
    backend.next_timeout(backend.start());
    keys.into_iter().for_each(|key| _ = backend.cancel(key));

    // Each delivery takes 110 ms, and schedules a timer that is due before the next poll.
    for now in (110..5000).step_by(110) {
        assert!(backend.pop_from(0, backend.at(ms(now))).is_some());
        backend.schedule_at_offset(ms(now + 100), 0);
    }
    let left = backend.timers.stats().bytes();
    assert!(left < before + (512 << 10), "{left} bytes in use, against {before} before the spike");
}
