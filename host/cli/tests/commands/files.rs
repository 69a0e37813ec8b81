//! `load` and `--output`, where they meet the cluster.

use std::fs::File;

use serde_json::json;

use super::*;

const CHILD: &str = "--key id,customer --affinity customer --colocate-with customers";

#[test]
fn a_file_makes_a_cache_and_comes_back_intact() {
    let grid = Cluster::start(&[&[], &[], &[]]);
    grid.write("in.csv", "id;zip;total;note\n1;0171;3,96;\"\"\n2;70174;1.234,5;\n3;;;=1+1\n");
    grid.ok("load a in.csv --key id --partitions 4").says("id int not null, zip text, total decimal(18,2), note text");
    let rows = grid.rows("scan a");
    assert_eq!(rows[0], json!({"id": 1, "zip": "0171", "total": "3.96", "note": ""}));
    grid.ok("load a in.csv --key id --partitions 4").says("3 rows");
    grid.exits(1, "load a in.csv --key id --partitions 8").says("partitions");

    for ending in
        ["csv", "jsonl", "parquet"].into_iter().filter(|&ending| cfg!(feature = "parquet") || ending != "parquet")
    {
        grid.ok(&format!("scan a --output out.{ending}"));
        let file = File::open(grid.nodes.folder().join(format!("out.{ending}"))).unwrap();
        exits(0, grid.command(Role::Admin, &format!("load {ending} - --key id --partitions 2")).stdin(file));
        assert_eq!(grid.rows(&format!("scan {ending}")), rows, "{ending}");
    }
    if cfg!(feature = "sql") {
        grid.ok("load copy --key id --partitions 2 --query 'select * from a'");
        assert_eq!(grid.rows("scan copy"), rows);
        grid.exits(1, "load twice --key one --query 'select 1 as one from a'").says("row 2: the key one = 1");
    }
}

#[test]
fn a_refused_file_writes_nothing_and_creates_nothing() {
    let grid = Cluster::start(&[&[]]);
    grid.write("customers.csv", "id,name\n1,a\n2,b\n");
    grid.ok("load customers customers.csv --key id --columns 'name text not null' --partitions 4");

    grid.write("invoices.csv", "id,customer\n11,1\n31,3\n32,3\n21,2\n");
    grid.exits(1, &format!("load invoices invoices.csv {CHILD}"))
        .says("2 faults")
        .says("line 4: `customers` has no row for customer = 3");
    grid.write("new.csv", "id\n2\n3\n");
    grid.exits(1, "load customers new.csv").says("1 fault").says("needs the column `name`");
    grid.exits(1, "load custmers new.csv").says("`customers`").says("--key");
    grid.exits(1, "load customers absent.csv").says("absent.csv");
    grid.exits(2, "load customers new.csv --replicated").says("--key");
    exits(1, &mut grid.command(Role::Reader, "load customers customers.csv")).says("writer");
    assert_eq!((grid.rows("cache list").len(), grid.rows("scan customers").len()), (1, 2));

    grid.ok(&format!("load invoices invoices.csv {CHILD} --allow-orphans"));
    assert_eq!(grid.rows("scan invoices").len(), 4);
}

#[test]
fn absent_parents_are_found_whatever_the_parents_key() {
    let grid = Cluster::start(&[&[]]);
    grid.write("customers.csv", "CustomerId,Region\n1,north\n1,south\n2,north\n");
    grid.ok("load customers customers.csv --key region,customer_id --affinity customer_id --partitions 4")
        .says("`CustomerId` is `customer_id`");
    assert_eq!(grid.rows("scan customers --columns customer_id").len(), 3);
    grid.ok("cache create invoices --columns 'id int, customer int' --key id,customer --affinity customer --colocate-with customers");

    grid.write("invoices.csv", "id,customer\n11,1\n31,3\n21,2\n");
    exits(1, &mut grid.command(Role::Writer, "load invoices invoices.csv"))
        .says("1 fault")
        .says("line 3: `customers` has no row for customer = 3");
    assert_eq!(grid.rows("scan invoices").len(), 0);
}

#[test]
fn a_load_that_stops_midway_is_finished_by_running_it_again() {
    let mut grid = Cluster::start(&[&[], &[], &[]]);
    grid.ok("cache create t --columns 'id int' --key id --partitions 6 --backups 0");
    grid.write("t.csv", (0..1000).fold("id\n".to_owned(), |text, id| text + &format!("{id}\n")));
    grid.nodes.kill("n3").unwrap();
    grid.exits(3, "load t t.csv").says("partitions").says("finishes the load");
    grid.ok("status").says("Node n3").says("of `t` are unavailable");

    grid.nodes.restart("n3").unwrap();
    grid.runtime.block_on(grid.nodes.settle()).unwrap();
    grid.ok("load t t.csv");
    assert_eq!(grid.rows("scan t").len(), 1000);
}

#[cfg(feature = "sql")]
#[test]
fn a_query_is_loaded_as_one_transaction() {
    let grid = Cluster::start(&[&[], &[], &[]]);
    grid.write("t.csv", "id,n\n1,0\n2,0\n3,0\n");
    grid.ok("load t t.csv --key id --partitions 4 --memory-only");
    let mut commands = [(); 12].map(|()| grid.command(Role::Writer, "load t --query 'select id, n + 1 as n from t'"));
    std::thread::scope(|scope| commands.iter_mut().for_each(|command| drop(scope.spawn(|| exits(0, command)))));
    assert_eq!(grid.rows("scan t --columns n"), [json!({"n": 12}), json!({"n": 12}), json!({"n": 12})]);

    grid.ok("cache create wide --columns 'id int, body text' --key id --partitions 1 --backups 0 --memory-only");
    let mut large = grid.command(Role::Writer, "load wide --query");
    large.arg("with recursive n(id) as (select 1 union all select id + 1 from n where id < 45) select id, repeat('x', 1000000) as body from n");
    exits(1, &mut large).says("limit of 40 MiB").says("--output FILE");
    assert_eq!(grid.rows("scan wide --columns id").len(), 0);
}
