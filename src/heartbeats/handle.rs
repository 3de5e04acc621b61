//! The calls that any thread makes on watches, and how a due watch becomes an event.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use super::record::{Record, Status};
use crate::engine::{Layer, handle_methods};
use crate::error::{BuildError, Reason, ScheduleError};
use crate::key::{Key, ShardId};
use crate::policy::{Policy, Timeouts, ValidPolicy};
use crate::route::Route;
use crate::shard::{AtomicStorage, Due, Shared, TimerState, ValueGuard};
use crate::stall::{Reader, Readers};
use crate::util::{Nanos, Tick};

/// Identifies one watch, from [`Heartbeats::watch`] until death or [`Heartbeats::unwatch`]. It
/// stays valid across pings, and afterwards is permanently stale.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Watch(pub(super) Key);

impl Watch {
    /// The shard that delivers this watch's events.
    #[must_use]
    pub fn shard(self) -> ShardId {
        self.0.shard()
    }

    /// See [`Key::to_bits`].
    #[must_use]
    pub fn to_bits(self) -> u128 {
        self.0.to_bits()
    }

    /// See [`Key::from_bits`].
    #[must_use]
    pub fn from_bits(bits: u128) -> Self {
        Self(Key::from_bits(bits))
    }
}

/// An event for a watched connection: a ping is due, or it has timed out.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Liveness {
    /// The peer should be pinged. This is delivered once for each period of silence.
    Ping {
        /// The id that was watched.
        id: u64,
        /// The watch, which remains active.
        watch: Watch,
    },
    /// The peer stayed silent, or was evicted. This is delivered once.
    Dead {
        /// The id that was watched.
        id: u64,
        /// The watch, which has ended.
        watch: Watch,
    },
}

/// Watches connections for silence, from any number of threads. Clones share the engine.
///
/// A death is [deferred](crate::guide::stalls) while the threads that read heartbeats are stalled.
/// [The guide](crate::guide::heartbeats) covers policies and event loops.
///
/// ```
/// use std::time::Duration;
/// use shardwheel::{Builder, Heartbeats, Liveness, Policy};
///
/// let secs = Duration::from_secs;
/// let policy = Policy::dead_after(secs(60)).ping_after(secs(30));
/// let engine = Heartbeats::spawn(Builder::new(), policy, |_, event| match event {
///     Liveness::Ping { id, .. } => println!("ping connection {id}"),
///     Liveness::Dead { id, .. } => println!("close connection {id}"),
/// })?;
/// # let read_message = || ();
///
/// let beats = engine.heartbeats();
/// let mut reader = beats.reader(); // One for each thread that reads.
/// let watch = beats.watch(7)?; // On accept.
///
/// reader.wait(read_message);
/// assert!(beats.beat(watch)); // On every message.
///
/// assert!(beats.unwatch(watch)); // On close.
/// # Ok::<(), std::io::Error>(())
/// ```
#[derive(Clone)]
pub struct Heartbeats {
    pub(super) shared: Arc<Shared<Record>>,
    default_policy: ValidPolicy,
    /// Whether any watch has had a policy of its own. It only chooses which path a beat tries first.
    has_own_policies: Arc<AtomicBool>,
    pub(super) readers: Arc<Readers>,
}

impl Heartbeats {
    pub(super) fn new(shared: &Arc<Shared<Record>>, policy: Policy) -> Result<Self, BuildError> {
        Ok(Self {
            shared: Arc::clone(shared),
            default_policy: policy.validate()?,
            has_own_policies: Arc::default(),
            readers: Arc::default(),
        })
    }

    /// Starts watching `id` under the default policy. Each call gives an independent watch, so a
    /// client that reconnects is told apart from its predecessor.
    ///
    /// # Errors
    ///
    /// If the engine is full or stopped, or memory allocation fails.
    #[inline]
    pub fn watch(&self, id: u64) -> Result<Watch, ScheduleError<u64>> {
        self.start_watch(id.into(), id, self.default_policy)
    }

    /// Starts watching `id` on the shard that `route` picks, under a policy of its own.
    ///
    /// ```
    /// # use std::time::Duration;
    /// # use shardwheel::{Builder, Heartbeats, Policy};
    /// # let (beats, _shards) = Heartbeats::build(Builder::new(), Policy::dead_after(Duration::MAX))?;
    /// let keep_alive = Duration::from_secs(20); // From an MQTT client's CONNECT packet.
    /// let watch = beats.watch_with(7, 7, Policy::dead_after(keep_alive * 3 / 2))?;
    /// # Ok::<(), std::io::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// As for [`watch`](Self::watch), or if the policy is invalid or there is no such shard.
    pub fn watch_with(
        &self,
        route: impl Into<Route>,
        id: u64,
        policy: Policy,
    ) -> Result<Watch, ScheduleError<u64>> {
        let policy =
            policy.validate().map_err(|_| ScheduleError::new(Reason::InvalidPolicy, id))?;
        self.start_watch(route.into(), id, policy)
    }

    /// Records activity from the peer, which restarts its idle timeout. Returns `false` if the
    /// watch has timed out, or was evicted or unwatched.
    ///
    /// If concurrent calls beat the same watch, the one with the latest time sets the deadline.
    #[inline]
    pub fn beat(&self, watch: Watch) -> bool {
        self.beat_at(watch, self.shared.clock.upper_bound())
    }

    /// Beats each of `watches`, and returns the number of beats that succeeded. Much faster than a
    /// loop: it reads the clock once and overlaps the cache misses.
    pub fn beat_many(&self, watches: &[Watch]) -> usize {
        let now = self.shared.clock.upper_bound();
        let (keys, with_record) =
            (watches.iter().map(|watch| watch.0), self.has_own_policies.load(Relaxed));
        self.shared.count_prefetched(keys, with_record, |key| self.beat_at(Watch(key), now))
    }

    /// Prefetches the memory that a beat will touch. With very many watches that cache miss is most
    /// of a beat's cost, so call this early, and beat after other work. The advice for
    /// [`Timers::prefetch`](crate::Timers::prefetch) holds here too.
    ///
    /// ```
    /// # use shardwheel::{Builder, Heartbeats, Policy};
    /// # let policy = Policy::dead_after(std::time::Duration::MAX);
    /// # let (beats, _shards) = Heartbeats::build(Builder::new(), policy)?;
    /// # let (watch, read_the_socket) = (beats.watch(7)?, || ());
    /// beats.prefetch(watch);
    /// read_the_socket();
    /// beats.beat(watch);
    /// # Ok::<(), std::io::Error>(())
    /// ```
    #[inline]
    pub fn prefetch(&self, watch: Watch) {
        self.shared.prefetch(watch.0, self.has_own_policies.load(Relaxed));
    }

    /// Gives a watch another policy, and counts as a beat. Returns `false` as [`beat`](Self::beat)
    /// does. If two concurrent calls change the same watch, either policy may take effect.
    ///
    /// # Errors
    ///
    /// If the policy is invalid.
    pub fn set_policy(&self, watch: Watch, policy: Policy) -> Result<bool, BuildError> {
        let policy = policy.validate()?;
        let (has_own_policy, timeouts) =
            (self.register_policy(policy), policy.apply_jitter(watch.0.slot().into()));
        // The clock is read for each attempt at the CAS, so that a paused caller undoes no later beat.
        let restart = |state: TimerState, min_tick| {
            let version = Status::from_tag(state.tag).version + 1;
            let tag = Status { is_pinged: false, has_own_policy, version }.to_tag();
            Some(
                state
                    .reset_to(self.shared.tick_after(timeouts.idle_timeout), min_tick)?
                    .with_tag(tag),
            )
        };
        if !has_own_policy {
            return Ok(self.shared.update(watch.0, restart));
        }
        let Some(mut record) = ValueGuard::borrow(&self.shared, watch.0) else {
            // The watch has ended, or a concurrent change holds the record and takes precedence.
            return Ok(self.beat(watch));
        };
        record.1 = timeouts;
        let mut is_restarted = false;
        let ended_record = record.restore_value(|state, min_tick| {
            let restarted = restart(state, min_tick);
            is_restarted = restarted.is_some();
            restarted.or(Some(state))
        });
        Ok(is_restarted && ended_record.is_none())
    }

    /// When the watch's next event falls due if the peer stays silent: its ping, or else its death.
    /// `None` if the watch has ended.
    ///
    /// ```
    /// # use std::time::Duration;
    /// # use shardwheel::{Builder, Heartbeats, ManualClock, Policy};
    /// # let (secs, builder) = (Duration::from_secs, Builder::new().clock(ManualClock::new()));
    /// let policy = Policy::dead_after(secs(60)).ping_after(secs(30));
    /// let (beats, _shards) = Heartbeats::build(builder, policy)?;
    /// let watch = beats.watch(7)?;
    /// assert_eq!(beats.deadline(watch), Some(beats.now() + secs(30)));
    /// # Ok::<(), std::io::Error>(())
    /// ```
    #[must_use]
    pub fn deadline(&self, watch: Watch) -> Option<Instant> {
        self.shared.deadline(watch.0)
    }

    /// Evicts the watch: its `Dead` event is delivered at once, and no beat can prevent that.
    /// Returns `false` if the watch has ended.
    pub fn expire(&self, watch: Watch) -> bool {
        self.shared.evict(watch.0)
    }

    /// Ends a watch. If this returns `true`, no `Dead` event is delivered for the watch.
    #[inline]
    pub fn unwatch(&self, watch: Watch) -> bool {
        self.shared.cancel(watch.0).is_some()
    }

    /// Registers a thread that reads from peers, so that timeouts are deferred while it is stalled.
    /// See [`Reader`].
    pub fn reader(&self) -> Reader {
        self.readers.add_reader(&self.shared.clock)
    }

    handle_methods!("watches", routed);

    /// Restarts the response timeout of a watch whose ping has just been sent, unless the peer has
    /// answered already. The handler may have been slow to send the ping.
    pub(super) fn restart_response_timeout(&self, watch: Watch) {
        if self.shared.clock.manual().is_some() {
            return;
        }
        self.shared.update_with_storage(watch.0, |state, _, record| {
            let status = Some(Status::from_tag(state.tag)).filter(|status| status.is_pinged)?;
            let response_timeout = self.get_timeouts(watch, status, record).response_timeout;
            state.reset_to(self.shared.tick_after(response_timeout), state.tick)
        });
    }

    /// Returns whether `policy` differs from the default, and sets `has_own_policies` if it does.
    fn register_policy(&self, policy: ValidPolicy) -> bool {
        let is_own_policy = policy != self.default_policy;
        if is_own_policy && !self.has_own_policies.load(Relaxed) {
            self.has_own_policies.store(true, Relaxed);
        }
        is_own_policy
    }

    fn start_watch(
        &self,
        route: Route,
        id: u64,
        policy: ValidPolicy,
    ) -> Result<Watch, ScheduleError<u64>> {
        let now = self.shared.clock.upper_bound();
        let timeouts = policy.apply_jitter(id ^ now.0);
        let tick = self.shared.scale.round_up(now + timeouts.idle_timeout);
        let status = Status { has_own_policy: self.register_policy(policy), ..Status::default() };
        let key = self.shared.schedule(route, tick, status.to_tag(), (id, timeouts));
        key.map(Watch).map_err(|error| error.map(|(id, _)| id))
    }

    #[inline]
    fn beat_at(&self, watch: Watch, now: Nanos) -> bool {
        let idle_timeout = self.default_policy.apply_jitter(watch.0.slot().into()).idle_timeout;
        let tick = self.shared.scale.round_up(now + idle_timeout);
        let beat_by_default_policy = move |state: TimerState, min_tick| {
            if Status::from_tag(state.tag).has_own_policy {
                None
            } else {
                apply_beat(state, tick, min_tick)
            }
        };
        !self.has_own_policies.load(Relaxed) && self.shared.update(watch.0, beat_by_default_policy)
            || self.beat_with_record(watch, now)
    }

    /// A beat that works under any policy, at the cost of pinning an epoch and reading the record.
    #[inline(never)]
    fn beat_with_record(&self, watch: Watch, now: Nanos) -> bool {
        self.shared.update_with_storage(watch.0, |state, min_tick, record| {
            let idle_timeout =
                self.get_timeouts(watch, Status::from_tag(state.tag), record).idle_timeout;
            apply_beat(state, self.shared.scale.round_up(now + idle_timeout), min_tick)
        })
    }

    fn get_timeouts(&self, watch: Watch, status: Status, record: &Record) -> Timeouts {
        if status.has_own_policy {
            record.load().1
        } else {
            self.default_policy.apply_jitter(watch.0.slot().into())
        }
    }
}

/// The state of a watch after a beat whose idle timeout ends at `tick`. `None` if it was evicted.
#[inline]
fn apply_beat(state: TimerState, tick: Tick, min_tick: Tick) -> Option<TimerState> {
    let status = Status::from_tag(state.tag);
    // A caller that was paused after it read the clock must not undo a later beat. But after a
    // ping, `state.tick` is the time of death, and the next ping may be due before that. While
    // `set_policy` borrows the record, changing the tick fails its CAS, so it reads the clock
    // again.
    let earliest =
        if status.is_pinged || state.is_borrowed { min_tick } else { min_tick.max(state.tick) };
    Some(state.reset_to(tick, earliest)?.with_tag(Status { is_pinged: false, ..status }.to_tag()))
}

impl Layer for Heartbeats {
    type Storage = Record;
    type Event = Liveness;
    const THREAD_NAME: &'static str = "sw-heartbeat";

    /// Other threads may end the watch and reuse its slot while the record is read. If they do, the
    /// CAS that pings or ends the watch fails.
    fn on_expire(
        &mut self,
        due: &mut Due<'_, Record>,
        try_defer: impl FnOnce(&mut Due<'_, Record>, Nanos) -> bool,
    ) -> Option<Liveness> {
        let (state, watch, (id, _)) = (due.state(), Watch(due.key()), due.storage().load());
        let status = Status::from_tag(state.tag);
        let timeouts = self.get_timeouts(watch, status, due.storage());
        if timeouts.is_ping_next(status.is_pinged) && !state.is_evicted() {
            let now = self.shared.clock.upper_bound().max(due.now);
            let death =
                self.shared.scale.round_up(now + timeouts.response_timeout).max(due.min_tick());
            let tag = Status { is_pinged: true, ..status }.to_tag();
            return due.rearm(state.with_tick(death).with_tag(tag)).then(|| {
                due.count_delivery();
                due.counters().pings.add(1);
                Liveness::Ping { id, watch }
            });
        }
        if try_defer(due, timeouts.total()) {
            return None;
        }
        due.deliver()?;
        due.counters().deaths.add(1);
        Some(Liveness::Dead { id, watch })
    }
}

impl fmt::Debug for Heartbeats {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Heartbeats").field("len", &self.len()).finish_non_exhaustive()
    }
}
