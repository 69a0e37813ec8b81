//! `run`, with jobs that emit rows.

use serde_json::json;

use crate::Cluster;

const EVERY_TYPE: &str = "id int, flag bool, ratio float, narrow decimal(12,2), wide decimal(38,12), name text, \
                          blob bytes, day date, at timestamp, tag uuid, nothing date";

#[test]
fn emitted_rows_go_to_the_terminal_a_file_or_a_cache() {
    let cluster = Cluster::start(&[&[]]);
    cluster.write("e.wasm", include_bytes!("../../../../jobs/built/tests/emitter.wasm"));
    cluster.ok("cache create accounts --columns 'id int, balance decimal(12,2)' --key id --partitions 4");
    let run = |job: &str, flags: &str| format!("run e.wasm:{job} --cache accounts --each-partition {flags}");
    assert_eq!(cluster.ok(&run("listed", "--format csv")).stdout.trim(), "id,balance");
    assert_eq!(cluster.ok(&run("unlisted", "--format json")).says("emitted 0 rows").stdout, "");

    let account = json!({"id": 1, "balance": "1.50"});
    cluster.ok(&format!("put accounts '{account}'"));
    assert_eq!(cluster.rows(&run("unlisted", "")), std::slice::from_ref(&account));
    assert_eq!(cluster.ok(&run("spread", "--args 3 --format json")).says("result: 3").stdout.lines().count(), 3);
    assert_eq!(cluster.rows(&run("spread", "--args 0"))[0]["result"], 0);

    for file in [
        "rows.csv",
        "rows.jsonl",
        #[cfg(feature = "parquet")]
        "rows.parquet",
    ] {
        cluster.ok(&run("spread", &format!("--args 0 --output {file}"))).says("Wrote 0 rows");
        cluster.ok(&run("spread", &format!("--args 9000 --output {file}"))).says("Wrote 9000 rows");
        cluster.exits(1, &run("spread", &format!("--args -9000 --output {file}"))).says("second thoughts");
        cluster.ok(&format!("load lines {file} --key number --partitions 1"));
        assert_eq!(cluster.rows("scan lines").len(), 9000);
        cluster.ok("cache drop lines --yes");
    }
    cluster.exits(2, &run("pay", "--args 1 --output rows.doc")).says(".csv");
    cluster.exits(1, &run("pay", "--args 1 --output missing/rows.csv")).says("cannot write");
    cluster.exits(1, "run credit --cache accounts --affinity-key 1 --args 1 --into accounts").says("cx.emit");
    cluster.ok("cache create everywhere --columns 'id int, balance decimal(12,2)' --key id --replicated");
    cluster.ok(r#"put accounts '{"id": 7, "balance": "0"}'"#);
    cluster.exits(1, &run("stray", r#"--args '"everywhere"'"#)).says("--into everywhere");
    cluster.ok(&run("listed", "--into everywhere")).says("emitted 2 rows");
    assert_eq!(cluster.rows("scan everywhere"), [account, json!({"id": 7, "balance": "0.00"})]);

    #[cfg(feature = "sql")]
    for (statement, count) in
        [("update accounts set balance = 5", 1), ("delete from accounts where false", 0), ("values (8), (9)", 2)]
    {
        let edit = format!(r#"run e.wasm:edit --cache accounts --affinity-key 7 --args '"{statement}"'"#);
        assert!(cluster.ok(&edit).says(&format!("result: {count}")).stdout.contains("5.00"));
    }

    let row = json!({
        "id": 1, "flag": true, "ratio": 0.25, "narrow": "-0.01", "wide": "-10000000000000000000000.000000000001",
        "name": "größe", "blob": "0x0001", "day": "1969-12-31", "at": "1970-01-01T00:00:00.000001Z",
        "tag": "f81d4fae-7dec-11d0-a765-00a0c91e6bf6", "nothing": null,
    });
    cluster.ok(&format!("cache create first --columns '{EVERY_TYPE}' --key id --partitions 2"));
    cluster.ok(&format!("cache create second --columns '{EVERY_TYPE}' --key name --partitions 3"));
    cluster.ok(&format!("put first '{row}'"));
    cluster.ok(r#"run e.wasm:copy --cache first --broadcast --args '"first"' --into second"#);
    assert_eq!(cluster.rows("scan second"), [row]);
}
