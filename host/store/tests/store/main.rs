//! The store's tests, through its public interface.

mod altering;
#[cfg(feature = "arrow")]
mod arrow;
mod columns;
mod encodings;
mod expiry;
mod limits;
mod model;
mod moving;
mod rules;
mod sealing;

use std::sync::Arc;

use wasmgrid_model::{CacheDef, CacheId, Change, ChangeKind, ColumnDef, GroupId, Memory, Schema};
use wasmgrid_record::{Batch, Date, Decimal, Timestamp, Type, Value};
use wasmgrid_store::{Partition, Rows, Segment, Snapshot};

const TYPES: [Type; 10] = [
    Type::Bool,
    Type::Int,
    Type::Float,
    Type::Decimal { precision: 12, scale: 2 },
    Type::Decimal { precision: 30, scale: 4 },
    Type::Text,
    Type::Bytes,
    Type::Date,
    Type::Timestamp,
    Type::Uuid,
];

/// Runs a case with each of some random seeds, or with `WASMGRID_SEED` alone.
fn for_seeds(count: usize, case: impl Fn(&mut fastrand::Rng)) {
    let seeds = match std::env::var("WASMGRID_SEED") {
        Ok(seed) => vec![seed.parse().expect("a seed is a number")],
        Err(_) => (0..count).map(|_| fastrand::u64(..)).collect(),
    };
    for seed in seeds {
        println!("WASMGRID_SEED={seed}");
        case(&mut fastrand::Rng::with_seed(seed));
    }
}

/// A value that rises with `number`, but for a bool.
fn value(ty: Type, number: i64) -> Value {
    match ty {
        Type::Bool => Value::Bool(number > 0),
        Type::Int => Value::Int(number),
        Type::Float => Value::Float(number as f64 / 4.0),
        Type::Decimal { scale, .. } => Value::Decimal(Decimal::new(number.into(), scale)),
        Type::Text => Value::Text(format!("{:07}{}", number + 1_000_000, "é".repeat(number.rem_euclid(5) as usize))),
        Type::Bytes => Value::Bytes(((number + 1_000_000) as u32).to_be_bytes().to_vec()),
        Type::Date => Value::Date(Date::from_days(number as i32).unwrap()),
        Type::Timestamp => Value::Timestamp(Timestamp::from_micros(number).unwrap()),
        Type::Uuid => Value::Uuid(wasmgrid_record::Uuid::from_rank(i128::from(number) << 100 | 7)),
    }
}

/// A cache whose affinity column is the last of its key.
fn cache(id: u32, name: &str, columns: &str, key: &str, parent: Option<u32>) -> CacheDef {
    let key: Vec<String> = key.split(',').map(String::from).collect();
    let schema = Schema::new(&ColumnDef::parse_list(columns).unwrap(), &key, key.last().map(String::as_str)).unwrap();
    let (id, parent) = (CacheId(id), parent.map(CacheId));
    CacheDef { parent, ..CacheDef::new(id, GroupId(1), name, schema) }
}

fn shared(caches: &[&CacheDef]) -> Vec<Arc<CacheDef>> {
    caches.iter().map(|&cache| Arc::new(cache.clone())).collect()
}

fn partition(memory: &Memory, caches: &[&CacheDef]) -> Partition {
    let partition = Partition::new(memory);
    partition.set_caches(&shared(caches));
    partition
}

fn change<R: AsRef<[Value]>>(
    cache: &CacheDef,
    kind: ChangeKind,
    columns: &[u16],
    rows: impl IntoIterator<Item = R>,
) -> Change {
    let mut batch = cache.schema.batch(columns).unwrap();
    for row in rows {
        batch.columns.iter_mut().zip(row.as_ref()).for_each(|(column, cell)| column.push(cell.as_ref()).unwrap());
    }
    let change = Change { cache: cache.id, kind, columns: columns.to_vec(), rows: batch };
    change.check(cache).unwrap();
    change
}

/// A change to the first `N` columns, which take ints.
fn ints<const N: usize>(cache: &CacheDef, kind: ChangeKind, rows: impl IntoIterator<Item = [i64; N]>) -> Change {
    change(cache, kind, &cache.schema.all()[..N], rows.into_iter().map(|row| row.map(Value::Int)))
}

fn rows_of(batches: impl IntoIterator<Item = Batch>) -> Vec<Vec<Value>> {
    batches.into_iter().flat_map(|batch| (0..batch.len()).map(move |row| batch.row(row))).collect()
}

fn scan(snapshot: &Snapshot, cache: &CacheDef, rows: Rows) -> Vec<Vec<Value>> {
    rows_of(snapshot.scan(cache.id, &cache.schema.all(), rows).unwrap().batches())
}

/// A segment as another node gets it.
fn through_bytes(segment: &Segment, cache: &CacheDef) -> Segment {
    let mut bytes = Vec::new();
    segment.write(&mut bytes);
    let read = Segment::read(&bytes).unwrap();
    read.check(cache).unwrap();
    read
}

/// Bytes that nothing compresses.
fn noise(seed: u64, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    fastrand::Rng::with_seed(seed).fill(&mut bytes);
    bytes
}

fn packed(values: &[Value]) -> Vec<u8> {
    let mut packed = Vec::new();
    values.iter().for_each(|value| wasmgrid_record::cells::push(&mut packed, value.as_ref()));
    packed
}
