//! Runs the gateway against generated clients, stalls its workers, and collects the failures.

use std::net::{Ipv4Addr, SocketAddr};
use std::time::Duration;
use std::{io, thread};

use tokio::net::TcpListener;
use tokio::runtime::{self, Runtime};
use tokio::sync::{oneshot, watch};
use tokio::task::JoinSet;

use crate::load_generator::{Client, ClientKind};
use crate::metrics;
use crate::server::{SessionCounts, serve};

const WORKER_COUNT: usize = 2;

/// A gateway that listens on loopback and has its own runtime.
pub struct Gateway {
    runtime: Runtime,
    pub address: SocketAddr,
    pub metrics_address: SocketAddr,
    stop: oneshot::Sender<()>,
    server_task: tokio::task::JoinHandle<SessionCounts>,
}

impl Gateway {
    pub fn start() -> io::Result<Self> {
        let runtime = runtime::Builder::new_multi_thread()
            .worker_threads(WORKER_COUNT)
            .enable_all()
            .build()?;
        let bind = || runtime.block_on(TcpListener::bind((Ipv4Addr::LOCALHOST, 0)));
        let (clients, metrics_listener) = (bind()?, bind()?);
        let (address, metrics_address) = (clients.local_addr()?, metrics_listener.local_addr()?);
        let (stop, stopped) = oneshot::channel();
        runtime.spawn(metrics::serve(metrics_listener));
        let server_task = runtime.spawn(serve(clients, stopped));
        Ok(Self { runtime, address, metrics_address, stop, server_task })
    }

    pub fn stop(self) -> io::Result<SessionCounts> {
        drop(self.stop);
        Ok(self.runtime.block_on(self.server_task)?)
    }

    /// Blocks `workers` worker threads for `time`, as a blocking call in a task would.
    async fn stall_workers(&self, workers: usize, time: Duration) {
        let mut stalls = JoinSet::new();
        for _ in 0..workers {
            stalls.spawn_on(async move { thread::sleep(time) }, self.runtime.handle());
        }
        stalls.join_all().await;
    }
}

/// The number of silent and of reconnecting clients, and the failures that clients observed.
#[derive(Default)]
pub struct Report {
    pub silent: usize,
    pub reconnecting: usize,
    pub failures: Vec<String>,
}

impl Report {
    /// Adds a failure if the gateway's `counts` differ from the number of silent and reconnecting
    /// clients.
    pub fn check_counts(&mut self, counts: &SessionCounts) {
        if (counts.dead, counts.taken_over) != (self.silent, self.reconnecting) {
            let Self { silent, reconnecting, .. } = self;
            self.failures.push(format!(
                "expected {silent} dead and {reconnecting} taken over, got {counts:?}"
            ));
        }
    }
}

/// Connects `clients` clients with keep-alives of at least `min_keep_alive`. Then stalls one
/// worker, and then all workers, each time for longer than any client's idle timeout.
pub fn run_clients(
    gateway: &Gateway,
    clients: u64,
    min_keep_alive: Duration,
) -> io::Result<Report> {
    runtime::Builder::new_current_thread().enable_all().build()?.block_on(async {
        let (mut report, mut client_tasks) = (Report::default(), JoinSet::new());
        let (end, ended) = watch::channel(());
        for id in 0..clients {
            let client = Client::connect(gateway.address, id, min_keep_alive).await?;
            report.silent += usize::from(client.kind == ClientKind::Silent);
            report.reconnecting += usize::from(client.kind == ClientKind::Reconnecting);
            let mut ended = ended.clone();
            client_tasks.spawn(client.run(min_keep_alive, async move { ended.changed().await }));
        }
        for workers in [1, WORKER_COUNT] {
            tokio::time::sleep(min_keep_alive).await;
            gateway.stall_workers(workers, 5 * min_keep_alive).await;
        }
        tokio::time::sleep(3 * min_keep_alive).await;
        drop(end);
        report.failures.extend(client_tasks.join_all().await.into_iter().filter_map(Result::err));
        Ok(report)
    })
}
