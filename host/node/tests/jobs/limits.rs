//! Jobs that misbehave, calls that are wrong, and stopping both.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use futures::TryStreamExt;
use wasmgrid_client::{CallKind, Role};
use wasmgrid_node::{Allocator, Node};
use wasmgrid_sandbox::limits::long_calls_max;

use super::*;

#[tokio::test]
async fn a_misbehaving_job_fails_alone_with_the_cause_and_leaves_nothing() {
    let bank = Bank::open().await;
    let memory = async || -> u64 {
        bank.grid.status().await.unwrap().iter().map(|node| node.report.as_ref().unwrap().memory_bytes).sum()
    };
    bank.gain().await;
    let before = memory().await;
    let node = format!("on node {}", bank.accounts.locate(1).unwrap().primary().unwrap());
    for (fault, cause) in [
        ("spin", "time limit of 200ms"),
        ("scan", "time limit of 200ms"),
        ("recurse", "stack"),
        ("allocate", "limit of 256.0 MiB"),
        ("log", "logged more than"),
        ("result", "size limit"),
        ("panic", "src/lib.rs:"),
        ("panic", "a needle"),
        ("error", "second thoughts"),
        ("error", &node),
        ("handle", "77 is not the handle"),
        ("length", "malformed"),
    ] {
        let timeout = if cause.starts_with("time") { Duration::from_millis(200) } else { Compute::TIMEOUT_DEFAULT };
        for job in ["misbehave", "write_then"] {
            let outcome = bank.compute.clone().timeout(timeout).affinity_run(1, &bank.job(job), fault).await;
            assert_fails(outcome, ErrorKind::JobFailed, cause);
        }
    }
    assert_eq!(bank.gain().await, 0.into());
    eventually(async || memory().await <= before).await;
}

#[tokio::test]
async fn a_wrong_call_is_refused_with_the_cause() {
    let bank = Bank::open().await;
    let (compute, total) = (&bank.compute, bank.job("total"));
    assert_fails(bank.grid.compute(["acounts"]).affinity_run(1, &total, &()).await, ErrorKind::NotFound, "`accounts`");
    assert_fails(compute.affinity_run(1, &bank.job("totl"), &()).await, ErrorKind::NotFound, "`total`");
    assert_fails(compute.affinity_run(1, &bank.trials.only_job(), &()).await, ErrorKind::Refused, "name the one");
    assert_fails(compute.affinity_run("x", &total, &()).await, ErrorKind::Refused, "affinity key `id`");
    assert_fails(compute.affinity_run(None::<i64>, &total, &()).await, ErrorKind::Refused, "null");
    assert_fails(compute.partition_call::<()>(47, &total, &()).await, ErrorKind::Refused, "no partition 47");
    assert_fails(compute.affinity_call::<bool>(1, &total, &()).await, ErrorKind::Refused, "not a bool");
    assert_fails(compute.broadcast(&bank.job("calls"), &()).reduce::<u32>().await, ErrorKind::Refused, "no `reduce`");
    assert_fails(compute.affinity_run(1, &total, &"x".repeat(5 << 20)).await, ErrorKind::Refused, "arguments");
    assert_fails(compute.clone().timeout(Duration::MAX).affinity_run(1, &total, &()).await, ErrorKind::Refused, "time");
    assert_fails(compute.clone().memory(1000).affinity_run(1, &total, &()).await, ErrorKind::JobFailed, "--memory");

    let (top, wrong) = (built("top-customers").only_job(), serde_json::json!({ "n": "ten" }));
    assert_fails(compute.affinity_run(1, &top, &wrong).await, ErrorKind::JobFailed, "arguments: n: ");
    let junk = Module::from_bytes(&b"junk"[..]).unwrap().only_job();
    assert_fails(compute.affinity_run(1, &junk, &()).await, ErrorKind::Refused, "component");
    assert_fails(Module::from_bytes(vec![0; 49 << 20]), ErrorKind::Refused, "48 MiB");
}

#[tokio::test]
async fn a_running_job_is_listed_and_cancel_stops_it_on_every_node() {
    let bank = Bank::open().await;
    let (compute, mut lines) = bank.logging();
    let spinning =
        tokio::spawn(compute.broadcast(&bank.job("misbehave"), "spin").parts::<()>().try_collect::<Vec<_>>());
    for _ in 0..3 {
        assert_eq!(lines.recv().await.unwrap().text, "spinning");
    }
    let [call] = &bank.grid.running_calls().await.unwrap()[..] else { panic!("one call runs") };
    assert_eq!((call.kind, &*call.what, call.nodes.len()), (CallKind::Job, "misbehave", 3));
    assert_fails(bank.cluster.connect(Role::Reader).await.cancel(call.id).await, ErrorKind::Refused, "writer");
    bank.grid.cancel(call.id).await.unwrap();
    assert_fails(spinning.await.unwrap(), ErrorKind::JobFailed, "cancelled");
    bank.await_no_calls().await;
    assert_fails(bank.grid.cancel(call.id).await, ErrorKind::NotFound, "no call");
}

#[tokio::test]
async fn dropping_a_call_stops_it_everywhere_and_frees_its_rows() {
    let bank = Bank::open().await;
    let (compute, mut lines) = bank.logging();
    let call = compute.timeout(Duration::from_secs(600)).each_partition(&bank.job("write_then"), "spin");
    let spinning = tokio::spawn(call.parts::<()>().try_collect::<Vec<_>>());
    lines.recv().await.unwrap();
    spinning.abort();
    bank.await_no_calls().await;
    assert_eq!(bank.compute.each_partition(&bank.job("bonus"), &()).reduce().await, Ok(Decimal::from(ACCOUNTS)));
    assert_eq!(bank.gain().await, ACCOUNTS.into());
}

#[tokio::test]
async fn short_calls_pass_more_endless_ones_than_there_are_cores() {
    let bank = Bank::open().await;
    let (compute, mut lines) = bank.logging();
    let endless = (2 * std::thread::available_parallelism().unwrap().get()).min(long_calls_max(1));
    let mut spinning = tokio::task::JoinSet::new();
    for _ in 0..endless {
        let (compute, spin) = (compute.clone().timeout(Duration::from_secs(600)), bank.job("misbehave"));
        spinning.spawn(async move { compute.affinity_run(1, &spin, "spin").await });
        lines.recv().await.unwrap();
    }
    assert_eq!(bank.compute.affinity_call(1, &bank.job("exists"), &1).await, Ok(true));
    assert!(spinning.try_join_next().is_none());
    spinning.shutdown().await;
    bank.await_no_calls().await;
}

#[tokio::test]
async fn a_job_is_stopped_when_the_process_holds_far_more_than_its_budget() {
    static HELD: AtomicU64 = AtomicU64::new(0);
    let mut cluster = TestCluster::start_with(1, |config| config.max_memory = Some(1 << 30)).await;
    cluster.kill(0).await;
    let node = Node::start(cluster.config(0).clone()).await.unwrap();
    node.watch_memory(Allocator { held: || HELD.load(Relaxed), release: || () }).unwrap();
    let accounts = cluster.grid().create::<Account>(CacheConfig::new("accounts")).await.unwrap();
    accounts.put(&Account { id: 1, balance: 1.into() }).await.unwrap();
    let (trials, compute) = (built("tests/trials"), cluster.grid().compute(["accounts"]));

    let growing = compute.clone().on_log(|_| HELD.store(5 << 28, Relaxed));
    let outcome = growing.affinity_run(1, &trials.job("misbehave"), "spin").await;
    assert_fails(outcome, ErrorKind::Unavailable, "n1 ran out of memory");
    assert!(accounts.get(1).await.unwrap().is_some());
    HELD.store(1 << 30, Relaxed);
    assert_eq!(compute.affinity_call(1, &trials.job("exists"), &1).await, Ok(true));
}
