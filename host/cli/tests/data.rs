//! `verify`, `backup` and `restore`, against real clusters.

use std::fs;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use serde_json::{Value as Json, json};
use wasmgrid_client::{CacheSpec, ChangeKind, ColumnDef, Grid, Role, Value};
use wasmgrid_local::LocalCluster;
use wasmgrid_workload as workload;

const BINARY: &str = env!("CARGO_BIN_EXE_wasmgrid");
/// Written by release 0.1. Every later release must restore it.
const FIXTURE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/backup-1");
/// The same rows in format 2.
const SEALED_FIXTURE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/backup-2");
/// Format 2, with all that a table can be.
const TABLES_FIXTURE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/backup-2-tables");
const TOKEN: &str = "a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11";

/// A command's exit code, its rows in sorted order, and its messages.
async fn run(cluster: &LocalCluster, role: Role, args: &[&str]) -> (i32, Vec<Json>, String) {
    let mut command = tokio::process::Command::from(cluster.command(role));
    let output = command.args(["--format", "json"]).args(args).output().await.unwrap();
    let mut lines: Vec<&str> = str::from_utf8(&output.stdout).unwrap().lines().collect();
    lines.sort_unstable();
    let rows = lines.into_iter().map(|line| serde_json::from_str(line).unwrap()).collect();
    (output.status.code().unwrap(), rows, String::from_utf8(output.stderr).unwrap())
}

async fn ok(cluster: &LocalCluster, args: &[&str]) -> Vec<Json> {
    let (code, rows, messages) = run(cluster, Role::Admin, args).await;
    assert_eq!(code, 0, "{args:?}: {messages}");
    rows
}

async fn refusal(cluster: &LocalCluster, args: &[&str]) -> String {
    let (code, _, messages) = run(cluster, Role::Admin, args).await;
    assert_eq!(code, 1, "{args:?}: {messages}");
    messages
}

/// A cache of ints whose affinity column is the first of its key.
fn spec(name: &str, columns: &str, key: &[&str]) -> CacheSpec {
    let (columns, affinity) = (ColumnDef::parse_list(columns).unwrap(), Some(key[0].to_owned()));
    CacheSpec {
        name: name.into(),
        columns,
        key: key.iter().map(|&name| name.into()).collect(),
        affinity,
        ..CacheSpec::default()
    }
}

async fn fill<const N: usize>(grid: &Grid, spec: CacheSpec, rows: impl IntoIterator<Item = [Option<i64>; N]>) {
    let cache = grid.create_untyped(&spec).await.unwrap();
    let mut batch = cache.schema().batch(&cache.schema().all()).unwrap();
    for row in rows {
        for (column, cell) in batch.columns.iter_mut().zip(row) {
            column.push(cell.map_or(Value::Null, Value::Int).as_ref()).unwrap();
        }
    }
    cache.write(ChangeKind::Put, &cache.schema().all(), batch).await.unwrap();
}

async fn specs(grid: &Grid) -> Vec<CacheSpec> {
    let map = grid.refresh().await.unwrap();
    let mut specs: Vec<_> = map.caches.values().map(|cache| cache.spec(&map).unwrap()).collect();
    specs.sort_by_key(|spec| spec.name.clone());
    specs
}

#[tokio::test]
async fn verify_tells_misplaced_rows_from_orphans_wherever_the_parent_is() {
    let cluster = LocalCluster::start(BINARY, 3).await.unwrap();
    let grid = cluster.grid();
    let parents = || (1..=20).map(|id| [Some(id)]);
    fill(grid, CacheSpec { partitions: Some(8), ..spec("parents", "id int", &["id"]) }, parents()).await;
    fill(grid, CacheSpec { replicated: true, ..spec("everywhere", "id int", &["id"]) }, parents()).await;
    let (columns, colocate_with) = ("n int, parent int", Some("parents".to_owned()));
    let loose =
        |name, key| CacheSpec { colocate_with: colocate_with.clone(), allow_orphans: true, ..spec(name, columns, key) };
    for (spec, parent, placed) in [
        (loose("placed", &["parent", "n"]), "parents", true),
        (loose("by_n", &["n"]), "parents", false),
        (CacheSpec { partitions: Some(8), ..spec("lookalike", columns, &["parent", "n"]) }, "parents", false),
        (CacheSpec { partitions: Some(4), ..spec("facts", columns, &["n"]) }, "everywhere", true),
        (CacheSpec { replicated: true, ..spec("copied", columns, &["n"]) }, "parents", true),
    ] {
        // Rows 121 and 122 have no parent, and row 100 names none.
        let (name, nullable) = (spec.name.clone(), spec.key.len() == 1);
        let null = nullable.then_some([Some(100), None]);
        fill(grid, spec, (1..=22).map(|id| [Some(100 + id), Some(id)]).chain(null)).await;
        let (code, faults, summary) =
            run(&cluster, Role::Reader, &["verify", &name, "--on", "parent", "--parent", parent]).await;
        assert_eq!((code, summary.contains("null")), (4, nullable), "{name}: {summary}");
        let mut found: Vec<_> =
            faults.iter().map(|fault| (fault["key"]["n"].as_i64().unwrap(), fault["fault"].clone())).collect();
        found.sort_by_key(|&(n, _)| n);
        let wanted =
            (if placed { 121 } else { 101 }..=122).map(|n| (n, json!(if n > 120 { "no_parent" } else { "misplaced" })));
        assert_eq!(found, wanted.collect::<Vec<_>>(), "{name}");
    }
    let message = refusal(&cluster, &["verify", "placed", "--on", "parnet", "--parent", "parents"]).await;
    assert!(message.contains("`parent`"), "{message}");

    workload::create(grid, true).await.unwrap();
    workload::load(grid, 1..=2000).await.unwrap();
    let summary = grid.verify("invoices", "customer_id", "customers").await.unwrap().finish().await.unwrap();
    assert_eq!((summary.rows, summary.is_sound()), (6000, true));
    assert!(ok(&cluster, &["verify", "invoices", "--on", "customer_id", "--parent", "customers"]).await.is_empty());
    let message = refusal(&cluster, &["verify", "invoices", "--on", "total", "--parent", "customers"]).await;
    assert!(message.contains("decimal(12,2)"), "{message}");
}

#[tokio::test]
async fn a_backup_taken_under_writes_restores_into_a_smaller_cluster() {
    let (source, target) = tokio::try_join!(LocalCluster::start(BINARY, 3), LocalCluster::start(BINARY, 1)).unwrap();
    let grid = source.grid();
    workload::create(grid, false).await.unwrap();
    workload::load(grid, 1..=500).await.unwrap();
    workload::load_dimensions(grid).await.unwrap();
    ok(&source, &["cache", "alter", "invoices", "--add-index", "total"]).await;
    ok(&source, &["cache", "alter", "genres", "--add-column", "note text"]).await;
    let (dir, done) = (source.folder().join("backup"), AtomicBool::new(false));
    let path = dir.to_str().unwrap();
    let backup = async {
        let (code, _, messages) = run(&source, Role::Reader, &["backup", path]).await;
        done.store(true, Relaxed);
        assert_eq!(code, 0, "{messages}");
    };
    let writes = async {
        for first in (501..50_000).step_by(20).take_while(|_| !done.load(Relaxed)) {
            workload::load(grid, first..=first + 19).await.unwrap();
        }
    };
    tokio::join!(backup, writes);
    assert!(refusal(&source, &["backup", path]).await.contains("not empty"));
    assert!(refusal(&source, &["restore", path]).await.contains("never overwrites"));

    let last = dir.join("3.rows");
    let sound = fs::read(&last).unwrap();
    fs::write(&last, &sound[..sound.len() - 1]).unwrap();
    assert!(refusal(&target, &["restore", path]).await.contains("3.rows"));
    assert_eq!(target.grid().refresh().await.unwrap().last_id, 0);
    fs::write(&last, sound).unwrap();

    // An invoice caught without its customer would be refused here.
    ok(&target, &["restore", path]).await;
    assert_eq!(specs(target.grid()).await, specs(grid).await);
    assert_eq!(ok(&target, &["scan", "genres"]).await, ok(&source, &["scan", "genres"]).await);
    let early = |mut rows: Vec<Json>| {
        rows.retain(|row| row["customer_id"].as_i64().unwrap() <= 500);
        rows
    };
    let restored = early(ok(&target, &["scan", "invoices"]).await);
    assert_eq!((restored.len(), &restored), (1500, &early(ok(&source, &["scan", "invoices"]).await)));
}

#[tokio::test]
async fn a_restore_that_runs_out_of_memory_drops_what_it_made() {
    let small: &[&[&str]] = &[&["--max-memory", "64MiB"]];
    let (source, target) =
        tokio::try_join!(LocalCluster::start(BINARY, 1), LocalCluster::start_with(BINARY, small)).unwrap();
    let blobs = CacheSpec { partitions: Some(4), memory_only: true, ..spec("blobs", "id int, body text", &["id"]) };
    let blobs = source.grid().create_untyped(&blobs).await.unwrap();
    let body = Value::Text("x".repeat(2 << 20));
    let row = |id| {
        let mut row = blobs.schema().batch(&[0, 1]).unwrap();
        row.columns[0].push(Value::Int(id).as_ref()).and(row.columns[1].push(body.as_ref())).unwrap();
        row
    };
    workload::load_batches(&blobs, (0..40).map(row)).await.unwrap();
    let dir = source.folder().join("backup");
    ok(&source, &["backup", dir.to_str().unwrap()]).await;
    let message = refusal(&target, &["restore", dir.to_str().unwrap()]).await;
    assert!(message.contains("memory") && message.contains("dropped again"), "{message}");
    assert_eq!(specs(target.grid()).await, []);
}

#[tokio::test]
async fn what_an_unfinished_restore_left_cannot_be_read_and_is_replaced_by_the_next() {
    let cluster = LocalCluster::start(BINARY, 1).await.unwrap();
    let mut killed = cluster.grid().restore();
    let things = killed.create(&spec("things", "id int", &["id"])).await.unwrap();
    killed.create(&spec("others", "id int", &["id"])).await.unwrap();
    let mut row = things.schema().batch(&[0]).unwrap();
    row.columns[0].push(Value::Int(9).as_ref()).unwrap();
    things.write(ChangeKind::Put, &[0], row).await.unwrap();

    let job = ["run", "top-customers", "--cache", "things", "--broadcast"];
    let query = cfg!(feature = "sql").then_some(&["sql", "select count(*) from things"][..]);
    let reads = [&["scan", "things"][..], &["get", "things", "9"], &["put", "things", "{\"id\": 1}"], &job];
    for command in reads.into_iter().chain(query) {
        let message = refusal(&cluster, command).await;
        assert!(message.contains("restore has not finished"), "{command:?}: {message}");
    }
    assert_eq!(ok(&cluster, &["cache", "list"]).await.len(), 0);
    assert!(run(&cluster, Role::Reader, &["status"]).await.2.contains("`things` is not whole"));
    let dir = cluster.folder().join("backup");
    assert!(run(&cluster, Role::Reader, &["backup", dir.to_str().unwrap()]).await.2.contains("0 rows of 0 caches"));

    ok(&cluster, &["restore", FIXTURE]).await;
    assert_eq!((ok(&cluster, &["scan", "things"]).await.len(), specs(cluster.grid()).await.len()), (2, 3));
    killed.finish().await.unwrap_err();
}

#[tokio::test]
async fn single_caches_are_restored_beside_those_that_exist() {
    let cluster = LocalCluster::start(BINARY, 1).await.unwrap();
    assert!(refusal(&cluster, &["restore", FIXTURE, "--cache", "thing"]).await.contains("`things`"));
    assert!(refusal(&cluster, &["restore", FIXTURE, "--cache", "parts"]).await.contains("add --cache things"));
    ok(&cluster, &["restore", FIXTURE, "--cache", "THINGS"]).await;
    assert_eq!(specs(cluster.grid()).await.len(), 1);
    ok(&cluster, &["restore", FIXTURE, "--cache", "parts"]).await;
    assert_eq!(ok(&cluster, &["scan", "parts"]).await, [json!({"n": 7, "thing": 1})]);

    ok(&cluster, &["cache", "drop", "parts", "--yes"]).await;
    ok(&cluster, &["delete", "things", "1"]).await;
    assert!(
        refusal(&cluster, &["restore", FIXTURE, "--cache", "parts", "--cache", "codes"])
            .await
            .contains("dropped again")
    );
    assert_eq!(specs(cluster.grid()).await.len(), 1);
}

#[tokio::test]
async fn a_backup_of_each_format_restores() {
    tokio::join!(assert_restores(FIXTURE), assert_restores(SEALED_FIXTURE));
}

async fn assert_restores(backup: &str) {
    let cluster = LocalCluster::start(BINARY, 1).await.unwrap();
    ok(&cluster, &["restore", backup]).await;
    let full = json!({
        "id": 1, "ok": true, "ratio": 0.5, "price": "19.90", "wide": "12345678901234567890.1234", "name": "Zoë",
        "raw": "0x00ff", "day": "2024-03-25", "at": "2024-03-25T09:30:00Z",
    });
    let things = ok(&cluster, &["scan", "things"]).await;
    assert_eq!((things.len(), &things[0]), (2, &full));
    assert_eq!(things[1].as_object().unwrap().values().filter(|cell| cell.is_null()).count(), 8);
    assert_eq!(ok(&cluster, &["scan", "parts"]).await, [json!({"n": 7, "thing": 1})]);
    assert_eq!(ok(&cluster, &["scan", "codes"]).await, [json!({"code": "a"})]);
    let [codes, parts, things] = &specs(cluster.grid()).await[..] else { panic!("the backup has three caches") };
    assert!(codes.replicated);
    assert_eq!(parts.colocate_with.as_deref(), Some("things"));
    assert_eq!((things.partitions, things.backups, &things.indexes[..]), (Some(2), Some(1), &["price".to_owned()][..]));
}

/// What [`TABLES_FIXTURE`] was taken of.
async fn create_tables(cluster: &LocalCluster) {
    for statement in [
        "create table people (id serial constraint who primary key, gone text, name varchar(5) default 'Anon', token uuid)
             with (partitions = 2, keep_changes = '10m')",
        &format!("insert into people (gone, name, token) values ('x', 'Ada', '{TOKEN}'), ('y', 'Bo', null)"),
        "delete from people where id = 2",
        "alter table people drop column gone",
        "create index by_name on people (name desc)",
        "create table visits (n smallint) with (partitions = 2)",
        "insert into visits values (7), (7)",
        "create view seen as select name, n from people, visits",
        "create view counted as select count(*) from seen",
    ] {
        ok(cluster, &["sql", statement]).await;
    }
}

async fn assert_restores_tables(backup: &str) {
    let cluster = LocalCluster::start(BINARY, 1).await.unwrap();
    ok(&cluster, &["restore", backup]).await;
    assert_eq!(ok(&cluster, &["scan", "people"]).await, [json!({"id": 1, "name": "Ada", "token": TOKEN})]);
    let described = ok(&cluster, &["cache", "describe", "people"]).await.remove(0);
    assert_eq!(described["columns"], json!(["id serial not null", "name varchar(5) default 'Anon'", "token uuid"]));
    assert_eq!(
        ["index_names", "keep_changes", "views"].map(|name| &described[name]),
        [&json!(["by_name"]), &json!("10m"), &json!(["seen"])]
    );
    assert_eq!(ok(&cluster, &["put", "people", "{}"]).await, [json!({"id": 3})]);
    ok(&cluster, &["put", "visits", r#"{"n": 7}"#]).await;
    assert_eq!(ok(&cluster, &["scan", "visits"]).await, vec![json!({"n": 7}); 3]);
    assert_eq!(ok(&cluster, &["sql", "select * from counted"]).await, [json!({"count": 6})]);
    assert!(refusal(&cluster, &["put", "visits", r#"{"n": 40000}"#]).await.contains("out of range for smallint"));
}

#[tokio::test]
async fn a_backup_carries_views_identities_and_all_that_a_table_can_be() {
    let (cluster, folder) = (LocalCluster::start(BINARY, 1).await.unwrap(), tempfile::tempdir().unwrap());
    let backup = folder.path().to_str().unwrap();
    create_tables(&cluster).await;
    ok(&cluster, &["backup", backup]).await;
    tokio::join!(assert_restores_tables(backup), assert_restores_tables(TABLES_FIXTURE));
}

#[tokio::test]
async fn files_jobs_and_flags_serve_such_tables() {
    let (cluster, folder) = (LocalCluster::start(BINARY, 1).await.unwrap(), tempfile::tempdir().unwrap());
    let path = |name: &str| folder.path().join(name).to_str().unwrap().to_owned();
    create_tables(&cluster).await;
    fs::write(path("long.csv"), "name\nCy\nEdsger\n").unwrap();
    let fault = refusal(&cluster, &["load", "people", &path("long.csv")]).await;
    assert!(fault.contains("line 3") && fault.contains("too long"), "{fault}");
    fs::write(path("tokens.csv"), format!("token\n{}\n{{{TOKEN}}}\n", TOKEN.to_uppercase())).unwrap();
    ok(&cluster, &["load", "people", &path("tokens.csv")]).await;
    let query = format!("select name, count(*) from people where token = '{TOKEN}' group by 1");
    assert_eq!(
        ok(&cluster, &["sql", &query]).await,
        [json!({"name": "Ada", "count": 1}), json!({"name": "Anon", "count": 2})]
    );

    ok(&cluster, &["scan", "visits", "--output", &path("visits.csv")]).await;
    assert_eq!(fs::read_to_string(path("visits.csv")).unwrap(), "\u{feff}n\n7\n7\n");
    ok(&cluster, &["load", "visits", &path("visits.csv")]).await;
    fs::write(path("titled.csv"), "People of March\n\nName\nCy\n").unwrap();
    ok(&cluster, &["load", "people", &path("titled.csv")]).await;
    assert_eq!((ok(&cluster, &["scan", "visits"]).await.len(), ok(&cluster, &["scan", "people"]).await.len()), (4, 4));
    let listed =
        ok(&cluster, &["sql", "select string_agg(columns, '; ' order by cache_name) as t from sys.caches"]).await;
    assert_eq!(listed, [json!({"t": "id serial not null, name varchar(5) default 'Anon', token uuid; n smallint"})]);
    ok(&cluster, &["sql", "delete from people where token is null"]).await;
    ok(&cluster, &["scan", "people", "--output", &path("people.parquet")]).await;
    ok(&cluster, &["load", "copy", &path("people.parquet"), "--key", "token,id", "--replicated"]).await;
    assert_eq!(ok(&cluster, &["get", "copy", TOKEN, "1"]).await, [json!({"id": 1, "name": "Ada", "token": TOKEN})]);
    assert_eq!(ok(&cluster, &["cache", "describe", "copy"]).await[0]["columns"][2], "token uuid not null");

    let job = concat!(env!("CARGO_MANIFEST_DIR"), "/../../jobs/built/local-sql.wasm");
    let query = r#""select * from named""#;
    for (view, name) in [("name", "Ada"), ("upper(name)::varchar(5) as name", "ADA")] {
        ok(&cluster, &["sql", &format!("create or replace view named as select {view} from people")]).await;
        let rows = ok(&cluster, &["run", job, "--cache", "people", "--affinity-key", "1", "--args", query]).await;
        assert_eq!(rows[0]["result"], json!([{"name": name}]));
    }

    assert!(refusal(&cluster, &["cache", "alter", "people", "--drop-column", "name"]).await.contains("`seen`"));
    for change in
        [["--rename-column", "name=label"], ["--keep-changes", "90s"], ["--drop-column", "label"], ["--rename", "kept"]]
    {
        ok(&cluster, &[&["cache", "alter", "copy"][..], &change].concat()).await;
    }
    assert_eq!(ok(&cluster, &["get", "kept", TOKEN, "1"]).await, [json!({"id": 1, "token": TOKEN})]);
    assert_eq!(run(&cluster, Role::Reader, &["cache", "truncate", "kept", "--yes"]).await.0, 1);
    assert_eq!(run(&cluster, Role::Writer, &["cache", "truncate", "kept", "visits", "--yes"]).await.0, 0);
    assert_eq!((ok(&cluster, &["scan", "kept"]).await, ok(&cluster, &["scan", "visits"]).await), (vec![], vec![]));
}
