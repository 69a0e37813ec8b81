//! `wasmgrid sql`, and the manual's page that is made of it.

use std::fs::File;
use std::process::Command;

use wasmgrid_client::Role;

use crate::{BINARY, Cluster, exits};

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
fn the_report_in_the_manual_has_one_answer_under_three_placements() {
    let grid = Cluster::start(&[&[], &[], &[]]);
    let blocks = include_str!("../../../../docs/sql-placement.md").split("```sh\n").skip(1);
    let script: String = blocks.map(|rest| rest.split("```").next().unwrap()).collect();
    let mut shell = Command::new("sh");
    shell.args(["-ec", &format!("wasmgrid() {{ \"$0\" \"$@\"; }}\n{script}"), BINARY]);
    shell.envs(grid.command(Role::Admin, "").get_envs().filter_map(|(name, value)| Some((name, value?))));
    let printed = exits(0, &mut shell).stdout;
    println!("{printed}");

    let reports: Vec<&str> = printed.split("revenue").skip(1).collect();
    let rows = |report: &str| report.lines().filter(|line| line.contains("Genre ")).collect::<Vec<_>>().join("\n");
    assert!(reports.iter().all(|report| rows(report) == rows(reports[0]) && rows(report).lines().count() == 3));
    assert_eq!(reports.iter().map(|report| report.matches(": local").count()).collect::<Vec<_>>(), [0, 1, 3]);
}
