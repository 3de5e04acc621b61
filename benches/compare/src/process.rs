//! The parent and child sides of a measuring process.
//!
//! The child takes a JSON request as an argument and prints one line of JSON per sample. If it ages
//! its slots on the real clock, it first prints [`READY`] and waits for its standard input to
//! close.

use std::io::{BufRead, BufReader};
use std::process::{Child, Command, Stdio};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::thread;
use std::time::Instant;

use anyhow::{Context, Result, bail, ensure};
use serde::{Deserialize, Serialize};

use crate::aging::READY;
use crate::case::{Case, Sample};
use crate::contenders::EntryPoint;
use crate::jvm::Jvm;
use crate::plan::PlannedCase;
use crate::server;
use crate::workloads::Workload;

#[derive(Serialize, Deserialize)]
struct Request {
    contenders: Vec<String>,
    case: Case,
}

/// Runs the measurements in the JSON `request` in this process, and prints the samples.
pub fn serve_request(catalog: &[Workload], request: &str) -> Result<()> {
    let Request { contenders, case } = serde_json::from_str(request)?;
    let workloads = catalog.iter().filter(|workload| workload.name == case.workload);
    let candidates = workloads.flat_map(|workload| &workload.contenders);
    let (mut samples, mut specs) = (Vec::new(), Vec::new());
    for contender in
        candidates.filter(|contender| contenders.iter().any(|name| name == contender.name))
    {
        match contender.program {
            EntryPoint::Native(run) => samples.push(run(&case)),
            EntryPoint::Server(spec) => specs.push(spec),
            EntryPoint::Jvm(_) => bail!("{} does not run in this process", contender.name),
        }
    }
    if !specs.is_empty() {
        samples = server::measure(&case, &specs);
    }
    for sample in samples {
        println!("{}", serde_json::to_string(&sample)?);
    }
    Ok(())
}

/// A handle to a measuring process. Dropping it kills the process.
pub struct Process {
    child: Child,
    lines: Receiver<String>,
}

impl Process {
    pub fn start(planned: &PlannedCase, indices: &[usize], jvm: Option<&Jvm>) -> Result<Self> {
        let first = &planned.contenders[indices[0]];
        let mut command = if let EntryPoint::Jvm(workload) = first.program {
            jvm.context("the Java sources were not compiled")?.build_command(
                first.name,
                workload,
                &planned.case,
            )
        } else {
            let contenders = indices.iter().map(|&index| planned.contenders[index].name.to_owned());
            let case = Case { aged: planned.needs_aging(indices), ..planned.case.clone() };
            let request = Request { contenders: contenders.collect(), case };
            let mut command = Command::new(std::env::current_exe()?);
            command.arg("--measure").arg(serde_json::to_string(&request)?);
            command
        };
        command.stdin(Stdio::piped()).stdout(Stdio::piped());
        let mut child = command.spawn().context("failed to spawn the measuring process")?;
        let output = BufReader::new(child.stdout.take().context("the child has no stdout pipe")?);
        let (sender, lines) = mpsc::channel();
        thread::spawn(move || {
            output.lines().map_while(Result::ok).try_for_each(|line| sender.send(line))
        });
        Ok(Self { child, lines })
    }

    pub fn wait_until_ready(mut self, deadline: Instant) -> Result<Self> {
        ensure!(self.next_line(deadline)? == READY, "expected the line {READY:?} after aging");
        Ok(self)
    }

    /// Closes the child's standard input, which resumes it if it is waiting after aging.
    pub fn release(mut self) -> Self {
        self.child.stdin = None;
        self
    }

    pub fn finish(mut self, samples: usize, deadline: Instant) -> Result<Vec<Sample>> {
        let sample = |_| {
            serde_json::from_str(&self.next_line(deadline)?).context("output is not a JSON sample")
        };
        (0..samples).map(sample).collect()
    }

    fn next_line(&mut self, deadline: Instant) -> Result<String> {
        match self.lines.recv_timeout(deadline - Instant::now()) {
            Ok(line) => Ok(line),
            Err(RecvTimeoutError::Timeout) => bail!("killed after exceeding --time-limit"),
            Err(RecvTimeoutError::Disconnected) => bail!("crashed ({})", self.child.wait()?),
        }
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        // Both fail only if the process has been reaped already.
        _ = self.child.kill();
        _ = self.child.wait();
    }
}
