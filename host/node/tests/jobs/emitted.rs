//! The rows that jobs emit: each arrives once, or the call fails.

use std::collections::BTreeSet;

use futures::stream::BoxStream;
use futures::{StreamExt, TryStreamExt};
use wasmgrid_client::{Call, Output, Role, Scope, Type, Value};

use super::*;

#[derive(Debug, Record)]
struct Line {
    #[key]
    #[affinity]
    number: i64,
    #[key]
    account: i64,
    amount: Decimal,
}

/// The lines of a stream, each of which must come once, and how it ended.
async fn gather(mut lines: BoxStream<'static, Result<Line>>) -> (BTreeSet<(i64, i64)>, Result<()>) {
    let mut seen = BTreeSet::new();
    loop {
        match lines.try_next().await {
            Ok(Some(line)) => assert!(seen.insert((line.account, line.number)), "{line:?} came twice"),
            end => return (seen, end.map(drop)),
        }
    }
}

fn lines_of(accounts: impl IntoIterator<Item = i64>, each: i64) -> BTreeSet<(i64, i64)> {
    accounts.into_iter().flat_map(|account| (0..each).map(move |number| (account, number))).collect()
}

async fn count_lines(call: Call) -> Result<usize> {
    call.rows().try_fold(0, async |count, rows| Ok(count + rows.len())).await
}

#[tokio::test]
async fn a_readers_rows_reach_a_caller_who_asks_for_them() {
    let (bank, module) = (Bank::open().await, built("tests/emitter"));
    let (compute, spread) = (&bank.compute, module.job("spread"));
    for (scope, each, accounts) in [
        (Scope::Broadcast, 300, 0..ACCOUNTS),
        (Scope::EachPartition, 3, 0..ACCOUNTS),
        (Scope::EachPartition, 0, 0..ACCOUNTS),
        (Scope::AffinityKey(7.into()), 20_000, 7..8),
    ] {
        let wanted = lines_of(accounts, each);
        assert!(gather(compute.call(scope.clone(), &spread, &each).records()).await == (wanted.clone(), Ok(())));
        let mut outputs: Vec<Output<usize>> =
            compute.call(scope, &spread, &each).outputs(true).try_collect().await.unwrap();
        let Some(Output::Result(total)) = outputs.pop() else { panic!("the result is not last") };
        let rows = outputs.iter().map(|output| if let Output::Rows(rows) = output { rows.len() } else { usize::MAX });
        assert_eq!([total.result, total.rows_emitted as usize, rows.sum()], [wanted.len(); 3]);
    }
    // Often enough for the job to be run in place.
    for _ in 0..30 {
        assert_eq!(count_lines(compute.call(Scope::AffinityKey(7.into()), &spread, &2)).await, Ok(2));
        assert_eq!(compute.affinity_call(7, &spread, &0).await, Ok(0));
    }
    assert_fails(compute.affinity_run(7, &spread, &1).await, ErrorKind::JobFailed, "nobody asked for");
    assert_fails(compute.broadcast(&spread, &1).reduce::<i64>().await, ErrorKind::JobFailed, "nobody asked for");
    assert_fails(count_lines(compute.broadcast(&spread, &-500)).await, ErrorKind::JobFailed, "second thoughts");

    let declared = [("id".to_owned(), Type::Int), ("balance".to_owned(), Type::Decimal { precision: 12, scale: 2 })];
    for (job, columns) in [("listed", &declared[..]), ("unlisted", &[])] {
        let call = compute.broadcast(&module.job(job), &());
        assert_eq!(call.describe().await.map(|info| (&info.emits[..], info.may_emit)), Ok((columns, true)));
        let accounts: Vec<Account> = call.records().try_collect().await.unwrap();
        assert_eq!(accounts.iter().map(|account| account.balance).sum::<Decimal>(), opening_total());
    }
    untyped_columns_get_one_type(compute, &module.job("loose")).await;
    a_slow_caller_holds_the_job_back_and_uses_none_of_its_time(&bank, &spread).await;
}

async fn untyped_columns_get_one_type(compute: &Compute, loose: &Job) {
    for id in [3, 50, 99] {
        let parts: Vec<_> = compute.each_partition(loose, &[(id, 1.5)]).rows().try_collect().await.unwrap();
        assert!(parts.iter().all(|rows| rows.columns()[1].ty == Type::Float));
        let rows = parts.iter().flat_map(|rows| rows.iter()).map(|row| row.values());
        assert_eq!(rows.filter(|row| row[1] != Value::Null).collect::<Vec<_>>(), [[id.into(), Value::Float(1.5)]]);
    }
    let mixed = [(3, Value::Int(1)), (50, Value::Bool(true))];
    assert_fails(count_lines(compute.each_partition(loose, &mixed)).await, ErrorKind::JobFailed, "column `value`");
}

async fn a_slow_caller_holds_the_job_back_and_uses_none_of_its_time(bank: &Bank, spread: &Job) {
    let limit = Duration::from_secs(3);
    let mut endless = bank.compute.clone().timeout(limit).call(Scope::AffinityKey(7.into()), spread, &i64::MAX).rows();
    endless.try_next().await.unwrap();
    let memory =
        async || bank.grid.status().await.unwrap().into_iter().map(|node| node.report.unwrap().memory_bytes).max();
    tokio::time::sleep(limit + limit / 3).await;
    assert!(memory().await.unwrap() < 64 << 20);
    assert_eq!(bank.grid.running_calls().await.unwrap().len(), 1);
    drop(endless);
    bank.await_no_calls().await;
}

#[tokio::test]
async fn a_writers_rows_are_shown_only_once_it_has_committed() {
    let (bank, module) = (Bank::open().await, built("tests/emitter"));
    let (compute, pay, seven) = (&bank.compute, module.job("pay"), || Scope::AffinityKey(7.into()));
    let (shown, end) = gather(compute.call(seven(), &pay, &-20_000).records()).await;
    assert!(shown.is_empty());
    assert_fails(end, ErrorKind::JobFailed, "second thoughts");
    assert_fails(compute.affinity_run(7, &pay, &1).await, ErrorKind::JobFailed, "nobody asked for");
    let small = compute.clone().memory(6 << 20);
    assert_fails(
        count_lines(small.call(seven(), &pay, &i64::MAX)).await,
        ErrorKind::JobFailed,
        "held until it commits",
    );
    assert_eq!(bank.gain().await, 0.into());

    let both = Scope::AffinityKeys(vec![1.into(), 2.into()]);
    for (scope, each, accounts) in [(seven(), 20_000, 7..8), (both, 2, 1..3), (Scope::EachPartition, 2, 0..ACCOUNTS)] {
        let (before, once) = (bank.gain().await, compute.clone().request_id(format!("{scope:?}")));
        let call = || once.call(scope.clone(), &pay, &each);
        assert!(gather(call().records()).await == (lines_of(accounts.clone(), each), Ok(())));
        assert_fails(count_lines(call()).await, ErrorKind::Partial, "rows are not kept");
        assert_eq!(call().reduce().await, Ok(each * accounts.clone().count() as i64));
        assert_eq!(bank.gain().await - before, (accounts.count() as i64).into());
    }
}

#[tokio::test]
async fn rows_go_into_a_cache_of_any_key_without_passing_the_client() {
    let (bank, module) = (Bank::open().await, built("tests/emitter"));
    let (compute, spread) = (&bank.compute, module.job("spread"));
    let into = |call: Call, cache: &str| call.into_cache(cache).reduce::<i64>();
    bank.grid.create::<Line>(CacheConfig::new("narrow").partitions(2)).await.unwrap();
    assert_fails(into(compute.broadcast(&spread, &1), "narrow").await, ErrorKind::NotFound, "note");
    assert_fails(into(compute.each_partition(&module.job("pay"), &1), "narrow").await, ErrorKind::NotFound, "note");
    assert_fails(into(compute.broadcast(&spread, &1), "nowhere").await, ErrorKind::NotFound, "nowhere");
    assert_eq!(bank.gain().await, 0.into());

    let note = wasmgrid_client::ColumnDef::new("note", Type::Text);
    bank.grid.alter_cache("narrow", wasmgrid_client::Alteration::AddColumn(note)).await.unwrap();
    let lines = bank.grid.cache::<Line>("narrow").await.unwrap();
    let reader = bank.cluster.connect(Role::Reader).await.compute(["accounts"]);
    assert_fails(into(reader.broadcast(&spread, &1), "narrow").await, ErrorKind::Refused, "writer");
    assert_fails(into(reader.call(Scope::Partition(0), &spread, &1), "narrow").await, ErrorKind::Refused, "writer");
    assert_fails(into(compute.broadcast(&spread, &-1), "narrow").await, ErrorKind::JobFailed, "second thoughts");
    assert_eq!(lines.len().await, Ok(0));

    assert_eq!(into(compute.each_partition(&module.job("pay"), &2), "narrow").await, Ok(2 * ACCOUNTS));
    assert_eq!(lines.len().await, Ok(2 * ACCOUNTS as u64));
    let before = bank.grid.bytes_received();
    let parts = compute.each_partition(&spread, &300).into_cache("narrow").parts::<i64>();
    assert_eq!(parts.try_fold(0, async |sum, part| Ok(sum + part.rows_emitted)).await, Ok(300 * ACCOUNTS as u64));
    assert!(bank.grid.bytes_received() - before < 100_000);
    assert!(gather(lines.scan()).await == (lines_of(0..ACCOUNTS, 300), Ok(())));
    assert_eq!(lines.get((299, 7)).await.unwrap().map(|line| line.amount), Some(8.into()));
    let failing = compute.call(Scope::AffinityKey(7.into()), &spread, &-10_000);
    assert_fails(into(failing, "narrow").await, ErrorKind::Partial, "rows into `narrow`");
}

#[tokio::test]
async fn no_row_comes_twice_through_a_crash() {
    let (mut bank, spread) = (Bank::open().await, built("tests/emitter").job("spread"));
    let compute = bank.grid.with_timeout(Duration::from_secs(60)).compute(["accounts"]);
    assert_eq!(count_lines(compute.broadcast(&spread, &1)).await, Ok(ACCOUNTS as usize));
    let primary = |id: i64| bank.accounts.locate(id).unwrap().primary().map(str::to_owned);
    let doomed = (0..ACCOUNTS).find(|&id| primary(id).as_deref() == Some("n3")).unwrap();
    let begun = async |call: Call| {
        let mut lines = call.records::<Line>();
        futures::stream::iter(lines.next().await).chain(lines).boxed()
    };
    let one = begun(compute.call(Scope::AffinityKey(doomed.into()), &spread, &i64::MAX)).await;
    let all = begun(compute.each_partition(&spread, &2000)).await;
    bank.cluster.kill(2).await;

    let ((_, cut), (seen, end), again) =
        tokio::join!(gather(one), gather(all), gather(compute.each_partition(&spread, &3).records()));
    assert_fails(cut, ErrorKind::Unavailable, "cut off after some rows");
    match end {
        Ok(()) => assert!(seen == lines_of(0..ACCOUNTS, 2000)),
        Err(error) => assert_eq!(error.kind(), ErrorKind::Unavailable, "{error}"),
    }
    assert!(again == (lines_of(0..ACCOUNTS, 3), Ok(())));
}

#[tokio::test]
async fn a_writer_that_strays_gets_advice_that_works_and_has_changed_nothing() {
    let (bank, stray) = (Bank::open().await, built("tests/emitter").job("stray"));
    bank.grid.create::<Account>(CacheConfig::new("apart").partitions(2)).await.unwrap();
    bank.grid.create::<Account>(CacheConfig::new("everywhere").replicated()).await.unwrap();
    let once = bank.compute.clone().request_id("stray");
    for (compute, cache) in
        [(&bank.compute, "apart"), (&bank.compute, "everywhere"), (&once, "apart"), (&once, "apart")]
    {
        let reduced = compute.each_partition(&stray, cache).reduce::<i64>().await.unwrap_err();
        assert!(!reduced.message().contains("--replicated"), "{reduced}");
        assert_fails(Err::<(), _>(reduced), ErrorKind::JobFailed, &format!("`--into {cache}`"));
        let parts = compute.each_partition(&stray, cache).parts::<i64>().try_collect::<Vec<_>>().await;
        assert_fails(parts, ErrorKind::JobFailed, &format!("`--into {cache}`"));
    }
}
