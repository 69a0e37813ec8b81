//! Jobs that write: all or nothing, once, and only for those who may.

use futures::future::try_join_all;
use futures::{StreamExt, TryStreamExt};
use wasmgrid_client::{Column, Role, Type, ValueRef};
use wasmgrid_model::{PartitionId, WriteId};
use wasmgrid_net::message::{AsOf, CallId, JobCall, JobRequest, ModuleHash, Response, RowsTo};
use wasmgrid_routing::{Policy, Route};

use super::*;

#[tokio::test]
async fn a_writer_commits_whole_across_caches_and_only_in_its_scope() {
    let bank = Bank::open().await;
    let enter =
        async |key: i64, open, account: i64| bank.compute.affinity_run(key, &bank.job("enter"), &(open, account)).await;
    assert_fails(enter(500, false, 500).await, ErrorKind::Refused, "accounts");
    assert_fails(enter(500, true, 1).await, ErrorKind::JobFailed, "outside this job's scope");
    assert_fails(enter(1, true, 1).await, ErrorKind::JobFailed, "already has a row");
    assert_eq!((bank.accounts.len().await, bank.entries.len().await), (Ok(100), Ok(0)));
    enter(500, true, 500).await.unwrap();
    assert_eq!((bank.accounts.len().await, bank.entries.len().await), (Ok(101), Ok(1)));

    let bonus = bank.job("bonus");
    assert_fails(bank.compute.broadcast(&bonus, &()).reduce::<Decimal>().await, ErrorKind::Refused, "--each-partition");
    assert_eq!(bank.compute.each_partition(&bonus, &()).reduce().await, Ok(Decimal::from(101)));
    assert_eq!(bank.gain().await, 101.into());
}

#[tokio::test]
async fn a_request_id_applies_once_per_key_and_is_not_for_anything_else() {
    let bank = Bank::open().await;
    let (compute, credit) = (bank.compute.clone().request_id("pay"), built("credit").only_job());
    for _ in 0..2 {
        for id in 0..30 {
            assert_eq!(compute.affinity_call(id, &credit, "1").await, Ok(Decimal::from(id + 1)));
        }
    }
    assert_eq!(compute.affinity_run(0, &credit, "2").await.unwrap_err().kind(), ErrorKind::Refused);
    assert_fails(compute.request_id("").affinity_run(0, &credit, "1").await, ErrorKind::Refused, "request id");
    assert_eq!(bank.gain().await, 30.into());
}

#[tokio::test]
async fn a_call_that_stopped_half_way_says_so_and_can_be_finished() {
    let bank = Bank::open().await;
    let last = (0..ACCOUNTS).max_by_key(|&id| bank.accounts.locate(id).unwrap().partition()).unwrap();
    bank.entries.put(&Entry { number: -1, account: last }).await.unwrap();
    let (compute, bonus) = (bank.compute.clone().request_id("january"), bank.job("bonus"));
    let mut outcomes: Vec<_> = compute.each_partition(&bonus, &()).parts::<Decimal>().collect().await;
    assert_fails(outcomes.pop().unwrap(), ErrorKind::Partial, "negative number");
    assert_eq!(bank.gain().await, outcomes.into_iter().map(|part| part.unwrap().result).sum());
    assert_fails(compute.each_partition(&bonus, &()).reduce::<Decimal>().await, ErrorKind::Partial, "not applied to");

    bank.entries.delete((-1, last)).await.unwrap();
    assert_eq!(compute.each_partition(&bonus, &()).reduce().await, Ok(Decimal::from(ACCOUNTS)));
    assert_eq!(bank.gain().await, ACCOUNTS.into());
}

#[tokio::test]
async fn overlapping_writers_each_apply_once_through_a_crash() {
    const ROUNDS: i64 = 10;
    let mut bank = Bank::open().await;
    let (credit, bonus) = (built("credit").only_job(), bank.job("bonus"));
    // A crash is to meet the writes, not the compiler.
    bank.compute.each_partition(&credit, "0").parts::<Decimal>().count().await;
    bank.gain().await;
    let compute = bank.grid.with_timeout(Duration::from_secs(60)).compute(["accounts"]);
    let (under_way, mut rounds) = mpsc::unbounded_channel();
    let write = async {
        for round in 0..ROUNDS {
            let credits = try_join_all((0..16).map(|id| compute.affinity_run(id % 4, &credit, "1")));
            let reduced = compute.each_partition(&bonus, &()).reduce::<Decimal>();
            let streamed = compute.each_partition(&bonus, &()).parts::<Decimal>().try_collect::<Vec<_>>();
            under_way.send(round).unwrap();
            tokio::try_join!(credits, reduced, streamed).unwrap();
        }
    };
    let crash = async {
        while rounds.recv().await != Some(3) {}
        tokio::time::sleep(Duration::from_millis(3)).await;
        bank.cluster.kill(2).await;
    };
    tokio::join!(write, crash);
    assert_eq!(bank.gain().await, (ROUNDS * (16 + 2 * ACCOUNTS)).into());
}

#[tokio::test]
async fn a_reader_cannot_write_by_any_route() {
    let bank = Bank::open().await;
    let reader = bank.cluster.connect(Role::Reader).await;
    let (compute, bonus) = (reader.compute(["accounts"]), bank.job("bonus"));
    assert_fails(compute.affinity_run(1, &bonus, &()).await, ErrorKind::Refused, "writer");
    assert_fails(compute.each_partition(&bonus, &()).reduce::<Decimal>().await, ErrorKind::Refused, "writer");
    assert_fails(compute.each_partition(&bonus, &()).parts::<Decimal>().try_next().await, ErrorKind::Refused, "writer");

    // Nor by passing the job off as one that only reads.
    bank.gain().await;
    let call = raw_call(&bank, "bonus");
    for request in [
        |call| JobRequest::Run { call, partition: 0, key: None, write: None, finish: true },
        |call| JobRequest::Cover { call, partitions: vec![0], each: true, write: None, reduce: false },
        |call| JobRequest::Coordinate { call, each: true, write: None, list_nodes: false },
    ] {
        assert_fails(send(&reader, &call, request).await, ErrorKind::Refused, "without a write id");
    }
    assert_eq!(bank.gain().await, 0.into());
}

#[tokio::test]
async fn malformed_requests_are_refused() {
    fn keyed(call: JobCall, ty: Type, values: &[ValueRef<'_>]) -> JobRequest {
        let mut key = Column::new(ty);
        values.iter().for_each(|&value| key.push(value).unwrap());
        let write = Some(WriteId::Chosen { id: "id".into(), fingerprint: 0 });
        JobRequest::Run { call, partition: 0, key: Some(key), write, finish: true }
    }
    let bank = Bank::open().await;
    bank.gain().await;
    let elsewhere = (0..ACCOUNTS).find(|&id| bank.accounts.locate(id).unwrap().partition() != 0).unwrap();
    let (reads, writes) = (raw_call(&bank, "total"), raw_call(&bank, "bonus"));
    for (ty, values) in [
        (Type::Int, &[][..]),
        (Type::Int, &[ValueRef::Null]),
        (Type::Int, &[ValueRef::Int(elsewhere)]),
        (Type::Text, &[ValueRef::Text("1")]),
    ] {
        assert_fails(
            send(&bank.grid, &writes, |call| keyed(call, ty, values)).await,
            ErrorKind::Refused,
            "affinity key",
        );
    }
    for partitions in [vec![], vec![0, 0], vec![0, PARTITIONS]] {
        let cover =
            |call| JobRequest::Cover { call, partitions: partitions.clone(), each: false, write: None, reduce: true };
        assert_fails(send(&bank.grid, &reads, cover).await, ErrorKind::Refused, "partition");
    }
    assert_eq!(bank.gain().await, 0.into());
}

fn raw_call(bank: &Bank, job: &str) -> JobCall {
    JobCall {
        origin: wasmgrid_net::message::Origin::Caller,
        id: CallId::random(),
        module: ModuleHash::of(include_bytes!("../../../../jobs/built/tests/trials.wasm")).unwrap(),
        job: job.into(),
        group: bank.grid.map().cache_named("accounts").unwrap().group,
        args: "null".into(),
        timeout_micros: 30_000_000,
        memory_bytes: 64 << 20,
        as_of: AsOf::Now,
        rows: RowsTo::Nobody,
    }
}

/// Sends a request to the primary of partition 0.
async fn send(grid: &Grid, call: &JobCall, request: impl Fn(JobCall) -> JobRequest) -> Result<Response> {
    let route = Route::Primary(PartitionId::new(call.group, 0));
    grid.router().call(route, Policy::READ, |_| request(call.clone())).await
}
