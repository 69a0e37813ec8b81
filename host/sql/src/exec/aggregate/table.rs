//! A hash table that numbers keys in the order in which they first come.

use std::hash::BuildHasher;
use std::sync::Arc;

use arrow_array::cast::AsArray;
use arrow_array::types::Int64Type;
use arrow_array::{ArrayRef, Int64Array};
use arrow_row::{RowConverter, Rows, SortField};
use foldhash::fast::RandomState;
use hashbrown::HashTable;
use wasmgrid_expr::SqlType;
use wasmgrid_model::Result;

use crate::error::fault;
use crate::exec::chunk;

/// Keys are decoded in runs of about this size, since Arrow's buffers of text end at 4 GiB.
const DECODED_BYTES_MAX: usize = 256 << 20;

/// Keys are equal if their bits are, so they must be in the form that `Expr::key` gives.
pub struct Table {
    /// Each group's number, after its int or the hash of its encoded keys.
    slots: HashTable<(u64, usize)>,
    hasher: RandomState,
    keys: Keys,
}

enum Keys {
    Ints { values: Vec<i64>, null: Option<usize> },
    Encoded { converter: RowConverter, rows: Rows },
}

impl Table {
    pub fn new(types: &[SqlType]) -> Result<Self> {
        let keys = if let [SqlType::Int] = types {
            Keys::Ints { values: Vec::new(), null: None }
        } else {
            let converter = RowConverter::new(types.iter().map(|ty| SortField::new(ty.arrow())).collect());
            let converter = converter.map_err(fault)?;
            Keys::Encoded { rows: converter.empty_rows(0, 0), converter }
        };
        Ok(Self { slots: HashTable::new(), hasher: RandomState::default(), keys })
    }

    pub fn len(&self) -> usize {
        match &self.keys {
            Keys::Ints { values, .. } => values.len(),
            Keys::Encoded { rows, .. } => rows.num_rows(),
        }
    }

    pub fn bytes(&self) -> usize {
        let keys = match &self.keys {
            Keys::Ints { values, .. } => values.capacity() * size_of::<i64>(),
            Keys::Encoded { rows, .. } => rows.size(),
        };
        self.slots.allocation_size() + keys
    }

    /// Finds or makes the group of each row.
    pub fn intern(&mut self, columns: &[ArrayRef], groups: &mut Vec<usize>) -> Result<()> {
        let Self { slots, hasher, keys } = self;
        groups.clear();
        match keys {
            Keys::Ints { values, null } => {
                groups.extend(columns[0].as_primitive::<Int64Type>().iter().map(|key| {
                    let mut add = || {
                        values.push(key.unwrap_or(0));
                        values.len() - 1
                    };
                    let Some(bits) = key.map(i64::cast_unsigned) else { return *null.get_or_insert_with(add) };
                    let slot = slots.entry(hasher.hash_one(bits), |it| it.0 == bits, |it| hasher.hash_one(it.0));
                    slot.or_insert_with(|| (bits, add())).get().1
                }));
            }
            Keys::Encoded { converter, rows } => {
                groups.extend(converter.convert_columns(columns).map_err(fault)?.iter().map(|key| {
                    let hash = hasher.hash_one(key.data());
                    let slot = slots.entry(hash, |it| it.0 == hash && rows.row(it.1) == key, |it| it.0);
                    let add = || {
                        rows.push(key);
                        (hash, rows.num_rows() - 1)
                    };
                    slot.or_insert_with(add).get().1
                }));
            }
        }
        Ok(())
    }

    /// The keys of all groups, in the order of their numbers.
    pub fn finish(self) -> Result<Vec<ArrayRef>> {
        drop(self.slots);
        match self.keys {
            Keys::Ints { values, null } => {
                let nulls = null.map(|null| (0..values.len()).map(|group| group != null).collect());
                Ok(vec![Arc::new(Int64Array::new(values.into(), nulls))])
            }
            Keys::Encoded { converter, rows } => decode(&converter, &rows, DECODED_BYTES_MAX),
        }
    }
}

fn decode(converter: &RowConverter, rows: &Rows, run_bytes: usize) -> Result<Vec<ArrayRef>> {
    let (mut ends, mut bytes) = (vec![0], 0);
    for (row, length) in rows.lengths().enumerate() {
        if bytes >= run_bytes {
            ends.push(row);
            bytes = 0;
        }
        bytes += length;
    }
    ends.push(rows.num_rows());
    let run = |ends: &[usize]| converter.convert_rows((ends[0]..ends[1]).map(|row| rows.row(row))).map_err(fault);
    let runs = ends.windows(2).map(run).collect::<Result<Vec<_>>>()?;
    (0..runs[0].len()).map(|at| chunk::concat(&runs.iter().map(|run| run[at].clone()).collect::<Vec<_>>())).collect()
}

#[cfg(test)]
mod tests {
    use arrow_array::StringViewArray;

    use super::*;

    #[test]
    fn keys_are_decoded_alike_in_runs_of_any_size() {
        let texts = (0..50).map(|n| (n % 7 > 0).then(|| "x".repeat(n)));
        let columns: Vec<ArrayRef> = vec![Arc::new(texts.collect::<StringViewArray>())];
        let converter = RowConverter::new(vec![SortField::new(SqlType::Text.arrow())]).unwrap();
        let rows = converter.convert_columns(&columns).unwrap();
        for run_bytes in [1, 100, DECODED_BYTES_MAX] {
            assert_eq!(decode(&converter, &rows, run_bytes).unwrap(), columns);
        }
    }
}
