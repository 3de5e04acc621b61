//! What a sleep remembers of its timer, so that most polls and resets need not touch the slab.
//!
//! A timer only holds a waker, to have the task polled again, and a poll that comes early does no
//! harm. So the timer may *lead* the deadline: a later deadline is kept in the sleep alone, until the
//! lead is as long as the time that the timer has left. A busy task then moves its timer twice in
//! each timeout, and is never woken in vain. A silent one is woken once early, and arms again.
//!
//! Only the sleep has the key. It races with the shard and with a stop, and the slot's word decides:
//! if either ends the timer first, it wakes the waker that the timer held.

use std::task::Waker;

use super::link::Link;
use super::waker_id::WakerId;
use crate::error::Reason;
use crate::key::{Key, ShortKey};
use crate::shard::{Tag, TimerState, ValueGuard};
use crate::util::Tick;

/// A sleep's timer, which may have fired since. Each method takes the link on which it was armed.
///
/// The key and the waker are stored in parts, to fit three aligned words. Packed structs would be as
/// small, but each copy of one stalls the processor.
#[derive(Clone, Copy)]
#[repr(C)]
pub(super) struct Armed {
    key_low: u64,
    /// The waker that the timer holds. If it is unknown, every poll and reset goes to the slab.
    waker_data: usize,
    /// The timer fires at most this many ticks before the deadline's.
    lead: u32,
    key_high: u16,
    waker_vtable: u8,
    /// The deadline has come, and the timer only bounds the wait for a worker to poll its sockets.
    pub(super) is_held: bool,
}

impl Armed {
    #[cfg(feature = "tokio")]
    pub(super) const NONE: Self = Self::exact(ShortKey { low: 0, high: 0 }, WakerId::UNKNOWN);

    /// Sees to it that `waker` is woken at `tick`: by the `old` timer, if that is still pending.
    #[inline(always)]
    pub(super) fn new(
        link: &Link,
        old: Option<Self>,
        tick: Tick,
        waker: &Waker,
    ) -> Result<Self, Reason> {
        let mut waker = waker.clone();
        let id = if link.is_simulated { WakerId::UNKNOWN } else { WakerId::of(&waker) };
        if let Some(old) = old {
            match old.renew(link, tick, waker) {
                Ok(()) => return Ok(Self::exact(old.short_key(), id)),
                Err(unused) => waker = unused,
            }
        }
        let scheduled = link.shared.schedule(link.shard.into(), tick, Tag::NONE, waker);
        let key = scheduled.map_err(|refused| refused.reason())?;
        link.count_changed();
        Ok(Self::exact(ShortKey::new(key), id))
    }

    /// A timer that fires at the deadline's own tick.
    #[inline]
    const fn exact(key: ShortKey, waker: WakerId) -> Self {
        Self {
            key_low: key.low,
            waker_data: waker.data,
            lead: 0,
            key_high: key.high,
            waker_vtable: waker.vtable,
            is_held: false,
        }
    }

    #[inline]
    fn short_key(self) -> ShortKey {
        ShortKey { low: self.key_low, high: self.key_high }
    }

    #[inline]
    pub(super) fn key(self, link: &Link) -> Key {
        link.shared.expand_key(self.short_key())
    }

    #[inline]
    pub(super) fn waker(self) -> WakerId {
        WakerId { data: self.waker_data, vtable: self.waker_vtable }
    }

    pub(super) fn held(self) -> Self {
        Self { is_held: true, ..Self::exact(self.short_key(), WakerId::UNKNOWN) }
    }

    /// Whether the timer is known to be pending, given the `tick` of the sleep's deadline.
    #[inline]
    pub(super) fn is_pending(self, link: &Link, tick: Tick) -> bool {
        link.has_yet_to_fire(tick - u64::from(self.lead))
    }

    /// Follows the deadline's move between two ticks. `now` need not be exact.
    #[inline]
    pub(super) fn follow(
        &mut self,
        link: &Link,
        (from, to): (Tick, Tick),
        now: impl FnOnce() -> Tick,
    ) {
        let fires = from - u64::from(self.lead);
        if self.waker_vtable != 0
            && let Ok(lead) = u32::try_from(to.0.wrapping_sub(fires.0))
            && (to == from || u64::from(lead) <= fires.0.saturating_sub(now().0))
        {
            self.lead = lead;
        } else {
            self.move_in_slab(link, to);
        }
    }

    #[inline]
    pub(super) fn cancel(self, link: &Link) {
        link.shared.cancel(self.key(link));
        link.count_changed();
    }

    #[inline(never)]
    fn move_in_slab(&mut self, link: &Link, tick: Tick) {
        // A tick that has been polled is made due at once: a manual clock need never reach the next.
        let change = |state: TimerState, min_tick| {
            if tick < min_tick { Some(state.evicted()) } else { state.reset_to(tick, min_tick) }
        };
        (self.lead, self.is_held) = (0, false);
        // If this is too late, the task is being woken, and its poll must arm a new timer.
        if !link.shared.update(self.key(link), change) {
            *self = Self::exact(self.short_key(), WakerId::UNKNOWN);
        }
    }

    /// Gives the timer another tick and waker. Returns the waker if the timer has ended.
    #[inline(never)]
    fn renew(self, link: &Link, tick: Tick, waker: Waker) -> Result<(), Waker> {
        let Some(mut held) = ValueGuard::borrow(&link.shared, self.key(link)) else {
            return Err(waker);
        };
        // Dropping a waker is user code, which must wait until the checkout is over.
        let _previous = std::mem::replace(&mut *held, waker);
        held.restore_value(|state, min_tick| state.reset_to(tick, min_tick)).map_or(Ok(()), Err)
    }
}
