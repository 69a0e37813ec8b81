//! The catalog and single rows.

use std::io::Read;

use serde_json::json;

use super::*;

#[test]
fn rows_of_every_type_go_in_and_come_out() {
    let grid = Cluster::start(&[&[]]);
    grid.ok("cache create t --key id --columns 'id int, b bool, f float, n decimal(12,2), t text, y bytes, d date, s timestamp'");
    let row = json!({"id": -1, "b": true, "f": 0.5, "n": "2668.00", "t": "=Zoë\u{1b}", "y": "0x00ff",
                     "d": "2024-03-25", "s": "2024-03-25T09:30:00Z"});
    grid.ok(&format!("put t '{row}'"));
    assert_eq!(grid.ok("--format json get T -1").stdout, format!("{row}\n"));
    assert!(grid.ok("get t -1").stdout.contains("=Zoë\\u001b"));

    grid.ok(r#"put t '{"ID": -1, "n": 1.5, "b": null}'"#);
    assert_eq!(grid.ok("scan t --columns n,b,t --format csv").stdout, "n,b,t\n1.50,,'=Zoë\u{1b}\n");
    let partition = &grid.rows("locate t -1")[0]["partition"];
    assert_eq!(grid.rows(&format!("scan t --columns id --partition {partition}")), [json!({"id": -1})]);

    grid.ok("cache alter t --add-column 'note text'");
    grid.ok("cache alter t --add-index note");
    let described = &grid.rows("cache describe t")[0];
    assert_eq!(
        [&described["indexes"], &described["rows"], &described["skew"]],
        [&json!(["note"]), &json!(1), &json!(64.0)]
    );

    grid.ok("delete t -1");
    assert_eq!(grid.exits(4, "get t -1").says("no row").stdout, "");
    grid.exits(2, "cache drop t").says("--yes");
    grid.ok("cache drop t --yes");
    assert!(grid.rows("cache list").is_empty());
}

#[test]
fn bad_input_names_its_cause_and_changes_nothing() {
    let grid = Cluster::start(&[&[]]);
    grid.ok("cache create invoices --columns 'id int, total decimal(12,2) not null' --key id --partitions 4");
    for (code, line, cause) in [
        (1, "get invoics 1", "`invoices`"),
        (1, "get invoices one", "key column `id`"),
        (2, "get invoices 1 2", "(id)"),
        (1, "scan invoices --columns totl", "`total`"),
        (1, "scan invoices --partition 4", "0 to 3"),
        (2, "scan invoices --output rows.xlsx", ".csv"),
        (1, "scan invoices --output missing/rows.csv", "missing/rows.csv"),
        (1, r#"put invoices '{"id": 1, "total": "1.005"}'"#, "column `total`"),
        (1, r#"put invoices '{"id": 1, "total": 1, "total": 2}'"#, "twice"),
        (1, r#"put invoices '{"id": 1}'"#, "`total`"),
        (1, r#"put invoices '{"total": 1}'"#, "`id`"),
        (1, "put invoices {}", "`id`"),
        (2, "put invoices [1]", "JSON object"),
        (1, "cache create invoices --columns 'id int' --key id", "already"),
        (1, "cache create t --columns 'id number' --key id", "not a type"),
        (1, "cache create t --columns 'id int' --key id --partitions 0", "partitions"),
        (2, "cache create t --key id", "--columns"),
        (2, "cache recover invoices", "--accept-data-loss"),
        (1, "cache alter invoices --add-column 'n int not null'", "null"),
        (1, "remove-node n9", "`n1`"),
        (1, "get 'a\u{1b}[2J' 1", "a\\u{1b}[2J"),
    ] {
        grid.exits(code, line).says(cause);
    }
    exits(1, &mut grid.command(Role::Reader, r#"put invoices '{"id": 1, "total": 1}'"#)).says("writer");
    assert!(grid.rows("scan invoices").is_empty());
    assert_eq!(grid.rows("cache list").len(), 1);
}

#[test]
fn a_closed_pipe_ends_quietly() {
    let grid = Cluster::start(&[&[]]);
    grid.write("t.csv", (0..50_000).fold("id\n".to_owned(), |text, id| text + &format!("{id}\n")));
    grid.ok("load t t.csv --key id --memory-only");
    let mut scan = grid.command(Role::Reader, "scan t").stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    scan.stdout.take().unwrap().read_exact(&mut [0]).unwrap();
    let output = scan.wait_with_output().unwrap();
    assert_eq!((output.status.code(), output.stderr), (Some(0), Vec::new()));
}
