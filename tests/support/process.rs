//! Re-runs a test in a child process, to isolate its global state or to stop it with `SIGSTOP`.
//!
//! The child requests a stall with a line on its stdout. The parent writes a line to the child's
//! stdin after `SIGCONT`.

use std::io::{self, BufRead, BufReader, Write};
use std::process::{Command, Stdio};
use std::time::Duration;
use std::{env, thread};

const IS_CHILD: &str = "SHARDWHEEL_TEST_CHILD";
/// The environment variable that names the emulator for cross-compiled tests.
const RUNNER: &str = "SHARDWHEEL_TEST_RUNNER";
const REQUEST: &str = "stall me for ";

/// The child's handle for requesting stalls from its parent process.
pub struct ParentProcess(());

impl ParentProcess {
    /// Returns once this whole process has been stopped for at least `length`.
    pub fn stall(&self, length: Duration) {
        println!("{REQUEST}{}", humantime::format_duration(length));
        io::stdin().lines().next().expect("the parent process closed stdin").unwrap();
    }
}

/// The command that runs the calling test, and no other.
fn current_test_command() -> Command {
    let program = env::current_exe().unwrap();
    let mut child = Command::new(&program);
    if let Some(emulator) = env::var_os(RUNNER) {
        child = Command::new(emulator);
        child.arg(program);
    }
    child.args([thread::current().name().unwrap(), "--exact", "--include-ignored", "--nocapture"]);
    child.env(IS_CHILD, "1");
    child
}

/// Runs `test` alone in a child process, so that no other test shares its globals or its memory.
pub fn run_in_child_process(test: impl FnOnce()) {
    if env::var_os(IS_CHILD).is_some() {
        return test();
    }
    let output = current_test_command().output().unwrap();
    eprint!("{}", String::from_utf8_lossy(&output.stderr));
    let passed = String::from_utf8_lossy(&output.stdout).contains(" 1 passed");
    assert!(output.status.success() && passed, "the child ended with {}", output.status);
}

/// Runs `test` in a child process, which it can ask the parent to stop and continue.
#[cfg(unix)]
pub fn run_in_stoppable_child(test: impl FnOnce(&ParentProcess)) {
    if env::var_os(IS_CHILD).is_some() {
        return test(&ParentProcess(()));
    }
    let mut child =
        current_test_command().stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    let mut stalls = 0;
    for line in BufReader::new(child.stdout.take().unwrap()).lines() {
        if let Some((_, length)) = line.unwrap().split_once(REQUEST) {
            let length = humantime::parse_duration(length).unwrap();
            signal(&child, libc::SIGSTOP);
            thread::sleep(length);
            signal(&child, libc::SIGCONT);
            writeln!(child.stdin.as_ref().unwrap()).unwrap();
            stalls += 1;
        }
    }
    assert!(child.wait().unwrap().success(), "the test failed in the child");
    assert!(stalls > 0, "the child never stalled");
}

#[cfg(unix)]
fn signal(child: &std::process::Child, signal: libc::c_int) {
    // SAFETY: `kill` touches no memory. The child has not been waited for, so the id is still its own.
    assert_eq!(unsafe { libc::kill(child.id() as libc::pid_t, signal) }, 0);
}

/// Returns the resident set size of this process.
pub fn resident_bytes() -> usize {
    memory_stats::memory_stats().unwrap().physical_mem
}

/// Runs `test` in a forked copy of this process, which has no other threads. Fails if it panics, or
/// hangs for 20 s.
#[cfg(unix)]
pub fn run_in_fork(test: impl FnOnce()) {
    // SAFETY: the child runs only `test`, and leaves by `_exit` without returning to the harness.
    unsafe {
        let child = libc::fork();
        if child == 0 {
            libc::alarm(20);
            let outcome = std::panic::catch_unwind(std::panic::AssertUnwindSafe(test));
            libc::_exit(outcome.is_err().into());
        }
        let mut status = 0;
        assert_eq!(libc::waitpid(child, &mut status, 0), child);
        assert_eq!(status, 0, "the forked child failed");
    }
}

/// Makes `sched_setaffinity` kill the process, as systemd's `SystemCallFilter=~@resources` does. It
/// binds this thread and those that it starts.
#[cfg(target_os = "linux")]
pub fn forbid_setting_affinity() {
    let step = |code: u32, skip, k| libc::sock_filter { code: code as u16, jt: 0, jf: skip, k };
    let mut steps = [
        step(libc::BPF_LD | libc::BPF_W | libc::BPF_ABS, 0, 0),
        step(libc::BPF_JMP | libc::BPF_JEQ, 1, libc::SYS_sched_setaffinity as u32),
        step(libc::BPF_RET, 0, libc::SECCOMP_RET_KILL_PROCESS),
        step(libc::BPF_RET, 0, libc::SECCOMP_RET_ALLOW),
    ];
    let filter = libc::sock_fprog { len: steps.len() as u16, filter: steps.as_mut_ptr() };
    // SAFETY: the kernel only reads the filter, which outlives the call.
    unsafe {
        assert_eq!(libc::prctl(libc::PR_SET_NO_NEW_PRIVS, 1_usize, 0_usize, 0_usize, 0_usize), 0);
        assert_eq!(
            libc::prctl(libc::PR_SET_SECCOMP, libc::SECCOMP_MODE_FILTER as usize, &filter),
            0
        );
    }
}
