//! Random calls on eight sleeps, checked against a model of each one's deadline and waiting task.

use fastrand::Rng;
use shardwheel::time::Sleep;

use super::*;

const TASKS: usize = 3;

struct SleepModel {
    sleep: Sleep,
    /// In microseconds from the start, as are all times here.
    deadline: u64,
    waiter: Option<usize>,
}

/// Returns a log-uniform duration of up to 17 s, in microseconds.
fn random_micros(random: &mut Rng) -> u64 {
    let bits = random.u32(..25);
    random.u64(..1 << bits)
}

fn check_against_model(seed: u64) {
    let mut random = Rng::with_seed(seed);
    let tick = [10, 1000, 7000][random.usize(..3)];
    let builder = Builder::new().tick(Duration::from_micros(tick)).ring_capacity(4);
    let (_engine, time, clock) = spawn_manual_with(builder);
    let (start, mut now) = (clock.now(), 0);
    let instant = |micros| start + Duration::from_micros(micros);
    let new_entry = |deadline| SleepModel {
        sleep: time.sleep_until(instant(deadline)),
        deadline,
        waiter: None,
    };
    let tasks: [MockTask; TASKS] = std::array::from_fn(|_| MockTask::new());
    let mut wakes = [0; TASKS];
    let mut sleeps: Vec<_> = (0..8).map(|_| new_entry(0)).collect();

    for step in 0..500 {
        let entry = &mut sleeps[random.usize(..8)];
        let mut pause = 0;
        match random.u8(..8) {
            0 => *entry = new_entry(now + random_micros(&mut random)),
            1 => {
                entry.deadline =
                    (now + random_micros(&mut random)).saturating_sub(random_micros(&mut random));
                entry.sleep.reset(instant(entry.deadline));
            }
            2 => {
                entry.deadline = now + random_micros(&mut random);
                entry.sleep.reset_after(Duration::from_micros(entry.deadline - now));
            }
            3 => pause = random_micros(&mut random) / 16,
            _ => {
                let task = random.usize(..TASKS);
                let is_ready = tasks[task].poll_past_yield(&mut entry.sleep).is_ready();
                assert_eq!(is_ready, now >= entry.deadline, "seed {seed}, step {step}");
                entry.waiter = (!is_ready).then_some(task);
            }
        }
        clock.advance(Duration::from_micros(pause));
        now += pause;

        for entry in &mut sleeps {
            if let Some(task) =
                entry.waiter.take_if(|_| entry.deadline.next_multiple_of(tick) <= now)
            {
                wakes[task] += 1;
            }
            assert_eq!(entry.sleep.deadline(), instant(entry.deadline), "seed {seed}, step {step}");
        }
        let waiting = sleeps.iter().filter(|entry| entry.waiter.is_some()).count();
        let waker_clones = tasks.iter().map(MockTask::waker_clone_count).sum();
        let seen = (tasks.each_ref().map(MockTask::wake_count), time.pending(), waker_clones);
        assert_eq!(seen, (wakes, waiting, waiting), "seed {seed}, step {step}");
    }
    assert!(wakes.iter().sum::<usize>() > 0);
}

#[test]
fn sleep_calls_agree_with_model() {
    (0..24).for_each(check_against_model);
}
