//! A value that is typed reads as it does in a file.

use wasmgrid_record::Value;

use super::random::{TYPES, seeded, value};
use super::*;

#[test]
fn every_value_reads_back_from_its_text() {
    let mut random = seeded();
    for ColumnDef { ty, .. } in ColumnDef::parse_list(TYPES).unwrap() {
        for value in (0..300).map(|_| value(ty, &mut random)).filter(|value| *value != Value::Null) {
            assert_eq!(parse_value(ty, &value.to_string()), Ok(value));
        }
    }
}

#[test]
fn a_row_that_is_put_and_one_that_is_loaded_agree() {
    let zeros = format!("1.5{}", "0".repeat(50));
    for (ty, text, read) in [
        ("int", "1 200", Some("1200")),
        ("int", "12.0", Some("12")),
        ("int", "", Some("null")),
        ("int", "1.5", None),
        ("decimal(9,3)", "1.234", Some("1.234")),
        ("decimal(9,3)", "7,05", Some("7.050")),
        ("decimal(9,3)", &zeros, Some("1.500")),
        ("decimal(9,3)", "1,234", None),
        ("decimal(9,3)", "0.0005", None),
        ("float", "1e999", None),
        ("bool", "Yes", Some("true")),
        ("bytes", "0x00ff", Some("0x00ff")),
        ("bytes", "ff", None),
        ("date", "25 Mar 2024", Some("2024-03-25")),
        ("date", "03/04/2024", None),
        ("timestamp", "2024-03-25t09:30:00z", Some("2024-03-25T09:30:00Z")),
    ] {
        let (columns, json) = (format!("id int, x {ty}"), format!(r#"{{"id": 1, "x": "{text}"}}"#));
        let schema = wasmgrid_model::Schema::new(&ColumnDef::parse_list(&columns).unwrap(), &["id".into()], None);
        let put = JsonRow::new(&json).unwrap().read(&schema.unwrap()).ok().map(|(_, row)| row);
        let loaded = load("t.jsonl", &json, &columns, "").ok().map(|loaded| loaded.rows);
        for row in [put, loaded] {
            assert_eq!(row.map(|row| row.columns[1].get(0).to_string()).as_deref(), read, "{text} as {ty}");
        }
    }
}

/// Compiles only if a load can move between threads, as other programs' runtimes need.
#[test]
fn a_load_can_be_spawned() {
    fn is_send<T: Send>(_: impl FnOnce(wasmgrid_client::Grid, Input) -> T) {}
    is_send(|grid, input| async move {
        let load = Load::open(&grid, CacheSpec::default()).await?;
        load.check(input, Options::default(), Progress::default()).await?.write(Progress::default()).await
    });
}
