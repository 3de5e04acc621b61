//! The default engine, which serves the free functions outside a tokio runtime. If the user has
//! chosen it, it serves them inside one too.
//!
//! A forked child has none of the engine's threads, so each process has a default of its own.

use std::num::NonZero;
use std::sync::{Arc, OnceLock};
use std::thread;

use super::Engine;
use super::link::{Kind, Link};
use crate::engine::Builder;
use crate::error::BuildError;
use crate::sys::process::{ForkGuard, allow_main_threads_cores, with_signals_blocked};

/// The threads only wake tasks, so a few are enough for any machine.
const MOST_THREADS: usize = 4;

static FIRST_PROCESS: Process = Process::new();

/// One process's default engine.
struct Process {
    /// Armed before `engine` is touched, so that no child waits for a thread that was setting it.
    fork_guard: ForkGuard,
    engine: OnceLock<(Engine, Kind)>,
    child: OnceLock<Box<Process>>,
}

impl Process {
    const fn new() -> Self {
        Self { fork_guard: ForkGuard::new(), engine: OnceLock::new(), child: OnceLock::new() }
    }

    #[inline]
    fn current() -> &'static Self {
        let mut process = &FIRST_PROCESS;
        while process.fork_guard.is_in_child() {
            process = process.child.get_or_init(|| Box::new(Self::new()));
        }
        process
    }
}

/// The default engine, if there is one yet, and whether the user chose it.
#[inline]
pub(super) fn get() -> Option<&'static (Engine, Kind)> {
    Process::current().engine.get()
}

/// This thread's link to the engine that the user has made the default, if there is one.
#[inline]
pub(super) fn chosen() -> Option<Arc<Link>> {
    match get() {
        Some((engine, Kind::Chosen)) => Some(engine.link()),
        _ => None,
    }
}

/// This thread's link to the default engine, which is started if need be.
#[inline]
pub(super) fn link() -> Arc<Link> {
    get().unwrap_or_else(start).0.link()
}

/// As [`link`], for a sleep that must stay on this engine even inside a runtime.
pub(super) fn lasting_link() -> Arc<Link> {
    let link = link();
    Link::to_threads(&link.shared, link.shard, Kind::Chosen, None)
}

pub(super) fn choose(engine: Engine) -> Result<(), Engine> {
    let process = Process::current();
    process.fork_guard.arm();
    process.engine.set((engine, Kind::Chosen)).map_err(|(engine, _)| engine)
}

#[cold]
fn start() -> &'static (Engine, Kind) {
    let process = Process::current();
    process.fork_guard.arm();
    process.engine.get_or_init(|| {
        // The first user may be pinned. Started from its thread, the engine would have one shard for
        // the whole process, and on that core.
        let starter = with_signals_blocked(|| thread::Builder::new().spawn(spawn_engine));
        let started = starter
            .map_err(BuildError::Os)
            .and_then(|starter| starter.join().expect("starting an engine runs no user code"));
        (started.unwrap_or_else(|error| panic!("shardwheel::time: {error}")), Kind::Default)
    })
}

fn spawn_engine() -> Result<Engine, BuildError> {
    allow_main_threads_cores();
    let shards = thread::available_parallelism().map_or(1, NonZero::get).min(MOST_THREADS);
    Engine::spawn_as(&Builder::new().shards(shards), Kind::Default)
}
