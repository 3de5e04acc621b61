//! `DelayQueue`, on tokio's paused clock.

use std::collections::BTreeMap;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::task::{Context, Poll, Wake, Waker};
use std::time::Duration;

use futures_util::StreamExt;
use shardwheel::tokio::DelayQueue;
use tokio::time::{Instant, advance};

use crate::support::{HOUR, ms, secs};

#[derive(Default)]
struct WakeFlag(AtomicBool);

impl Wake for WakeFlag {
    fn wake(self: Arc<Self>) {
        self.0.store(true, SeqCst);
    }
}

/// The consumer polls only after a wakeup, so a lost wakeup leaves a due entry undelivered.
#[tokio::test(start_paused = true)]
async fn calls_agree_with_model() {
    for seed in 0..40 {
        let mut rng = fastrand::Rng::with_seed(seed);
        let (max_delay_ms, peeks) = ([20, 3_000, 400_000][seed as usize % 3], seed % 2 == 0);
        let woken = Arc::new(WakeFlag(true.into()));
        let waker = Waker::from(Arc::clone(&woken));
        let (mut queue, mut model, mut keys) = (DelayQueue::new(), BTreeMap::new(), Vec::new());
        for value in 0..600 {
            let now = Instant::now();
            let when = now + ms(rng.u64(..max_delay_ms)) - ms(5);
            let recent = rng.choice(keys.iter().rev().take(40).copied());
            match (rng.u8(..100), recent) {
                (0..30, _) | (_, None) => {
                    keys.push(queue.insert_at(value, when));
                    assert_eq!(model.insert(keys[keys.len() - 1], (when, value)), None);
                }
                (30..60, Some(key)) => {
                    queue.reset_at(&key, when);
                    model.entry(key).and_modify(|entry| entry.0 = when);
                }
                (60..70, Some(key)) => {
                    let removed = queue.try_remove(&key).map(|entry| entry.into_inner());
                    assert_eq!(removed, model.remove(&key).map(|entry| entry.1));
                }
                (70, _) => {
                    queue.clear();
                    model.clear();
                }
                (71..75, _) => queue.compact(),
                _ => {
                    advance(ms(rng.u64(..max_delay_ms / 4))).await;
                    while woken.0.swap(false, SeqCst) {
                        let first = model.keys().map(|key| queue.deadline(key)).min();
                        let peeked = peeks.then(|| queue.peek());
                        let polled = queue.poll_expired(&mut Context::from_waker(&waker));
                        if let Poll::Ready(Some(entry)) = polled {
                            let (when, value) = model.remove(&entry.key()).unwrap();
                            assert!(when <= Instant::now(), "seed {seed}: entry expired early");
                            assert_eq!((Some(entry.deadline()), *entry.get_ref()), (first, value));
                            assert!(peeked.is_none_or(|key| key == Some(entry.key())));
                            waker.wake_by_ref();
                        } else {
                            assert_eq!(polled.is_ready(), model.is_empty());
                        }
                        tokio::task::yield_now().await;
                    }
                    let undelivered = model.values().filter(|entry| entry.0 <= Instant::now());
                    assert_eq!(
                        undelivered.count(),
                        0,
                        "seed {seed}: due entries were not delivered"
                    );
                }
            }
            assert_eq!(queue.len(), model.len());
            for (key, &(when, _)) in &model {
                assert!((when..=when.max(Instant::now())).contains(&queue.deadline(key)));
            }
        }
    }
}

#[tokio::test(start_paused = true)]
async fn reset_get_and_try_remove_ignore_stale_and_foreign_keys() {
    let (mut queue, mut other) = (DelayQueue::new(), DelayQueue::new());
    let (stale, foreign) = (queue.insert("old", secs(1)), other.insert("other", secs(1)));
    queue.remove(&stale);
    let new = queue.insert("new", HOUR);
    for key in [stale, foreign] {
        queue.reset(&key, Duration::ZERO);
        assert!(queue.get(&key).is_none() && queue.try_remove(&key).is_none());
    }
    assert_eq!(queue.deadline(&new), Instant::now() + HOUR);
}

#[test]
#[should_panic = "not in this DelayQueue"]
fn remove_panics_for_stale_key() {
    let mut queue = DelayQueue::new();
    let key = queue.insert((), secs(1));
    queue.clear();
    queue.insert((), secs(1));
    queue.remove(&key);
}

#[tokio::test(start_paused = true)]
async fn insert_with_huge_timeout_stays_pending_and_can_be_reset() {
    let mut queue = DelayQueue::new();
    let key = queue.insert("never", Duration::MAX);
    assert!(tokio::time::timeout(1000 * HOUR, queue.next()).await.is_err());
    assert_eq!(queue.peek(), Some(key));
    queue.reset(&key, secs(1));
    assert_eq!(queue.next().await.unwrap().key(), key);
    assert!(queue.next().await.is_none());
}

#[tokio::test(start_paused = true)]
async fn peek_returns_keys_in_deadline_order() {
    let (mut queue, mut rng) = (DelayQueue::new(), fastrand::Rng::with_seed(1));
    let keys: Vec<_> = (0..5_000).map(|_| queue.insert((), HOUR)).collect();
    assert!(queue.peek().is_some());
    for key in keys.iter().cycle().take(20_000) {
        queue.reset(key, ms(rng.u64(..10_000_000)));
    }
    let evicted: Vec<_> =
        std::iter::from_fn(|| queue.peek().map(|key| queue.remove(&key).deadline())).collect();
    assert!(evicted.len() == keys.len() && evicted.is_sorted());
}

#[tokio::test(start_paused = true)]
async fn poll_expired_yields_to_other_tasks_during_burst() {
    let mut queue: DelayQueue<u32> = DelayQueue::new();
    (0..1_000).for_each(|n| _ = queue.insert(n, Duration::ZERO));
    let other = pin!(tokio::spawn(async {}));
    let drained = queue.take_until(other).count().await;
    assert!((1..1_000).contains(&drained), "{drained}");
}

#[test]
fn capacity_tracks_reserve_and_queue_is_send_sync() {
    fn assert_send_sync_unpin<T: Send + Sync + Unpin>(queue: T) -> T {
        queue
    }
    let mut queue = assert_send_sync_unpin(DelayQueue::with_capacity(10));
    queue.insert((), secs(1));
    assert_eq!(queue.capacity(), 10);
    queue.reserve(20);
    assert_eq!(queue.capacity(), 21);
    queue.shrink_to_fit();
    assert_eq!(queue.capacity(), 1);
}
