//! Cells with many repeats: the distinct values in order, and each cell's place among them.

use std::hash::{BuildHasher, Hash};
use std::sync::Arc;

use hashbrown::HashTable;
use wasmgrid_model::Result;
use wasmgrid_record::{Column, Values};

use super::bytes::require;
use super::ints::Ints;
use crate::cell::{Cell, spans};
use crate::picks::Picks;
use crate::sealed::ascend;

/// A dictionary has at most one value for this many cells.
const REPEATS_MIN: usize = 3;
/// It is given up if there is next to no repeat among this many cells.
const TRIAL_ROWS: usize = 1024;
/// Values up to this long are copied as one word.
const SHORT_BYTES: usize = 16;
const SHORT_VALUES_MAX: usize = 256;

pub(crate) struct Dictionary {
    /// None is null.
    pub values: Arc<Column>,
    pub codes: Ints,
}

impl Dictionary {
    /// None if the column has too many distinct cells. `key` tells them apart.
    pub fn new<K: Hash + Eq + Copy>(column: &Column, key: impl Fn(usize) -> K) -> Option<Self> {
        let (rows, hasher) = (column.len(), foldhash::fast::RandomState::default());
        let (mut seen, mut firsts) = (HashTable::<(K, u32)>::new(), Vec::<u32>::new());
        let mut codes = Vec::with_capacity(rows);
        for row in 0..rows {
            let cell = key(row);
            let hash = hasher.hash_one(cell);
            if let Some(&(_, code)) = seen.find(hash, |(other, _)| *other == cell) {
                codes.push(i64::from(code));
                continue;
            }
            if firsts.len() > rows / REPEATS_MIN || firsts.len() == TRIAL_ROWS && row < TRIAL_ROWS + TRIAL_ROWS / 32 {
                return None;
            }
            seen.insert_unique(hash, (cell, firsts.len() as u32), |(other, _)| hasher.hash_one(other));
            codes.push(firsts.len() as i64);
            firsts.push(row as u32);
        }
        firsts.sort_unstable_by_key(|&row| Cell::of(column, row as usize));
        let mut ranks = vec![0; firsts.len()];
        (0..).zip(&firsts).for_each(|(rank, &row)| ranks[codes[row as usize] as usize] = rank);
        codes.iter_mut().for_each(|code| *code = ranks[*code as usize]);
        let mut values = Column::new(column.ty());
        values.gather_from(column, &firsts);
        // A clone has no spare room.
        let values = Column::from_parts(column.ty(), values.values().clone(), Vec::new());
        Some(Self { values: Arc::new(values), codes: Ints::new(&codes) })
    }

    /// Checks what was read for a column of this many rows, and returns the bytes of text in them.
    pub fn verify(&self, rows: usize) -> Result<usize> {
        let (values, mut lengths) = (&*self.values, Vec::new());
        require(ascend(&[values], true), "a dictionary is out of order")?;
        let known: Vec<u32> = (0..values.len()).map(|code| values.data_bytes(code..code + 1) as u32).collect();
        self.codes
            .read(&Picks::Run(0..rows), &mut lengths, |code| known.get(code as usize).copied().unwrap_or(u32::MAX));
        require(!lengths.contains(&u32::MAX), "a code is not in its dictionary")?;
        Ok(lengths.into_iter().map(|length| length as usize).sum())
    }

    pub fn heap_bytes(&self) -> usize {
        size_of::<Column>() + self.values.heap_bytes() + self.codes.heap_bytes()
    }

    /// The bytes of text in the picked cells.
    pub fn data_bytes(&self, picks: &Picks<'_>) -> usize {
        let bytes = |code: usize| self.values.data_bytes(code..code + 1);
        picks.iter().map(|row| bytes(self.codes.get(row) as usize)).sum()
    }

    /// Appends the picked cells of a column of numbers.
    pub fn read_numbers(&self, picks: &Picks<'_>, out: &mut Values) {
        match (self.values.values(), out) {
            (Values::I64(values), Values::I64(out)) => self.codes.read(picks, out, |code| values[code as usize]),
            _ => unreachable!("no other numbers get a dictionary"),
        }
    }

    /// Appends the picked cells of a column of text or bytes, none of which is longer than `widest`.
    pub fn read_text(&self, picks: &Picks<'_>, widest: usize, offsets: &mut Vec<u32>, data: &mut Vec<u8>) {
        let (ends, values) = spans(&self.values).expect("the column has text or bytes");
        let value = |code: usize| &values[ends[code] as usize..ends[code + 1] as usize];
        let (count, first) = (self.values.len(), offsets.len());
        self.codes.read(picks, offsets, |code| code as u32);
        if widest > SHORT_BYTES || count > SHORT_VALUES_MAX || picks.len() < 64 + 2 * count {
            for slot in &mut offsets[first..] {
                data.extend_from_slice(value(*slot as usize));
                *slot = data.len() as u32;
            }
            return;
        }
        let (mut words, mut lengths) = ([[0; SHORT_BYTES]; SHORT_VALUES_MAX], [0u8; SHORT_VALUES_MAX]);
        for code in (0..count).filter(|&code| value(code).len() <= widest) {
            words[code][..value(code).len()].copy_from_slice(value(code));
            lengths[code] = value(code).len() as u8;
        }
        let mut end = data.len();
        data.resize(end + picks.len() * widest + SHORT_BYTES, 0);
        for slot in &mut offsets[first..] {
            let code = *slot as usize % SHORT_VALUES_MAX;
            data[end..end + SHORT_BYTES].copy_from_slice(&words[code]);
            end += usize::from(lengths[code]);
            *slot = end as u32;
        }
        data.truncate(end);
    }
}
