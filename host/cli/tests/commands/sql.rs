//! `wasmgrid sql`.

use std::fs::File;

use serde_json::json;
use wasmgrid_client::Role;

use crate::{Cluster, exits};

#[test]
fn piped_statements_run_in_order_until_one_fails() {
    let grid = Cluster::start(&[&[]]);
    grid.write("script.sql", "select 'a;b' as Text; -- one\nselect 1.50 as n;\nselect 1 / 0;\nselect 'never'");
    let script = File::open(grid.nodes.folder().join("script.sql")).unwrap();
    let printed = exits(1, grid.command(Role::Reader, "sql --format json").stdin(script)).says("division by zero");
    assert_eq!(printed.stdout, "{\"Text\":\"a;b\"}\n{\"n\":\"1.50\"}\n");

    grid.ok("sql 'select node_name from sys.nodes' --output nodes.jsonl");
    let written = std::fs::read_to_string(grid.nodes.folder().join("nodes.jsonl")).unwrap();
    assert_eq!(written, "{\"node_name\":\"n1\"}\n");
    grid.exits(2, "sql --output nodes.jsonl").says("one query");
}

#[test]
fn writes_print_their_counts_and_a_transaction_applies_only_once_it_is_committed() {
    let grid = Cluster::start(&[&[]]);
    grid.ok("cache create t --columns 'id int, n int' --key id");
    assert_eq!(grid.rows("sql 'insert into t values (1, 1), (2, 2)'"), [json!({"command": "INSERT", "rows": 2})]);
    assert_eq!(grid.rows("sql 'update t set n = $1 where id = 1 returning n' --bind 5"), [json!({"n": 5})]);
    grid.exits(1, "sql 'begin; delete from t'").says("rolled back");
    grid.exits(1, "sql 'begin; delete from t; select 1 / 0; commit'").says("division by zero");
    grid.exits(1, "sql 'begin read only; delete from t; commit'").says("read-only");
    grid.ok("sql 'begin; delete from t; rollback; start transaction; update t set n = n + 1; commit'");
    exits(1, &mut grid.command(Role::Reader, "sql 'delete from t'")).says("writer");
    let read = exits(0, &mut grid.command(Role::Reader, "sql 'begin; select sum(n) from t; end' --format json"));
    assert_eq!(read.stdout, "{\"sum\":9}\n");
}

#[test]
fn bound_values_are_typed_by_their_use_and_never_read_as_sql() {
    let grid = Cluster::start(&[&[]]);
    let query = "sql 'select $1 + 1 as n, upper($2) as t, cast($3 as date) + 1 as d, coalesce($4, 7) as c'";
    let rows = grid.rows(&format!("{query} --bind -3 --bind 'null; --' --bind 2024-02-28 --bind NULL --null NULL"));
    assert_eq!(rows, [json!({"n": -2, "t": "NULL; --", "d": "2024-02-29", "c": 7})]);
    assert_eq!(grid.rows("sql 'select $1 as t' --bind NULL"), [json!({"t": "NULL"})]);

    grid.exits(1, "sql 'select $1 + 1' --bind one").says("one");
    grid.exits(1, "sql 'select $1 + 1, $2 + 1' --bind 1").says("takes 2 parameters");
    grid.exits(2, "sql --bind 1").says("QUERY");
}
