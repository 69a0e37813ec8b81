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
