//! `wasmgrid sql`.

use std::fs::File;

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
