//! The lock-free shards. Every layer is built on this module's exports, and can access nothing else
//! in it.
//!
//! # Who may access what
//!
//! An engine is a set of shards. Each shard has one *owner*, the thread or loop that fires its
//! timers. All other threads are *callers*.
//!
//! | Part of a shard | Any caller, through [`Shared`] | The owner, through [`Driver`] |
//! |---|---|---|
//! | A slot's state | Compare-and-swap (CAS) | CAS |
//! | A slot's value | Only after acquiring the slot | Only after acquiring the slot |
//! | The notification queue | Sends | Receives |
//! | The buckets of the wheel | Never | Freely |
//! | The slab's pages | Opens them | Closes them |
//!
//! A `Driver` cannot be cloned, and its methods take `&mut self`, so the compiler enforces the
//! right-hand column.
//!
//! # The invariant
//!
//! **Each pending timer is registered in a bucket no later than its deadline, or a notification
//! about its slot is on the way to the owner.**
//!
//! The slot's state is authoritative. A registration only makes the owner read that state, and
//! reading it early does no harm. So postponing or cancelling a timer leaves the buckets unchanged.
//! A notification is needed only when a change leaves the state without `REGISTERED`, as a new or
//! earlier deadline does.
//!
//! A timer that is already due may instead be [deferred](Due::defer). Its layer then retries it.
//!
//! # The life of a slot
//!
//! Each arrow is one CAS on the slot's state. A thread *acquires* a slot by taking it from the free
//! slots, or by a CAS marked `*`. Only that thread may access the value.
//!
//! ```text
//!                        reset, update                    reset, update
//!                          .------.                         .------.
//!            schedule      v      |        borrow *         v      |
//!   FREE ---------------> ARMED --' --------------------> ARMED + BORROWED
//!    ^                     |  ^            restore           |      |
//!    |  fire, cancel or    |  '------------------------------'      | cancel or
//!    |  shutdown *         |                                        v shutdown
//!    +---------------------'               restore               BORROWED
//!    '--------------------------------------------------------------'
//! ```
//!
//! Ending a timer increments the slot's generation, and generations never repeat. A [`Key`] holds
//! its timer's generation, so no CAS made with a stale key can succeed, however long its thread
//! was paused.
//!
//! # How a reset races with firing
//!
//! The owner reads a state, finds its tick due, and changes it to `FREE`. A caller reads the same
//! state and changes it to a later tick. Both expect the same old bits, so exactly one CAS succeeds.
//!
//! - If the caller's CAS comes first, `reset` returns `true`. The owner's CAS fails, and the owner
//!   registers the slot again at the new tick. The old deadline is never delivered.
//! - If the owner's CAS comes first, the caller's fails. It finds another generation in the state,
//!   and `reset` returns `false`.
//!
//! # The slab's memory
//!
//! ```text
//! Slab                Segment: 32 pages                  PageData: 8,192 slots
//! +-----------+       +-----------------------+          +---------+
//! | segment 0 | ----> | states, 16 bytes each |    .---> | value 0 |
//! | segment 1 |       | page 0 ---------------|----'     | value 1 |
//! | ...       |       | page 1: null, closed  |          | ...     |
//! +-----------+       | free and overflow sets|          +---------+
//!                     +-----------------------+
//!                     Mapped as long as the slab         Unmapped an epoch after its page
//!                     lives, so any key may read         closes. Only the owner, or a thread
//!                     a state without a pin.             with the slot or a pin, may read it.
//! ```
//!
//! # What a layer uses
//!
//! | To | Call |
//! |---|---|
//! | Start a timer | [`Shared::schedule`] |
//! | Move it, or change its [`Tag`] | [`Shared::update`] |
//! | Read its [`TimerState`] | [`Shared::state`] |
//! | Borrow its value | [`ValueGuard::borrow`] |
//! | End it | [`Shared::cancel`]; all of them with [`Drain`] |
//! | Decide what a due timer does | [`Driver::pop`], [`Due`] |
//! | Decide later | [`Due::defer`], [`Driver::retry`] |
//! | Sleep until the next is due | [`Driver::prepare_to_park`], [`Driver::mark_running`] |
//!
//! [`Key`]: crate::Key

mod counters;
mod drain;
mod driver;
mod due;
mod free_slots;
mod lateness;
#[cfg(shardwheel_loom)]
#[path = "../../loom-tests/src/models/mod.rs"]
pub mod models;
mod notification_queue;
mod pages;
mod parker;
mod ring;
mod shared;
mod slab;
mod slab_owner;
mod slot_set;
mod slot_state;
mod stats;
mod storage;
#[cfg(test)]
mod tests;
mod value_guard;

pub(crate) use drain::Drain;
pub(crate) use driver::Driver;
pub(crate) use due::Due;
pub use lateness::Lateness;
pub(crate) use shared::{ShardConfig, Shared};
pub(crate) use slot_state::{Tag, TimerState};
pub use stats::{ShardStats, Stats};
pub(crate) use storage::{AtomicStorage, Storage, ValueCell};
pub(crate) use value_guard::ValueGuard;
