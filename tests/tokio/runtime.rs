//! Timers that a runtime drives, on the real clock: under load, after a stall, and at its end.

use std::future::pending;
use std::io::Write;
use std::net::{Ipv4Addr, TcpListener};
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::thread;

use futures_util::FutureExt;
use shardwheel::time::{Engine, Handle};
use shardwheel::tokio::time::{
    Duration, Instant, interval, sleep, sleep_until, timeout, timeout_at,
};
use shardwheel::{Builder, Timer};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::runtime::{self, Runtime};
use tokio::sync::{mpsc, oneshot};

use crate::support::{HOUR, TEST_TIMEOUT, ms};

fn build_both_runtimes(workers: usize) -> [Runtime; 2] {
    [runtime::Builder::new_current_thread(), runtime::Builder::new_multi_thread()]
        .map(|mut builder| builder.worker_threads(workers).enable_all().build().unwrap())
}

/// Runs `test` as a task, on a current-thread runtime and on a multi-thread one.
fn run_on_both_runtimes<F: Future<Output = ()> + Send + 'static>(
    workers: usize,
    test: impl Fn() -> F,
) {
    for runtime in build_both_runtimes(workers) {
        runtime.block_on(runtime.spawn(test())).unwrap();
    }
}

async fn connect_pair(listener: &TcpListener) -> (TcpStream, std::net::TcpStream) {
    let ours = TcpStream::connect(listener.local_addr().unwrap()).await.unwrap();
    (ours, listener.accept().unwrap().0)
}

#[test]
fn timeout_of_zero_drains_every_queued_message() {
    run_on_both_runtimes(2, || async {
        let (sender, mut messages) = mpsc::unbounded_channel();
        (0..1000).for_each(|number| sender.send(number).unwrap());
        let mut drained = 0;
        while timeout(Duration::ZERO, messages.recv()).await.is_ok() {
            drained += 1;
        }
        assert_eq!(drained, 1000);
    });
}

#[test]
fn timeout_at_shared_deadline_fails_only_unanswered_call() {
    run_on_both_runtimes(2, || async {
        let (responders, calls): (Vec<_>, Vec<_>) = (0..1001).map(|_| oneshot::channel()).unzip();
        let mut responders = responders.into_iter();
        let _silent = responders.next();
        responders.for_each(|responder| responder.send(()).unwrap());
        let (deadline, mut timeouts) = (Instant::now() + ms(20), 0);
        for call in calls {
            timeouts += usize::from(timeout_at(deadline, call).await.is_err());
        }
        assert_eq!(timeouts, 1);
    });
}

#[test]
fn timeout_ends_always_ready_loop_and_lets_other_tasks_run() {
    let engine = Engine::spawn(Builder::new().shards(1)).unwrap();
    for time in [Handle::default(), engine.handle().clone()] {
        for uses_an_interval in [true, false] {
            run_on_both_runtimes(1, || {
                let time = time.clone();
                async move {
                    let (other, started_at) = (tokio::spawn(async {}), Instant::now());
                    let mut ticks = time.interval(ms(1));
                    let busy = async {
                        while started_at.elapsed() < TEST_TIMEOUT {
                            if uses_an_interval {
                                ticks.tick().await;
                            } else {
                                time.sleep(Duration::ZERO).await;
                            }
                            thread::sleep(ms(2));
                        }
                    };
                    assert!(time.timeout(ms(50), busy).await.is_err());
                    assert!(other.is_finished());
                }
            });
        }
    }
}

#[test]
fn timeout_returns_bytes_received_during_stall() {
    let engine = Engine::spawn(Builder::new().shards(1)).unwrap();
    for time in [Handle::default(), engine.handle().clone()] {
        run_on_both_runtimes(1, || {
            let time = time.clone();
            async move {
                let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
                let mut pairs = Vec::new();
                for _ in 0..100 {
                    pairs.push(connect_pair(&listener).await);
                }
                let (mut peers, mut reads) = (Vec::new(), Vec::new());
                for (mut socket, peer) in pairs {
                    let read = time.timeout(ms(300), async move { socket.read_u8().await });
                    reads.push(tokio::spawn(read));
                    peers.push(peer);
                }
                while time.pending() < 100 {
                    tokio::task::yield_now().await;
                }
                peers[1..].iter_mut().for_each(|peer| peer.write_all(b"x").unwrap());
                thread::sleep(ms(600));
                for (number, read) in reads.into_iter().enumerate() {
                    assert_eq!(read.await.unwrap().is_ok(), number > 0, "peer {number}");
                }
            }
        });
    }
}

/// Lateness is measured in messages, relative to tokio's timers, so machine speed does not matter.
#[test]
fn timeout_fires_as_promptly_as_tokio_under_socket_load() {
    const TIMERS: u32 = 5000;
    const PAIRS: usize = 50;
    run_on_both_runtimes(1, || async {
        let listener = tokio::net::TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await.unwrap();
        let messages = Arc::new(AtomicUsize::new(0));
        for _ in 0..PAIRS {
            let mut first = TcpStream::connect(listener.local_addr().unwrap()).await.unwrap();
            first.write_u8(0).await.unwrap();
            for mut socket in [first, listener.accept().await.unwrap().0] {
                let messages = Arc::clone(&messages);
                tokio::spawn(async move {
                    while socket.read_u8().await.is_ok() && socket.write_u8(0).await.is_ok() {
                        messages.fetch_add(1, SeqCst);
                    }
                });
            }
        }
        let first = Instant::now() + ms(200);
        let spawn_both = |number| {
            let deadline = first + ms(200) * number / TIMERS;
            let [for_ours, for_tokios] = [(); 2].map(|()| Arc::clone(&messages));
            let ours = tokio::spawn(async move {
                timeout_at(deadline, pending::<()>()).await.unwrap_err();
                for_ours.load(SeqCst)
            });
            let tokios = tokio::spawn(async move {
                tokio::time::sleep_until(deadline).await;
                for_tokios.load(SeqCst)
            });
            (ours, tokios)
        };
        let mut message_lags = Vec::new();
        for (ours, tokios) in (0..TIMERS).map(spawn_both).collect::<Vec<_>>() {
            message_lags.push(ours.await.unwrap().saturating_sub(tokios.await.unwrap()));
        }
        message_lags.sort_unstable();
        let median = message_lags[message_lags.len() / 2];
        assert!(median <= 4 * PAIRS, "{median} messages were read in between");
    });
}

#[test]
fn sleep_until_and_interval_use_tokio_instant() {
    run_on_both_runtimes(2, || async {
        let std_instant = std::time::Instant::now() + ms(2);
        sleep_until(std_instant.into()).await;
        assert_eq!(sleep_until(Instant::from_std(std_instant)).deadline().into_std(), std_instant);
        let tick = interval(ms(1)).tick().await;
        tokio::time::sleep_until(tick).await;
        assert!(tick.into_std() >= std_instant);
    });
}

#[test]
fn stats_show_one_shard_per_worker_and_only_pending_sleeps() {
    for (runtime, shards) in build_both_runtimes(3).into_iter().zip([1, 3]) {
        let counts = runtime.block_on(runtime.spawn(async {
            let time = Handle::default();
            let during = async {
                sleep(ms(1)).await;
                time.pending()
            };
            let during = timeout(HOUR, during).await.unwrap();
            (during, time.pending(), time.stats().shards.len())
        }));
        assert_eq!(counts.unwrap(), (1, 0, shards));
    }
}

#[test]
fn drop_runtime_drops_sleeping_tasks() {
    for runtime in build_both_runtimes(2) {
        let captured = Arc::new(());
        for _ in 0..100 {
            let captured = Arc::clone(&captured);
            runtime.spawn(async move {
                sleep(HOUR).await;
                drop(captured);
            });
        }
        runtime.block_on(async { sleep(ms(5)).await });
        drop(runtime);
        assert_eq!(Arc::strong_count(&captured), 1);
    }
}

#[test]
fn sleep_migrates_from_dropped_runtime_to_next() {
    let mut pending_sleep = shardwheel::time::sleep(ms(30));
    let [first, second] = build_both_runtimes(2);
    first.block_on(async { (&mut pending_sleep).now_or_never() });
    drop(first);
    second
        .block_on(async { tokio::time::timeout(TEST_TIMEOUT, &mut pending_sleep).await.unwrap() });
    assert!(pending_sleep.is_elapsed());
}

#[test]
fn sleep_fires_while_worker_of_its_shard_is_blocked() {
    let [_, runtime] = build_both_runtimes(2);
    let has_woken = Arc::new(AtomicBool::new(false));
    let blocked_task = runtime.spawn(async move {
        let (seen, mut pending_sleep) = (Arc::clone(&has_woken), Box::pin(sleep(ms(20))));
        (&mut pending_sleep).now_or_never();
        tokio::spawn(async move {
            pending_sleep.await;
            has_woken.store(true, SeqCst);
        });
        // The last spawned task takes this worker's LIFO slot, which no other worker can steal
        // from.
        tokio::spawn(async {});
        crate::support::wait_until("the other worker fires the sleep", || seen.load(SeqCst));
    });
    runtime.block_on(blocked_task).unwrap();
}

#[test]
fn sleep_overdue_at_first_poll_fires_while_worker_blocks() {
    let [_, runtime] = build_both_runtimes(2);
    let (sender, woken) = std::sync::mpsc::channel();
    runtime.spawn(async move {
        sleep(ms(1)).await;
        let overdue = sleep(ms(10));
        // This sleep makes the other worker's time driver advance past `overdue`'s deadline.
        tokio::spawn(tokio::time::sleep(ms(30)));
        tokio::spawn(async {});
        thread::sleep(ms(100));
        futures_executor::block_on(overdue);
        sender.send(()).unwrap();
    });
    let outcome = woken.recv_timeout(TEST_TIMEOUT);
    runtime.shutdown_background();
    outcome.unwrap();
}

/// The signal interrupts the runtime's poll, which then returns without the socket's event.
#[cfg(unix)]
#[test]
fn timeout_returns_bytes_received_during_sigstop() {
    crate::support::process::run_in_stoppable_child(|parent| {
        for runtime in build_both_runtimes(2) {
            let (ours, theirs) = std::os::unix::net::UnixStream::pair().unwrap();
            ours.set_nonblocking(true).unwrap();
            let mut peer = std::process::Command::new("sh");
            peer.args(["-c", "sleep 0.2; echo"]).stdout(std::os::fd::OwnedFd::from(theirs));
            let mut peer = peer.spawn().unwrap();
            let read = runtime.spawn(async {
                let mut socket = tokio::net::UnixStream::from_std(ours).unwrap();
                timeout(ms(1000), socket.read_u8()).await.is_ok()
            });
            thread::scope(|scope| {
                scope.spawn(|| {
                    thread::sleep(ms(50));
                    parent.stall(ms(1100));
                });
                assert!(runtime.block_on(read).unwrap());
            });
            peer.wait().unwrap();
        }
    });
}

#[test]
#[should_panic = "enable_time"]
fn sleep_panic_names_enable_time_when_runtime_has_no_timers() {
    let runtime = runtime::Builder::new_current_thread().build().unwrap();
    runtime.block_on(shardwheel::time::sleep(ms(1)));
}

#[test]
#[should_panic = "runtime"]
fn sleep_from_tokio_module_panics_outside_runtime() {
    drop(sleep(ms(1)));
}

#[test]
fn spawn_from_a_handler_uses_the_runtime_that_spawned_the_engine() {
    run_on_both_runtimes(2, || async {
        let engine = Builder::new().shards(1).spawn(|_, timer: Timer<oneshot::Sender<_>>| {
            tokio::spawn(async { timer.value.send(runtime::Handle::current().id()) });
        });
        let (engine, (sender, receiver)) = (engine.unwrap(), oneshot::channel());
        engine.timers().schedule(0, ms(1), sender).unwrap();
        let runtime_id = timeout(TEST_TIMEOUT, receiver).await.unwrap().unwrap();
        assert_eq!(runtime_id, runtime::Handle::current().id());
    });
}

#[test]
fn spawn_outside_a_runtime_gives_the_handler_none() {
    let (sender, receiver) = std::sync::mpsc::channel();
    let report =
        move |_: &_, _: Timer<()>| sender.send(runtime::Handle::try_current().is_ok()).unwrap();
    let engine = Builder::new().shards(1).spawn(report).unwrap();
    engine.timers().schedule(0, ms(1), ()).unwrap();
    assert_eq!(receiver.recv_timeout(TEST_TIMEOUT), Ok(false));
}

#[test]
fn sleep_in_a_handler_completes_while_the_spawning_runtime_is_blocked() {
    let runtime = runtime::Builder::new_current_thread().enable_all().build().unwrap();
    let (sender, receiver) = std::sync::mpsc::channel();
    let sleep_and_report = move |_: &_, _: Timer<()>| {
        futures_executor::block_on(shardwheel::time::sleep(ms(1)));
        sender.send(()).unwrap();
    };
    let engine =
        runtime.block_on(async { Builder::new().shards(1).spawn(sleep_and_report).unwrap() });
    engine.timers().schedule(0, ms(1), ()).unwrap();
    let result = receiver.recv_timeout(TEST_TIMEOUT);
    // Ends a sleep that waits for the runtime, so that a failure does not hang the engine's drop.
    drop(runtime);
    assert_eq!(result, Ok(()));
}
