//! Tests of slot states that the public API cannot reach, or reaches only transiently.

use std::sync::Arc;

use super::*;
use crate::shard::ValueCell;
use crate::shard::slab_owner::SlabOwner;
use crate::shard::slot_set::SEGMENT_SLOTS;
use crate::sys::sync::sizes::THREAD_CACHE_DEPTH;
use crate::util::page::slots_of;
use crate::wheel::buckets::Buckets;

type U32Slab = Slab<ValueCell<u32>>;

#[derive(Clone, Copy)]
struct SlabKey {
    slot: Slot,
    generation: Generation,
}

/// A slab with `page_count` pages, and its owner.
fn new_slab(page_count: usize) -> (Arc<[U32Slab]>, SlabOwner<ValueCell<u32>>) {
    let slabs: Arc<[U32Slab]> = Arc::new([Slab::new()]);
    (0..page_count).for_each(|_| slabs[0].grow().unwrap());
    // SAFETY: the slab is new, so it has no other owner.
    (Arc::clone(&slabs), unsafe { SlabOwner::new(slabs, 0) })
}

fn insert(slab: &U32Slab) -> Option<SlabKey> {
    let (slot, state) = slab.insert(1, Tick(1), Tag::NONE).ok()?;
    Some(SlabKey { slot, generation: state.generation() })
}

fn fill(slab: &U32Slab) -> Vec<SlabKey> {
    std::iter::from_fn(|| insert(slab)).collect()
}

fn remove_all(slab: &U32Slab, keys: &[SlabKey]) {
    for key in keys {
        let slot = slab.pages.known_slot(key.slot);
        assert!(slot.load().is_pending(key.generation));
        assert_eq!(slab.try_end(slot, slot.load(), slot.load().ended()), Ok(Some(1)));
    }
}

#[test]
fn try_end_retires_slot_at_last_generation() {
    let (slabs, _owner) = new_slab(1);
    let slab = &slabs[0];
    slab.pages.known_slot(0).modify(|_| SlotState::free(Generation(Generation::LAST.0 - 2)));
    for _ in 0..2 {
        let key = insert(slab).unwrap();
        assert_eq!(key.slot, 0);
        remove_all(slab, &[key]);
    }
    assert_eq!((slab.len(), slab.pages.known_slot(0).load().position()), (0, None));
    assert!(fill(slab).iter().map(|key| key.slot).eq(1..PAGE_SLOTS as Slot));
}

#[test]
fn insert_paused_after_acquiring_slot_blocks_only_that_slot_and_page() {
    let (slabs, owner) = new_slab(2);
    let slab = &slabs[0];
    let acquired_slot = slab.free_slots.take(&slab.pages).unwrap();
    let others = fill(slab);
    assert!(
        others.len() == 2 * PAGE_SLOTS - 1 && others.iter().all(|key| key.slot != acquired_slot)
    );
    remove_all(slab, &others);
    assert_eq!(owner.scan_pages(), [1]);
}

#[test]
fn release_page_keeps_nonempty_page_and_its_free_slots() {
    let (slabs, mut owner) = new_slab(2);
    let (slab, mut keys) = (&slabs[0], fill(&slabs[0]));
    let remaining_key = keys.pop().unwrap();
    remove_all(slab, &keys[PAGE_SLOTS..]);
    assert_eq!(owner.scan_pages(), []);
    owner.release_page(&mut Buckets::new(), 1);
    assert_eq!((slab.capacity(), fill(slab).len()), (2 * PAGE_SLOTS, PAGE_SLOTS - 1));
    remove_all(slab, &[remaining_key]);
}

#[test]
fn release_page_allows_reopening_and_keeps_first_page() {
    let (slabs, mut owner) = new_slab(2);
    let (slab, keys) = (&slabs[0], fill(&slabs[0]));
    remove_all(slab, &keys[PAGE_SLOTS..]);
    assert_eq!(owner.scan_pages(), [1]);
    owner.release_page(&mut Buckets::new(), 1);
    slab.grow().unwrap();
    let reopened = fill(slab);
    assert!(reopened.iter().map(|key| key.slot).eq(slots_of(1)));
    assert!(
        keys[PAGE_SLOTS..].iter().all(|&stale| !slab
            .pages
            .known_slot(stale.slot)
            .load()
            .is_pending(stale.generation))
    );

    remove_all(slab, &[&keys[..PAGE_SLOTS], &reopened].concat());
    assert_eq!(owner.scan_pages(), [0, 1]);
    owner.release_page(&mut Buckets::new(), 0);
    assert_eq!(slab.capacity(), 2 * PAGE_SLOTS);
    drop(owner);
    assert_eq!(slab.capacity(), PAGE_SLOTS);
}

#[test]
fn grow_adds_free_slots_of_each_page_in_later_segments() {
    let pages = 2 * SEGMENT_SLOTS / PAGE_SLOTS + 2;
    assert!(new_slab(pages).1.scan_pages().into_iter().eq(0..pages));
}

#[test]
fn bytes_counts_states_values_and_free_set() {
    let bytes = |pages| new_slab(pages).0[0].bytes();
    assert_eq!(bytes(2) - bytes(1), PAGE_SLOTS * (16 + 4) + PAGE_SLOTS / 8);
}

#[test]
fn grow_adds_bucket_reservation_that_is_released_once() {
    let (slabs, _owner) = new_slab(3);
    let pages = &slabs[0].pages;
    assert_eq!([(); 2].map(|()| pages.release_bucket_reservations()), [true, false]);
    pages.grow().unwrap();
    assert!(pages.release_bucket_reservations());
}

#[test]
fn insert_reuses_thread_cache_then_lowest_slot() {
    let (slabs, _owner) = new_slab(1);
    let (slab, mut keys) = (&slabs[0], fill(&slabs[0]));
    keys.reverse();
    let in_thread_cache = 1 + THREAD_CACHE_DEPTH;
    keys.truncate(in_thread_cache + 2);
    remove_all(slab, &keys);

    let mut expected_slots: Vec<_> = keys.iter().map(|key| key.slot).collect();
    expected_slots[1..in_thread_cache].reverse();
    expected_slots[in_thread_cache..].reverse();
    assert!(fill(slab).iter().map(|key| key.slot).eq(expected_slots));
}

#[test]
fn scan_pages_stops_caching_high_slots_until_next_grow() {
    let (slabs, owner) = new_slab(2);
    let (slab, keys) = (&slabs[0], fill(&slabs[0]));
    let (rest, high) = keys.split_last_chunk::<2>().unwrap();
    remove_all(slab, rest);
    owner.scan_pages();

    remove_all(slab, &high[..1]);
    slab.grow().unwrap();
    remove_all(slab, &high[1..]);
    assert_eq!([(); 2].map(|()| insert(slab).unwrap().slot), [high[1].slot, 0]);
}

#[test]
fn process_notification_registers_free_slot_unless_tick_has_passed() {
    for (polled, is_registered) in [(4, true), (5, false)] {
        let ((slabs, mut owner), mut buckets) = (new_slab(1), Buckets::new());
        let slab = &slabs[0];
        let (slot, state) = slab.insert(7, Tick(5), Tag::NONE).unwrap();
        slab.try_end(slab.pages.known_slot(slot), state, state.ended()).unwrap();
        buckets.poll(Tick(polled));
        owner.process_notification(&mut buckets, slot);
        assert_eq!(!buckets.is_empty(), is_registered);
        assert_eq!(
            slab.insert(8, Tick(9), Tag::NONE).unwrap().1.has(Flag::REGISTERED),
            is_registered
        );
    }
}
