//! Random calls against a plain map, over ticks, shard counts and ring sizes.

use std::collections::{BTreeMap, HashMap};
use std::time::Duration;

use fastrand::Rng;
use shardwheel::{Builder, Liveness, Policy, Watch};

use crate::Fixture;

/// The model counts in microseconds, which a watch stores exactly up to 17 minutes.
type Micros = u64;

#[derive(Clone, Copy)]
struct Timeouts {
    idle_timeout: Micros,
    /// Zero for no ping.
    response_timeout: Micros,
}

impl Timeouts {
    fn random(random: &mut Rng, tick: Micros) -> Self {
        let [idle_timeout, response_timeout] = [(); 2].map(|()| random_time(random, tick));
        Self { idle_timeout, response_timeout: if random.bool() { response_timeout } else { 0 } }
    }

    fn policy(self) -> Policy {
        let policy =
            Policy::dead_after(Duration::from_micros(self.idle_timeout + self.response_timeout));
        if self.response_timeout == 0 {
            policy
        } else {
            policy.ping_after(Duration::from_micros(self.idle_timeout))
        }
    }
}

/// Returns a duration that is often within a few ticks of a boundary between wheel levels.
fn random_time(random: &mut Rng, tick: Micros) -> Micros {
    let ticks = random.choice([0, 1, 10, 255, 511, 65_535]).unwrap();
    (ticks * tick + random.u64(..3 * tick)).min(1_000_000_000)
}

struct Peer {
    id: u64,
    timeouts: Timeouts,
    /// Zero once evicted.
    tick: u64,
    is_pinged: bool,
}

struct Model {
    tick: Micros,
    now: Micros,
    polled: u64,
    peers: BTreeMap<Watch, Peer>,
}

impl Model {
    fn tick_after(&self, delay: Micros) -> u64 {
        (self.now + delay).div_ceil(self.tick).max(self.polled + 1)
    }

    fn watch(&mut self, watch: Watch, id: u64, timeouts: Timeouts) {
        let peer =
            Peer { id, timeouts, tick: self.tick_after(timeouts.idle_timeout), is_pinged: false };
        assert!(self.peers.insert(watch, peer).is_none());
    }

    fn beat(&mut self, watch: Watch, new_timeouts: Option<Timeouts>) -> bool {
        let Some(peer) = self.peers.get(&watch).filter(|peer| peer.tick > 0) else { return false };
        let (id, timeouts) = (peer.id, new_timeouts.unwrap_or(peer.timeouts));
        self.peers.remove(&watch);
        self.watch(watch, id, timeouts);
        true
    }

    /// The events that are due, each with its tick.
    fn poll(&mut self) -> HashMap<Liveness, u64> {
        self.polled = self.now / self.tick;
        let peers = std::mem::take(&mut self.peers).into_iter();
        let (due, waiting): (BTreeMap<_, _>, _) =
            peers.partition(|(_, peer)| peer.tick <= self.polled);
        self.peers = waiting;
        let to_event = |(watch, peer): (Watch, Peer)| {
            let Peer { id, timeouts, tick, is_pinged } = peer;
            if is_pinged || timeouts.response_timeout == 0 || tick == 0 {
                return (Liveness::Dead { id, watch }, tick);
            }
            let pinged =
                Peer { tick: self.tick_after(timeouts.response_timeout), is_pinged: true, ..peer };
            self.peers.insert(watch, pinged);
            (Liveness::Ping { id, watch }, tick)
        };
        due.into_iter().map(to_event).collect()
    }

    /// How long until a shard's next event.
    fn wait(&self, shard: usize) -> Option<Duration> {
        let own = self.peers.iter().filter(|(watch, _)| watch.shard().index() == shard);
        let tick = own.map(|(_, peer)| peer.tick).min()?;
        Some(Duration::from_micros((tick * self.tick).saturating_sub(self.now)))
    }
}

/// Returns how many pings and deaths there were.
fn check_against_model(seed: u64, tick: Micros, shards: usize, ring: usize) -> [usize; 2] {
    let random = &mut Rng::with_seed(seed);
    let default = Timeouts::random(random, tick);
    let builder = Builder::new().tick(Duration::from_micros(tick)).shards(shards);
    let mut fixture = Fixture::with_builder(builder.ring_capacity(ring), default.policy());
    let mut model = Model { tick, now: 0, polled: 0, peers: BTreeMap::new() };
    let beats = fixture.beats.clone();
    let (mut watches, mut counts) = (vec![Watch::from_bits(0)], [0, 0]);
    for step in 0..3000 {
        let at = format!("seed {seed}, step {step}");
        let recent = &watches[watches.len().saturating_sub(30)..];
        let (watch, id) = (*random.choice(recent).unwrap(), random.u64(..50));
        let timeouts = Timeouts::random(random, tick);
        match random.u8(..16) {
            0..=2 => {
                watches.push(beats.watch(id).unwrap());
                model.watch(watches[watches.len() - 1], id, default);
            }
            3..=4 => {
                watches.push(beats.watch_with(step, id, timeouts.policy()).unwrap());
                model.watch(watches[watches.len() - 1], id, timeouts);
            }
            5..=7 => assert_eq!(beats.beat(watch), model.beat(watch, None), "{at}"),
            8 => {
                let alive = recent.iter().filter(|&&watch| model.beat(watch, None)).count();
                assert_eq!(beats.beat_many(recent), alive, "{at}");
            }
            9 => {
                let changed = beats.set_policy(watch, timeouts.policy()).unwrap();
                assert_eq!(changed, model.beat(watch, Some(timeouts)), "{at}");
            }
            10 => assert_eq!(beats.unwatch(watch), model.peers.remove(&watch).is_some(), "{at}"),
            11 => {
                let evicted = model.peers.get_mut(&watch).map(|peer| peer.tick = 0);
                assert_eq!(beats.expire(watch), evicted.is_some(), "{at}");
            }
            12 => {
                let time = random.u64(..4 * tick);
                model.now += time;
                fixture.clock.advance(Duration::from_micros(time));
            }
            _ => {
                let time = random_time(random, tick) >> random.u32(..10);
                model.now += time;
                let mut expected = model.poll();
                let mut latest = vec![0; shards];
                for event in fixture.advance(Duration::from_micros(time)) {
                    let tick = expected.remove(&event).unwrap_or_else(|| panic!("{at}: {event:?}"));
                    let (Liveness::Ping { watch, .. } | Liveness::Dead { watch, .. }) = event;
                    let latest = &mut latest[watch.shard().index()];
                    assert!(tick == 0 || tick >= *latest, "{at}: {event:?} is out of order");
                    *latest = tick.max(*latest);
                    counts[usize::from(matches!(event, Liveness::Dead { .. }))] += 1;
                }
                assert!(expected.is_empty(), "{at}: missing {expected:?}");
            }
        }
        assert_eq!(beats.len(), model.peers.len(), "{at}");
        let shard = random.usize(..4 * shards);
        if let Some(max_wait) = model.wait(shard) {
            let wait = fixture.shards[shard].next_timeout(beats.now());
            assert!(wait.is_some_and(|wait| wait <= max_wait), "{at}: {wait:?} for {max_wait:?}");
        }
    }
    counts
}

#[test]
fn calls_agree_with_model() {
    let mut seeds = 0..;
    for tick in [10, 1_000, 7_001, 60_000_000] {
        for (shards, ring) in [(1, 1), (1, 1024), (2, 2), (5, 16)] {
            for seed in seeds.by_ref().take(4) {
                let [pings, deaths] = check_against_model(seed, tick, shards, ring);
                assert!(pings > 10 && deaths > 10, "seed {seed}: {pings} pings, {deaths} deaths");
            }
        }
    }
}
