//! Simulates one reader and one shard on virtual time, and checks both bounds of the stall rule
//! against running times that the simulation tracks independently.

use std::collections::VecDeque;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use super::*;
use crate::shard::{Tag, ValueCell};
use crate::stall::reader::Progress;
use crate::stall::{compress_timeout, decompress_timeout};
use crate::util::Tick;
use crate::{Key, ManualClock, Timers};

/// All times in this file are in milliseconds, and one step of the simulation is one millisecond.
const STEP_COUNT: u64 = 8000;
const PEER_COUNT: usize = 24;
/// The owner sees each of up to five stalls end one sample late.
const SAMPLING_ERROR: u64 = 30;

struct Peer {
    key: Key,
    timeout: u64,
    deadline: u64,
    /// The reader's running time since `deadline`.
    running_time: u64,
    /// The rest of a short stall that contains `deadline`, which may or may not count as running time.
    optional_time: u64,
    /// The number of the owner's steps for which the running time has been over budget.
    overdue_steps: u64,
    next_send: u64,
    is_silent: bool,
}

struct Message {
    peer: usize,
    key: Key,
    arrived_at: u64,
}

#[derive(Default)]
struct Outcome {
    /// Messages that arrived before their peer's deadline, and were read well after it.
    rescued: usize,
    expired: usize,
    worst_lateness: u64,
}

struct Simulation {
    rng: fastrand::Rng,
    now: u64,
    shared: Arc<Shared<ValueCell<usize>>>,
    peers: Vec<Peer>,
    backlog: VecDeque<Message>,
    progress: Arc<Progress>,
    is_waiting: bool,
    last_poll: u64,
    outcome: Outcome,
}

impl Simulation {
    fn connect(&mut self, index: usize) -> Peer {
        // A tag holds the timeout rounded down, so the peer takes the rounded value.
        let timeout =
            Nanos::from_millis([200, 500, 1500][self.rng.usize(..3)] + self.rng.u64(..50));
        let tag = Tag(compress_timeout(timeout));
        let timeout = Duration::from(decompress_timeout(tag.0)).as_millis() as u64;
        let deadline = self.now + timeout;
        let key = self.shared.schedule(0.into(), Tick(deadline), tag, index).unwrap();
        let (next_send, is_silent) = (self.now + self.rng.u64(1..timeout), self.rng.u8(..4) == 0);
        Peer {
            key,
            timeout,
            deadline,
            running_time: 0,
            optional_time: 0,
            overdue_steps: 0,
            next_send,
            is_silent,
        }
    }

    fn send_messages(&mut self) {
        for (index, peer) in self.peers.iter_mut().enumerate() {
            if !peer.is_silent && peer.next_send == self.now {
                self.backlog.push_back(Message {
                    peer: index,
                    key: peer.key,
                    arrived_at: self.now,
                });
                peer.next_send += self.rng.u64(peer.timeout / 4..peer.timeout);
            }
        }
    }

    /// Polls for one message, or waits if there is none. Returns whether it got one.
    fn poll_reader(&mut self) -> bool {
        let interval = self.now - self.last_poll;
        for peer in self.peers.iter_mut().filter(|peer| peer.deadline < self.now) {
            if peer.deadline <= self.last_poll {
                peer.running_time += interval.min(peer.timeout / 4);
            } else if interval < peer.timeout / 8 {
                peer.optional_time = self.now - peer.deadline;
            }
        }
        self.last_poll = self.now;
        if !std::mem::replace(&mut self.is_waiting, self.backlog.is_empty()) {
            self.progress.begin_wait(Nanos::from_millis(self.now));
        }
        let Some(message) = self.backlog.pop_front() else { return false };
        self.progress.end_read(Nanos::from_millis(self.now));
        let peer = &mut self.peers[message.peer];
        if peer.key == message.key {
            let was_late = message.arrived_at < peer.deadline && self.now > peer.deadline + 50;
            self.outcome.rescued += usize::from(was_late);
            (peer.deadline, peer.running_time, peer.overdue_steps) =
                (self.now + peer.timeout, 0, 0);
            peer.optional_time = 0;
            assert!(
                self.shared.update(peer.key, |state, min| state.reset_to(Tick(peer.deadline), min))
            );
        }
        true
    }

    fn check_expiry(&mut self, index: usize) {
        let peer = &self.peers[index];
        assert!(self.now >= peer.deadline, "early expiry");
        let is_unread =
            |message: &Message| message.key == peer.key && message.arrived_at < peer.deadline;
        assert!(
            !self.backlog.iter().any(is_unread)
                || peer.running_time + peer.optional_time + SAMPLING_ERROR >= peer.timeout,
            "false expiry at {} of a {} ms timeout, after {} ms of running time",
            self.now,
            peer.timeout,
            peer.running_time
        );
        self.outcome.expired += 1;
        self.outcome.worst_lateness = self.outcome.worst_lateness.max(self.now - peer.deadline);
        self.peers[index] = self.connect(index);
    }

    fn check_deferrals(&mut self) {
        for peer in &mut self.peers {
            let budget = peer.timeout + peer.timeout / 32 + SAMPLING_ERROR;
            peer.overdue_steps += u64::from(peer.running_time > budget);
            assert!(
                peer.overdue_steps <= 10,
                "a {} ms timeout is overdue at {}",
                peer.timeout,
                self.now
            );
        }
    }
}

/// `message_cost` sets the load: at 20 ms and above, messages arrive faster than they are read.
fn simulate(seed: u64, message_cost: u64, stalls_per_run: u64) -> Outcome {
    let clock = ManualClock::new();
    let builder = Builder::new().shards(1).clock(clock.clone());
    let (shared, mut drivers) = builder.build_shards().unwrap();
    let (readers, driver) = (Arc::<Readers>::default(), &mut drivers[0]);
    let mut monitor = StallMonitor::new(Timers::new(&shared), &shared, &builder, Some(&readers));
    monitor.is_real_time = true;
    let mut simulation = Simulation {
        rng: fastrand::Rng::with_seed(seed),
        now: 0,
        shared,
        peers: Vec::new(),
        backlog: VecDeque::new(),
        progress: readers.add_thread(Nanos::ZERO),
        is_waiting: false,
        last_poll: 0,
        outcome: Outcome::default(),
    };
    simulation.peers = (0..PEER_COUNT).map(|index| simulation.connect(index)).collect();
    let is_woken = Arc::new(AtomicBool::new(false));
    let waker_flag = Arc::clone(&is_woken);
    driver.wake_with(Arc::new(move || waker_flag.store(true, Relaxed)));

    let (mut reader_resumes, mut process_resumes, mut owner_wakes) = (0, 0, 0);
    for now in 1..STEP_COUNT {
        clock.advance(Duration::from_millis(1));
        is_woken.store(false, Relaxed);
        simulation.now = now;
        simulation.send_messages();
        let starts_stall = simulation.rng.u64(..STEP_COUNT) < stalls_per_run;
        let stall = simulation.rng.u64(25..2000) >> simulation.rng.u32(..3);
        if now >= process_resumes && starts_stall && stall > 25 && simulation.rng.bool() {
            process_resumes = now + stall;
        }
        if now < process_resumes {
            continue;
        }
        // After a stall of the process, the owner may run first.
        if now >= reader_resumes && now > process_resumes && simulation.poll_reader() {
            let blocks = simulation.rng.u64(..STEP_COUNT / 30) < stalls_per_run / 2;
            reader_resumes = now + if blocks { stall } else { message_cost };
        }
        if now >= owner_wakes || is_woken.load(Relaxed) {
            while let Some(timer) = monitor.pop(driver, Nanos::from_millis(now)) {
                simulation.check_expiry(timer.value);
            }
            let wait = monitor.prepare_to_park(driver, Nanos::from_millis(now)).unwrap();
            owner_wakes = now + wait.as_millis() as u64;
        }
        simulation.check_deferrals();
    }
    simulation.outcome
}

#[test]
fn deferral_stays_within_the_model_bounds_under_random_stalls_and_load() {
    let (mut rescued, mut expired) = (0, 0);
    for seed in 0..200 {
        let outcome = simulate(seed, [1, 5, 12, 19, 30][seed as usize % 5], 2 + seed % 7);
        rescued += outcome.rescued;
        expired += outcome.expired;
    }
    assert!(rescued > 1000 && expired > 1000, "{rescued} rescued, {expired} expired");
}

#[test]
fn deferral_does_not_occur_without_a_stall_or_a_backlog() {
    for seed in 0..20 {
        let outcome = simulate(seed, 1, 0);
        assert!(outcome.expired > 0);
        assert!(outcome.worst_lateness <= 6, "seed {seed}: {} ms late", outcome.worst_lateness);
    }
}
