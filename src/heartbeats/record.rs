//! What a watch stores: a [`Status`] in its timer's tag, and a [`Record`] in its slot.
//!
//! A beat under the engine's default policy reads only the tag. A beat on a watch that has its own
//! policy reads the record first, and then makes its CAS. A change of policy borrows the record to
//! write it, and increments the status's `version`. So the CAS fails if the beat may have read an
//! old policy, unless its thread was paused through a multiple of 512 changes that end on the same
//! tick.

use std::sync::atomic::Ordering::Relaxed;

use crate::policy::Timeouts;
use crate::shard::{AtomicStorage, Tag};
use crate::sys::sync::{AtomicU64, zeroable};
use crate::util::Nanos;

/// The contents of a watch's tag.
#[derive(Clone, Copy, Default)]
pub(super) struct Status {
    /// Whether a ping has been delivered since the last beat, so that the next event is the death.
    pub(super) is_pinged: bool,
    /// Whether the watch follows the timeouts in its record, and not the default policy.
    pub(super) has_own_policy: bool,
    /// The number of policy changes, modulo 512.
    pub(super) version: u16,
}

impl Status {
    #[inline]
    pub(super) fn from_tag(Tag(bits): Tag) -> Self {
        Self { is_pinged: bits & 1 != 0, has_own_policy: bits & 2 != 0, version: bits >> 2 }
    }

    #[inline]
    pub(super) fn to_tag(self) -> Tag {
        let flags = u16::from(self.is_pinged) | u16::from(self.has_own_policy) << 1;
        Tag((flags | self.version << 2) & Tag::MAX.0)
    }
}

zeroable! {
    /// A watch's id and policy. The two timeouts are packed into one atomic, which saves 8 bytes and
    /// keeps a reader from seeing half of a policy.
    pub(crate) struct Record {
        id: AtomicU64,
        timeouts: AtomicU64,
    }
}

// Relaxed throughout. The writer's CAS on the slot's state publishes `id` and `timeouts`. The
// reader's later CAS on that state proves that the values it loaded belong to the same watch.
impl AtomicStorage for Record {
    type Value = (u64, Timeouts);

    #[inline]
    fn store(&self, (id, timeouts): Self::Value) {
        self.id.store(id, Relaxed);
        self.timeouts
            .store(pack(timeouts.idle_timeout) << 32 | pack(timeouts.response_timeout), Relaxed);
    }

    #[inline]
    fn load(&self) -> Self::Value {
        let packed = self.timeouts.load(Relaxed);
        let timeouts = Timeouts {
            idle_timeout: unpack((packed >> 32) as u32),
            response_timeout: unpack(packed as u32),
        };
        (self.id.load(Relaxed), timeouts)
    }
}

const UNITS: [u64; 4] = [1, 1_000, 1_000_000, 1_000_000_000];

/// Packs a time as a 30-bit count of the finest unit that fits, rounding up. A time over 34 years
/// is stored as "never".
#[inline]
fn pack(Nanos(time): Nanos) -> u64 {
    let counts = UNITS.into_iter().map(|unit| time.div_ceil(unit));
    let fitting = counts.zip(0..).find(|&(count, _)| count < 1 << 30);
    fitting.map_or(u32::MAX.into(), |(count, unit)| count << 2 | unit)
}

#[inline]
fn unpack(packed: u32) -> Nanos {
    match packed {
        u32::MAX => Nanos::MAX,
        _ => Nanos(u64::from(packed >> 2) * UNITS[packed as usize % UNITS.len()]),
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    fn round_trip(time: Duration) -> Nanos {
        unpack(pack(time.into()) as u32)
    }

    #[test]
    fn pack_is_exact_for_round_times() {
        let times =
            [Duration::ZERO, Duration::from_nanos(999_999_999), Duration::from_micros(90_000_001)];
        let longer =
            [Duration::from_millis(98_302_500), Duration::from_secs(1_000_000_001), Duration::MAX];
        for time in times.into_iter().chain(longer) {
            assert_eq!(round_trip(time), time.into());
        }
    }

    #[test]
    fn pack_rounds_other_times_up_by_under_a_millionth() {
        for time in (30..59).map(|bits| (1 << bits) + 1) {
            let excess = round_trip(Duration::from_nanos(time)).0 - time;
            assert!(excess <= time / 1_000_000, "{time} gained {excess}");
        }
    }
}
