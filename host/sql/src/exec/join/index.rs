//! Finds the rows that have a key.

use arrow_array::cast::AsArray;
use arrow_array::types::Int64Type;
use arrow_array::{Array, ArrayRef};
use arrow_buffer::NullBuffer;
use wasmgrid_model::Result;

use crate::budget::Held;
use crate::exec::coded::{all_plain, codes};
use crate::exec::hash::{add_bits, hashes, mix, width};

/// Ends a chain.
pub const NONE: u32 = u32::MAX;
/// Ints are looked up by their value if their range has at most this many values for each row, or few in all.
const DENSE_SPREAD_MAX: u64 = 32;
const DENSE_RANGE_FREE: u64 = 1 << 16;

/// Chains of rows with equal keys, each in the order of the rows.
pub struct Index {
    /// The first row of each chain.
    heads: Vec<u32>,
    next: Vec<u32>,
    lookup: Lookup,
    nulls_match: Vec<bool>,
    /// Whether no chain has a second row.
    pub unique: bool,
}

enum Lookup {
    /// The rows' own keys, which never fall, and then the greatest int. There are no heads.
    Ascending(Vec<i64>),
    /// A chain is at its key, less this.
    Dense(i64),
    /// A chain is at or after the hash of its tag. A tag is the keys' bits at these shifts or, with none, their hash.
    Tagged { shifts: Option<Vec<u32>>, tags: Vec<u128> },
}

impl Index {
    /// Leaves out the rows that are not `included`, and those with a null that matches nothing.
    pub fn new(
        keys: &[ArrayRef],
        nulls_match: Vec<bool>,
        rows: usize,
        included: Option<NullBuffer>,
        held: &mut Held,
    ) -> Result<Self> {
        let included = NullBuffer::union(included.as_ref(), findable(keys, &nulls_match).as_ref());
        let exact = !nulls_match.contains(&true);
        let (lookup, slots) = match dense_range(keys).filter(|_| exact) {
            Some((least, range)) => (Lookup::Dense(least), range),
            None => {
                held.grow(rows * size_of::<u128>())?;
                let shifts = packing(keys).filter(|_| exact);
                let slots = if keys.is_empty() { 2 } else { (rows * 2).next_power_of_two().max(64) };
                (Lookup::Tagged { tags: tags(keys, shifts.as_deref(), rows)?, shifts }, slots)
            }
        };
        held.grow((slots + rows) * size_of::<u32>())?;
        let (mut heads, mut next, mut unique) = (vec![NONE; slots], vec![NONE; rows], true);
        let ints = keys.first().and_then(|key| key.as_primitive_opt::<Int64Type>()).map_or(&[][..], |it| it.values());
        for row in (0..rows).rev().filter(|&row| included.as_ref().is_none_or(|included| included.is_valid(row))) {
            let slot = match &lookup {
                Lookup::Dense(least) => ints[row].wrapping_sub(*least) as usize,
                Lookup::Tagged { tags, .. } => slot(&heads, tags, tags[row]),
                Lookup::Ascending(_) => unreachable!("it is not chosen above"),
            };
            next[row] = std::mem::replace(&mut heads[slot], row as u32);
            unique &= next[row] == NONE;
        }
        Ok(Self { heads, next, lookup, nulls_match, unique })
    }

    /// An index that needs no table, if the rows are in the order of one int key. It is slow for keys that are not.
    pub fn ascending(keys: &[ArrayRef], held: &mut Held) -> Result<Option<Self>> {
        let ints = if let [key] = keys { key.as_primitive_opt::<Int64Type>() } else { None };
        let Some(ints) = ints.filter(|it| it.null_count() == 0 && it.values().is_sorted()).map(|it| it.values()) else {
            return Ok(None);
        };
        held.grow(ints.len() * (size_of::<i64>() + size_of::<u32>()))?;
        let repeats = || ints.windows(2).map(|pair| pair[0] == pair[1]);
        let (unique, mut next) = (repeats().filter(|repeats| *repeats).count() == 0, Vec::new());
        if !unique {
            next.extend((1..).zip(repeats()).map(|(row, repeats)| if repeats { row } else { NONE }).chain([NONE]));
        }
        let lookup = Lookup::Ascending([&ints[..], &[i64::MAX]].concat());
        Ok(Some(Self { heads: Vec::new(), next, lookup, nulls_match: vec![false], unique }))
    }

    /// Whether the rows that it finds have the keys for certain, and not only their hash.
    pub fn is_exact(&self) -> bool {
        !matches!(self.lookup, Lookup::Tagged { shifts: None, .. })
    }

    /// The first row for each of these keys, which may be coded.
    pub fn find(&self, keys: &[ArrayRef], rows: usize) -> Result<Vec<u32>> {
        let coded = if let [key] = keys { codes(key) } else { None };
        let Some(key) = coded.filter(|key| key.values().len() <= rows && !self.nulls_match[0]) else {
            return self.find_plain(&all_plain(keys)?, rows);
        };
        let by_code = self.find_plain(std::slice::from_ref(key.values()), key.values().len())?;
        let first = |code: u32| by_code[code as usize];
        Ok(match key.null_count() {
            0 => key.keys().values().iter().copied().map(first).collect(),
            _ => key.keys().iter().map(|code| code.map_or(NONE, first)).collect(),
        })
    }

    fn find_plain(&self, keys: &[ArrayRef], rows: usize) -> Result<Vec<u32>> {
        let mut found: Vec<u32> = match &self.lookup {
            Lookup::Ascending(own) => merge(own, keys[0].as_primitive::<Int64Type>().values()),
            Lookup::Dense(least) => {
                let head = |key: &i64| self.heads.get(key.wrapping_sub(*least) as usize).copied().unwrap_or(NONE);
                keys[0].as_primitive::<Int64Type>().values().iter().map(head).collect()
            }
            Lookup::Tagged { shifts, tags: own } => tags(keys, shifts.as_deref(), rows)?
                .into_iter()
                .map(|tag| self.heads[slot(&self.heads, own, tag)])
                .collect(),
        };
        findable(keys, &self.nulls_match)
            .iter()
            .for_each(|it| (!it.inner()).set_indices().for_each(|row| found[row] = NONE));
        Ok(found)
    }

    /// The next row with the same keys.
    pub fn after(&self, row: u32) -> u32 {
        if self.unique { NONE } else { self.next[row as usize] }
    }
}

/// The first place of each key in `own`, looking onward from that of the key before it.
fn merge(own: &[i64], keys: &[i64]) -> Vec<u32> {
    // A step waits for the one before it, so the two halves of the keys are walked side by side.
    let (mut places, half) = (vec![NONE; keys.len()], keys.len() / 2);
    let ((early, late), (early_places, late_places)) = (keys.split_at(half), places.split_at_mut(half));
    let (mut first, mut second) = (Walk { at: 0, before: i64::MIN }, Walk { at: 0, before: i64::MIN });
    for ((early, late), (early_place, late_place)) in
        early.iter().zip(late).zip(early_places.iter_mut().zip(&mut *late_places))
    {
        (*early_place, *late_place) = (first.step(own, *early), second.step(own, *late));
    }
    if let Some(&last) = late.get(half) {
        late_places[half] = second.step(own, last);
    }
    places
}

/// Where the last key was, or would have been, among keys in order.
struct Walk {
    at: usize,
    before: i64,
}

impl Walk {
    #[inline(always)]
    fn step(&mut self, own: &[i64], key: i64) -> u32 {
        // Most steps are of one or none, and which is seldom predictable.
        self.at += usize::from(own[self.at] < key);
        if own[self.at] < key || key < self.before {
            self.at = seek(own, if key < self.before { 0 } else { self.at }, key);
        }
        self.before = key;
        std::hint::select_unpredictable((own[self.at] == key) & (self.at + 1 < own.len()), self.at as u32, NONE)
    }
}

/// The first place from `start` on whose key is at least this one. It takes longer the further that is.
#[cold]
fn seek(own: &[i64], mut start: usize, key: i64) -> usize {
    let mut step = 4;
    while own.get(start + step).is_some_and(|&other| other < key) {
        (start, step) = (start + step, step * 4);
    }
    start + own[start..own.len().min(start + step)].partition_point(|&other| other < key)
}

/// The slot that has a tag's chain, or the free one where it would be.
fn slot(heads: &[u32], tags: &[u128], tag: u128) -> usize {
    let mask = heads.len() - 1;
    let mut slot = mix(tag) as usize & mask;
    while heads[slot] != NONE && tags[heads[slot] as usize] != tag {
        slot = (slot + 1) & mask;
    }
    slot
}

/// The rows that have no null but where nulls match.
pub fn findable(keys: &[ArrayRef], nulls_match: &[bool]) -> Option<NullBuffer> {
    let strict = keys.iter().zip(nulls_match).filter(|(_, matches)| !**matches);
    strict.fold(None, |all, (key, _)| NullBuffer::union(all.as_ref(), key.nulls()))
}

/// The least of one int key's values, and how many there are up to the greatest.
fn dense_range(keys: &[ArrayRef]) -> Option<(i64, usize)> {
    let [key] = keys else { return None };
    let ints = key.as_primitive_opt::<Int64Type>()?;
    let (least, greatest) =
        ints.iter().flatten().fold((i64::MAX, i64::MIN), |(low, high), it| (low.min(it), high.max(it)));
    let range = greatest.abs_diff(least);
    (least <= greatest && range < DENSE_RANGE_FREE.max(ints.len() as u64 * DENSE_SPREAD_MAX))
        .then(|| (least, range as usize + 1))
}

/// Where each key's bits go in a tag, if they all fit.
fn packing(keys: &[ArrayRef]) -> Option<Vec<u32>> {
    let (mut shifts, mut used) = (Vec::new(), 0);
    for key in keys {
        shifts.push(used);
        used += width(key)?;
    }
    (used <= u128::BITS).then_some(shifts)
}

fn tags(keys: &[ArrayRef], shifts: Option<&[u32]>, rows: usize) -> Result<Vec<u128>> {
    let Some(shifts) = shifts else { return Ok(hashes(keys, rows)?.into_iter().map(u128::from).collect()) };
    let mut tags = vec![0; rows];
    keys.iter().zip(shifts).try_for_each(|(key, shift)| add_bits(key, *shift, &mut tags))?;
    Ok(tags)
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use arrow_array::Int64Array;
    use fastrand::Rng;
    use wasmgrid_model::Memory;

    use super::*;
    use crate::budget::Budget;
    use crate::exec::coded::tests::column;

    fn held() -> Held {
        Budget::new(&Memory::unlimited(), u64::MAX).nothing()
    }

    fn chains(index: &Index, keys: &[ArrayRef]) -> Vec<Vec<u32>> {
        let row = |row: u32| Some(row).filter(|row| *row != NONE);
        let chain = |first| std::iter::successors(row(first), |&last| row(index.after(last))).collect();
        index.find(keys, keys[0].len()).unwrap().into_iter().map(chain).collect()
    }

    #[test]
    fn rows_in_order_are_found_as_by_a_table() {
        let mut random = Rng::with_seed(1);
        for round in 0..400 {
            let mut ints = |sorted: bool| {
                let (count, spread) = (random.usize(..150), random.i64(1..400));
                let int = |_| [i64::MIN, i64::MAX].get(random.usize(..60)).copied().unwrap_or(random.i64(0..spread));
                let mut ints: Vec<i64> = (0..count).map(int).collect();
                ints[..if sorted { count } else { count / 2 }].sort_unstable();
                [Arc::new(Int64Array::from(ints)) as ArrayRef]
            };
            let (own, keys) = (ints(true), ints(round % 2 == 0));
            let table = Index::new(&own, vec![false], own[0].len(), None, &mut held()).unwrap();
            assert_eq!(chains(&Index::ascending(&own, &mut held()).unwrap().unwrap(), &keys), chains(&table, &keys));
        }
    }

    #[test]
    fn codes_find_the_rows_of_their_values() {
        let mut random = Rng::with_seed(1);
        for _ in 0..200 {
            let (own, keys) = (all_plain(&[column(&mut random, 9)]).unwrap(), [column(&mut random, 30)]);
            let index = Index::new(&own, vec![random.bool()], 9, None, &mut held()).unwrap();
            assert_eq!(chains(&index, &keys), chains(&index, &all_plain(&keys).unwrap()));
        }
    }
}
