//! Reminders that outlive the process: saved at shutdown, and restored on the next start.
//!
//! An `Instant` is valid only within one process, so deadlines are saved as `SystemTime`. This
//! example defines the JSON format. The library has no storage format.

use std::error::Error;
use std::fs::{self, File};
use std::io::{ErrorKind, Write};
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::sync::mpsc;
use std::time::{Duration, Instant, SystemTime};

use clap::Parser;
use shardwheel::{Builder, Route, Timer};

type Result<T> = std::result::Result<T, Box<dyn Error>>;
type SavedReminders = Vec<(SystemTime, String)>;

/// Prints reminders when they are due, and saves the pending ones to a file for the next run.
#[derive(Parser)]
struct Options {
    /// The file that stores the reminders. It is created if it does not exist.
    file: PathBuf,
    /// A new reminder, such as "90s=tea". May be repeated.
    #[arg(long, value_name = "DELAY=TEXT", value_parser = parse_reminder)]
    add: Vec<(Duration, String)>,
    /// How long to run before shutting down. Ctrl-C shuts down sooner.
    #[arg(long, default_value = "2s", value_parser = humantime::parse_duration)]
    run_for: Duration,
}

fn parse_reminder(argument: &str) -> std::result::Result<(Duration, String), String> {
    let (delay, text) = argument.split_once('=').ok_or("expected DELAY=TEXT, but found no '='")?;
    Ok((humantime::parse_duration(delay).map_err(|error| error.to_string())?, text.into()))
}

fn main() -> ExitCode {
    match run(Options::parse()) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error}");
            ExitCode::FAILURE
        }
    }
}

fn run(Options { file, add, run_for }: Options) -> Result<()> {
    let saved = load_reminders(&file)
        .map_err(|error| format!("cannot restore {file:?} (the file is unmodified): {error}"))?;
    println!("restored {}", saved.len());

    let (interrupt_sender, interrupt_receiver) = mpsc::channel();
    ctrlc::set_handler(move || _ = interrupt_sender.send(()))?;
    let engine =
        Builder::new().spawn(|_, timer: Timer<String>| println!("due: {}", timer.value))?;
    // A reminder whose deadline passed between runs gets a zero delay, and fires immediately.
    let time_until = |time: SystemTime| time.duration_since(SystemTime::now()).unwrap_or_default();
    for (delay, text) in saved.into_iter().map(|(time, text)| (time_until(time), text)).chain(add) {
        engine.timers().schedule(Route::hash(&text), delay, text)?;
    }
    let _ = interrupt_receiver.recv_timeout(run_for);

    let pending = engine.shutdown();
    // Read `Instant` first: a pause between the two reads then makes deadlines later, never
    // earlier.
    let (now, system_now) = (Instant::now(), SystemTime::now());
    let to_saved_reminder = |timer: Timer<String>| {
        (system_now + timer.deadline.saturating_duration_since(now), timer.value)
    };
    let pending: SavedReminders = pending.into_iter().map(to_saved_reminder).collect();
    let json = serde_json::to_string_pretty(&pending)?;
    replace_atomically(&file, &json)
        .map_err(|error| format!("cannot save {file:?}: {error}\n{json}"))?;
    println!("saved {}", pending.len());
    Ok(())
}

/// Parses the whole file or fails. The file is not modified, so it survives a crash of this run.
fn load_reminders(file: &Path) -> Result<SavedReminders> {
    match fs::read(file) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(SavedReminders::new()),
        bytes => Ok(serde_json::from_slice(&bytes?)?),
    }
}

/// Writes `text` to a temporary file and renames it, so a crash leaves the old or the new contents.
fn replace_atomically(file: &Path, text: &str) -> std::io::Result<()> {
    let mut temp_path = file.as_os_str().to_owned();
    temp_path.push(".new");
    let mut temp_file = File::create(&temp_path)?;
    temp_file.write_all(text.as_bytes())?;
    temp_file.sync_all()?;
    fs::rename(temp_path, file)
}
