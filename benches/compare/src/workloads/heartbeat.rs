//! Connections that send heartbeats at random times, on virtual time.
//!
//! About one interval in 400 exceeds the timeout, so that connection's timer fires and is
//! rescheduled. The timed loop only logs expiries. [`verify_log`] then replays the beats to check
//! them.

use std::time::Duration;

use super::{CPU, LATE_MAX, LOSS_TIMEOUT, TIMEOUT, WALL, build_local_config};
use crate::case::{Case, Faults, Sample};
use crate::contenders::{LocalBenchmark, LocalTimer};
use crate::process_stats::{Stopwatch, nanos_per_operation, to_millis};
use crate::random::Rng;

const BEAT_INTERVAL: Duration = Duration::from_secs(10);
/// Small cases run for more than three timeouts, until they have had this many beats.
const MIN_BEAT_COUNT: u64 = 1_000_000;

/// The timing of the loop: one iteration per tick, or one per beat if beats are less frequent.
struct BeatSchedule {
    timers: u32,
    timeout: u64,
    period: u64,
    ticks_per_iteration: u64,
    beats_per_iteration: u64,
    iterations: u64,
}

impl BeatSchedule {
    fn new(case: &Case) -> Self {
        let (timeout, period) = (case.to_ticks(TIMEOUT), case.to_ticks(BEAT_INTERVAL));
        let timers = u64::from(case.timers);
        let ticks_per_iteration = period.div_ceil(timers);
        let beats_per_iteration = (timers * ticks_per_iteration + period / 2) / period;
        let min_beat_count = if case.quick { 0 } else { MIN_BEAT_COUNT };
        let iterations =
            (3 * timeout / ticks_per_iteration).max(min_beat_count / beats_per_iteration);
        Self {
            timers: case.timers,
            timeout,
            period,
            ticks_per_iteration,
            beats_per_iteration,
            iterations,
        }
    }

    /// Connections arrive evenly over the first period, which is not timed.
    fn arrival_tick(&self, id: u64) -> u64 {
        id * self.period / u64::from(self.timers)
    }

    fn iteration_tick(&self, iteration: u64) -> u64 {
        self.period + iteration * self.ticks_per_iteration
    }
}

struct ExpiryRecord {
    id: u64,
    at: u64,
}

pub struct Heartbeat;

impl LocalBenchmark for Heartbeat {
    fn run<C: LocalTimer>(case: &Case) -> Sample {
        let schedule = BeatSchedule::new(case);
        let mut timer = C::new(build_local_config(case));
        let mut handles: Vec<_> = (0..u64::from(case.timers))
            .map(|id| {
                timer.schedule(id, timer.to_time(schedule.arrival_tick(id) + schedule.timeout))
            })
            .collect();
        let mut log = Vec::with_capacity(handles.len());
        timer.poll(timer.to_time(schedule.period), |id| {
            log.push(ExpiryRecord { id, at: schedule.period })
        });

        let stopwatch = Stopwatch::start();
        let missing = run_beats(&schedule, &mut timer, &mut handles, &mut log);
        let (wall, cpu) = (stopwatch.wall_time(), stopwatch.cpu_time());
        std::mem::forget((handles, timer));

        let (mut faults, max_lateness) = verify_log(&schedule, &log, case.to_ticks(LOSS_TIMEOUT));
        faults.lost += missing;
        let beats = schedule.iterations * schedule.beats_per_iteration;
        Sample::new(faults)
            .with(WALL, nanos_per_operation(wall, beats))
            .with(CPU, nanos_per_operation(cpu, beats))
            .with(LATE_MAX, to_millis(case.tick) * max_lateness as f64)
    }
}

/// Returns the number of beats whose timer was not pending.
#[inline(never)]
fn run_beats<C: LocalTimer>(
    schedule: &BeatSchedule,
    timer: &mut C,
    handles: &mut [C::Handle],
    log: &mut Vec<ExpiryRecord>,
) -> u64 {
    let mut rng = Rng::new(0);
    let mut missing = 0;
    for iteration in 1..=schedule.iterations {
        let now = schedule.iteration_tick(iteration);
        let deadline = timer.to_time(now + schedule.timeout);
        let logged = log.len();
        timer.poll(timer.to_time(now), |id| log.push(ExpiryRecord { id, at: now }));
        for &ExpiryRecord { id, .. } in &log[logged..] {
            replace_with::replace_with_or_abort(&mut handles[id as usize], |expired| {
                timer.release(expired);
                timer.schedule(id, deadline)
            });
        }
        for _ in 0..schedule.beats_per_iteration {
            let id = rng.next_below(schedule.timers);
            missing += u64::from(!timer.reset(id.into(), &mut handles[id as usize], deadline));
        }
    }
    missing
}

/// Replays the beats, and returns the faults in `log` and its maximum lateness in ticks.
fn verify_log(schedule: &BeatSchedule, log: &[ExpiryRecord], loss_timeout: u64) -> (Faults, u64) {
    let ids = 0..u64::from(schedule.timers);
    let mut deadlines: Vec<_> =
        ids.map(|id| schedule.arrival_tick(id) + schedule.timeout).collect();
    let mut rng = Rng::new(0);
    let mut log = log.iter().peekable();
    let (mut faults, mut max_lateness) = (Faults::default(), 0);
    for iteration in 1..=schedule.iterations {
        let now = schedule.iteration_tick(iteration);
        while let Some(firing) = log.next_if(|firing| firing.at <= now) {
            let deadline = &mut deadlines[firing.id as usize];
            faults.early += u64::from(firing.at < *deadline);
            max_lateness = max_lateness.max(firing.at.saturating_sub(*deadline));
            *deadline = now + schedule.timeout;
        }
        for _ in 0..schedule.beats_per_iteration {
            let deadline = &mut deadlines[rng.next_below(schedule.timers) as usize];
            faults.lost += u64::from(*deadline + loss_timeout < now);
            *deadline = now + schedule.timeout;
        }
    }
    (faults, max_lateness)
}
