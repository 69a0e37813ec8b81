//! The manual's shell examples, run as they are written.

use std::io::Write;
use std::path::Path;
use std::process::Command;

use serde_json::json;
use wasmgrid_client::Role;

use crate::{BINARY, Cluster, exits};

const CUSTOMERS: &str = "id,name\n1,Ada\n2,Grace\n";

/// The lines of a page's shell blocks, but for indented ones: those are steps on other machines.
fn examples(page: &str) -> Vec<String> {
    let page = std::fs::read_to_string(Path::new(env!("CARGO_MANIFEST_DIR")).join("../..").join(page)).unwrap();
    let blocks = page.split("\n```sh\n").skip(1).map(|rest| rest.split("```").next().unwrap());
    blocks.flat_map(str::lines).map(String::from).collect()
}

impl Cluster {
    /// Runs lines in a shell in `folder`, until one fails, and returns what they print.
    #[track_caller]
    fn shell(&self, folder: &Path, lines: &[String]) -> String {
        let names_a_host = |line: &String| ["address", "--join"].iter().any(|word| line.to_lowercase().contains(word));
        assert!(!lines.iter().any(names_a_host), "an example would leave this cluster");
        let mut shell = Command::new("sh");
        shell.args(["-ec", &format!("wasmgrid() {{ \"$0\" \"$@\"; }}\n{}", lines.join("\n")), BINARY]);
        shell.envs(self.command(Role::Admin, "").get_envs().filter_map(|(name, value)| Some((name, value?))));
        exits(0, shell.current_dir(folder)).stdout
    }
}

#[test]
fn the_readme_loads_two_files_and_reports_on_them() {
    let grid = Cluster::start(&[&[]]);
    grid.write("users.csv", CUSTOMERS);
    grid.write("orders.csv", "order_id,user_id,total\n11,1,19.90\n12,1,5.25\n21,2,7.00\n");
    let mut lines = examples("README.md");
    lines.retain(|line| line.starts_with("wasmgrid ") && !line.starts_with("wasmgrid dev"));
    assert_eq!(grid.shell(grid.nodes.folder(), &lines).matches("25.15").count(), 1);
    assert!(grid.nodes.folder().join("reports/Cargo.toml").is_file());
}

#[test]
fn the_caches_of_the_data_page_are_backed_up_and_restored_as_the_operations_page_says() {
    let (old, new) = (Cluster::start(&[&[]]), Cluster::start(&[&[]]));
    let (folder, operations) = (old.nodes.folder(), examples("docs/operations.md"));
    old.shell(folder, &examples("docs/data.md"));
    std::fs::remove_dir_all(folder.join("backups")).unwrap();
    old.shell(folder, &operations[..1]);
    new.shell(folder, &operations[1..]);
    assert_eq!(new.rows("scan invoices"), [json!({ "invoice_id": 471, "customer_id": 47, "total": "19.90" })]);
}

#[test]
fn the_feed_page_makes_a_cache_that_keeps_its_changes() {
    let grid = Cluster::start(&[&[]]);
    grid.shell(grid.nodes.folder(), &examples("docs/feed.md"));
    assert!(grid.ok("cache describe stock").stdout.contains("10m"));
}

#[test]
fn the_files_page_loads_and_exports() {
    let grid = Cluster::start(&[&[]]);
    grid.write("customers.csv", CUSTOMERS);
    let mut more = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    more.write_all(br#"{"id": 3, "name": "Edsger"}"#).unwrap();
    grid.write("more.jsonl.gz", more.finish().unwrap());
    grid.shell(grid.nodes.folder(), &examples("docs/files.md"));
    grid.ok("load again customers.parquet --key id");
    assert_eq!(grid.rows("scan again").len(), 3);
}

#[test]
fn the_report_has_one_answer_under_three_placements() {
    let grid = Cluster::start(&[&[], &[], &[]]);
    let printed = grid.shell(grid.nodes.folder(), &examples("docs/sql-placement.md"));
    println!("{printed}");

    let reports: Vec<&str> = printed.split("revenue").skip(1).collect();
    let rows = |report: &str| report.lines().filter(|line| line.contains("Genre ")).collect::<Vec<_>>().join("\n");
    assert!(reports.iter().all(|report| rows(report) == rows(reports[0]) && rows(report).lines().count() == 3));
    assert_eq!(reports.iter().map(|report| report.matches(": local").count()).collect::<Vec<_>>(), [0, 1, 3]);
}
