//! One timeout for each of a set of tokens, on a wheel of their own.
//!
//! Activity is logged, and applied to the timers in batches, so that their cache misses overlap.
//! During an *iteration* of the event loop, from one poll to the next, the log is kept. At the end
//! of the iteration it is applied again with the iteration's end time, since the loop may have
//! stalled between reading the clock and reading a socket.

use std::time::Duration;

use mio::Token;

use super::token_map::{TokenMap, count_step};
use crate::key::Slot;
use crate::stall::DeferredQueue;
use crate::util::{Nanos, Tick, TickScale};
use crate::wheel::buckets::{DeferredTimer, MAX_DEFERRALS_PER_POLL};
use crate::wheel::raw::RawWheel;

const BATCH_SIZE: usize = 256;
/// The log keeps this capacity between iterations.
const RETAINED_LOG_CAPACITY: usize = 16 * BATCH_SIZE;

struct TokenTimer {
    token: Token,
    limit: Nanos,
}

/// A timeout that is due.
#[derive(Clone, Copy)]
pub(super) struct DueToken {
    pub(super) token: Token,
    pub(super) tick: Tick,
    pub(super) is_evicted: bool,
}

pub(super) struct TokenTimeouts {
    wheel: RawWheel<TokenTimer>,
    tokens: TokenMap,
    deferred: DeferredQueue,
    /// The slot and the time of each reported activity.
    log: Vec<(Slot, Nanos)>,
    /// The number of entries of `log` that have been applied to the timers.
    applied_count: usize,
    iteration_start: Option<Nanos>,
}

impl TokenTimeouts {
    pub(super) fn new(scale: TickScale) -> Self {
        let (wheel, tokens) = (RawWheel::new(scale), TokenMap::new());
        Self {
            wheel,
            tokens,
            deferred: DeferredQueue::default(),
            log: Vec::new(),
            applied_count: 0,
            iteration_start: None,
        }
    }

    pub(super) fn len(&self) -> usize {
        self.wheel.len()
    }

    pub(super) fn contains(&self, token: Token) -> bool {
        self.tokens.get(token).is_some()
    }

    /// Gives `token` a timeout of `limit` from `now`, replacing any that it had.
    pub(super) fn start(&mut self, token: Token, limit: Nanos, now: Nanos) -> Slot {
        self.apply_log();
        let now = now.max(self.iteration_start.unwrap_or_default());
        let tick = self.wheel.clamp_to_unpolled(self.wheel.scale.round_up(now + limit));
        let slot = match self.tokens.get(token) {
            Some(slot) => {
                self.wheel[slot].value_mut().limit = limit;
                self.wheel.reset(slot, tick);
                slot
            }
            None => {
                let (slot, _) = self.wheel.insert(tick, TokenTimer { token, limit });
                self.tokens.insert(token, slot);
                slot
            }
        };
        if self.iteration_start.is_some() {
            self.log.push((slot, now));
        }
        slot
    }

    /// Restarts `token`'s timeout at `now`, if that makes it later. Returns `false` if it has none.
    #[inline]
    pub(super) fn touch(&mut self, token: Token, now: Nanos) -> bool {
        let Some(slot) = self.tokens.get(token) else { return false };
        self.wheel.prefetch(slot);
        self.log.push((slot, now));
        if self.log.len() - self.applied_count >= BATCH_SIZE {
            self.apply_log();
        }
        true
    }

    /// Restarts at `now` the timeout of a token that has one, so that it is not due before the next tick.
    pub(super) fn restart(&mut self, token: Token, now: Nanos) {
        if let Some(slot) = self.tokens.get(token) {
            self.start(token, self.wheel[slot].value().limit, now);
        }
    }

    /// Makes `token` the next to be due, whether or not it had a timeout.
    pub(super) fn expire(&mut self, token: Token) {
        let slot = self.start(token, Nanos::ZERO, Nanos::ZERO);
        self.wheel.expire(slot);
    }

    pub(super) fn is_evicted(&self, token: Token) -> bool {
        self.tokens.get(token).is_some_and(|slot| self.wheel[slot].is_expired())
    }

    /// Returns `false` if `token` had no timeout.
    #[inline]
    pub(super) fn remove(&mut self, token: Token) -> bool {
        if self.len() == 0 {
            return false;
        }
        let Some(slot) = self.tokens.remove(token) else { return false };
        self.apply_log();
        self.wheel.remove(slot);
        true
    }

    pub(super) fn due_tick(&self, token: Token) -> Option<Tick> {
        let slot = self.tokens.get(token)?;
        let (entry, began) = (&self.wheel[slot], self.iteration_start.unwrap_or_default());
        let logged = self.log[self.applied_count..].iter().filter(|&&(logged, _)| logged == slot);
        let ends = logged.map(|&(_, now)| now.max(began) + entry.value().limit);
        Some(ends.map(|end| self.wheel.scale.round_up(end)).fold(entry.tick(), Tick::max))
    }

    /// The earliest timeout that is due at `now`, other than those for which
    /// `must_defer(tick, limit)` is `true`. The timeout stays due until it is removed or restarted.
    pub(super) fn find_first_due(
        &mut self,
        now: Nanos,
        mut must_defer: impl FnMut(Tick, Nanos) -> bool,
    ) -> Option<DueToken> {
        self.apply_log();
        let slot = self
            .find_first_released(&mut must_defer)
            .or_else(|| self.find_first_in_wheel(now, &mut must_defer))?;
        let entry = &self.wheel[slot];
        Some(DueToken {
            token: entry.value().token,
            tick: entry.tick(),
            is_evicted: entry.is_expired(),
        })
    }

    #[inline]
    fn find_first_released(
        &mut self,
        mut must_defer: impl FnMut(Tick, Nanos) -> bool,
    ) -> Option<Slot> {
        if self.deferred.is_empty() {
            return None;
        }
        self.deferred.release(self.len(), &mut must_defer);
        for _ in 0..MAX_DEFERRALS_PER_POLL {
            let DeferredTimer { tick, slot } = self.deferred.peek_released()?;
            if let Some(entry) = self.wheel.entry(slot).filter(|entry| entry.is_armed()) {
                if entry.tick() == tick && !must_defer(tick, entry.value().limit) {
                    return Some(slot);
                }
                // A touch changes the tick without putting the slot back in a bucket.
                self.wheel.reset(slot, entry.tick());
            }
            self.deferred.pop_released();
        }
        None
    }

    fn find_first_in_wheel(
        &mut self,
        now: Nanos,
        mut must_defer: impl FnMut(Tick, Nanos) -> bool,
    ) -> Option<Slot> {
        for _ in 0..MAX_DEFERRALS_PER_POLL {
            let slot = self.wheel.pop_due(now)?;
            let (tick, limit) = (self.wheel[slot].tick(), self.wheel[slot].value().limit);
            if !must_defer(tick, limit) {
                self.wheel.reset(slot, tick);
                return Some(slot);
            }
            self.deferred.push(DeferredTimer { tick, slot }, limit);
        }
        None
    }

    pub(super) fn next_timeout(&mut self, now: Nanos) -> Option<Duration> {
        self.apply_log();
        if self.deferred.is_empty() { self.wheel.next_timeout(now) } else { Some(Duration::ZERO) }
    }

    /// Until the iteration ends, no activity counts as earlier than `now`.
    pub(super) fn begin_iteration(&mut self, now: Nanos) {
        self.end_iteration(now);
        self.iteration_start = Some(now);
    }

    /// Counts the activity of the iteration, if one has begun, as happening at `now` too.
    pub(super) fn end_iteration(&mut self, now: Nanos) {
        self.apply_log();
        self.log.iter_mut().for_each(|(_, active)| *active = now);
        (self.iteration_start, self.applied_count) = (None, 0);
        self.apply_log();
        self.log.shrink_to(RETAINED_LOG_CAPACITY);
    }

    #[inline]
    fn apply_log(&mut self) {
        if self.applied_count < self.log.len() {
            self.apply_new_activity();
        }
    }

    fn apply_new_activity(&mut self) {
        let (scale, began) = (self.wheel.scale, self.iteration_start.unwrap_or_default());
        for &(slot, now) in &self.log[self.applied_count..] {
            count_step();
            if let Some(entry) = self.wheel.entry_mut(slot).filter(|entry| entry.is_armed()) {
                entry.postpone(scale.round_up(now.max(began) + entry.value().limit));
            }
        }
        if self.iteration_start.is_none() {
            self.log.clear();
        } else if self.log.len() > RETAINED_LOG_CAPACITY + 2 * self.len() {
            // An iteration may never end, so the log is compacted. `end_iteration` needs each slot once.
            self.log.sort_unstable_by_key(|&(slot, _)| slot);
            self.log.dedup_by_key(|&mut (slot, _)| slot);
            self.log
                .retain(|&(slot, _)| self.wheel.entry(slot).is_some_and(|entry| entry.is_armed()));
        }
        self.applied_count = self.log.len();
    }
}
