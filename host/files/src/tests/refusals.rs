//! A bad file is refused with the line, the column and the value.

use super::*;

const COLUMNS: &str = "id int, name text, total decimal(12,2), day date";

#[test]
fn a_bad_row_is_named() {
    for (rows, parts) in [
        ("1,x,lots,", &["line 2, column `total`", "\"lots\""][..]),
        ("1,x,1.005,", &["line 2, column `total`", "1.005", "decimal(12,2)"]),
        ("1,x,n/a,", &["--null 'n/a'"]),
        ("1.5,x,,", &["column `id`", "whole number"]),
        ("9223372036854775808,x,,", &["column `id`", "64 bits"]),
        (",x,,", &["line 2, column `id`", "cannot be null"]),
        ("1,x,,2024-02-30", &["column `day`", "2024-02-30"]),
        ("1,x,,2024-03-25 09:30", &["column `day`", "no time"]),
        ("1,x,,3/25/24", &["four-digit year"]),
        ("1,x,,03/04/2024", &["line 2, column `day`", "--date-order"]),
        ("1,x,\"1,234\",", &["line 2, column `total`", "--decimal-separator"]),
        ("1,x,,25/03/2024\n2,x,,03/25/2024", &["line 3, column `day`", "on line 2"]),
        ("1,x,1.5,\n2,x,\"1,5\",", &["line 3, column `total`", "on line 2"]),
        ("1,\"a\r\nb\",,\r\n\r\n2,x,,\r\n01,x,,", &["line 6: the key id = 1 is also on line 2"]),
        ("1,Roe, Zoë,,", &["line 2: 5 cells where the header has 4"]),
        ("1,x,,\n2,y", &["line 3: 2 cells", "before `total`"]),
        ("1,x,,\n2,\"open,,\n3,y,,", &["line 3", "never closed"]),
        ("1,\"open,,\n2,\"y\",,", &["line 2", "`name` is not closed"]),
    ] {
        assert_refused(load("t.csv", format!("id,name,total,day\n{rows}"), COLUMNS, ""), parts);
    }
}

#[test]
fn a_bad_file_is_named() {
    let whole = gzip((0..5000).fold("id\n".to_owned(), |text, id| text + &format!("{id}\n")));
    for (name, content, parts) in [
        ("t.csv", &b""[..], &["empty"][..]),
        ("t.csv", b"id,totl\n1,2", &["line 1", "`totl`", "`total`", "--skip-unknown"]),
        ("t.csv", b"id,name,NAME\n1,a,b", &["`name` is there twice"]),
        ("t.csv", b"name,total\na,2", &["key column `id` is missing"]),
        ("t.csv", b"id,name,\n1,a,b", &["line 2", "column 3, which has no name"]),
        ("t.csv", b"id;total\n1;1.230", &["--decimal-separator"]),
        ("t.csv", b"id,name\n1,a\n2,Zo\xeb\n", &["line 3", "--encoding"]),
        ("t.csv", b"i\0d\0\n\0", &["--encoding utf-16le"]),
        ("t.xlsx", b"PK\x03\x04", &["save its table as CSV"]),
        ("t.csv.gz", &whole[..whole.len() / 2], &["truncated"]),
        ("t.csv.gz", &whole[..whole.len() - 3], &["truncated"]),
        ("t.jsonl", b"\n", &["empty"]),
        ("t.jsonl", b"{\"id\":1}\n{\"id\":2,}\n", &["line 2", "not valid JSON"]),
        ("t.jsonl", b"{\"id\":1,\"total\":NaN}", &["line 1", "total\\\":NaN"]),
        ("t.jsonl", b"{\"id\":1}\n{\"id\":2,", &["line 2", "truncated"]),
        ("t.jsonl", b"{\"id\":1}\n7", &["line 2", "expected a JSON object"]),
        ("t.jsonl", b"{\"id\":1}\n{\"name\":\"a\"}", &["line 2, column `id`"]),
        ("t.jsonl", b"{\"id\":1,\"ID\":2}", &["twice"]),
        ("t.jsonl", b"{\"id\":1,\"name\":\"\\ud800\"}", &["column `name`", "not valid"]),
        ("t.jsonl", b"{\"id\":1,\"total\":1.230}\n{\"id\":2,\"total\":\"1,5\"}", &["line 2", "decimal comma"]),
        ("t.json", b"[{\"id\":1},\n{\"id\":2}", &["line 2", "never closed"]),
        ("t.json", b"[{\"id\":1} {\"id\":2}]", &["expected a comma"]),
    ] {
        assert_refused(load(name, content, COLUMNS, ""), parts);
    }
}

#[test]
fn the_first_faults_are_shown_and_the_rest_counted() {
    let content = (0..25).fold("id,total\n".to_owned(), |text, _| text + "1,x\n");
    assert_refused(
        load("t.csv", content, COLUMNS, ""),
        &["49 faults", "line 2, column", "line 3: the key", "and 39 more"],
    );
}

#[test]
fn a_row_past_the_limit_is_refused() {
    let row = |mebibytes: usize| format!("id,name\n1,\"{}\"\n", "x".repeat(mebibytes << 20));
    assert_eq!(load("t.csv", row(4), COLUMNS, "").unwrap().rows.len(), 1);
    assert_refused(load("t.csv", row(5), COLUMNS, ""), &["line 2, column `name`", "4 MiB"]);
    assert_refused(load("t.csv", row(33), COLUMNS, ""), &["line 2", "32 MiB"]);
}

#[test]
fn a_repeat_is_found_among_keys_and_rows_that_spilled_to_disk() {
    use wasmgrid_record::{Column, Type, Values};

    use crate::chunk::{Lines, Rows};
    use crate::faults::Faults;
    use crate::spool::Spool;

    const ROWS: i64 = 100_000;
    let (mut keys, mut spool, mut faults) = (crate::check::keys::Keys::new(), Spool::default(), Faults::default());
    for part in 0..45 {
        let mut ids: Vec<i64> = (part * ROWS..(part + 1) * ROWS).collect();
        ids[7] = if part == 44 { 12 } else { ids[7] };
        let batch = Batch { columns: vec![Column::from_parts(Type::Int, Values::I64(ids), Vec::new())] };
        keys.add(&batch, &[0]).unwrap();
        spool.push(Rows { lines: Lines::run(spool.rows + 1, batch.len()), batch }).unwrap();
    }
    keys.report(&spool, &[0], &["id".into()], "row", &mut faults).unwrap();
    let message = faults.refuse("it", "row").unwrap_err().to_string();
    assert_eq!(message, "it has 1 fault, so nothing was written:\n  row 4400008: the key id = 12 is also on row 13");
}
