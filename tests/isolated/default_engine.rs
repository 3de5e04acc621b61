//! The process-wide default engine of `time`.

use shardwheel::time::{Duration, Engine, Handle, sleep};
use shardwheel::{Builder, ManualClock};

use crate::support::process::run_in_child_process;

#[test]
fn make_default_selects_first_engine_for_free_functions() {
    run_in_child_process(|| {
        let clock = ManualClock::new();
        let spawn = || Engine::spawn(Builder::new().shards(1).clock(clock.clone())).unwrap();
        assert_eq!(format!("{:?}", Handle::default()), "Handle::default()");
        // None of these needs a timer, so none starts an engine.
        assert_eq!((Handle::default().stats().shards.len(), Handle::default().pending()), (0, 0));
        futures_executor::block_on(sleep(Duration::ZERO));
        drop(sleep(Duration::from_secs(1)));
        spawn().make_default().unwrap();
        assert!(spawn().make_default().is_err());

        let day = sleep(Duration::from_hours(24));
        assert!(!day.is_elapsed());
        clock.advance(Duration::from_hours(24));
        assert!(day.is_elapsed());
    });
}

#[test]
fn make_default_overrides_runtime_timers() {
    run_in_child_process(|| {
        let clock = ManualClock::new();
        Engine::spawn(Builder::new().clock(clock.clone())).unwrap().make_default().unwrap();
        tokio::runtime::Builder::new_current_thread().build().unwrap().block_on(async {
            let day = tokio::spawn(sleep(Duration::from_hours(24)));
            tokio::task::yield_now().await;
            clock.advance(Duration::from_hours(24));
            day.await.unwrap();
        });
    });
}

#[cfg(target_os = "linux")]
mod on_linux {
    use std::{fs, thread};

    use super::*;
    use crate::support::ms;
    use crate::support::process::{forbid_setting_affinity, run_in_fork};

    fn sleep_briefly() {
        futures_executor::block_on(sleep(ms(10)));
    }

    fn parse_status_field(status: &str, name: &str) -> String {
        status.lines().find_map(|line| line.strip_prefix(name)).unwrap().trim().into()
    }

    /// A field from the status of each of the default engine's threads.
    fn read_engine_thread_fields(name: &str) -> Vec<String> {
        let threads = fs::read_dir("/proc/self/task").unwrap().map(|entry| entry.unwrap().path());
        let statuses = threads.filter_map(|path| fs::read_to_string(path.join("status")).ok());
        let engine_statuses =
            statuses.filter(|status| parse_status_field(status, "Name:").starts_with("sw-time"));
        engine_statuses.map(|status| parse_status_field(&status, name)).collect()
    }

    #[test]
    fn sleep_from_pinned_thread_does_not_pin_default_engine() {
        run_in_child_process(|| {
            let first_user = thread::spawn(|| {
                let core = *core_affinity::get_core_ids().unwrap().last().unwrap();
                assert!(core_affinity::set_for_current(core));
                sleep_briefly();
                assert_eq!(core_affinity::get_core_ids(), Some(vec![core]));
            });
            first_user.join().unwrap();
            let name = "Cpus_allowed_list:";
            let all_cores =
                parse_status_field(&fs::read_to_string("/proc/self/status").unwrap(), name);
            let threads = thread::available_parallelism().unwrap().get().min(4);
            assert_eq!(read_engine_thread_fields(name), vec![all_cores; threads]);
        });
    }

    #[test]
    fn sleep_starts_default_engine_with_signals_blocked() {
        run_in_child_process(|| {
            sleep_briefly();
            let masks = read_engine_thread_fields("SigBlk:");
            assert!(!masks.is_empty());
            for mask in masks.iter().map(|mask| u64::from_str_radix(mask, 16).unwrap()) {
                for signal in [libc::SIGTERM, libc::SIGINT, libc::SIGHUP, libc::SIGCHLD] {
                    assert_eq!(mask >> (signal - 1) & 1, 1, "signal {signal}");
                }
            }
        });
    }

    #[test]
    fn sleep_in_runtime_starts_no_thread() {
        run_in_child_process(|| {
            let runtime = tokio::runtime::Builder::new_current_thread().enable_time().build();
            runtime.unwrap().block_on(sleep(ms(10)));
            assert_eq!(read_engine_thread_fields("Name:").is_empty(), cfg!(feature = "tokio"));
        });
    }

    #[test]
    fn sleep_starts_default_engine_when_setting_affinity_is_fatal() {
        run_in_child_process(|| {
            forbid_setting_affinity();
            sleep_briefly();
            assert!(!read_engine_thread_fields("Name:").is_empty());
        });
    }

    #[test]
    fn sleep_wakes_in_forked_child_and_grandchild() {
        run_in_child_process(|| {
            sleep_briefly();
            let mut inherited = sleep(ms(200));
            assert!(futures_util::FutureExt::now_or_never(&mut inherited).is_none());
            run_in_fork(|| {
                sleep_briefly();
                futures_executor::block_on(&mut inherited);
                run_in_fork(sleep_briefly);
            });
        });
    }
}
