//! `CALL`, from the client.

use wasmgrid_client::{Module, Role};

use super::*;

async fn results(query: Query) -> Vec<String> {
    let rows = query.fetch().await.unwrap();
    rows.iter().map(|row| row.get("result").unwrap()).collect()
}

async fn counting() -> TestCluster {
    let cluster = TestCluster::start(3).await;
    let module = Module::from_file(concat!(env!("CARGO_MANIFEST_DIR"), "/../../jobs/built/tests/bare.wasm")).unwrap();
    fill(&cluster.grid(), &spec("counters", "id int, hits int", "id"), ["1,10", "2,20"]).await;
    cluster.grid().deploy("my-count", &module).await.unwrap();
    cluster
}

#[tokio::test]
async fn a_call_runs_by_key_or_everywhere_and_takes_any_expressions() {
    let cluster = counting().await;
    let grid = cluster.grid();
    let call = |rest: &str| grid.sql(format!("CALL \"My-Count\".{rest}"));
    assert_eq!(results(call("hit('counters', affinity_key => 1);")).await, ["11"]);
    assert_eq!(results(call("HIT(affinity_key := '1', cache => 'Counters', args => '{}')")).await, ["12"]);
    assert_eq!(results(call("hit($2, $1)").bind(1).bind("counters")).await, ["13"]);
    assert_eq!(
        results(call("hit('coun' || 'ters', (select min(id) from counters) + least($1, 0))").bind(5)).await,
        ["14"]
    );
    for _ in 0..2 {
        assert_eq!(results(call("hit('counters', -3, request_id => 'once')")).await, ["1"]);
    }
    let snapshot = grid.snapshot().await.unwrap();
    assert_eq!(results(call("hit('counters', 2)")).await, ["21"]);
    assert_eq!(results(call("total('counters')")).await, [r#"{"hits":36}"#]);
    assert_eq!(results(snapshot.sql("call \"my-count\".total('counters')")).await, [r#"{"hits":35}"#]);

    fill(&grid, &spec("accounts", "id int, balance decimal(12,2)", "id"), ["1,0", "2,0", "3,0"]).await;
    grid.create_untyped(&colocated(spec("entries", "account int, number int", "account,number"), "accounts"))
        .await
        .unwrap();
    let trials = Module::from_file(concat!(env!("CARGO_MANIFEST_DIR"), "/../../jobs/built/tests/trials.wasm")).unwrap();
    grid.deploy("bank", &trials).await.unwrap();
    assert_eq!(results(grid.sql("call bank.calls('accounts')")).await, ["1"; 3]);
    let stream = grid.sql("call bank.total_after('accounts', 1, args => 0)").stream().await.unwrap();
    assert!(stream.command() == "CALL" && stream.notices()[0].ends_with("] begun"));
    let error = grid.sql("call bank.write_then('accounts', args => '\"error\"')").fetch().await.unwrap_err();
    assert!(error.message().contains("in partition"), "{error}");
}

#[tokio::test]
async fn a_call_that_cannot_be_made_says_why_and_changes_nothing() {
    let cluster = counting().await;
    let grid = cluster.grid();
    for (rest, state, cause) in [
        ("hit", "42601", "parentheses"),
        ("hit()", "42601", "no cache"),
        ("hit('counters', 1), (2)", "42601", "do not match"),
        ("hit('counters', 1); select 1", "42601", "one statement"),
        ("hit('counters',)", "42601", "empty"),
        ("hit('counters', 1, affinity_key => 2)", "42601", "twice"),
        ("hit(cache => 'counters', 1)", "42601", "without a name"),
        ("hit('counters', 1, 2, 3, 4)", "42601", "too many"),
        ("hit('counters', key => 1)", "42704", "`affinity_key`"),
        ("hot('counters')", "42883", "`hit`"),
        ("hit('counter', 1)", "42P01", "`counters`"),
        ("hit('counters', 'one')", "22P02", "one"),
        ("hit('counters', 1, 'a')", "22P02", "not JSON"),
        ("hit('counters', 1.5)", "42000", "affinity key"),
        ("hit('counters', null)", "42000", "cannot be null"),
        ("hit('counters', $1)", "", "parameters"),
    ] {
        let error = grid.sql(format!("call \"my-count\".{rest}")).fetch().await.unwrap_err();
        assert!(error.state().to_string().starts_with(state) && error.message().contains(cause), "{rest}: {error:?}");
    }
    let hit = "call \"my-count\".hit('counters', 1)";
    let error = cluster.connect(Role::Reader).await.sql(hit).fetch().await.unwrap_err();
    assert_eq!(error.state().to_string(), "42501");
    let error = grid.transaction(|within| async move { within.sql(hit).fetch().await }).await.unwrap_err();
    assert_eq!(error.state().to_string(), "25001");
    assert_eq!(results(grid.sql("call \"my-count\".total('counters')")).await, [r#"{"hits":30}"#]);
}

#[tokio::test]
async fn the_rows_that_a_job_emits_are_the_result() {
    let cluster = TestCluster::start(3).await;
    let grid = cluster.grid();
    fill(&grid, &spec("accounts", "id int, balance decimal(12,2)", "id"), ["1,0.5", "2,0", "3,0"]).await;
    let module =
        Module::from_file(concat!(env!("CARGO_MANIFEST_DIR"), "/../../jobs/built/tests/emitter.wasm")).unwrap();
    grid.deploy("out", &module).await.unwrap();
    let shape = async |text: &str| {
        let rows = grid.sql(text).fetch().await.unwrap();
        (rows.columns().iter().map(|column| &*column.name).collect::<Vec<_>>().join(" "), rows.len())
    };
    assert_eq!(shape("call out.unlisted('accounts')").await, ("id balance".into(), 3));
    assert_eq!(shape("call out.listed('accounts', 9)").await, ("id balance".into(), 0));
    assert_eq!(shape("call out.pay('accounts', args => 20000)").await, ("number account amount note".into(), 60_000));
    assert_eq!(results(grid.sql("call out.spread('accounts', args => 0)")).await, ["0"]);
    let rows = grid.sql("call out.listed('accounts', 1)").fetch().await.unwrap();
    assert_eq!(rows.batch().row(0)[1].to_string(), "1.50");
}
