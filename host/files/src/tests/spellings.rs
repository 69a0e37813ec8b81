//! Files as people save them give the clean file's rows.

use super::*;

const COLUMNS: &str = "id int, name text, total decimal(12,2), day date";
const CLEAN: &str =
    "id,name,total,day\n1,\"Roe, Zoë\",1234.50,2024-03-25\n2,\"say \"\"hi\"\"\",7.05,2024-12-01\n3,,,\n";
const ROWS: [&str; 3] = [r#"1|"Roe, Zoë"|1234.50|2024-03-25"#, r#"2|"say \"hi\""|7.05|2024-12-01"#, "3|null|null|null"];
const LINES: &str = r#"{"id":1,"name":"Roe, Zo\u00eb","total":1234.5e0,"day":"2024-03-25"}
{"Day":"2024-12-01","id":2.0,"name":"say \"hi\"","total":"7.05"}
{"id":3,"name":null}
"#;

fn utf16(text: &str, bytes: fn(u16) -> [u8; 2]) -> Vec<u8> {
    text.encode_utf16().flat_map(bytes).collect()
}

#[test]
fn every_form_gives_the_same_rows_with_no_flags() {
    let marked = format!("\u{feff}{CLEAN}");
    let table = |header: &str, rows: &str| format!("{header}\n{rows}").into_bytes();
    let forms: Vec<(&str, Vec<u8>)> = vec![
        ("clean.csv", CLEAN.into()),
        ("no-ending", CLEAN.trim_end().into()),
        ("windows.csv", marked.replace('\n', "\r\n").into()),
        ("mac.csv", CLEAN.replace('\n', "\r").into()),
        ("little.csv", utf16(&marked, u16::to_le_bytes)),
        ("big.csv", utf16(&marked, u16::to_be_bytes)),
        ("packed.csv.gz", [gzip(&CLEAN[..30]), gzip(&CLEAN[30..])].concat()),
        ("titled.csv", format!("Sales by id,,,\nPrinted: 5\" labels\n\n{CLEAN}\n  \n,,,\n").into()),
        ("excel.csv", format!("sep=,\n{CLEAN}").into()),
        ("header.csv", CLEAN.replace("id,name,total,day", "ID, Name ,To tal,Day").into()),
        ("trailing.csv", CLEAN.replace('\n', ",\n").into()),
        (
            "padded.csv",
            table(
                "id, name, total, day",
                "1, \"Roe, Zoë\", 1234.5, 2024-03-25\n2, say \"hi\", 7.05 , 2024-12-01\n3, , , ",
            ),
        ),
        (
            "quoted.csv",
            table(
                r#""id","name","total","day""#,
                "\"1\",\"Roe, Zoë\",\"1,234.50\",\"3/25/2024\"\n\"2\",\"say \"\"hi\"\"\",\"7.05\",\"12/1/2024\"\n\"3\",\"\",\"\",\"\"",
            ),
        ),
        (
            "german.csv",
            table("id;name;total;day", "1;Roe, Zoë;1.234,50;25.03.2024\n2;say \"hi\";7,05;01.12.2024\n3;;;"),
        ),
        (
            "french.tsv",
            table(
                "day\ttotal\tname\tid",
                "25/03/2024\t1\u{202f}234,5\tRoe, Zoë\t1\n1 Dec 2024\t7,05\tsay \"hi\"\t2\n\t\t\t3",
            ),
        ),
        (
            "pipes.txt",
            table("id|name|total|day", "1|Roe, Zoë|1234.500|2024-03-25 00:00:00\n2|say \"hi\"|+7.05|2024/12/01\n3|||"),
        ),
        ("rows.jsonl", LINES.into()),
        ("rows", gzip(LINES.replace('\n', "\r\n\r\n"))),
        ("array.json", format!("[\n{}\n]", LINES.trim_end().replace('\n', ",\n").replace(",\"", ",\n \"")).into()),
    ];
    for (name, content) in forms {
        assert_eq!(
            load(name, content, COLUMNS, "").map(|loaded| loaded.lines()),
            Ok(ROWS.map(String::from).into()),
            "{name}"
        );
    }
}

#[test]
fn the_header_gives_the_delimiter_whatever_its_names_are() {
    for names in [
        &["id", "first name", "last name of the customer"][..],
        &["Order Line Id", "Unit Price In Euros"],
        &["id", "price/unit", "km/h", "a/b/c"],
        &["id", "R&D #", "P&L #", "it's"],
        &["Customer Id"],
        &["id", "名前"],
    ] {
        let columns: Vec<String> = names.iter().map(|name| format!("\"{name}\" text")).collect();
        for delimiter in [",", ";", "\t", "|"] {
            let content = format!("{}\n{}\n", names.join(delimiter), vec!["a b"; names.len()].join(delimiter));
            let lines = load("t.csv", &content, &columns.join(","), "").map(|loaded| loaded.lines());
            assert_eq!(lines, Ok(vec![vec!["\"a b\""; names.len()].join("|")]), "{content:?}");
        }
    }
}

#[test]
fn a_later_cell_settles_those_before_it() {
    let lines = |content: &str, columns| load("t.csv", content, columns, "").unwrap().lines();
    assert_eq!(lines("id,d\n1,03/04/2024\n2,03/25/2024", "id int, d date"), ["1|2024-03-04", "2|2024-03-25"]);
    assert_eq!(lines("id,d\n1,03/04/2024\n2,25/03/2024", "id int, d date"), ["1|2024-04-03", "2|2024-03-25"]);
    assert_eq!(lines("id;n\n1;1.234\n2;1,5", "id int, n decimal(9,2)"), ["1|1234.00", "2|1.50"]);
    assert_eq!(lines("id;n\n1;1,234\n2;1,234,567", "id int, n int"), ["1|1234", "2|1234567"]);
    assert_eq!(lines("id;n\n1;1,234\n2;0,5", "id int, n float"), ["1|1.234", "2|0.5"]);
    assert_eq!(lines("id,n\n1,1.234", "id int, n float"), ["1|1.234"]);
}

#[test]
fn flags_settle_what_the_file_does_not() {
    for (content, columns, flags, row) in [
        (&b"id,d\n1,03/04/2024"[..], "id int, d date", "--date-order mdy", "1|2024-03-04"),
        (b"id;n\n1;1,234", "id int, n float", "--decimal-separator comma", "1|1.234"),
        (b"id;n\n1;1,234", "id int, n float", "--decimal-separator point", "1|1234.0"),
        (b"id,t\n1,Zo\xeb", "id int, t text", "--encoding windows-1252", "1|\"Zoë\""),
        (b"id:t\n1:a,b", "id int, t text", "--delimiter :", "1|\"a,b\""),
        (b"id,n,t\n1,NA,\"NA\"", "id int, n int, t text", "--null NA", "1|null|\"NA\""),
        (b",id,more\n0,1,x", "id int", "--skip-unknown", "1"),
    ] {
        assert_eq!(load("t.csv", content, columns, flags).unwrap().lines(), [row], "{flags}");
    }
}

#[test]
fn text_is_kept_as_it_is() {
    let loaded =
        load("t.csv", "id,t\n1, a \n2,\"\"\n3,\n4,'tis\n5,'=1\n6,\"x\r\ny\"\n7,null", "id int, t text", "").unwrap();
    assert_eq!(
        loaded.lines(),
        ["1|\" a \"", "2|\"\"", "3|null", "4|\"'tis\"", "5|\"=1\"", "6|\"x\\r\\ny\"", "7|\"null\""]
    );
}

#[test]
fn a_json_field_may_first_appear_far_down() {
    let mut content: String = (0..100_000).map(|id| format!("{{\"id\":{id}}}\n")).collect();
    content.push_str(r#"{"id":-1,"tags":["a", {"b":1}]}"#);
    let loaded = load("t.jsonl", content, "", "").unwrap();
    let tags = &loaded.rows.columns[1];
    assert_eq!((tags.is_null(0), tags.get(100_000).to_string()), (true, r#"["a", {"b":1}]"#.into()));
}
