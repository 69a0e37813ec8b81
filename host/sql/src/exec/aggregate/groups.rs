//! Numbers the distinct values of some keys, with a hash table where their order or codes do not spare them.

use std::sync::Arc;

use arrow_array::cast::AsArray;
use arrow_array::types::Int64Type;
use arrow_array::{Array, ArrayRef, BooleanArray, Int64Array, UInt32Array};
use wasmgrid_expr::SqlType;
use wasmgrid_model::Result;

use super::table::Table;
use crate::budget::{Budget, Held};
use crate::error::fault;
use crate::exec::coded::{Codes, all_plain, codes};
use crate::exec::{Chunk, SLICE_BYTES_MAX};

/// Keys whose codes can be combined in more ways than this are hashed.
const COMBINATIONS_MAX: usize = 1 << 14;
/// What a group of one int may take in a hash table.
const HASHED_INT_BYTES: usize = 48;
const UNKNOWN: usize = usize::MAX;

pub struct Groups {
    /// None if there are no keys, and so one group.
    table: Option<Table>,
    /// The groups' keys for as long as one int key has never fallen, as in sealed rows. The table is empty till then.
    ascending: Option<Vec<i64>>,
    combinations: Combinations,
    assigned: Vec<usize>,
    count: usize,
    held: Held,
}

/// The groups of the codes that have come since the keys' values last changed.
#[derive(Default)]
struct Combinations {
    values: Vec<ArrayRef>,
    groups: Vec<usize>,
}

impl Groups {
    pub fn new(types: impl IntoIterator<Item = SqlType>, budget: &Budget) -> Result<Self> {
        let types: Vec<SqlType> = types.into_iter().collect();
        Ok(Self {
            table: (!types.is_empty()).then(|| Table::new(&types)).transpose()?,
            ascending: matches!(types[..], [SqlType::Int]).then(Vec::new),
            combinations: Combinations::default(),
            assigned: Vec::new(),
            count: 0,
            held: budget.nothing(),
        })
    }

    pub fn len(&self) -> usize {
        self.count
    }

    /// Finds or makes the group of each row. The keys may be coded.
    pub fn assign(&mut self, keys: &[ArrayRef], rows: usize) -> Result<()> {
        let Some(table) = &mut self.table else {
            self.assigned.resize(rows, 0);
            self.count = 1;
            return Ok(());
        };
        if let Some(mut known) = self.ascending.take() {
            if follow(&mut known, keys[0].as_primitive::<Int64Type>(), &mut self.assigned) {
                self.count = known.len();
                return self.held.set(2 * size_of::<i64>() * self.ascending.insert(known).len());
            }
            self.held.set(known.len() * HASHED_INT_BYTES)?;
            // The table numbers ints in the order in which they come.
            table.intern(&[Arc::new(Int64Array::from(known))], &mut Vec::new())?;
        }
        let count = |keys: &[&Codes]| keys.iter().fold(1, |count: usize, key| count.saturating_mul(radix(key)));
        match keys.iter().map(codes).collect::<Option<Vec<_>>>().filter(|keys| count(keys) <= COMBINATIONS_MAX) {
            Some(keys) => self.combinations.assign(&keys, count(&keys), table, &mut self.assigned)?,
            None => table.intern(&all_plain(keys)?, &mut self.assigned)?,
        }
        self.count = table.len();
        // The room for its next growth is taken now, as that gives no warning.
        self.held.set(table.bytes() + table.bytes() / 2 + size_of_val(&self.combinations.groups[..]))
    }

    /// The groups of the rows that were last assigned.
    pub fn assigned(&self) -> &[usize] {
        &self.assigned
    }

    /// Assigns some rows, and tells which of them are the first of their groups.
    pub fn first_seen(&mut self, keys: Chunk) -> Result<BooleanArray> {
        let mut first = Vec::with_capacity(keys.rows);
        for slice in keys.slices(SLICE_BYTES_MAX) {
            let before = self.count;
            self.assign(&slice.columns, slice.rows)?;
            let mut unseen = vec![true; self.count - before];
            first.extend(
                self.assigned
                    .iter()
                    .map(|group| group.checked_sub(before).is_some_and(|new| std::mem::take(&mut unseen[new]))),
            );
        }
        Ok(first.into())
    }

    /// The keys of all groups, in the order of their numbers.
    pub fn finish(self) -> Result<Vec<ArrayRef>> {
        if let Some(keys) = self.ascending {
            return Ok(vec![Arc::new(Int64Array::from(keys))]);
        }
        self.table.map_or(Ok(Vec::new()), Table::finish)
    }
}

/// Assigns keys that go on from the `known` ones without falling. Otherwise it changes nothing, and says so.
fn follow(known: &mut Vec<i64>, keys: &Int64Array, assigned: &mut Vec<usize>) -> bool {
    let (Some(&first), 0) = (keys.values().first(), keys.null_count()) else { return false };
    if known.last().is_some_and(|&last| last > first) || !keys.values().is_sorted() {
        return false;
    }
    if known.is_empty() {
        known.push(first);
    }
    let (mut group, mut last) = (known.len() - 1, known[known.len() - 1]);
    known.resize(known.len() + keys.len(), 0);
    assigned.clear();
    assigned.extend(keys.values().iter().map(|&key| {
        group += usize::from(key != last);
        (known[group], last) = (key, key);
        group
    }));
    known.truncate(group + 1);
    true
}

/// A key's codes, with one more for null.
fn radix(key: &Codes) -> usize {
    key.values().len() + 1
}

impl Combinations {
    fn assign(&mut self, keys: &[&Codes], count: usize, table: &mut Table, assigned: &mut Vec<usize>) -> Result<()> {
        if !self.values.iter().map(Arc::as_ptr).eq(keys.iter().map(|key| Arc::as_ptr(key.values()))) {
            self.values = keys.iter().map(|key| key.values().clone()).collect();
            self.groups = vec![UNKNOWN; count];
        }
        let combined = combine(keys);
        assigned.resize(combined.len(), 0);
        if look_up(&self.groups, &combined, assigned) {
            return Ok(());
        }
        let mut firsts = Vec::new();
        for (row, &at) in (0..).zip(&combined) {
            if self.groups[at as usize] == UNKNOWN {
                self.groups[at as usize] = 0;
                firsts.push(row);
            }
        }
        let (firsts, mut new) = (UInt32Array::from(firsts), Vec::new());
        let first = |key: &&Codes| arrow_select::take::take(*key, &firsts, None).map_err(fault);
        table.intern(&all_plain(&keys.iter().map(first).collect::<Result<Vec<_>>>()?)?, &mut new)?;
        for (&row, group) in firsts.values().iter().zip(new) {
            self.groups[combined[row as usize] as usize] = group;
        }
        look_up(&self.groups, &combined, assigned);
        Ok(())
    }
}

/// Gives each row the group of its combination, and says whether all had one.
fn look_up(groups: &[usize], combined: &[u32], assigned: &mut [usize]) -> bool {
    let mut bits = 0;
    for (group, &at) in assigned.iter_mut().zip(combined) {
        *group = groups[at as usize];
        bits |= *group;
    }
    bits != UNKNOWN
}

/// Each row's codes as the digits of one number.
fn combine(keys: &[&Codes]) -> Vec<u32> {
    let mut combined = vec![0; keys[0].len()];
    for key in keys {
        let (radix, codes) = (radix(key) as u32, key.keys());
        let add = |(number, code): (&mut u32, u32)| *number = *number * radix + code;
        match codes.null_count() {
            0 => combined.iter_mut().zip(codes.values().iter().copied()).for_each(add),
            _ => combined.iter_mut().zip(codes.iter().map(|code| code.unwrap_or(radix - 1))).for_each(add),
        }
    }
    combined
}

#[cfg(test)]
mod tests {
    use fastrand::Rng;
    use wasmgrid_model::Memory;

    use super::*;
    use crate::exec::coded::tests::column;

    /// Each row's group must have the row's keys, and no two groups the same.
    fn check(types: &[SqlType], chunks: &[Vec<ArrayRef>]) {
        let budget = Budget::new(&Memory::unlimited(), u64::MAX);
        let [mut groups, mut again] = [(); 2].map(|()| Groups::new(types.iter().copied(), &budget).unwrap());
        let assign = |keys: &Vec<ArrayRef>| {
            groups.assign(keys, keys[0].len()).unwrap();
            groups.assigned().iter().map(|&group| group as u32).collect()
        };
        let assigned: Vec<UInt32Array> = chunks.iter().map(assign).collect();
        let (rows, columns) = (groups.len(), groups.finish().unwrap());
        again.assign(&columns, rows).unwrap();
        assert_eq!(again.len(), rows);
        let found = Chunk { columns, rows };
        for (keys, groups) in chunks.iter().zip(assigned) {
            assert_eq!(found.take(&groups, &budget).unwrap().columns, all_plain(keys).unwrap());
        }
    }

    #[test]
    fn coded_keys_are_grouped_by_their_values() {
        let mut random = Rng::with_seed(1);
        for width in (1..4).cycle().take(200) {
            let mut chunks: Vec<Vec<_>> =
                (0..3).map(|_| (0..width).map(|_| column(&mut random, 40)).collect()).collect();
            chunks.insert(0, chunks[0].iter().map(|key| key.slice(5, 3)).collect());
            check(&vec![SqlType::Text; width], &chunks);
        }
    }

    #[test]
    fn ints_keep_their_groups_when_their_order_ends() {
        let mut random = Rng::with_seed(1);
        for _ in 0..200 {
            let mut last = 0;
            let mut key = |_| {
                last += if random.u8(..60) == 0 { -7 } else { random.i64(0..3) };
                (random.u8(..100) > 0).then_some(last)
            };
            let mut chunk = |_| vec![Arc::new((0..10).map(&mut key).collect::<Int64Array>()) as ArrayRef];
            check(&[SqlType::Int], &(0..5).map(&mut chunk).collect::<Vec<_>>());
        }
    }
}
