//! What a guest has of WASI, as the standard library and common crates use it.

use std::collections::{BTreeMap, BTreeSet};
use std::time::SystemTime;

use futures::future::try_join_all;

use super::*;

#[tokio::test]
async fn ordinary_crates_work_in_a_job_and_reach_nothing_outside() {
    let cluster = TestCluster::start(1).await;
    let grid = cluster.grid();
    grid.create::<Account>(CacheConfig::new("accounts").partitions(1)).await.unwrap();
    let (sender, mut lines) = mpsc::unbounded_channel();
    let compute = grid.compute(["accounts"]).on_log(move |line| drop(sender.send(line.text)));
    let module = built("tests/ordinary");

    calls_share_no_random_numbers(&compute, &module.job("draw")).await;
    let counts: BTreeMap<String, u32> = compute.affinity_call(1, &module.job("tally"), "7 of 12, 7").await.unwrap();
    assert_eq!(counts, [("7".into(), 2), ("12".into(), 1)].into());
    output_is_the_log(&compute, &module.job("chat"), &mut lines).await;
    nothing_is_in_reach(&compute, &module.job("reach")).await;
    a_sleeper_holds_up_nobody_and_can_be_stopped(&grid, &compute, &module.job("sleep"), &mut lines).await;
}

async fn calls_share_no_random_numbers(compute: &Compute, draw: &Job) {
    let micros = || SystemTime::UNIX_EPOCH.elapsed().unwrap().as_micros() as i64;
    let mut seen = BTreeSet::new();
    for _ in 0..50 {
        let before = micros();
        let (number, id, hash, time): (u64, String, u64, i64) = compute.affinity_call(1, draw, &()).await.unwrap();
        assert!((before..=micros()).contains(&time));
        seen.extend([number.to_string(), id, hash.to_string()]);
    }
    assert_eq!(seen.len(), 150);
}

async fn output_is_the_log(compute: &Compute, chat: &Job, lines: &mut mpsc::UnboundedReceiver<String>) {
    let mut heard = || std::iter::from_fn(|| lines.try_recv().ok()).collect::<Vec<_>>();
    for repeats in [1, 100_000, 1] {
        compute.affinity_run(1, chat, &repeats).await.unwrap();
        assert_eq!(heard(), ["one", "two", "three", "four", &"é".repeat(repeats)]);
    }
    assert_fails(compute.affinity_run(1, chat, &1_000_000).await, ErrorKind::JobFailed, "logged more than the limit");
    assert_eq!(heard().len(), 4);
}

async fn nothing_is_in_reach(compute: &Compute, job: &Job) {
    let reach = async |what: &str| compute.affinity_call::<String>(1, job, what).await;
    for (what, found) in [("file", "Err(NotFound)"), ("environment", "0"), ("input", "")] {
        assert_eq!(reach(what).await.as_deref(), Ok(found));
    }
    assert_fails(reach("network").await, ErrorKind::JobFailed, "of `wasi:sockets/");
    assert_fails(reach("exit").await, ErrorKind::JobFailed, "ends by returning");
}

async fn a_sleeper_holds_up_nobody_and_can_be_stopped(
    grid: &Grid,
    compute: &Compute,
    sleep: &Job,
    lines: &mut mpsc::UnboundedReceiver<String>,
) {
    const HOUR: u64 = 3_600_000;
    // After many calls that do not wait, the node tries the next on its own thread.
    for millis in [0; 20].into_iter().chain([50]) {
        assert!(compute.affinity_call::<u64>(1, sleep, &millis).await.unwrap() >= millis);
    }
    let hasty = compute.clone().timeout(Duration::from_millis(200));
    assert_fails(hasty.affinity_run(1, sleep, &u64::MAX).await, ErrorKind::JobFailed, "time limit");
    while lines.try_recv().is_ok() {}

    let patient = &compute.clone().timeout(Duration::from_secs(600));
    let sleepers = (0..8).map(|key| async move { patient.affinity_run(key, sleep, &HOUR).await.err().ok_or(()) });
    let wake = async {
        for _ in 0..8 {
            assert_eq!(lines.recv().await.as_deref(), Some("asleep"));
        }
        compute.affinity_run(1, sleep, &1).await.unwrap();
        for call in grid.running_calls().await.unwrap() {
            grid.cancel(call.id).await.unwrap();
        }
    };
    let (errors, ()) = tokio::join!(try_join_all(sleepers), wake);
    assert!(errors.unwrap().iter().all(|error| error.message().contains("cancelled")));
}
