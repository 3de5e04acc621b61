//! The list of an engine's readers.
//!
//! Registering a reader locks the list. Each shard's owner keeps its own copy of the list, and adds
//! the new readers to it only when the lock is free, so an owner never waits. Entries are weak
//! references, so dropping a reader takes no lock.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, PoisonError, RwLock, Weak};

use super::reader::{Progress, Reader, Sample};
#[cfg(feature = "tokio")]
use super::runtime::{RuntimeRegistration, WorkerSource};
use crate::util::{Clock, Nanos};

/// Where an owner gets one reader's samples from.
#[derive(Clone)]
pub(super) enum Source {
    Thread(Weak<Progress>),
    #[cfg(feature = "tokio")]
    Worker(WorkerSource),
}

impl Source {
    /// Returns `None` if the reader no longer exists.
    pub(super) fn sample(&mut self, now: Nanos) -> Option<Sample> {
        match self {
            Self::Thread(progress) => Some(progress.upgrade()?.sample(now)),
            #[cfg(feature = "tokio")]
            Self::Worker(worker) => worker.sample(now),
        }
    }

    fn is_alive(&self) -> bool {
        match self {
            Self::Thread(progress) => progress.strong_count() > 0,
            #[cfg(feature = "tokio")]
            Self::Worker(worker) => worker.is_alive(),
        }
    }
}

/// An engine's readers.
#[derive(Default)]
pub(crate) struct Readers {
    /// Each reader with its id, in order of id.
    sources: RwLock<Vec<(u64, Source)>>,
    /// Written under the lock. Owners read it without the lock, to learn of new readers.
    next_id: AtomicU64,
    #[cfg(feature = "tokio")]
    runtime: RuntimeRegistration,
}

impl Readers {
    /// Registers a plain thread.
    pub(crate) fn add_reader(&self, clock: &Clock) -> Reader {
        Reader::new(self.add_thread(clock.upper_bound()), clock.clone())
    }

    /// Registers the workers of the calling thread's tokio runtime, if it has one and `clock` is real.
    #[cfg_attr(not(feature = "tokio"), allow(unused_variables))]
    pub(crate) fn add_current_runtime(self: &Arc<Self>, clock: &Clock) {
        #[cfg(feature = "tokio")]
        if clock.manual().is_none() {
            let readers = Arc::downgrade(self);
            self.runtime.register(clock.clone(), move |worker| {
                readers.upgrade().map(|readers| readers.add_source(Source::Worker(worker)))
            });
        }
    }

    /// Registers a thread that has no input from before `now`, until the result is dropped.
    pub(super) fn add_thread(&self, now: Nanos) -> Arc<Progress> {
        let progress = Arc::new(Progress::new(now));
        self.add_source(Source::Thread(Arc::downgrade(&progress)));
        progress
    }

    fn add_source(&self, source: Source) {
        let mut sources = self.sources.write().unwrap_or_else(PoisonError::into_inner);
        sources.retain(|(_, source)| source.is_alive());
        sources.push((self.next_id.fetch_add(1, Relaxed), source));
    }

    /// Returns the readers whose id is at least `next_id`, and advances `next_id` past them.
    pub(super) fn list_new(&self, next_id: &mut u64) -> Vec<Source> {
        if self.next_id.load(Relaxed) > *next_id
            && let Ok(sources) = self.sources.try_read()
        {
            let first_id = std::mem::replace(next_id, self.next_id.load(Relaxed));
            return sources
                .iter()
                .filter(|(id, _)| *id >= first_id)
                .map(|(_, source)| source.clone())
                .collect();
        }
        Vec::new()
    }
}
