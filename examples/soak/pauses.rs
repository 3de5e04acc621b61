//! Sends `SIGSTOP` and `SIGCONT` to the soak test, as a debugger or a suspended container would.

use std::process::{self, Command};
use std::time::Duration;
use std::{env, io, thread};

use crate::common::print_row;

/// Runs this program in a child process with the same options, and pauses it at random intervals
/// until it exits.
pub fn run_in_child_process() -> io::Result<()> {
    let mut command = Command::new(env::current_exe()?);
    let mut child = command.args(env::args_os().skip(1)).arg("--no-pauses").spawn()?;
    let mut pauses = 0;
    let status = loop {
        if let Some(status) = child.try_wait()? {
            break status;
        }
        for (signal, max_wait_millis) in [(libc::SIGSTOP, 100), (libc::SIGCONT, 1000)] {
            // SAFETY: `kill` takes no pointers. The child has not been reaped, so the pid is still
            // its own.
            if unsafe { libc::kill(child.id() as libc::pid_t, signal) } != 0 {
                return Err(io::Error::last_os_error());
            }
            thread::sleep(Duration::from_millis(fastrand::u64(..max_wait_millis)));
        }
        pauses += 1;
    };
    if !status.success() {
        eprintln!("the soak ended with {status}");
        process::exit(1);
    }
    print_row("stopped and continued", format_args!("{pauses} times"));
    Ok(())
}
