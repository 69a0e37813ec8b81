//! Statements that write: by themselves, in transactions, and through failures.

use std::time::Duration;

use futures::future::try_join_all;
use tokio::time::{sleep, timeout};
use wasmgrid_client::{AsValue, ChangeKind, ErrorKind, Role};

use super::*;

/// The ids 0 to `rows`, each with the value 1.
async fn numbers(grid: &Grid, rows: i64, memory_only: bool) -> UntypedCache {
    let spec = CacheSpec { memory_only, ..spec("numbers", "id int, value int", "id") };
    fill(grid, &spec, (0..rows).map(|id| format!("{id},1"))).await
}

async fn count(query: Query) -> u64 {
    query.execute().await.unwrap()
}

async fn state(query: Query) -> String {
    failure(query).await.state().to_string()
}

#[tokio::test]
async fn statements_that_race_lose_no_update() {
    let cluster = TestCluster::start(3).await;
    let grid = cluster.grid();
    numbers(&grid, 10, true).await;
    let statements = (0..24).map(|n| match n % 4 {
        0 => grid.sql("update numbers set value = value + 1"),
        1 => grid.sql("update numbers set value = value + 1 where id = $1").bind(3),
        2 => grid.sql("insert into numbers values (3, 1) on conflict (id) do update set value = numbers.value + 1"),
        _ => grid.sql("update numbers set value = value + 1 where id in (3, 4, 5)"),
    });
    let counts = try_join_all(statements.map(Query::execute)).await.unwrap();
    assert_eq!(counts, [10, 1, 1, 3].repeat(6));
    assert_eq!(
        answer(grid.sql("select value from numbers where id in (2, 3, 4) order by id")).await,
        ["7", "25", "13"]
    );
}

#[tokio::test]
async fn a_transaction_sees_its_statements_beside_its_other_writes_and_can_drop_them() {
    let cluster = TestCluster::start(3).await;
    let grid = cluster.grid();
    let (cache, total) = (numbers(&grid, 10, true).await, "select count(*), sum(value) from numbers");
    for commits in [false, true] {
        let tx = grid.begin();
        let row = batch(&spec("", "id int, value int", "id"), ["10,5"]);
        tx.write(&cache, ChangeKind::Put, &[0, 1], row).await.unwrap();
        assert_eq!(count(tx.sql("update numbers set value = value * 2")).await, 11);
        assert_eq!(count(tx.sql("delete from numbers where id = 1")).await, 1);
        assert_eq!(count(tx.sql("insert into numbers values (1, 100)")).await, 1);
        for expected in ["101", "102"] {
            let add = tx.sql("update numbers set value = value + 1 where id = $1 returning value").bind(1);
            assert_eq!(answer(add).await, [expected]);
        }
        assert_eq!(lines(&tx.get_untyped(&cache, &[Value::Int(10)], &[1]).await.unwrap().unwrap()), ["10"]);
        assert_eq!(
            (answer(tx.sql(total)).await, answer(grid.sql(total)).await),
            (vec!["11 130".into()], vec!["10 10".into()])
        );
        if commits { tx.commit().await } else { tx.rollback().await }.unwrap();
    }
    assert_eq!(answer(grid.sql(total)).await, ["11 130"]);

    let tx = grid.begin();
    count(tx.sql("truncate numbers")).await;
    assert_eq!(count(tx.sql("insert into numbers values (1, 1), (2, 1)")).await, 2);
    assert_eq!(state(tx.sql("insert into numbers values (2, 1)")).await, "23505");
    assert_eq!(tx.commit().await.unwrap_err().kind(), ErrorKind::AlreadyExists);
    assert_eq!(answer(grid.sql(total)).await, ["11 130"]);
}

#[tokio::test]
async fn the_parent_row_rule_is_checked_by_each_statement() {
    let cluster = TestCluster::start(3).await;
    let grid = cluster.grid();
    numbers(&grid, 3, true).await;
    let lines = CacheSpec { allow_orphans: false, ..colocated(spec("lines", "id int, n int", "id,n"), "numbers") };
    fill(&grid, &lines, ["1,1", "1,2"]).await;
    for (text, code) in [
        ("insert into lines values (7, 1)", "23503"),
        ("insert into lines values (2, 1), (7, 1)", "23503"),
        ("delete from numbers where id = 1", "23503"),
        ("delete from numbers", "23503"),
        ("update numbers set id = id + 10", "23503"),
        ("update lines set id = 7 where n = 1", "23503"),
        ("truncate numbers", "0A000"),
    ] {
        assert_eq!(
            (state(grid.sql(text)).await, state(grid.begin().sql(text)).await),
            (code.into(), code.into()),
            "{text}"
        );
    }
    let tx = grid.begin();
    for text in ["insert into numbers values (7, 1)", "update lines set id = 7", "delete from numbers where id = 1"] {
        count(tx.sql(text)).await;
    }
    assert_eq!(state(tx.sql("delete from numbers where id = 7")).await, "23503");
    count(grid.sql("truncate numbers cascade")).await;
    assert_eq!(count(grid.sql("select * from lines")).await, 0);
}

#[tokio::test]
async fn for_update_holds_up_those_who_read_its_rows_in_a_transaction() {
    let cluster = TestCluster::start(3).await;
    let grid = cluster.grid();
    numbers(&grid, 10, true).await;
    for locking in ["select * from numbers where id = 3 for update", "select * from numbers for update"] {
        let (first, second) = (grid.begin(), grid.begin());
        count(first.sql(locking)).await;
        let mut read = Box::pin(answer(second.sql("select value from numbers where id = 3")));
        assert!(timeout(Duration::from_millis(300), &mut read).await.is_err(), "{locking}");
        let written = answer(first.sql("update numbers set value = value + 1 where id = 3 returning value")).await;
        first.commit().await.unwrap();
        assert_eq!(read.await, written);
    }
}

#[tokio::test]
async fn a_reader_or_a_snapshot_cannot_write() {
    let cluster = TestCluster::start(1).await;
    let (grid, reader) = (cluster.grid(), cluster.connect(Role::Reader).await);
    numbers(&grid, 3, true).await;
    let snapshot = grid.snapshot().await.unwrap();
    for text in [
        "insert into numbers values (5, 5)",
        "with t as (select 5) insert into numbers select * from t",
        "update numbers set value = 2 where id = 1",
        "delete from numbers",
        "truncate numbers",
        "select * from numbers for update",
    ] {
        let error = failure(reader.sql(text)).await;
        assert!(error.state().to_string() == "42501" && error.message().contains("writer"), "{text}: {error}");
        assert_eq!(state(snapshot.sql(text)).await, "25006", "{text}");
    }
    assert_eq!(state(cluster.connect(Role::Writer).await.sql("drop table numbers")).await, "42501");
    assert!(answer(reader.sql("explain delete from numbers")).await.iter().any(|line| line.contains("Write numbers")));
    assert_eq!(answer(grid.sql("select sum(value) from numbers")).await, ["3"]);
}

#[tokio::test]
async fn an_insert_takes_many_rows_and_long_values() {
    let cluster = TestCluster::start(3).await;
    let grid = cluster.grid();
    grid.create_untyped(&spec("notes", "id int, day date, note text", "id")).await.unwrap();
    let rows: Vec<_> = (0..9000).map(|id| format!("(-{id}, '2020-01-01'::date, null)")).collect();
    assert_eq!(count(grid.sql(format!("insert into notes values {}", rows.join(", ")))).await, 9000);
    let rows: Vec<_> = (1..5).map(|id| format!("({id}, '{}')", "x".repeat(3 << 20))).collect();
    assert_eq!(count(grid.sql(format!("insert into notes (id, note) values {}", rows.join(", ")))).await, 4);
    let chain = format!("insert into notes values (9), (1{})", "+1".repeat(20_000));
    assert!(failure(grid.sql(chain)).await.message().contains("16384 words"));
    assert_eq!(answer(grid.sql("select count(*), sum(length(note)) from notes")).await, [format!("9004 {}", 12 << 20)]);
}

#[tokio::test]
async fn an_update_moves_no_rows_between_nodes_but_to_its_backups() {
    let cluster = TestCluster::start(3).await;
    let grid = cluster.grid();
    let spec = CacheSpec { backups: Some(0), ..spec("numbers", "id int, value text", "id") };
    fill(&grid, &spec, (0..20_000).map(|id| format!("{id},1"))).await;
    let received = async || -> u64 {
        grid.status().await.unwrap().iter().map(|node| node.report.as_ref().unwrap().peer_bytes_received).sum()
    };
    let before = received().await;
    assert_eq!(count(grid.sql("update numbers set value = lpad(id::text, 500) where value = '1'")).await, 20_000);
    let moved = received().await - before;
    assert!(moved < 1_000_000, "{moved} bytes, for rows of 10 MB");
    assert_eq!(answer(grid.sql("select count(*) from numbers where value = lpad(id::text, 500)")).await, ["20000"]);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn updates_of_all_rows_and_of_one_apply_whole_and_once_through_a_crash() {
    const ROWS: i64 = 30_000;
    let mut cluster = TestCluster::start(3).await;
    let grid = cluster.grid().with_timeout(Duration::from_secs(60));
    numbers(&grid, ROWS, false).await;
    let stop = tokio_util::sync::CancellationToken::new();
    let keep_running = |text: &'static str, rows: u64| {
        let (grid, stop) = (grid.clone(), stop.clone());
        tokio::spawn(async move {
            let mut runs = 0;
            while runs == 0 || !stop.is_cancelled() {
                assert_eq!(count(grid.sql(text).bind(0).timeout(Duration::from_secs(120))).await, rows);
                runs += 1;
            }
            runs
        })
    };
    grid.create_untyped(&CacheSpec { memory_only: false, ..spec("tally", "id int, n int", "id") }).await.unwrap();
    let all = keep_running("update numbers set value = value + 1 where value > $1", ROWS as u64);
    let one = keep_running("insert into tally values ($1, 1) on conflict (id) do update set n = tally.n + 1", 1);
    sleep(Duration::from_millis(400)).await;
    let tally = grid.untyped("tally").await.unwrap();
    let owner = grid
        .map()
        .primary(grid.map().group(tally.definition().group).unwrap().locate(0.as_value()))
        .unwrap()
        .name
        .clone();
    cluster.kill(owner[1..].parse::<usize>().unwrap() - 1).await;
    sleep(Duration::from_millis(200)).await;
    stop.cancel();
    let (all, one) = (all.await.unwrap(), one.await.unwrap());
    assert_eq!(answer(grid.sql("select distinct value from numbers")).await, [(all + 1).to_string()]);
    assert_eq!(answer(grid.sql("select n from tally")).await, [one.to_string()]);
}
