//! Seeded round trips, and damage to files.

use fastrand::Rng;
use wasmgrid_record::{Date, Decimal, Timestamp, Type, Value};

use super::*;

pub const TYPES: &str =
    "b bool, i int, f float, n decimal(12,3), w decimal(38,10), t text, u text, y bytes, d date, s timestamp, g uuid";
const PIECES: [&str; 22] = [
    "\"", ",", ";", "\t", "|", "\n", "\r", " ", "'", "=", "-", "+", "@", "\\", "\0", "\u{feff}", "é", "褐", "id", "1",
    "null", "{",
];
const ENDINGS: &[&str] = &[
    "csv",
    "jsonl",
    #[cfg(feature = "parquet")]
    "parquet",
];

pub fn seeded() -> Rng {
    let seed = fastrand::u64(..);
    println!("seed {seed}");
    Rng::with_seed(seed)
}

pub fn value(ty: Type, random: &mut Rng) -> Value {
    match ty {
        _ if random.u8(..6) == 0 => Value::Null,
        Type::Bool => Value::Bool(random.bool()),
        Type::Int => Value::Int(random.i64(..) >> random.u8(..64)),
        Type::Float if random.bool() => Value::Float(f64::from(random.i32(..) >> random.u8(..32)) / 1000.0),
        Type::Float => {
            Value::Float(Some(f64::from_bits(random.u64(..))).filter(|x| !x.is_nan()).unwrap_or(f64::INFINITY))
        }
        Type::Decimal { precision, scale } => {
            let limit = 10i128.pow(random.u32(1..=precision.into()));
            Value::Decimal(Decimal::new(random.i128(1 - limit..limit), scale))
        }
        Type::Text => Value::Text((0..random.usize(..5)).map(|_| random.choice(PIECES).unwrap()).collect()),
        Type::Bytes => Value::Bytes((0..random.usize(..4)).map(|_| random.u8(..)).collect()),
        Type::Date => Value::Date(Date::from_days(random.i32(-719_162..=2_932_896)).unwrap()),
        Type::Timestamp => Value::Timestamp(Timestamp::from_micros(random.i64(-(1 << 55)..1 << 57)).unwrap()),
        Type::Uuid => Value::Uuid(wasmgrid_record::Uuid::from_u128(random.u128(..))),
    }
}

/// Columns as a list, random rows of them, and those rows as `scan --output` writes them.
fn exported(ending: &str, len: usize, random: &mut Rng) -> (String, Batch, Vec<u8>) {
    let list = format!("id int, {TYPES}");
    let columns = ColumnDef::parse_list(&list).unwrap();
    let mut rows = Batch::new(columns.iter().map(|column| column.ty));
    for id in 0..len {
        rows.columns[0].push(Value::Int(id as i64).as_ref()).unwrap();
        rows.columns[1..].iter_mut().for_each(|cells| cells.push(value(cells.ty(), random).as_ref()).unwrap());
    }
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join(format!("t.{ending}"));
    let mut export = Export::create(&path, FileFormat::of(&path).unwrap(), &columns).unwrap();
    export.write(&rows).unwrap();
    assert!(!path.exists(), "a file appears only when it is whole");
    assert_eq!(export.finish(), Ok(len as u64));
    (list, rows, std::fs::read(path).unwrap())
}

#[test]
fn an_export_loads_back_to_the_same_rows() {
    let mut random = seeded();
    for ending in ENDINGS {
        // The long one crosses the reader's windows and chunks.
        for len in (0..40).map(|n| n % 5).chain([15_000]).filter(|&len| len > 0 || *ending != "jsonl") {
            let (columns, rows, file) = exported(ending, len, &mut random);
            let loaded = load(&format!("t.{ending}"), file, &columns, "").unwrap().rows;
            assert_eq!(loaded.len(), len);
            (0..len).for_each(|row| assert_eq!(loaded.row(row), rows.row(row), "{ending}"));
        }
    }
}

#[test]
fn no_exported_text_starts_as_a_formula() {
    let file = exported("csv", 3000, &mut seeded()).2;
    let (mut reader, mut input, mut cell, mut column) = (csv_core::Reader::new(), &file[..], [0; 256], 0);
    while !input.is_empty() {
        let (_, read, written) = reader.read_field(input, &mut cell);
        let is_text = matches!(column % 12, 6 | 7);
        assert!(!is_text || !cell[..written].first().is_some_and(|first| b"=+-@\t\r".contains(first)));
        (input, column) = (&input[read..], column + 1);
    }
    assert_eq!(column, 3001 * 12);
}

#[test]
fn a_damaged_text_file_is_read_or_refused_but_never_panics() {
    let mut random = seeded();
    for ending in ["csv", "jsonl"] {
        let (columns, _, file) = exported(ending, 4, &mut random);
        for _ in 0..400 {
            let mut file = file.clone();
            for _ in 0..random.usize(1..4) {
                let at = random.usize(..=file.len());
                match random.u8(..5) {
                    0 => file.truncate(at),
                    1 => drop(file.drain(at..file.len().min(at + random.usize(..9)))),
                    2 => file.insert(at, random.u8(..)),
                    _ => drop(file.splice(at..at, random.choice(PIECES).unwrap().bytes())),
                }
            }
            match load(&format!("t.{ending}"), &file, if random.bool() { &columns } else { "" }, "") {
                Ok(loaded) => assert!(loaded.rows.len() <= 8),
                Err(message) => assert!(!message.contains("it is damaged"), "the reader panicked on {file:?}"),
            }
        }
    }
}

#[cfg(feature = "parquet")]
#[test]
fn a_truncated_parquet_file_is_refused() {
    let mut random = seeded();
    let (columns, _, file) = exported("parquet", 50, &mut random);
    for _ in 0..50 {
        assert_refused(load("t.parquet", &file[..random.usize(4..file.len())], &columns, ""), &["truncated"]);
    }
}
