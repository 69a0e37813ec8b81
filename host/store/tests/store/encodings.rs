//! Columns of many shapes, sealed: they read back, filter as plain values do, and survive damage to their bytes.

use std::cmp::Ordering;
use std::ops::Bound;

use fastrand::Rng;
use wasmgrid_model::{CacheDef, ChangeKind, Memory};
use wasmgrid_record::{Batch, Decimal, Type, Value};
use wasmgrid_store::{Condition, Rows, Segment, Test};

use crate::{TYPES, cache, change, for_seeds, noise, packed, partition, rows_of, through_bytes, value};

const WORDS: [&str; 8] = ["furiously ", "final ", "déposits ", "sleep ", "a", "", "quickly ", "☃"];

fn table(ty: Type) -> CacheDef {
    cache(1, "cells", &format!("id int, cell {ty}"), "id", None)
}

/// Cells that are constant, few, rising, spread, or at the ends of their type.
fn random_cells(random: &mut Rng, ty: Type, rows: usize) -> Vec<Value> {
    let (shape, nulls) = (random.u8(..7), random.choice([0.0, 0.0, 0.05, 0.9]).unwrap());
    let (step, bits) = (random.choice([1, 1, 3, 100]).unwrap(), random.u32(..64));
    let few: Vec<i64> = (0..random.usize(1..40)).map(|_| random.i64(..)).collect();
    let cell = |row: i64| {
        let small = match shape {
            0 => 7,
            1 => random.i64(-9..9) * step,
            2 => row * step,
            3 => row * 5 + random.i64(0..9),
            _ => random.i64(-700_000..700_000),
        };
        let wide = match shape {
            4 => random.i64(..) >> bits,
            5 => few[random.usize(..few.len())],
            _ => random.choice([i64::MIN, i64::MAX, 0, row << 40]).unwrap(),
        };
        match (ty, shape) {
            _ if random.f64() < nulls => Value::Null,
            (Type::Int, 4..) => Value::Int(wide),
            (Type::Float, 4 | 5) => Value::Float(f64::from_bits(wide as u64 & !(1 << 52))),
            (Type::Float, 6) => Value::Float(random.choice([0.0, -0.0, f64::INFINITY, 0.1, 1e300]).unwrap()),
            (Type::Decimal { precision: 30, scale }, 4..) => {
                Value::Decimal(Decimal::new(i128::from(wide) << 30, scale))
            }
            (Type::Text, 4) => Value::Text((0..random.usize(..9)).map(|_| random.choice(WORDS).unwrap()).collect()),
            (Type::Text, 5) => Value::Text(WORDS[wide as usize % 8].repeat(wide as usize % 3)),
            (Type::Text, 6) => Value::Text(format!("{row}é").repeat(if random.u8(..50) == 0 { 900 } else { 2 })),
            (Type::Bytes, 4..) => Value::Bytes(noise(wide as u64, wide as usize % 30)),
            _ => value(ty, small),
        }
    };
    (0..rows as i64).map(cell).collect()
}

fn sealed(cache: &CacheDef, cells: &[Value]) -> Segment {
    let rows = (0..).zip(cells).map(|(id, cell)| [Value::Int(id), cell.clone()]);
    Segment::seal(&cache.schema, &[0, 1], &change(cache, ChangeKind::Put, &[0, 1], rows).rows).remove(0)
}

fn compare(a: &Value, b: &Value) -> Ordering {
    match (a, b) {
        (Value::Bool(a), Value::Bool(b)) => a.cmp(b),
        (Value::Int(a), Value::Int(b)) => a.cmp(b),
        (Value::Float(a), Value::Float(b)) => a.partial_cmp(b).unwrap(),
        (Value::Decimal(a), Value::Decimal(b)) => a.cmp(b),
        (Value::Text(a), Value::Text(b)) => a.cmp(b),
        (Value::Bytes(a), Value::Bytes(b)) => a.cmp(b),
        (Value::Date(a), Value::Date(b)) => a.cmp(b),
        (Value::Timestamp(a), Value::Timestamp(b)) => a.cmp(b),
        (Value::Uuid(a), Value::Uuid(b)) => a.cmp(b),
        _ => panic!("{a:?} and {b:?}"),
    }
}

fn random_test(random: &mut Rng, ty: Type, cells: &[Value]) -> Test {
    let (kind, count) = (random.u8(..if ty == Type::Text { 10 } else { 7 }), random.usize(..4));
    let text = random.choice(["", "a", "final", "y f", "é", "1", "10000"]).unwrap().to_owned();
    let mut bounds = [0; 2].map(|_| random.u8(..3)).into_iter();
    let mut any =
        || Some(cells[random.usize(..cells.len())].clone()).filter(|cell| *cell != Value::Null).unwrap_or(value(ty, 7));
    let mut bound = || match bounds.next() {
        Some(0) => Bound::Included(any()),
        Some(1) => Bound::Excluded(any()),
        _ => Bound::Unbounded,
    };
    match kind {
        0..3 => Test::Range { low: bound(), high: bound() },
        3 => Test::In((0..count).map(|_| any()).collect()),
        4 => Test::NotIn((0..count).map(|_| any()).collect()),
        5 => Test::Null,
        6 => Test::NotNull,
        7 => Test::Prefix(text),
        8 => Test::Suffix(text),
        _ => Test::Contains(text),
    }
}

fn passes(test: &Test, cell: &Value) -> bool {
    let within = |bound: &Bound<Value>, side: Ordering| match bound {
        Bound::Included(end) => compare(cell, end) != side.reverse(),
        Bound::Excluded(end) => compare(cell, end) == side,
        Bound::Unbounded => true,
    };
    match (test, cell) {
        (Test::Null, _) | (_, Value::Null) => *test == Test::Null && *cell == Value::Null,
        (Test::NotNull, _) => true,
        (Test::Range { low, high }, _) => within(low, Ordering::Greater) && within(high, Ordering::Less),
        (Test::In(values), _) => values.iter().any(|value| compare(cell, value).is_eq()),
        (Test::NotIn(values), _) => values.iter().all(|value| compare(cell, value).is_ne()),
        (Test::Prefix(part), Value::Text(text)) => text.starts_with(part),
        (Test::Suffix(part), Value::Text(text)) => text.ends_with(part),
        (Test::Contains(part), Value::Text(text)) => text.contains(part),
        _ => panic!("{test:?} of {cell:?}"),
    }
}

#[test]
fn cells_of_every_shape_read_back_and_filter_as_plain_values_do() {
    for_seeds(150, |random| {
        let ty = random.choice([TYPES.as_slice(), &[Type::Int, Type::Text, Type::Text]].concat()).unwrap();
        let (mut cache, rows) = (table(ty), random.choice([1, 9, 256, 257, 700, 3000]).unwrap());
        cache.schema.indexes = if random.bool() { vec![1] } else { Vec::new() };
        let (cells, store) = (random_cells(random, ty, rows), partition(&Memory::unlimited(), &[&cache]));
        let mut model: Vec<Vec<Value>> =
            (0..).zip(&cells).map(|(id, cell)| vec![Value::Int(id), cell.clone()]).collect();
        if random.u8(..5) == 0 {
            store.apply(&[change(&cache, ChangeKind::Put, &[0, 1], &model)]);
        } else {
            store.adopt(cache.id, through_bytes(&sealed(&cache, &cells), &cache));
            store.upkeep();
        }
        let share = random.choice([0.0, 0.01, 0.5]).unwrap();
        let gone: Vec<_> = model.extract_if(.., |_| random.f64() < share).map(|row| [row[0].clone()]).collect();
        store.apply(&[change(&cache, ChangeKind::Delete, &[0], gone)]);

        let snapshot = store.snapshot();
        for row in model.iter().step_by(7) {
            let mut found = Vec::new();
            assert!(snapshot.get_cells(cache.id, &packed(&row[..1]), &[0, 1], &mut found).unwrap());
            assert_eq!(found, packed(row));
        }
        for count in [0, 1, 1, 1, 1, 2, 2] {
            let tests: Vec<Test> = (0..count).map(|_| random_test(random, ty, &cells)).collect();
            let conditions: Vec<_> = tests.iter().map(|test| Condition { column: 1, test: test.clone() }).collect();
            let mut cursor = snapshot.scan_where(cache.id, &[0, 1], Rows::Grouped, &conditions).unwrap();
            let mut found = cursor.batch();
            while cursor.fill(&mut found, random.usize(1..600)) {}
            found.check().unwrap();
            let expected = model.iter().filter(|row| tests.iter().all(|test| passes(test, &row[1])));
            // As batches, so that what lies under a null is compared too.
            assert!(found == change(&cache, ChangeKind::Put, &[0, 1], expected).rows, "{ty}: {tests:?}");
        }
        #[cfg(feature = "arrow")]
        crate::arrow::assert_arrays_match(&snapshot, &cache, random);
    });
}

#[test]
fn damaged_bytes_are_refused_or_read_as_sound_rows() {
    for_seeds(60, |random| {
        let ty = random.choice([TYPES.as_slice(), &[Type::Text; 6]].concat()).unwrap();
        let (cache, rows, mut bytes) = (table(ty), random.choice([3, 900]).unwrap(), Vec::new());
        sealed(&cache, &random_cells(random, ty, rows)).write(&mut bytes);
        assert!(Segment::read(&bytes[..random.usize(..bytes.len())]).is_err());
        for _ in 0..40 {
            let (mut damaged, reach) = (bytes.clone(), random.choice([200, bytes.len()]).unwrap().min(bytes.len()));
            damaged[random.usize(..reach)] ^= 1 << random.u8(..8);
            Segment::read_rows(&damaged, &cache.schema, &[0, 1]).iter().for_each(|rows| rows.check().unwrap());
            let Some(segment) = Segment::read(&damaged).ok().filter(|segment| segment.check(&cache).is_ok()) else {
                continue;
            };
            let mut rows = Batch::new([Type::Int, ty]);
            segment.decode(&[0, 1], &mut rows).unwrap();
            rows.check().unwrap();
            let store = partition(&Memory::unlimited(), &[&cache]);
            store.adopt(cache.id, segment);
            assert_eq!(store.snapshot().scan(cache.id, &[0, 1], Rows::All).unwrap().count(), rows.len() as u64);
        }
    });
}

#[test]
fn each_encoding_is_as_small_as_it_should_be() {
    const ROWS: i64 = 20_000;
    let mut random = Rng::with_seed(1);
    let mut assert_bits = |ty: Type, most: f64, cell: &dyn Fn(i64, &mut Rng) -> Value| {
        let cells: Vec<Value> = (0..ROWS).map(|row| cell(row, &mut random)).collect();
        let segment = sealed(&table(ty), &cells).project(&[1]);
        let bits = segment.bytes() as f64 * 8.0 / ROWS as f64;
        assert!(bits <= most, "{bits} bits for {ty} such as {:?}", cells[7]);
        let mut rows = Batch::new([ty]);
        segment.decode(&[1], &mut rows).unwrap();
        assert_eq!(rows_of([rows]).concat(), cells);
    };
    assert_bits(Type::Int, 0.1, &|_, _| Value::Null);
    assert_bits(Type::Int, 1.0, &|row, _| Value::Int(1_000_000 + 7 * row));
    assert_bits(Type::Int, 11.0, &|_, random| Value::Int(100 * random.i64(0..1000)));
    assert_bits(Type::Int, 65.0, &|_, random| Value::Int(random.i64(..)));
    assert_bits(Type::Float, 15.0, &|_, random| Value::Float(f64::from(random.i32(0..10_000)) / 100.0));
    assert_bits(Type::Text, 4.0, &|_, random| Value::Text(random.choice(WORDS).unwrap().into()));
    assert_bits(Type::Text, 48.0, &|row, _| Value::Text(format!("Invoice {}", 1_000_000 + 31 * row)));
    assert_bits(Type::Bytes, 257.0, &|row, _| Value::Bytes(noise(row as u64, 32)));
}
