//! A real hyper server and client over loopback, with their timeouts on a manual clock.

use std::convert::Infallible;
use std::time::Duration;

use http_body_util::{BodyExt, Empty, Full};
use hyper::body::{Bytes, Incoming};
use hyper::rt::Timer;
use hyper::service::service_fn;
use hyper::{Request, Response, client, server};
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use shardwheel::time::{Engine, Handle};
use shardwheel::{Builder, ManualClock};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinHandle;

const SECOND: Duration = Duration::from_secs(1);

fn spawn_manual() -> (Engine, Handle, ManualClock) {
    let clock = ManualClock::new();
    let engine = Engine::spawn(Builder::new().shards(1).clock(clock.clone())).unwrap();
    let handle = engine.handle().clone();
    (engine, handle, clock)
}

async fn create_socket_pair() -> (TcpStream, TcpStream) {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let client_socket = TcpStream::connect(listener.local_addr().unwrap()).await.unwrap();
    let server_socket = listener.accept().await.unwrap().0;
    [&client_socket, &server_socket].iter().for_each(|socket| socket.set_nodelay(true).unwrap());
    (client_socket, server_socket)
}

async fn respond_hello(_: Request<Incoming>) -> Result<Response<Full<Bytes>>, Infallible> {
    Ok(Response::new("hello".into()))
}

fn build_request() -> Request<Empty<Bytes>> {
    Request::get("http://localhost/").body(Empty::new()).unwrap()
}

async fn assert_hello(response: impl Future<Output = hyper::Result<Response<Incoming>>>) {
    let body = with_test_timeout(response).await.unwrap().collect();
    assert_eq!(with_test_timeout(body).await.unwrap().to_bytes(), "hello");
}

/// Panics if `future` takes more than 20 s. It uses tokio's timer, not the one under test.
async fn with_test_timeout<F: Future>(future: F) -> F::Output {
    tokio::time::timeout(20 * SECOND, future)
        .await
        .expect("the future did not complete within 20 s")
}

async fn wait_until_timer_pending(timer: &Handle) {
    with_test_timeout(async {
        while timer.pending() == 0 {
            tokio::task::yield_now().await;
        }
    })
    .await;
}

/// Sleeps for 20 ms of real time, so that spawned tasks can run before the next assertion.
async fn let_tasks_run() {
    tokio::time::sleep(Duration::from_millis(20)).await;
}

fn serve_http1(socket: TcpStream, timer: &Handle) -> JoinHandle<hyper::Result<()>> {
    let mut server = server::conn::http1::Builder::new();
    server.timer(timer.clone()).header_read_timeout(30 * SECOND);
    tokio::spawn(server.serve_connection(TokioIo::new(socket), service_fn(respond_hello)))
}

#[tokio::test]
async fn header_read_timeout_closes_slow_client() {
    let (_engine, timer, clock) = spawn_manual();
    let (mut client, socket) = create_socket_pair().await;
    let server = serve_http1(socket, &timer);
    client.write_all(b"GET / HTTP/1.1\r\nHost: loc").await.unwrap();
    wait_until_timer_pending(&timer).await;

    clock.advance(29 * SECOND);
    client.write_all(b"al").await.unwrap();
    let_tasks_run().await;
    assert!(!server.is_finished());

    clock.advance(SECOND);
    assert!(with_test_timeout(server).await.unwrap().unwrap_err().is_timeout());
    assert_eq!(with_test_timeout(client.read(&mut [0])).await.unwrap(), 0);
    assert_eq!(timer.pending(), 0);
}

#[tokio::test]
async fn header_read_timeout_restarts_for_each_request() {
    let (_engine, timer, clock) = spawn_manual();
    let (client_socket, server_socket) = create_socket_pair().await;
    let server = serve_http1(server_socket, &timer);
    let (mut sender, connection) =
        client::conn::http1::handshake(TokioIo::new(client_socket)).await.unwrap();
    tokio::spawn(connection);
    for _ in 0..5 {
        with_test_timeout(sender.ready()).await.unwrap();
        assert_hello(sender.send_request(build_request())).await;
        let_tasks_run().await;
        clock.advance(20 * SECOND);
    }
    let_tasks_run().await;
    assert!(!server.is_finished());
}

#[tokio::test]
async fn http2_keep_alive_times_out_only_unresponsive_peer() {
    let (_engine, timer, clock) = spawn_manual();
    let ((client_end, mut relay_in), (mut relay_out, server_end)) =
        (create_socket_pair().await, create_socket_pair().await);
    // Once `partition_sender` is dropped, the relay keeps its sockets open but forwards nothing, as
    // in a network partition.
    let (partition_sender, partition_receiver) = tokio::sync::oneshot::channel::<()>();
    let relay = tokio::spawn(async move {
        tokio::select! {
            _ = tokio::io::copy_bidirectional(&mut relay_in, &mut relay_out) => {}
            _ = partition_receiver => {}
        }
        (relay_in, relay_out)
    });

    let mut server = server::conn::http2::Builder::new(TokioExecutor::new());
    server.timer(timer.clone()).keep_alive_interval(10 * SECOND).keep_alive_timeout(20 * SECOND);
    let server =
        tokio::spawn(server.serve_connection(TokioIo::new(server_end), service_fn(respond_hello)));
    let (mut sender, connection) =
        client::conn::http2::handshake(TokioExecutor::new(), TokioIo::new(client_end))
            .await
            .unwrap();
    tokio::spawn(connection);

    assert_hello(sender.send_request(build_request())).await;
    for _ in 0..6 {
        let_tasks_run().await;
        clock.advance(10 * SECOND);
    }
    assert_hello(sender.send_request(build_request())).await;
    assert!(timer.stats().fired() >= 3, "expected at least 3 keep-alive timers to fire");
    let_tasks_run().await;

    drop(partition_sender);
    let _open_sockets = relay.await.unwrap();
    for wait in [10 * SECOND, 19 * SECOND, SECOND] {
        assert!(!server.is_finished());
        clock.advance(wait);
        let_tasks_run().await;
    }
    assert!(with_test_timeout(server).await.unwrap().unwrap_err().is_timeout());
}

#[tokio::test]
async fn reset_replaces_sleep_from_another_timer() {
    let (_engine, timer, clock) = spawn_manual();
    let mut sleep = TokioTimer::new().sleep(3600 * SECOND);
    timer.reset(&mut sleep, clock.now() + 600 * SECOND);
    clock.advance(600 * SECOND);
    with_test_timeout(sleep).await;
}
