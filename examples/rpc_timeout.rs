//! RPC calls with a 3 s timeout that is nearly always cancelled.
//!
//! Callers send requests to a server task, which responds to all but a few. The runtime drives the
//! timers. The run fails unless exactly the ignored calls time out, and none times out early.
//!
//! ```sh
//! cargo run --release --example rpc_timeout
//! ```

mod common;

use std::process::ExitCode;

use clap::{Parser, value_parser};
use shardwheel::time::{self, Duration, Elapsed, Instant};
use tokio::sync::{mpsc, oneshot};
use tokio::task::JoinSet;

use common::{Lateness, print_progress, print_row};

/// Makes RPC calls to a server in this process, each with a timeout.
#[derive(Clone, Copy, Parser)]
struct Options {
    /// The number of tasks, each of which makes calls sequentially
    #[arg(long, default_value_t = 10_000, value_parser = value_parser!(u32).range(1..))]
    callers: u32,

    /// How long the tasks keep starting new calls
    #[arg(long, default_value = "2s", value_parser = humantime::parse_duration)]
    duration: Duration,

    /// The response timeout of each call
    #[arg(long, default_value = "3s", value_parser = humantime::parse_duration)]
    timeout: Duration,

    /// The server ignores one request in this many
    #[arg(long, default_value_t = 10_000, value_parser = value_parser!(u64).range(1..))]
    ignore_one_in: u64,
}

/// A request has no payload, only the sender for its response.
type Request = oneshot::Sender<()>;

#[derive(Default)]
struct CallResults {
    response_count: u64,
    /// The deadline and the actual expiry time of each call that timed out.
    timed_out: Vec<(Instant, Instant)>,
}

/// Holds one timer while it waits, and cancels the timer when the response arrives.
async fn call_server(
    server: &mpsc::UnboundedSender<Request>,
    timeout: Duration,
) -> Result<(), Elapsed> {
    let (request, response) = oneshot::channel();
    server.send(request).expect("the server exited before its callers");
    time::timeout(timeout, response).await?.expect("the server dropped a request");
    Ok(())
}

async fn run_caller(
    server: mpsc::UnboundedSender<Request>,
    options: Options,
    start: Instant,
) -> CallResults {
    let mut results = CallResults::default();
    while start.elapsed() < options.duration {
        let deadline = shardwheel::after(Instant::now(), options.timeout);
        match call_server(&server, options.timeout).await {
            Ok(()) => results.response_count += 1,
            Err(_) => results.timed_out.push((deadline, Instant::now())),
        }
    }
    results
}

/// Runs until every sender is dropped, and returns the number of ignored requests.
async fn serve_requests(
    mut requests: mpsc::UnboundedReceiver<Request>,
    ignore_one_in: u64,
) -> usize {
    let (mut request_count, mut ignored) = (0, Vec::new());
    while let Some(request) = requests.recv().await {
        request_count += 1;
        if request_count % ignore_one_in == 0 {
            ignored.push(request);
        } else {
            // `send` fails if the caller has timed out.
            let _ = request.send(());
        }
    }
    ignored.len()
}

async fn report_progress(total: Duration) {
    let mut seconds = time::interval(Duration::from_secs(1));
    let start = seconds.tick().await;
    loop {
        let elapsed = seconds.tick().await - start;
        let pending = time::Handle::default().pending();
        print_progress(elapsed, total, format_args!("{pending} timeouts pending"));
    }
}

async fn run(options: Options) -> ExitCode {
    let (request_sender, requests) = mpsc::unbounded_channel();
    let server = tokio::spawn(serve_requests(requests, options.ignore_one_in));
    let reporter = tokio::spawn(report_progress(options.duration.saturating_add(options.timeout)));
    let start = Instant::now();
    let callers: JoinSet<_> =
        (0..options.callers).map(|_| run_caller(request_sender.clone(), options, start)).collect();
    drop(request_sender);
    let caller_results = callers.join_all().await;
    let ignored = server.await.expect("the server panicked");
    reporter.abort();
    let _ = reporter.await;

    let response_count: u64 = caller_results.iter().map(|results| results.response_count).sum();
    let timed_out: Vec<_> = caller_results.iter().flat_map(|results| &results.timed_out).collect();
    let mut lateness = Lateness::default();
    timed_out.iter().for_each(|&&(deadline, expiry_time)| lateness.record(deadline, expiry_time));
    let pending_count = time::Handle::default().pending();
    print_row("calls answered", response_count);
    print_row("calls ignored", ignored);
    print_row("calls timed out", timed_out.len());
    print_row("timed out early", lateness.early_count());
    print_row("lateness", &lateness);
    print_row("timers left", pending_count);
    if timed_out.len() == ignored && lateness.early_count() == 0 && pending_count == 0 {
        return ExitCode::SUCCESS;
    }
    eprintln!("expected exactly the ignored calls to time out, none early, and no timer left");
    ExitCode::FAILURE
}

fn main() -> std::io::Result<ExitCode> {
    let options = Options::parse();
    Ok(tokio::runtime::Builder::new_multi_thread().enable_time().build()?.block_on(run(options)))
}
