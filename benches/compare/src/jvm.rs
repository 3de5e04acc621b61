//! Compiles and starts the Java half of the harness.

use std::env;
use std::ffi::OsString;
use std::fs;
use std::process::Command;

use anyhow::{Context, Result, ensure};

use crate::case::Case;
use crate::contenders::{Contender, EntryPoint};
use crate::options::Options;
use crate::plan::PlannedCase;

const SOURCES: [(&str, &str); 6] = [
    ("Compare.java", include_str!("../java/Compare.java")),
    ("Contender.java", include_str!("../java/Contender.java")),
    ("ExpiryLog.java", include_str!("../java/ExpiryLog.java")),
    ("ProcessStats.java", include_str!("../java/ProcessStats.java")),
    ("Rng.java", include_str!("../java/Rng.java")),
    ("Throughput.java", include_str!("../java/Throughput.java")),
];

const FLAGS: [&str; 5] = [
    // The collector with the best throughput, on huge pages that are faulted in beforehand.
    "-XX:+UseParallelGC",
    "-XX:+UseTransparentHugePages",
    "-XX:+AlwaysPreTouch",
    // CPU time is summed over live threads, so none may exit.
    "-XX:-UseDynamicNumberOfCompilerThreads",
    // Standard output carries the sample.
    "-Xlog:disable",
];

pub struct Jvm {
    pub version: String,
    class_path: OsString,
}

impl Jvm {
    /// Compiles the Java sources if `plan` has a JVM contender. If the JDK or Netty's jar is
    /// missing, removes those contenders from `plan` and prints a message.
    pub fn prepare_for(plan: &mut Vec<PlannedCase>, options: &Options) -> Result<Option<Self>> {
        let on_jvm = |contender: &Contender| matches!(contender.program, EntryPoint::Jvm(_));
        if !plan.iter().flat_map(|planned| &planned.contenders).any(on_jvm) {
            return Ok(None);
        }
        let jar = &options.netty_jar;
        let missing = match Command::new("javac").arg("-version").output() {
            Ok(output) if output.status.success() && jar.is_file() => {
                let version = String::from_utf8_lossy(&output.stdout).replace("javac", "Java");
                return Self::compile(version.trim().to_owned(), options).map(Some);
            }
            Ok(output) if output.status.success() => format!("{} (see --netty-jar)", jar.display()),
            _ => "JDK on the PATH".to_owned(),
        };
        eprintln!("Skipping netty and jdk: found no {missing}");
        plan.iter_mut()
            .for_each(|planned| planned.contenders.retain(|contender| !on_jvm(contender)));
        plan.retain(|planned| !planned.contenders.is_empty());
        ensure!(!plan.is_empty(), "all selected contenders need the JVM");
        Ok(None)
    }

    fn compile(version: String, options: &Options) -> Result<Self> {
        let directory = options.out.join("java");
        fs::create_dir_all(&directory)?;
        let class_path = env::join_paths([&directory, &options.netty_jar])?;
        let mut javac = Command::new("javac");
        javac.arg("-cp").arg(&class_path).arg("-d").arg(&directory);
        for (name, source) in SOURCES {
            fs::write(directory.join(name), source)?;
            javac.arg(directory.join(name));
        }
        let status = javac.status().context("cannot run javac")?;
        ensure!(status.success(), "javac failed with {}", options.netty_jar.display());
        Ok(Self { version, class_path })
    }

    pub fn build_command(&self, contender: &str, workload: &str, case: &Case) -> Command {
        let heap_mib = 512 + case.timers / 2_000;
        let mut java = Command::new("java");
        java.args(FLAGS)
            .args([format!("-Xms{heap_mib}m"), format!("-Xmx{heap_mib}m")])
            .arg(format!("-Xmn{}m", heap_mib / 2))
            .arg("-cp")
            .arg(&self.class_path)
            .args(["Compare", contender, workload])
            .args([case.timers, case.threads].map(|count| count.to_string()))
            .args([case.tick, case.window].map(|span| span.as_nanos().to_string()))
            .arg(case.quick.to_string());
        java
    }
}
