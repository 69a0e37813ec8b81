//! Runs each seed in a process of its own. tokio mixes a count of the process's runtimes into its random choices, so
//! only there is a run the same whatever ran before it or beside it.

use std::env;
use std::ops::Range;
use std::process::{Command, Stdio};

use crate::random;

const SEEDS_DEFAULT: Range<u64> = 0..16;
/// Set for the process that runs a seed.
const SEED_VARIABLE: &str = "WASMGRID_SEED_OF_THIS_PROCESS";
const SUMMARY_PREFIX: &str = "summary: ";

/// What a run that broke no promise came to.
#[derive(Debug, PartialEq)]
pub struct Summary {
    /// How many answers it checked.
    pub answers: u64,
    /// Of every packet's time, way and size, and of the whole journal.
    pub digest: u64,
}

#[test]
fn random_faults_break_no_promise() {
    if let Ok(seed) = env::var(SEED_VARIABLE) {
        let Summary { answers, digest } = random::run(seed.parse().unwrap());
        return println!("{SUMMARY_PREFIX}{answers} {digest}");
    }
    let seeds = env::var("WASMGRID_SEEDS").map_or(SEEDS_DEFAULT, |seeds| {
        let (from, to) = seeds.split_once("..").expect("WASMGRID_SEEDS is a range, such as 0..100");
        from.parse().unwrap()..to.parse().unwrap()
    });
    let (mut answers, mut failed) = (0, Vec::new());
    for seed in seeds.clone() {
        match run_apart(seed) {
            Some(summary) => answers += summary.answers,
            None => failed.push(seed),
        }
    }
    assert!(failed.is_empty(), "these seeds failed: {failed:?}; run one with WASMGRID_SEEDS=N..N+1");
    assert!(answers >= 50 * (seeds.end - seeds.start), "only {answers} requests were answered");
    println!("seeds {seeds:?}: no violation in {answers} answers");
}

#[cfg(all(target_os = "linux", target_env = "gnu"))]
#[test]
fn a_seed_replays_exactly() {
    // The first also runs jobs.
    let [first, second] = [8, 9].map(|seed| {
        let summary = run_apart(seed).unwrap();
        assert_eq!(run_apart(seed).unwrap(), summary, "seed {seed}");
        summary.digest
    });
    assert_ne!(first, second);
}

/// A node restarts and sweeps expired rows, while a reader that it told the time still waits for a paused node.
#[test]
fn a_snapshot_misses_no_row_that_was_swept_after_its_time() {
    assert!(run_apart(995).is_some());
}

/// `None` if the run failed, and has printed its journal.
fn run_apart(seed: u64) -> Option<Summary> {
    let mut command = Command::new(env::current_exe().unwrap());
    command.args(["--exact", "seeds::random_faults_break_no_promise", "--nocapture"]);
    let output = command.env(SEED_VARIABLE, seed.to_string()).stderr(Stdio::inherit()).output().unwrap();
    let printed = String::from_utf8(output.stdout).unwrap();
    let mut numbers = printed.split_once(SUMMARY_PREFIX)?.1.split_whitespace().map(|word| word.parse().unwrap());
    Some(Summary { answers: numbers.next()?, digest: numbers.next()? }).filter(|_| output.status.success())
}
