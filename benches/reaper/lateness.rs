//! Runs the load generator of `examples/idle_reaper` against one event loop with an `IdleReaper`.

use std::collections::HashMap;
use std::io::{self, ErrorKind};
use std::net::{Ipv4Addr, SocketAddr};
use std::thread;
use std::time::{Duration, Instant};

use mio::net::TcpListener;
use mio::{Events, Interest, Poll, Token};
use shardwheel::IdleReaper;
use socket2::SockRef;

use crate::echo::echo;
use crate::load_generator::LoadGenerator;

const IDLE_TIMEOUT: Duration = Duration::from_secs(5);
const LISTENER: Token = Token(0);

pub fn run(connections: usize) -> io::Result<()> {
    let listener = TcpListener::bind(SocketAddr::from((Ipv4Addr::LOCALHOST, 0)))?;
    SockRef::from(&listener).listen(4096)?;
    let mut load_generator = LoadGenerator::new(listener.local_addr()?, connections, IDLE_TIMEOUT)?;
    let server_thread = thread::spawn(|| serve_connections(listener));
    load_generator.run(|| server_thread.is_finished())?;
    let passed = load_generator.print_report();
    drop(load_generator);
    server_thread.join().expect("the server panicked")?;
    passed.then_some(()).ok_or_else(|| io::Error::other("the wrong connections were closed"))
}

/// Serves until at least one connection has been accepted and all have been closed.
fn serve_connections(mut listener: TcpListener) -> io::Result<()> {
    let (mut poll, mut events) = (Poll::new()?, Events::with_capacity(1024));
    poll.registry().register(&mut listener, LISTENER, Interest::READABLE)?;
    let (mut reaper, mut streams, mut token) =
        (IdleReaper::new(IDLE_TIMEOUT), HashMap::new(), LISTENER);
    while token == LISTENER || !reaper.is_empty() {
        reaper.poll(&mut poll, &mut events, None)?;
        for event in &events {
            if let Some(stream) = streams.get(&event.token()) {
                match echo(stream) {
                    Ok(_) => reaper.touch(event.token(), Instant::now()),
                    Err(_) => {
                        streams.remove(&event.token()).is_some() && reaper.forget(event.token())
                    }
                };
            }
            while event.token() == LISTENER {
                let mut stream = match listener.accept() {
                    Err(error) if error.kind() == ErrorKind::WouldBlock => break,
                    accepted => accepted?.0,
                };
                token.0 += 1;
                poll.registry().register(&mut stream, token, Interest::READABLE)?;
                streams.insert(token, stream);
                reaper.watch(token, Instant::now());
            }
        }
        while let Some(idle) = reaper.pop_idle(Instant::now()) {
            streams.remove(&idle);
        }
    }
    Ok(())
}
