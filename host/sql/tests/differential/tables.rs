//! Three small tables, with random keys, placements and rows.

use std::fmt;

use fastrand::Rng;
use wasmgrid_client::{Batch, CacheSpec, ColumnDef, Type, Value};

use crate::values::{Ty, quote};

/// A name has one kind of type wherever it is used, so that `USING` and `NATURAL` find pairs.
const TABLES: [(&str, &str); 3] = [
    ("a", "aid int, k int, x int, s text, d decimal(9,2), f float, p bool, born date"),
    ("b", "bid int, k int, y int, t text, e decimal(12,4), g float, stamp timestamp, raw bytes"),
    ("c", "cid int, k int, z int, t text, d decimal(6,1), w decimal(38,10), q bool, due date, seen timestamp"),
];
/// The float column whose sums are exact in any order.
pub const QUARTERS: &str = "g";
/// The decimal column that leaves a quotient fewer than 16 places.
pub const WIDE: &str = "w";

#[derive(Clone)]
pub struct Table {
    pub spec: CacheSpec,
    pub rows: Vec<Vec<Value>>,
}

#[derive(Clone, Copy, PartialEq)]
enum Placement {
    Apart,
    Colocated,
    Replicated,
    OnePartition,
}

/// One in `extreme` of the values is extreme, or none if that is 0.
pub fn random(rng: &mut Rng, extreme: u32) -> Vec<Table> {
    use Placement::*;
    let all = [Apart, Colocated, Colocated, Replicated, OnePartition];
    // Half of the time each table is placed in its own way.
    let common = rng.choice(all).filter(|_| rng.bool());
    let mut tables: Vec<Table> = Vec::new();
    for (name, columns) in TABLES {
        let placement = common.unwrap_or_else(|| rng.choice(all).unwrap());
        let mut table = Table { spec: spec(rng, name, columns, placement, &tables), rows: Vec::new() };
        table.fill(rng, extreme);
        tables.push(table);
    }
    tables
}

fn spec(rng: &mut Rng, name: &str, columns: &str, placement: Placement, earlier: &[Table]) -> CacheSpec {
    let columns = ColumnDef::parse_list(columns).unwrap();
    let (id, keyable) = (&columns[0], columns.iter().filter(|column| column.ty != Type::Float).collect::<Vec<_>>());
    let affinity = match rng.u8(..6) {
        0 if placement != Placement::Colocated => rng.choice(keyable).unwrap(),
        0..3 => id,
        _ => &columns[1],
    };
    let mut key = vec![affinity.name.clone(), id.name.clone()];
    key.dedup();
    rng.shuffle(&mut key);
    let share = rng.choice([0, 0, 1, 2]).unwrap();
    let indexes = columns.iter().filter(|_| rng.u8(..2) < share).map(|column| column.name.clone()).collect();
    let affinity = Some(affinity.name.clone());
    let spec = CacheSpec { name: name.into(), columns, key, affinity, indexes, ..CacheSpec::default() };
    let own = |partitions| CacheSpec { partitions, memory_only: true, ..spec.clone() };
    let is_parent =
        |it: &&CacheSpec| it.partitions.is_some() && it.affinity.iter().eq(&it.key) && it.key[0].ends_with("id");
    match (placement, earlier.iter().map(|table| &table.spec).find(is_parent)) {
        (Placement::Colocated, Some(parent)) => {
            CacheSpec { colocate_with: Some(parent.name.clone()), allow_orphans: true, ..spec }
        }
        (Placement::Colocated, None) => {
            let id = spec.columns[0].name.clone();
            CacheSpec { key: vec![id.clone()], affinity: Some(id), ..own(Some(rng.u32(2..7))) }
        }
        (Placement::Apart, _) => own(Some(rng.u32(2..7))),
        (Placement::Replicated, _) => CacheSpec { replicated: true, ..own(None) },
        (Placement::OnePartition, _) => own(Some(1)),
    }
}

impl Table {
    pub fn key(&self, row: &[Value]) -> Vec<Value> {
        let position = |name: &String| self.spec.columns.iter().position(|column| column.name == *name).unwrap();
        self.spec.key.iter().map(|name| row[position(name)].clone()).collect()
    }

    pub fn batch<'a>(&self, rows: impl IntoIterator<Item = &'a Vec<Value>>) -> Batch {
        let mut batch = Batch::new(self.spec.columns.iter().map(|column| column.ty));
        for row in rows {
            batch.columns.iter_mut().zip(row).for_each(|(column, value)| column.push(value.as_ref()).unwrap());
        }
        batch
    }

    /// The statements that make it in PostgreSQL.
    pub fn statements(&self) -> String {
        let column = |column: &ColumnDef| match column.ty {
            Type::Decimal { .. } => format!("{} {}", column.name, column.ty),
            ty => format!("{} {}", column.name, Ty::of(ty).name()),
        };
        let (name, columns) = (&self.spec.name, joined(self.spec.columns.iter().map(column)));
        let create = format!("create table {name} ({columns}, primary key ({}));", joined(&self.spec.key));
        let insert = |row: &Vec<Value>| format!("insert into {name} values ({});", joined(row.iter().map(literal)));
        format!("drop table if exists {name}; {create} {}", self.rows.iter().map(insert).collect::<String>())
    }

    fn fill(&mut self, rng: &mut Rng, extreme: u32) {
        let count = match rng.u8(..24) {
            0 => 0,
            1 => 1,
            2 | 3 => 24,
            _ => rng.i64(5..11),
        };
        let nulls: Vec<u8> = self.spec.columns.iter().map(|_| rng.choice([0, 2, 2, 2, 3, 5]).unwrap()).collect();
        for at in 0..count {
            let cell = |(column, nulls): (&ColumnDef, &u8)| match rng.u8(..12) < *nulls {
                true if !self.spec.key.contains(&column.name) => Value::Null,
                _ => cell(rng, column, extreme),
            };
            let mut row: Vec<Value> = self.spec.columns.iter().zip(&nulls).map(cell).collect();
            // An id may repeat where it is only part of the key.
            row[0] = Value::Int(if self.spec.key.len() > 1 { rng.i64(0..=at) } else { at });
            if !self.rows.iter().any(|other| self.key(other) == self.key(&row)) {
                self.rows.push(row);
            }
        }
    }
}

fn cell(rng: &mut Rng, column: &ColumnDef, extreme: u32) -> Value {
    let ty = Ty::of(column.ty);
    match (ty.value(ty.draw(rng, extreme)).unwrap(), column.ty) {
        (Value::Float(value), _) if column.name == QUARTERS && value.is_finite() => {
            Value::Float((value.clamp(-100.0, 100.0) * 4.0).round() / 4.0)
        }
        (Value::Decimal(value), Type::Decimal { precision, scale }) => {
            let nines = |count: u8| "9".repeat(count.into());
            let largest = format!("{}.{}", nines(precision - scale), nines(scale)).parse().unwrap();
            Value::Decimal(if value.to_f64() > 1e4 { largest } else { value.round(scale).rescale(scale).unwrap() })
        }
        (value, _) => value,
    }
}

/// A value as text in quotes, which takes its type from its use.
pub fn literal(value: &Value) -> String {
    match value {
        Value::Null => "null".into(),
        Value::Bytes(_) => quote(&value.to_string().replacen('0', "\\", 1)),
        _ => quote(&value.to_string()),
    }
}

pub fn joined(items: impl IntoIterator<Item = impl ToString>) -> String {
    items.into_iter().map(|item| item.to_string()).collect::<Vec<_>>().join(", ")
}

impl fmt::Display for Table {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let CacheSpec { name, columns, key, affinity, indexes, .. } = &self.spec;
        let placed = match (&self.spec.colocate_with, self.spec.partitions) {
            (Some(parent), _) => format!("colocated with {parent}"),
            (_, Some(count)) => format!("{count} partitions"),
            _ => "replicated".into(),
        };
        let (names, affinity) = (joined(columns.iter().map(|column| &column.name)), joined(affinity));
        write!(f, "{name}({names}), key ({}), by {affinity}, {placed}, indexes ({})", joined(key), joined(indexes))?;
        self.rows
            .iter()
            .try_for_each(|row| write!(f, "\n      ({})", joined(row.iter().map(|it| it.as_ref().quoted()))))
    }
}
