//! Tests the server of `examples/idle_reaper`.

use std::io::{Read, Write};
use std::net::{Ipv4Addr, Shutdown, TcpStream};
use std::thread::{self, sleep};
use std::time::Instant;

use shardwheel::Builder;

use crate::server::Server;
use crate::{MAX_LATENESS, ms};

#[test]
fn serve_echoes_through_full_buffers_and_closes_idle_connections() {
    let idle_timeout = ms(500);
    let server =
        Server::bind((Ipv4Addr::LOCALHOST, 0).into(), Builder::new().shards(2), idle_timeout);
    let server = server.unwrap();
    assert_eq!(server.worker_count(), 2);
    let (address, stop_handle) = (server.address().unwrap(), server.stop_handle());
    let server_thread = thread::spawn(|| server.run().unwrap());

    let mut sent = vec![0; 16 << 20];
    fastrand::Rng::with_seed(1).fill(&mut sent);
    let started_at = Instant::now();
    let [silent, busy] = [(); 2].map(|()| TcpStream::connect(address).unwrap());
    [&silent, &busy].iter().for_each(|stream| stream.set_read_timeout(Some(MAX_LATENESS)).unwrap());
    let mut echoed = Vec::new();
    thread::scope(|scope| {
        scope.spawn(|| (&busy).write_all(&sent).and_then(|()| busy.shutdown(Shutdown::Write)));
        // Wait for the socket buffers to fill, so that the server's writes are partial.
        sleep(ms(100));
        (&busy).read_to_end(&mut echoed).unwrap();
    });
    assert!(echoed == sent, "{} of {} bytes were echoed", echoed.len(), sent.len());
    assert_eq!((&silent).read(&mut [0]).unwrap(), 0);
    assert!(started_at.elapsed() >= idle_timeout);

    stop_handle.stop();
    let counts = server_thread.join().unwrap();
    assert_eq!((counts.accepted, counts.reaped), (2, 1));
}

/// The queued connections arrive while `accept` fails, so no later event reports them. The server
/// must keep serving its existing connections meanwhile.
#[test]
#[cfg(unix)]
fn accept_resumes_after_descriptor_exhaustion() {
    use std::fs::File;
    use std::iter;
    use std::time::Duration;

    use socket2::{Domain, Socket, Type};

    use crate::support::HOUR;
    use crate::support::process::run_in_child_process;

    fn is_echoed(mut stream: &TcpStream, timeout: Duration) -> bool {
        stream.set_read_timeout(Some(timeout)).unwrap();
        stream.write_all(b"!").unwrap();
        stream.read(&mut [0]).is_ok_and(|read| read == 1)
    }

    run_in_child_process(|| {
        let server = Server::bind((Ipv4Addr::LOCALHOST, 0).into(), Builder::new().shards(1), HOUR);
        let server = server.unwrap();
        let (address, stop_handle) = (server.address().unwrap(), server.stop_handle());
        let server_thread = thread::spawn(|| server.run().unwrap());
        let accepted_stream = TcpStream::connect(address).unwrap();
        assert!(is_echoed(&accepted_stream, MAX_LATENESS));
        let queued_streams =
            [(); 3].map(|()| Socket::new(Domain::IPV4, Type::STREAM, None).unwrap());

        rlimit::Resource::NOFILE.set(64, 64).unwrap();
        let open_all = || iter::from_fn(|| File::open("/dev/null").ok());
        let mut open_files = Vec::from_iter(open_all());
        // An `accept` in progress holds a descriptor until it returns `WouldBlock`.
        sleep(ms(100));
        open_files.extend(open_all());
        let queued_streams = queued_streams.map(|socket| {
            socket.connect(&address.into()).unwrap();
            TcpStream::from(socket)
        });
        assert!(
            !is_echoed(&queued_streams[0], ms(200)),
            "accept succeeded at the descriptor limit"
        );
        assert!(is_echoed(&accepted_stream, MAX_LATENESS));

        drop(open_files);
        assert!(queued_streams.iter().all(|stream| is_echoed(stream, MAX_LATENESS)));
        stop_handle.stop();
        assert_eq!(server_thread.join().unwrap().accepted, 4);
    });
}
