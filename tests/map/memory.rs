//! Memory use is proportional to the number of entries.

use allocation_counter::measure;

use crate::Fixture;
use crate::support::process::{resident_bytes, run_in_child_process};
use crate::support::{HOUR, ms};

const MILLION: u64 = 1_000_000;

/// Returns the bytes that `work` allocates and does not free.
fn measure_retained_bytes(work: impl FnOnce()) -> i64 {
    measure(work).bytes_current
}

/// Inserts `entry_count` entries, replaces `churn_count` of them with new keys, and removes them all.
/// Checks resident memory after each phase.
fn check_spike(entry_count: u64, churn_count: u64) {
    let mut fixture = Fixture::new();
    let baseline = resident_bytes();
    let read_growth = || resident_bytes().saturating_sub(baseline) as u64;
    (0..entry_count).for_each(|key| assert_eq!(fixture.map.insert(key, HOUR, key), Ok(None)));
    fixture.advance_and_pop(ms(1));
    let spike_bytes = read_growth();
    assert!(spike_bytes <= 128 * entry_count, "{spike_bytes} bytes for {entry_count} entries");

    for key in 0..churn_count {
        assert_eq!(fixture.map.remove(&key), Some(key));
        assert_eq!(fixture.map.insert(entry_count + key, HOUR, entry_count + key), Ok(None));
        if key % 1000 == 0 {
            fixture.advance_and_pop(ms(1));
        }
    }
    let churned_bytes = read_growth();
    assert!(churned_bytes <= 128 * entry_count, "{churned_bytes} bytes after churn");

    for key in churn_count..churn_count + entry_count {
        assert_eq!(fixture.map.remove(&key), Some(key));
    }
    (0..50).for_each(|_| _ = fixture.advance_and_pop(ms(100)));
    let final_bytes = read_growth();
    eprintln!(
        "{entry_count} entries: {spike_bytes} bytes, {churned_bytes} after churn, {final_bytes} after removal"
    );
    // Elsewhere, the global allocator decides whether memory returns to the OS.
    if cfg!(all(unix, not(shardwheel_portable))) {
        assert!(
            final_bytes < spike_bytes * 15 / 100,
            "{final_bytes} of {spike_bytes} bytes remain"
        );
    }
}

#[test]
#[cfg_attr(shardwheel_portable, ignore = "it would measure a sanitizer's allocator")]
fn spike_takes_at_most_128_bytes_an_entry_and_is_released() {
    run_in_child_process(|| check_spike(MILLION, 0));
}

/// At 920,000 entries, about half of the stripes have just doubled.
#[test]
#[cfg_attr(shardwheel_portable, ignore = "it would measure a sanitizer's allocator")]
fn spike_at_a_resize_threshold_stays_within_128_bytes_an_entry_under_churn() {
    run_in_child_process(|| check_spike(920_000, MILLION));
}

#[test]
#[ignore = "needs about 1 GB"]
fn spike_of_ten_million_entries_is_released() {
    run_in_child_process(|| check_spike(10 * MILLION, 0));
}

#[test]
#[cfg(all(unix, not(shardwheel_portable)))]
fn expiry_releases_memory_around_the_survivors_of_a_spike() {
    run_in_child_process(|| {
        let (mut fixture, baseline) = (Fixture::new(), resident_bytes());
        for key in 0..MILLION {
            fixture.map.insert(key, if key % 1000 == 0 { HOUR } else { ms(100) }, key).unwrap();
        }
        let spike_bytes = resident_bytes() - baseline;
        fixture.clock.advance(ms(100));
        while fixture.shards[0].pop_expired(fixture.map.now()).is_some() {}
        (0..50).for_each(|_| _ = fixture.advance_and_pop(ms(100)));
        assert_eq!(fixture.map.len(), 1000);
        // A survivor keeps its timer's page resident, so only the table's share is released.
        let table_bytes = spike_bytes - fixture.map.stats().bytes();
        let released_bytes = baseline + spike_bytes - resident_bytes();
        assert!(released_bytes > table_bytes * 3 / 4, "{released_bytes} of {table_bytes} bytes");
    });
}

#[test]
fn insert_and_expiry_churn_does_not_grow_memory() {
    let mut fixture = Fixture::new();
    let mut churn = |keys: std::ops::Range<u64>| {
        for key in keys {
            fixture.map.insert(key, ms(50), key).unwrap();
            if key % 100 == 0 {
                fixture.advance_and_pop(ms(1));
            }
        }
    };
    let settled = measure_retained_bytes(|| churn(0..50_000));
    let growth = measure_retained_bytes(|| churn(50_000..300_000));
    assert!(growth < settled / 4, "grew by {growth} bytes from {settled}");
}

#[test]
fn touch_get_and_replace_do_not_allocate() {
    let Fixture { map, shards: _shards, .. } = Fixture::new();
    map.insert(1, HOUR, 1).unwrap();
    let calls = measure(|| {
        assert!(map.touch(&1) && map.touch_many(&[1, 2]) == 1 && map.set_timeout(&1, HOUR));
        assert_eq!((map.insert(1, HOUR, 2), map.get(&1)), (Ok(Some(1)), Some(2)));
    });
    assert_eq!(calls.count_total, 0);
}
