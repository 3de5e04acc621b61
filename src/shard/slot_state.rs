//! A slot's whole state, packed into 128 bits so that one CAS changes all of it.
//!
//! ```text
//! tick: 44 | tag: 11 | DETACHED | BORROWED | REGISTERED | ARMED | position: 28 | generation: 41
//! ```
//!
//! The parent module has the state diagram. Layers see only the [`TimerState`] of a [`SlotState`].

use crate::key::Generation;
use crate::util::Tick;
use crate::wheel::buckets::Position;

const GENERATION_MASK: u128 = (1 << Generation::BITS) - 1;
const POSITION_BITS: u32 = 28;
const POSITION_MASK: u128 = ((1 << POSITION_BITS) - 1) << Generation::BITS;
const FLAG_SHIFT: u32 = Generation::BITS + POSITION_BITS;
const TAG_SHIFT: u32 = FLAG_SHIFT + 4;
const TAG_MASK: u128 = (Tag::MAX.0 as u128) << TAG_SHIFT;
const TICK_SHIFT: u32 = u128::BITS - Tick::BITS;
const TICK_MASK: u128 = u128::MAX << TICK_SHIFT;

const _: () = assert!(TAG_MASK + (1 << TAG_SHIFT) == 1 << TICK_SHIFT, "the fields fill 128 bits");

/// Eleven bits of a timer's state whose meaning its layer chooses.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Tag(pub(crate) u16);

impl Tag {
    pub(crate) const NONE: Self = Self(0);
    pub(crate) const MAX: Self = Self((1 << 11) - 1);
}

/// The part of a pending timer's state that a layer can see. It may change `tick` and `tag`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct TimerState {
    /// Zero if the timer is evicted, and otherwise at least one.
    pub(crate) tick: Tick,
    pub(crate) tag: Tag,
    /// Whether a [`ValueGuard`](super::ValueGuard) holds the value. The timer cannot fire meanwhile.
    pub(crate) is_borrowed: bool,
}

impl TimerState {
    /// Whether `expire` was called on the timer, which puts it ahead of all other due timers.
    #[inline]
    pub(crate) fn is_evicted(self) -> bool {
        self.tick == Tick::ZERO
    }

    pub(crate) fn with_tick(self, tick: Tick) -> Self {
        Self { tick, ..self }
    }

    pub(crate) fn with_tag(self, tag: Tag) -> Self {
        Self { tag, ..self }
    }

    pub(crate) fn evicted(self) -> Self {
        Self { tick: Tick::ZERO, ..self }
    }

    /// The state after a reset to `tick`, or to `min_tick` if that is later. `None` if evicted.
    #[inline]
    pub(crate) fn reset_to(self, tick: Tick, min_tick: Tick) -> Option<Self> {
        if self.is_evicted() { None } else { Some(self.with_tick(tick.max(min_tick))) }
    }
}

/// One bit of a [`SlotState`].
#[derive(Clone, Copy)]
pub(super) struct Flag(u128);

impl Flag {
    /// The slot holds a pending timer.
    pub(super) const ARMED: Self = Self(1 << FLAG_SHIFT);
    /// The owner will read this state by its tick. The flag stays set after the timer ends, so the
    /// slot's next timer needs no notification unless it is due earlier.
    pub(super) const REGISTERED: Self = Self(2 << FLAG_SHIFT);
    /// A thread has taken the value out. It will restore the value, or else free the slot.
    pub(super) const BORROWED: Self = Self(4 << FLAG_SHIFT);
    /// The borrow may last for any time, so a shutdown does not wait for it.
    pub(super) const DETACHED: Self = Self(8 << FLAG_SHIFT);
}

/// All zeros is a free slot that has never been used.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct SlotState(pub(super) u128);

impl SlotState {
    pub(super) fn free(generation: Generation) -> Self {
        Self(generation.0.into())
    }

    /// The generation of the slot's timer or, if the slot is free, of its next timer.
    pub(super) fn generation(self) -> Generation {
        Generation((self.0 & GENERATION_MASK) as u64)
    }

    pub(super) fn tick(self) -> Tick {
        Tick((self.0 >> TICK_SHIFT) as u64)
    }

    pub(super) fn has(self, flag: Flag) -> bool {
        self.0 & flag.0 != 0
    }

    pub(super) fn with(self, flag: Flag) -> Self {
        Self(self.0 | flag.0)
    }

    pub(super) fn without(self, flag: Flag) -> Self {
        Self(self.0 & !flag.0)
    }

    /// Whether the slot holds the pending timer of `generation`.
    #[inline]
    pub(super) fn is_pending(self, generation: Generation) -> bool {
        self.generation() == generation && self.has(Flag::ARMED)
    }

    #[inline]
    pub(super) fn can_fire(self) -> bool {
        self.has(Flag::ARMED) && !self.has(Flag::BORROWED)
    }

    #[inline]
    pub(super) fn timer(self) -> TimerState {
        let tag = Tag(((self.0 & TAG_MASK) >> TAG_SHIFT) as u16);
        TimerState { tick: self.tick(), tag, is_borrowed: self.has(Flag::BORROWED) }
    }

    /// Copies in only the tick and the tag, so that no layer can change who owns the value. An
    /// earlier tick clears `REGISTERED`, since the old registration may be too late for it.
    #[inline]
    pub(super) fn with_timer(self, timer: TimerState) -> Self {
        debug_assert!(timer.tag.0 <= Tag::MAX.0 && timer.tick <= Tick::NEVER);
        let tag = u128::from(timer.tag.0) << TAG_SHIFT & TAG_MASK;
        let next =
            Self(self.0 & !(TICK_MASK | TAG_MASK) | u128::from(timer.tick.0) << TICK_SHIFT | tag);
        if timer.tick < self.tick() { next.without(Flag::REGISTERED) } else { next }
    }

    /// Where the owner's buckets hold this slot. Only the owner changes it.
    #[inline]
    pub(super) fn position(self) -> Option<Position> {
        (((self.0 & POSITION_MASK) >> Generation::BITS) as Position).checked_sub(1)
    }

    #[inline]
    pub(super) fn with_position(self, position: Option<Position>) -> Self {
        let stored = position.map_or(0, |position| position + 1);
        debug_assert!(stored >> POSITION_BITS == 0);
        Self(self.0 & !POSITION_MASK | u128::from(stored) << Generation::BITS)
    }

    /// The state once its timer has ended: not armed, and of the next generation. The increment cannot
    /// carry into the position, because a slot at the last generation is never armed again.
    #[inline]
    pub(super) fn ended(self) -> Self {
        Self(self.0 + 1).without(Flag::ARMED)
    }
}
