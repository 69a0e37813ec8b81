//! Conditions, sums and rows that expire.

use serde_json::json;

use super::*;

#[test]
fn a_failed_condition_prints_the_row_and_exits_with_4() {
    let grid = Cluster::start(&[&[]]);
    grid.ok("cache create docs --key id --columns 'id int, version smallint, price decimal(6,2), note text'");
    grid.ok(r#"put docs '{"id": 1, "version": 1}' --if-absent"#);
    let row = "id,version,price,note\n1,1,,\n";
    for line in [
        r#"put docs '{"id": 1, "version": 9}' --if-absent"#,
        r#"put docs '{"id": 1, "version": 9}' --if '{"version": 2}'"#,
        r#"delete docs 1 --if '{"version": 1, "note": "x"}'"#,
    ] {
        assert_eq!(grid.exits(4, &format!("{line} --format csv")).says("does not hold").stdout, row);
    }
    assert_eq!(grid.exits(4, "delete docs 2 --if {}").says("no such row").stdout, "");
    grid.ok(r#"put docs '{"id": 1, "version": 2}' --if '{"version": 1, "note": null}'"#);
    assert_eq!(grid.rows("add docs 1 --column version"), [json!({"version": 3})]);
    assert_eq!(grid.rows("add docs 2 --column price --amount -12.5"), [json!({"price": "-12.50"})]);
    for (code, line, cause) in [
        (2, r#"put docs '{"id": 1}' --if-absent --if {}"#, "--if"),
        (2, "delete docs 1 --if 3", "JSON object"),
        (1, r#"delete docs 1 --if '{"versoin": 3}'"#, "`version`"),
        (1, "add docs 1 --column note", "not a number"),
        (1, "add docs 1 --column version --amount 32767", "`version`"),
        (1, "add docs 2 --column price --amount -9999", "does not fit"),
    ] {
        grid.exits(code, line).says(cause);
    }
    grid.ok(r#"delete docs 1 --if '{"version": 3}'"#);
    grid.exits(4, "get docs 1");
}

#[test]
fn expired_rows_are_in_no_scan_query_job_or_backup() {
    let grid = Cluster::start(&[&[]]);
    let rows = (0..3000).map(|id| format!("{id},1,{}-01-01\n", if id < 2990 { 2001 } else { 2999 }));
    grid.write("accounts.csv", rows.fold("id,balance,ends\n".to_owned(), |text, row| text + &row));
    grid.ok("cache create accounts --key id --columns 'id int, balance decimal(12,2), ends timestamp' --partitions 2");
    grid.ok("load accounts accounts.csv");
    grid.ok("cache alter accounts --expire-column ends");
    grid.ok("backup saved");
    assert_eq!(grid.rows("scan accounts").len(), 10);
    #[cfg(feature = "sql")]
    assert_eq!(grid.rows("sql 'select count(*) as n, min(id) as id from accounts'"), [json!({"n": 10, "id": 2990})]);

    grid.ok("cache alter accounts --expire-after 1h");
    let transfer = |from: i64| {
        let args = json!({"from": from, "to": 2991, "amount": 1});
        format!("run transfer --cache accounts --affinity-key {from} --affinity-key 2991 --args '{args}'")
    };
    grid.ok(r#"put accounts '{"id": 1, "balance": 1, "ends": "2002-01-01"}'"#);
    grid.exits(1, &transfer(1)).says("account 1");
    grid.ok(&transfer(2990));
    let ends = |id| grid.rows(&format!("get accounts {id}"))[0]["ends"].as_str().unwrap().starts_with("2999");
    assert_eq!([2990, 2991, 2992].map(ends), [false, false, true]);

    #[cfg(feature = "sql")]
    for write in ["insert into accounts (id) values (2)", "update accounts set balance = 2 where id = 2992"] {
        let is_soon = "extract(epoch from ends - now()) = 3600 as is_soon";
        assert_eq!(grid.rows(&format!("sql '{write} returning {is_soon}'")), [json!({"is_soon": true})]);
    }

    grid.ok("cache drop accounts --yes");
    grid.ok("restore saved");
    assert_eq!(grid.rows("scan accounts").len(), 10);
    assert!(grid.rows("status")[0]["clock_ahead_micros"].as_i64().unwrap().abs() < 1_000_000);
}
