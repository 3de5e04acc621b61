//! Read loops that report their progress through a `Reader`.

use std::thread;
use std::time::{Duration, Instant};

use crate::support::ms;
use crate::{MAX_WAIT, assert_lateness, spawn_heartbeats};

const TIMEOUT: Duration = ms(300);

#[test]
fn wait_between_long_work_items_defers_expiry_by_at_most_one_timeout() {
    let (engine, expiries) = spawn_heartbeats(TIMEOUT);
    let mut reader = engine.heartbeats().reader();
    let deadline = Instant::now() + TIMEOUT;
    engine.heartbeats().watch(1).unwrap();
    let mut expired_at = None;
    while expired_at.is_none() && Instant::now() < deadline + MAX_WAIT {
        thread::sleep(ms(25));
        expired_at = reader.wait(|| expiries.recv_timeout(ms(5))).ok();
    }
    assert_lateness(expired_at, deadline, ms(1200));
}

/// Read loops that run inside a runtime's context, but not on one of its workers.
#[cfg(feature = "tokio")]
mod outside_workers {
    use std::io::{Read, Write};
    use std::net::TcpStream;

    use shardwheel::{Heartbeats, Watch};
    use tokio::io::AsyncReadExt;
    use tokio::task::block_in_place;

    use super::*;
    use crate::load::build_runtime;
    use crate::server::{connect_sockets, register_socket};
    use crate::support::secs;

    /// The message whose handler blocks.
    const SLOW_REQUEST: u8 = b's';

    fn handle_message(message: &[u8]) {
        if message.contains(&SLOW_REQUEST) {
            thread::sleep(secs(1));
        }
    }

    /// Runs `serve` as the body of `block_on` for a peer that sends `SLOW_REQUEST` and then a byte
    /// every 50 ms for 1.5 s. Returns whether the peer expired.
    fn run_read_loop(serve: impl AsyncFnOnce(Heartbeats, Watch, TcpStream)) -> bool {
        let (mut client, socket) = connect_sockets(1).remove(0);
        build_runtime(2).block_on(async {
            let (engine, expiries) = spawn_heartbeats(TIMEOUT);
            let peer = thread::spawn(move || {
                client.write_all(&[SLOW_REQUEST]).unwrap();
                for _ in 0..30 {
                    thread::sleep(ms(50));
                    client.write_all(b".").unwrap();
                }
            });
            let beats = engine.heartbeats();
            serve(beats.clone(), beats.watch(1).unwrap(), socket).await;
            peer.join().unwrap();
            expiries.try_recv().is_ok()
        })
    }

    #[test]
    fn block_on_body_with_reader_keeps_live_peer() {
        let has_expired = run_read_loop(async |beats, watch, socket| {
            let (mut socket, mut buffer) = (register_socket(socket), [0; 1024]);
            let mut reader = beats.reader();
            while let len @ 1.. = reader.wait_async(socket.read(&mut buffer)).await.unwrap() {
                beats.beat(watch);
                handle_message(&buffer[..len]);
            }
        });
        assert!(!has_expired, "the live peer expired");
    }

    #[test]
    fn block_on_body_without_reader_expires_live_peer() {
        let has_expired = run_read_loop(async |beats, watch, socket| {
            let (mut socket, mut buffer) = (register_socket(socket), [0; 1024]);
            while let len @ 1.. = socket.read(&mut buffer).await.unwrap() {
                beats.beat(watch);
                handle_message(&buffer[..len]);
            }
        });
        assert!(has_expired, "the stall was detected without a Reader");
    }

    #[test]
    fn block_in_place_with_reader_keeps_live_peer() {
        let has_expired = run_read_loop(async |beats, watch, mut socket| {
            let read_loop = move || {
                let mut buffer = [0; 1024];
                let mut reader = beats.reader();
                while let len @ 1.. = reader.wait(|| socket.read(&mut buffer)).unwrap() {
                    beats.beat(watch);
                    handle_message(&buffer[..len]);
                }
            };
            tokio::spawn(async { block_in_place(read_loop) }).await.unwrap();
        });
        assert!(!has_expired, "the live peer expired");
    }

    #[test]
    fn block_in_place_without_reader_expires_live_peer() {
        let has_expired = run_read_loop(async |beats, watch, mut socket| {
            let read_loop = move || {
                let mut buffer = [0; 1024];
                while let len @ 1.. = socket.read(&mut buffer).unwrap() {
                    beats.beat(watch);
                    handle_message(&buffer[..len]);
                }
            };
            tokio::spawn(async { block_in_place(read_loop) }).await.unwrap();
        });
        assert!(has_expired, "the stall was detected without a Reader");
    }
}
