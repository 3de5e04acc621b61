//! Finds the engine of the runtime that the caller is in, and starts it on first use.
//!
//! An engine belongs to its shards' tasks, and goes when the runtime drops them. The list of engines
//! and each thread's memory of its last one are weak references. A thread may also keep one idle link,
//! and so a stopped engine's few fixed kilobytes, until its next sleep or its end.

use std::cell::{Cell, RefCell};
use std::future::{self, poll_fn};
use std::pin::Pin;
use std::ptr;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};
use std::time::Duration;

use tokio::runtime::{Handle, Id, RuntimeFlavor, worker_index};

use super::alarm::{TokioAlarm, last_tick_boundary};
use super::{has_test_util, is_worker, spare};
use crate::engine::Builder;
use crate::engine::current_runtime;
use crate::error::Reason;
use crate::key::MAX_SHARDS;
use crate::shard::Stats;
use crate::sys::sync::thread_number;
use crate::time::hosted::ShardTask;
use crate::time::link::{Kind, Link};

/// An engine, as a link to each of its shards.
type Links = [Arc<Link>];

static ENGINES: Mutex<Vec<(Id, Weak<Links>)>> = Mutex::new(Vec::new());

thread_local! {
    static LAST_LINK: RefCell<Option<(Id, Weak<Link>)>> = const { RefCell::new(None) };
    /// A clone of the last link that a sleep has finished with. Reusing it saves two atomic writes.
    static IDLE_LINK: Cell<Option<Arc<Link>>> = const { Cell::new(None) };
    /// The kind of runtime that this thread was a worker of when it last looked for an engine.
    static WORKS_FOR: Cell<Option<Kind>> = const { Cell::new(None) };
}

/// This thread's link to the current runtime's engine, or `None` outside a runtime.
#[inline]
pub(in crate::time) fn link() -> Result<Option<Arc<Link>>, Reason> {
    let Some(runtime) = current_runtime() else { return Ok(None) };
    let remembered = LAST_LINK.try_with(|last| match &*last.borrow() {
        Some((id, link)) if *id == runtime.id() => take_idle_link().or_else(|| link.upgrade()),
        _ => None,
    });
    match remembered {
        Ok(Some(link)) if !link.is_stopped() => Ok(Some(link)),
        _ => look_up(&runtime).map(Some),
    }
}

/// Keeps `link` for this thread's next sleep, if it is the one that this thread last looked up.
#[inline]
pub(super) fn keep_idle_link(link: Arc<Link>) {
    let is_last = |(_, last): &(Id, Weak<Link>)| ptr::eq(last.as_ptr(), &*link);
    if LAST_LINK.try_with(|last| last.borrow().as_ref().is_some_and(is_last)) == Ok(true) {
        _ = IDLE_LINK.try_with(|idle| idle.set(Some(link)));
    }
}

#[inline]
pub(super) fn take_idle_link() -> Option<Arc<Link>> {
    IDLE_LINK.try_with(Cell::take).ok()?
}

/// Whether `link` is this thread's link to the runtime that it is in.
#[inline]
pub(super) fn is_current(link: &Link) -> bool {
    let Some(runtime) = current_runtime() else { return false };
    let is_last =
        |(id, last): &(Id, Weak<Link>)| *id == runtime.id() && ptr::eq(last.as_ptr(), link);
    LAST_LINK.try_with(|last| last.borrow().as_ref().is_some_and(is_last)).unwrap_or(false)
}

/// Panics as tokio's timers do outside a runtime, or in one without `enable_time`.
#[inline]
#[track_caller]
pub(crate) fn require_timers() {
    // A worker that has found its engine has been through this.
    if WORKS_FOR.get().is_none() || !is_worker() {
        drop(tokio::time::sleep(Duration::ZERO));
    }
}

#[inline]
pub(super) fn is_multi_thread_worker() -> bool {
    WORKS_FOR.get() == Some(Kind::MultiThread)
}

/// The statistics of the current runtime's engine, or `None` outside a runtime.
pub(in crate::time) fn stats() -> Option<Stats> {
    let id = current_runtime()?.id();
    let Some(links) = find(&mut engines(), id) else { return Some(Stats { shards: Vec::new() }) };
    let mut stats = links[0].shared.stats();
    for shard in spare::shards_of_spares(&links[0].shared) {
        let pending = &mut stats.shards[shard.index()].pending;
        *pending = pending.saturating_sub(1);
    }
    Some(stats)
}

/// How many sleeps hold a timer of the current runtime's engine, or `None` outside a runtime.
pub(in crate::time) fn pending() -> Option<usize> {
    let id = current_runtime()?.id();
    let Some(links) = find(&mut engines(), id) else { return Some(0) };
    let shared = &links[0].shared;
    Some(shared.len().saturating_sub(spare::shards_of_spares(shared).len()))
}

#[cold]
fn look_up(runtime: &Handle) -> Result<Arc<Link>, Reason> {
    let mut engines = engines();
    let links = match find(&mut engines, runtime.id()) {
        Some(links) => links,
        None => {
            let links = start(runtime)?;
            engines.push((runtime.id(), Arc::downgrade(&links)));
            links
        }
    };
    let link = &links[worker_index().unwrap_or_else(thread_number) % links.len()];
    WORKS_FOR.set(is_worker().then_some(link.kind));
    _ = LAST_LINK.try_with(|last| last.replace(Some((runtime.id(), Arc::downgrade(link)))));
    drop(take_idle_link());
    Ok(Arc::clone(link))
}

/// The list stays whole if starting an engine panics.
fn engines() -> MutexGuard<'static, Vec<(Id, Weak<Links>)>> {
    ENGINES.lock().unwrap_or_else(PoisonError::into_inner)
}

fn find(engines: &mut Vec<(Id, Weak<Links>)>, runtime: Id) -> Option<Arc<Links>> {
    engines.retain(|(_, links)| links.strong_count() > 0);
    engines.iter().find(|(id, _)| *id == runtime)?.1.upgrade()
}

fn start(runtime: &Handle) -> Result<Arc<Links>, Reason> {
    // Polling tokio's timers would panic after a shutdown, but a new task is just dropped.
    let probe = runtime.spawn(future::pending::<()>());
    if probe.is_finished() {
        return Err(Reason::Stopped);
    }
    probe.abort();

    // Without `enable_time`, this is where tokio panics, and its message names that method.
    let start = last_tick_boundary();
    let builder = Builder::new().shards(runtime.metrics().num_workers().min(MAX_SHARDS));
    let (shared, drivers) = builder.build_shards().map_err(|_| Reason::OutOfMemory)?;
    let (kind, is_simulated) = match runtime.runtime_flavor() {
        RuntimeFlavor::CurrentThread => (Kind::CurrentThread, has_test_util()),
        _ => (Kind::MultiThread, false),
    };
    let link = |shard| {
        let (shared, start) = (Arc::clone(&shared), start.into());
        Arc::new(Link { shared, shard, start, kind, is_simulated, max_hold: None })
    };
    let links: Arc<Links> = shared.shard_ids().map(link).collect();
    for driver in drivers {
        let mut shard = ShardTask::new(driver, TokioAlarm::new(runtime, start, is_simulated));
        let held = (Arc::clone(&links), spare::DiscardOnDrop);
        runtime.spawn(poll_fn(move |cx| {
            let _held = &held;
            spare::recognise_task_wakers(cx.waker());
            Pin::new(&mut shard).poll(cx)
        }));
    }
    Ok(links)
}
