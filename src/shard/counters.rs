//! One shard's live statistics.
//!
//! Only the shard's owner writes a [`Gauge`], so it needs no read-modify-write. Any thread may
//! increment the plain atomics, but only on error paths. A reader sees values that are each recent,
//! but not all from one moment.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use crossbeam_utils::CachePadded;

use super::lateness::{BIN_COUNT, Lateness, bin_of};
use super::stats::ShardStats;
use crate::key::ShardId;
use crate::sys::sync::{stripe_count, thread_index};
use crate::util::Nanos;

/// A number that only the shard's owner writes.
#[derive(Default)]
pub(crate) struct Gauge(AtomicU64);

impl Gauge {
    #[inline]
    pub(crate) fn get(&self) -> u64 {
        self.0.load(Relaxed)
    }

    #[inline]
    pub(crate) fn set(&self, value: u64) {
        self.0.store(value, Relaxed);
    }

    #[inline]
    pub(crate) fn add(&self, amount: u64) {
        self.set(self.get().saturating_add(amount));
    }
}

/// [`ShardStats`] documents the fields of the same names.
#[derive(Default)]
#[repr(align(128))]
pub(crate) struct Counters {
    /// The last sweep cursor that the owner published. It has delivered the timers of earlier
    /// ticks.
    pub(super) cursor: Gauge,
    lateness_bins: Box<[Gauge]>,
    /// The whole seconds of the total lateness. A total in nanoseconds alone would overflow after a
    /// million timers were each five hours late.
    lateness_secs: Gauge,
    lateness_nanos: Gauge,
    max_lateness: Gauge,
    pub(crate) pings: Gauge,
    pub(crate) deaths: Gauge,
    pub(crate) stalls: Gauge,
    pub(crate) held_nanos: Gauge,
    pub(crate) deferred: Gauge,
    pub(crate) deferred_bytes: Gauge,
    pub(super) wakeups: Gauge,
    pub(super) bucket_bytes: Gauge,
    /// The id of the CPU core that the owner is pinned to, plus one. Zero if it is not pinned.
    pub(super) pinned_core: Gauge,
    /// Striped, since a full engine may refuse timers on every thread at once.
    refusals: Box<[CachePadded<AtomicU64>]>,
    panics: AtomicU64,
    dropped_jobs: AtomicU64,
}

impl Counters {
    pub(super) fn new() -> Self {
        Self {
            lateness_bins: (0..BIN_COUNT).map(|_| Gauge::default()).collect(),
            refusals: (0..stripe_count()).map(|_| CachePadded::default()).collect(),
            ..Self::default()
        }
    }

    /// Only the shard's owner calls this.
    #[inline]
    pub(crate) fn count_delivery(&self, lateness: Nanos) {
        self.lateness_bins[bin_of(lateness)].add(1);
        self.lateness_secs.add(Duration::from(lateness).as_secs());
        self.lateness_nanos.add(Duration::from(lateness).subsec_nanos().into());
        self.max_lateness.set(self.max_lateness.get().max(lateness.0));
    }

    pub(super) fn count_refusal(&self) {
        self.refusals[thread_index(self.refusals.len())].fetch_add(1, Relaxed);
    }

    pub(crate) fn count_panic(&self) {
        self.panics.fetch_add(1, Relaxed);
    }

    pub(crate) fn count_dropped_job(&self) {
        self.dropped_jobs.fetch_add(1, Relaxed);
    }

    /// The caller adds the statistics of the slab and the notification queue.
    pub(super) fn snapshot(&self, shard: ShardId) -> ShardStats {
        let to_duration = |gauge: &Gauge| Duration::from_nanos(gauge.get());
        let lateness = Lateness {
            bins: self.lateness_bins.iter().map(Gauge::get).collect(),
            sum: Duration::from_secs(self.lateness_secs.get())
                .saturating_add(to_duration(&self.lateness_nanos)),
            max: to_duration(&self.max_lateness),
        };
        let own_bytes =
            size_of::<Self>() + size_of_val(&*self.lateness_bins) + size_of_val(&*self.refusals);
        ShardStats {
            shard,
            pending: 0,
            overdue: Duration::ZERO,
            fired: lateness.count(),
            pings: self.pings.get(),
            deaths: self.deaths.get(),
            lateness,
            refusals: self.refusals.iter().map(|stripe| stripe.load(Relaxed)).sum(),
            stalls: self.stalls.get(),
            held: to_duration(&self.held_nanos),
            deferred: self.deferred.get() as usize,
            dropped_jobs: self.dropped_jobs.load(Relaxed),
            ring_overflows: 0,
            panics: self.panics.load(Relaxed),
            wakeups: self.wakeups.get(),
            bytes: (self.bucket_bytes.get() + self.deferred_bytes.get()) as usize + own_bytes,
            pinned_core: (self.pinned_core.get() as usize).checked_sub(1),
        }
    }
}
