//! How much work one pass of the sweep does, counted in the slots that it looks at.

use std::ops::Range;

use fastrand::Rng;

use super::*;
use crate::util::page::PAGE_SLOTS;

const CROWD: Slot = 1_000_000;
/// The slot of a timer that re-arms itself, beside the crowd's.
const REPEATER: Slot = CROWD;
const NEVER: u64 = Tick::NEVER.0;
const PERIOD: u64 = 5;
/// A hundredth of the crowd.
const LONGEST_PASS: usize = 10_000;

struct Counting {
    ticks: Vec<u64>,
    positions: Vec<Option<Position>>,
    inspected: usize,
}

impl Slots for Counting {
    fn inspect(&mut self, slot: Slot) -> Option<Tick> {
        self.inspected += 1;
        Some(Tick(self.ticks[slot as usize]))
    }

    fn position(&self, slot: Slot) -> Option<Position> {
        self.positions[slot as usize]
    }

    fn set_position(&mut self, slot: Slot, position: Option<Position>) {
        self.positions[slot as usize] = position;
    }

    fn prefetch_for_register(&self, _: Slot) {}

    fn prefetch_for_fire(&self, _: Slot) {}
}

struct Owner {
    buckets: Buckets,
    slots: Counting,
    fired: Slot,
    /// The most slots that a pass looked at without delivering them.
    longest_pass: usize,
}

impl Owner {
    fn with_crowd(due: Range<u64>) -> Self {
        let len = CROWD as usize + 1;
        let slots = Counting { ticks: vec![0; len], positions: vec![None; len], inspected: 0 };
        let mut owner = Self { buckets: Buckets::new(), slots, fired: 0, longest_pass: 0 };
        let mut rng = Rng::with_seed(1);
        (0..CROWD).for_each(|slot| owner.arm(slot, rng.u64(due.clone())));
        owner
    }

    fn arm(&mut self, slot: Slot, tick: u64) {
        self.slots.ticks[slot as usize] = tick;
        self.buckets.register(&mut self.slots, slot, Tick(tick));
    }

    /// Moves the whole crowd to later, which the buckets are not told.
    fn postpone_crowd(&mut self, by: u64) {
        self.slots.ticks[..CROWD as usize].iter_mut().for_each(|tick| *tick += by);
    }

    /// Polls only when asked to. Every timer must fire on its very tick.
    fn run_until(&mut self, end: u64) {
        while let now = self.buckets.next_wake().0
            && now <= end
        {
            assert!(now > self.buckets.polled().0, "the last pass left work for tick {now}");
            self.buckets.poll(Tick(now));
            let (before, mut delivered) = (self.slots.inspected, 0);
            while let Some(slot) = self.buckets.pop_due(&mut self.slots) {
                assert_eq!(self.slots.ticks[slot as usize], now);
                delivered += 1;
                match slot {
                    REPEATER => self.arm(REPEATER, now + PERIOD),
                    _ => self.fired += 1,
                }
            }
            self.longest_pass = self.longest_pass.max(self.slots.inspected - before - delivered);
        }
    }

    #[track_caller]
    fn assert_no_long_pass(&self) {
        assert_eq!(self.fired, CROWD);
        assert!(self.longest_pass <= LONGEST_PASS, "a pass moved {} slots", self.longest_pass);
    }
}

#[test]
fn a_million_timers_due_together_cascade_in_small_passes() {
    let mut owner = Owner::with_crowd(30_000..30_500);
    owner.arm(REPEATER, PERIOD);
    owner.run_until(31_000);
    owner.assert_no_long_pass();
}

#[test]
fn a_million_timers_that_were_all_reset_are_moved_in_small_passes() {
    let mut owner = Owner::with_crowd(30_000..30_500);
    owner.arm(REPEATER, PERIOD);
    owner.run_until(20_000);
    owner.postpone_crowd(20_000);
    owner.run_until(51_000);
    owner.assert_no_long_pass();
}

/// The worst place is the very start of a bucket, where every level below comes due at once.
#[test]
fn a_crowd_comes_down_every_level_in_small_passes_with_no_other_wake_ups() {
    for level in [1, 2, 4] {
        let start = 3 * width(level);
        let mut owner = Owner::with_crowd(start..start + 200);
        owner.run_until(NEVER - 1);
        owner.assert_no_long_pass();
        let looks = owner.slots.inspected / CROWD as usize;
        assert!(looks <= level + 1, "{looks} looks at each slot from level {level}");
    }
}

#[test]
fn a_crowd_starts_down_before_a_lone_timer_in_the_bucket_ahead_is_due() {
    let start = 100 * width(1);
    let mut owner = Owner::with_crowd(start..start + 200);
    owner.arm(REPEATER, start - 1);
    owner.run_until(start + 200);
    owner.assert_no_long_pass();
}

#[test]
fn a_small_crowd_waits_until_it_must_start_down() {
    let mut owner = Owner::with_crowd(NEVER..NEVER + 1);
    let start = 100 * width(1);
    (0..10 * CASCADE_BATCH_SIZE).for_each(|slot| owner.arm(slot, start));
    assert_eq!(owner.buckets.next_wake().0, start - 1 - 10);
}

#[test]
fn the_first_occupied_bucket_is_found_from_anywhere_in_its_level() {
    let mut rng = Rng::with_seed(1);
    for _ in 0..2000 {
        let mut occupancy = Occupancy::new();
        let mut pick = || BucketId::at(1, Tick(rng.u64(..1 << 20)));
        let (from, held) = (pick(), [pick(), pick(), pick()]);
        held.iter().for_each(|&id| occupancy.insert(id));
        let nearest = held.iter().min_by_key(|&&id| id.0.wrapping_sub(from.0) % BUCKETS_PER_LEVEL);
        assert_eq!(occupancy.first(from).map(|id| id.0), nearest.map(|id| id.0));
    }
}

#[test]
fn a_pool_counts_four_bytes_an_entry_and_keeps_five_pages_when_emptied() {
    const PAGE_BYTES: usize = PAGE_SLOTS * 4;
    let (mut pool, mut list) = (Pool::new(), List::default());
    let links = 10 * PAGE_SLOTS / CHUNK as usize * 8;
    for _round in 0..2 {
        (0..10 * PAGE_SLOTS as Slot).for_each(|slot| _ = pool.push(&mut list, BucketId(0), slot));
        assert_eq!(pool.bytes(), 10 * PAGE_BYTES + links);
        (0..list.len()).rev().for_each(|slot| assert_eq!(pool.pop(&mut list), slot));
        assert_eq!(pool.bytes(), 5 * PAGE_BYTES + links);
    }
}

#[test]
fn registering_what_was_reserved_allocates_nothing() {
    const SLOTS: Slot = 100_000;
    let mut owner = Owner::with_crowd(NEVER..NEVER + 1);
    assert!(owner.buckets.try_reserve(SLOTS as usize));
    assert_eq!(owner.buckets.bytes(), 0);
    let mut rng = Rng::with_seed(1);
    let register_all = || {
        (0..SLOTS).for_each(|slot| owner.arm(slot, 1 + (rng.u64(..NEVER / 2) >> rng.u32(..40))));
    };
    assert_eq!(allocation_counter::measure(register_all).count_total, 0);
}

#[test]
fn an_idle_page_that_is_used_again_is_not_released() {
    let (mut pool, mut lists) = (Pool::new(), [List::default(); 8]);
    // The list holds the first of these itself.
    let slots = 0..=PAGE_SLOTS as Slot;
    let fill = |pool: &mut Pool, list: &mut _| {
        slots.clone().for_each(|n| _ = pool.push(list, BucketId(0), n))
    };
    let empty = |pool: &mut Pool, list: &mut _| {
        slots.clone().rev().for_each(|n| assert_eq!(pool.pop(list), n))
    };
    lists.iter_mut().for_each(|list| fill(&mut pool, list));
    empty(&mut pool, &mut lists[7]);
    fill(&mut pool, &mut lists[7]);
    empty(&mut pool, &mut lists[6]);
    empty(&mut pool, &mut lists[7]);
}
