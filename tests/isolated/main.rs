//! Tests that need a process to themselves. Each runs again, alone, in a child process.

mod default_engine;
mod limits;
mod memory;
mod out_of_memory;
mod process;
#[path = "../support/mod.rs"]
mod support;
