//! Runs each model as a test.

use std::{panic, process};

use libtest_mimic::{Arguments, Trial};

fn main() {
    // Unwinding would run destructors in a failed execution, and free data that its suspended
    // threads still borrow. So the first failure exits the process.
    let report = panic::take_hook();
    panic::set_hook(Box::new(move |failure| {
        report(failure);
        eprintln!("model {} failed", shardwheel_loom::models::current_model_name());
        process::exit(101);
    }));
    let trials = shardwheel_loom::models::all().map(|model| {
        Trial::test(model.name(), move || {
            model.run();
            Ok(())
        })
    });
    libtest_mimic::run(&Arguments::from_args(), trials.collect()).exit();
}
