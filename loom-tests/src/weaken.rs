//! Weakens one of the library's orderings at run time, so that `mutate-orderings.sh` builds once.
//!
//! - `MODELS_WEAKEN="src/shard/ring.rs:61 Acquire Relaxed"` replaces that ordering on that line.
//! - `MODELS_LIST_ORDERINGS=1` prints each ordering that a model reaches, in the form `ordering
//!   src/shard/ring.rs:61 Acquire`.

use std::cell::RefCell;
use std::collections::HashMap;
use std::env;
use std::panic::Location;
use std::sync::atomic::Ordering::{self, AcqRel, Acquire, Relaxed, Release};

type CallSite = (*const Location<'static>, Ordering);

/// Returns `written`, or the weaker ordering that `MODELS_WEAKEN` selects for the call site.
#[track_caller]
pub(super) fn effective_ordering(written: Ordering) -> Ordering {
    thread_local!(static CACHE: RefCell<HashMap<CallSite, Ordering>> = RefCell::default());
    if written == Relaxed {
        return written;
    }
    let location = Location::caller();
    CACHE.with_borrow_mut(|cache| {
        *cache.entry((location, written)).or_insert_with(|| resolve_ordering(location, written))
    })
}

fn resolve_ordering(location: &Location<'_>, written: Ordering) -> Ordering {
    let library_file = location.file().rsplit_once("../src/").map(|(_, file)| file);
    let Some(file) = library_file.filter(|file| !file.contains("loom-tests")) else {
        return written;
    };
    let site = format!("src/{file}:{} {written:?}", location.line());
    if env::var_os("MODELS_LIST_ORDERINGS").is_some() {
        eprintln!("ordering {site}");
    }
    let request = env::var("MODELS_WEAKEN").unwrap_or_default();
    let is_requested = |weaker: &Ordering| request == format!("{site} {weaker:?}");
    [Relaxed, Acquire, Release, AcqRel].into_iter().find(is_requested).unwrap_or(written)
}
