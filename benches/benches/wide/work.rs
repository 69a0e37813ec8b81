//! The work that is timed on each shape.

use futures::TryStreamExt;
use wasmgrid_benches::{Bench, bundled};
use wasmgrid_client::{Batch, ChangeKind, Role};
use wasmgrid_local::LocalCluster;

use crate::Times;
use crate::shape::{Data, NODES};

/// The rows of a request for many.
const MANY: i64 = 1000;

const QUERIES: [(&str, &str); 13] = [
    ("count", "select count(*) from items"),
    ("filter", "select id from items where amount between 10 and 12"),
    ("like", "select count(*) from items where note like '%item 77%'"),
    ("limit", "select * from items limit 10"),
    ("order by, limit", "select * from items order by amount desc, id limit 10"),
    ("few groups", "select kind, sum(amount) from items group by kind"),
    ("group by affinity", "select owner, sum(amount) as s from items group by owner order by s desc limit 10"),
    ("count distinct", "select count(distinct note) from items"),
    ("colocated join", "select name, sum(amount) from items join owners using (owner) group by name"),
    ("shuffled join", "select count(name) from items i join owners o on i.id = o.owner"),
    ("subquery", "select count(*) from owners where owner in (select owner from items where kind = 'k3')"),
    ("window", "select max(n) from (select row_number() over (partition by owner order by amount) as n from items)"),
    ("system view", "select count(*) from sys.partition_states"),
];

pub fn client(data: &Data<'_>, times: &mut Times) {
    let Data { bench, items, rows, .. } = data;
    let (all, key) = (items.schema().all(), &items.schema().key);
    let many = data.batch((0..MANY).map(|at| at * (rows / MANY)));
    let keys_of = |batch: &Batch| Batch { columns: batch.columns[..key.len()].to_vec() };
    times.often("client: open", || bench.run(bench.grid().untyped("items")));
    times.often("client: get", || bench.run(items.get(&data.any_key(), &all)).expect("a row"));
    times.often("client: get_all of 1,000", || assert_eq!(bench.run(items.get_all(keys_of(&many), &all)).rows, many));
    times.often("client: len", || assert_eq!(bench.run(items.len()), *rows as u64));
    times.often("client: scan", || {
        let count = items.scan(&all).try_fold(0, async |count, batch| Ok(count + batch.len()));
        assert_eq!(bench.run(count), *rows as usize);
    });
    times.often("client: put", || bench.run(items.write(ChangeKind::Put, &all, data.batch(10..11))));
    times.often("client: insert, delete", || {
        bench.run(items.write(ChangeKind::Insert, &all, data.batch(*rows..rows + 1)));
        assert!(bench.run(items.delete(&data.key(*rows))));
    });
    let new = data.batch(*rows..rows + MANY);
    times.often("client: put_all, delete_all of 1,000", || {
        bench.run(items.write(ChangeKind::Put, &all, new.clone()));
        assert_eq!(bench.run(items.write(ChangeKind::Delete, key, keys_of(&new))), MANY as u64);
    });
}

pub fn jobs(data: &Data<'_>, times: &mut Times) {
    let Data { bench, rows, .. } = *data;
    let (compute, module) = (bench.grid().compute(["items"]), bundled("tests/untuned"));
    let (read, write) = (module.job("read"), module.job("write"));
    let broadcast = |call| bench.run(compute.broadcast(&read, call).reduce::<i64>());
    let owner = || data.any_key()[1].clone();
    // The nodes compile the module.
    broadcast("len");
    times.often("client: affinity_call", || bench.run(compute.affinity_run(owner(), &read, "scan")));
    times.often("client: partition_call", || bench.run(compute.partition_call::<i64>(0, &read, "scan")));
    times.often("client: each_partition", || {
        assert_eq!(bench.run(compute.each_partition(&read, "scan").reduce::<i64>()), rows);
    });
    for call in ["len", "scan", "scan by name", "batches", "fold_by_affinity", "get"] {
        times.often(&format!("SDK, all rows: {call}"), || assert_eq!(broadcast(call), rows));
    }
    for call in ["find", "range", "sql"] {
        times.often(&format!("SDK, all rows: {call}"), || broadcast(call));
    }
    times.often("SDK, one key: put", || bench.run(compute.affinity_run(owner(), &write, &())));
    times.once("SDK, all rows: put", || {
        assert_eq!(bench.run(compute.each_partition(&write, &()).reduce::<i64>()), rows);
    });
    // Compaction follows.
    std::thread::sleep(std::time::Duration::from_millis(400));
}

pub fn queries(data: &Data<'_>, times: &mut Times) {
    let (bench, grid) = (data.bench, data.bench.grid());
    times.often("SQL: by key", || {
        let [id, owner] = data.any_key();
        let query = grid.sql("select * from items where id = $1 and owner = $2").bind(id).bind(owner);
        assert_eq!(bench.run(query.fetch()).len(), 1);
    });
    for (name, query) in QUERIES {
        times.often(&format!("SQL: {name}"), || bench.run(grid.sql(query).fetch()));
    }
}

pub fn commands(data: &Data<'_>, times: &mut Times) {
    let cluster = &data.bench.cluster;
    let run_on = |target: &LocalCluster, line: &str| {
        let output = target.command(Role::Admin).current_dir(cluster.folder()).args(line.split(' ')).output();
        let output = output.expect("a process");
        assert!(output.status.success(), "{line}: {}", String::from_utf8_lossy(&output.stderr));
    };
    let run = |line: &str| run_on(cluster, line);
    let ([id, owner], size) = (data.any_key(), data.rows);
    let job = format!("{}/../jobs/built/tests/untuned.wasm:read", env!("CARGO_MANIFEST_DIR"));
    let row = serde_json::json!({ "id": id, "owner": owner, "kind": "k0" });
    for (name, line) in [
        ("status", "status"),
        ("ps", "ps"),
        ("cache list", "cache list"),
        ("cache describe", "cache describe items"),
        ("locate", &format!("locate items {id} {owner}")),
        ("get", &format!("get items {id} {owner}")),
        ("put", &format!("put items {row}")),
        ("run", &format!(r#"run {job} --cache items --broadcast --args "len""#)),
        ("sql", "sql select(1)"),
        ("verify", "verify items --on owner --parent owners"),
    ] {
        times.often(&format!("CLI: {name}"), || run(line));
    }
    for (name, line) in [
        ("scan, as a table", "scan items"),
        ("scan, as JSON", "scan items --format json"),
        ("scan, to CSV", &format!("scan items --output {size}.csv")),
        ("load", &format!("load items {size}.csv")),
        ("delete", &format!("delete items {id} {owner}")),
        ("alter, adding an index", "cache alter items --add-index amount"),
    ] {
        times.once(&format!("CLI: {name}"), || run(line));
    }
    times.once("CLI: backup", || run(&format!("backup backup{size}")));
    times.once("CLI: drop", || run("cache drop items --yes"));
    run("cache drop owners --yes");

    let other = Bench::start(NODES);
    times.once("CLI: restore", || run_on(&other.cluster, &format!("restore backup{size}")));
    times.once("CLI: remove-node", || run_on(&other.cluster, "remove-node n3"));
}
