//! The models. Each builds a fixture, races two or three threads, and lists every allowed outcome.

use std::cell::Cell;

use crate::sys::sync::{explore, race};

/// Lists a file's models. An unlisted model causes a dead-code warning.
macro_rules! models {
    ($($model:ident),* $(,)?) => {
        pub(super) const MODELS: &[super::Model] =
            &[$(super::Model(concat!(module_path!(), "::", stringify!($model)), $model)),*];
    };
}

mod firing;
mod fixture;
mod free_slots;
mod heartbeats;
mod hosted;
mod litmus;
mod pages;
mod parking;
mod ring;
mod scheduler;
mod shutdown;
mod slot_sets;
mod value_guards;

thread_local!(static CURRENT_MODEL: Cell<&'static str> = const { Cell::new("") });

/// One model.
#[derive(Clone, Copy, Debug)]
pub struct Model(&'static str, fn());

impl Model {
    /// Returns the name, as `module::function`.
    pub fn name(self) -> &'static str {
        self.0.split_once("models::").map_or(self.0, |(_, name)| name)
    }

    /// Runs the model, and panics if it fails. The process must then exit without unwinding.
    pub fn run(self) {
        CURRENT_MODEL.set(self.name());
        self.1();
    }
}

/// Every model.
pub fn all() -> impl Iterator<Item = Model> {
    let files = [
        litmus::MODELS,
        ring::MODELS,
        slot_sets::MODELS,
        firing::MODELS,
        free_slots::MODELS,
        parking::MODELS,
        shutdown::MODELS,
        pages::MODELS,
        value_guards::MODELS,
        heartbeats::MODELS,
        hosted::MODELS,
        scheduler::MODELS,
    ];
    files.into_iter().flatten().copied()
}

/// The name of the model that this thread is running.
pub fn current_model_name() -> &'static str {
    CURRENT_MODEL.get()
}
