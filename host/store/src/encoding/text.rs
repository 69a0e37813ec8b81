//! Text and bytes with few repeats: end to end, and compressed by FSST where that helps.

use std::mem::MaybeUninit;
use std::ops::Range;

use fsst::{Compressor, Decompressor, ESCAPE_CODE, Symbol};
use wasmgrid_model::Result;

use super::Effort;
use super::bytes::{Input, malformed, put_counted, require};
use super::ints::Ints;
use crate::picks::Picks;

/// Less than this cannot pay for a table of symbols.
const COMPRESSED_BYTES_MIN: usize = 6 << 10;
/// Symbols are learned from a sample of the cells, which takes as long as compressing this many times more,
const SAMPLE_SHARE: usize = 32;
/// and which has at least this much. The library takes no more than 16 KiB of it.
const SAMPLE_BYTES_MIN: usize = 4 << 10;
/// A hasty encoding compresses only where the learning is a small part of the work.
const HASTY_BYTES_MIN: usize = 2 << 20;
/// With this much room past its end, the decoder writes whole words.
const SLACK_BYTES: usize = 72;
const SYMBOLS: usize = 255;

pub(crate) struct Text {
    /// Where each cell starts once decoded, and where the last one ends.
    offsets: Ints,
    data: Box<[u8]>,
    symbols: Option<Box<Symbols>>,
    /// Whether compression was left for later.
    pub hasty: bool,
}

struct Symbols {
    symbols: [Symbol; SYMBOLS],
    lengths: [u8; SYMBOLS],
    /// Where each cell starts among the codes.
    offsets: Ints,
}

impl Text {
    pub fn new(offsets: &[u32], data: &[u8], effort: Effort) -> Self {
        let worthwhile = data.len() >= COMPRESSED_BYTES_MIN && !looks_random(data);
        let hasty = worthwhile && effort == Effort::Hasty && data.len() < HASTY_BYTES_MIN;
        let compressed = if worthwhile && !hasty { compress(offsets, data) } else { None };
        let (symbols, data) = compressed.map_or_else(|| (None, data.into()), |(symbols, data)| (Some(symbols), data));
        let offsets = Ints::new(&offsets.iter().map(|&at| at.into()).collect::<Vec<_>>());
        Self { offsets, data, symbols, hasty }
    }

    pub fn heap_bytes(&self) -> usize {
        let symbols = self.symbols.as_ref().map_or(0, |symbols| size_of::<Symbols>() + symbols.offsets.heap_bytes());
        self.offsets.heap_bytes() + self.data.len() + symbols
    }

    /// The bytes in a run of cells.
    #[inline]
    pub fn data_bytes(&self, rows: Range<usize>) -> usize {
        span(&self.offsets, rows).len()
    }

    /// Appends the picked cells, each whole, and where each ends.
    pub fn read(&self, picks: &Picks<'_>, offsets: &mut Vec<u32>, data: &mut Vec<u8>) {
        picks.for_each_run(|rows| {
            let start = data.len();
            if rows.len() == 1 && self.symbols.is_some() {
                self.append(rows, None, data);
                return offsets.push(data.len() as u32);
            }
            let decoded = span(&self.offsets, rows.clone());
            let shift = start as i64 - decoded.start as i64;
            self.offsets.read(&Picks::Run(rows.start + 1..rows.end + 1), offsets, |end| (end + shift) as u32);
            self.append(rows, Some(decoded), data);
        });
    }

    /// Starts bringing the offsets of a group of cells into the processor's cache.
    #[inline]
    pub fn prefetch(&self, group: usize) {
        self.symbols.as_ref().map_or(&self.offsets, |symbols| &symbols.offsets).prefetch(group);
    }

    /// Calls `look` with one cell.
    #[inline]
    pub fn with_cell<T>(&self, row: usize, look: impl FnOnce(&[u8]) -> T) -> T {
        let Some(symbols) = &self.symbols else { return look(&self.data[span(&self.offsets, row..row + 1)]) };
        let codes = &self.data[span(&symbols.offsets, row..row + 1)];
        let mut room = [MaybeUninit::uninit(); 512];
        if codes.len() * size_of::<Symbol>() > room.len() {
            return look(&symbols.decoder().decompress(codes));
        }
        let len = symbols.decoder().decompress_into(codes, &mut room);
        // SAFETY: the decoder wrote that many bytes. It spares each step of a search an allocation.
        look(unsafe { room[..len].assume_init_ref() })
    }

    pub fn write(&self, out: &mut Vec<u8>) {
        self.offsets.write(out);
        put_counted(out, &self.data);
        let Some(symbols) = &self.symbols else { return out.push(self.hasty.into()) };
        out.push(2);
        let count = symbols.lengths.iter().rposition(|&length| length > 0).map_or(0, |last| last + 1);
        put_counted(out, &symbols.lengths[..count]);
        for (symbol, &length) in symbols.symbols.iter().zip(&symbols.lengths) {
            out.extend_from_slice(&symbol.to_u64().to_le_bytes()[..length.into()]);
        }
        symbols.offsets.write(out);
    }

    pub fn parse(input: &mut Input<'_>, rows: usize) -> Result<Self> {
        let (offsets, data) = (Ints::parse(input, rows + 1)?, input.counted()?);
        let (symbols, hasty) = match input.byte()? {
            tag @ (0 | 1) => (None, tag == 1),
            2 => (Some(Box::new(Symbols::parse(input, rows)?)), false),
            _ => return Err(malformed("text is compressed in an unknown way")),
        };
        Ok(Self { offsets, data: data.into(), symbols, hasty })
    }

    /// Checks that what was read can be decoded, and returns its size then. Whether it is UTF-8 is left to the caller.
    pub fn verify(&self, rows: usize) -> Result<usize> {
        let decoded = checked_offsets(&self.offsets, rows)?;
        let Some(symbols) = &self.symbols else {
            return require(decoded[rows] == self.data.len(), "text is not as long as its cells")
                .map(|()| decoded[rows]);
        };
        let stored = checked_offsets(&symbols.offsets, rows)?;
        require(stored[rows] == self.data.len(), "text is not as long as its cells")?;
        require(symbols.agree(&self.data, &stored, &decoded), "compressed text is not as long as it says")?;
        Ok(decoded[rows])
    }

    /// Appends a run of cells, which lie at `decoded` if that is known.
    #[inline]
    fn append(&self, rows: Range<usize>, decoded: Option<Range<usize>>, out: &mut Vec<u8>) {
        let Some(symbols) = &self.symbols else {
            return out.extend_from_slice(&self.data[decoded.unwrap_or_else(|| span(&self.offsets, rows))]);
        };
        let codes = &self.data[span(&symbols.offsets, rows)];
        out.reserve(decoded.map_or(codes.len() * size_of::<Symbol>(), |decoded| decoded.len() + SLACK_BYTES));
        let len = symbols.decoder().decompress_into(codes, out.spare_capacity_mut());
        // SAFETY: the decoder wrote that many bytes past the end. Its safe call allocates for each cell.
        unsafe { out.set_len(out.len() + len) };
    }
}

impl Symbols {
    #[inline]
    fn decoder(&self) -> Decompressor<'_> {
        Decompressor::new(&self.symbols, &self.lengths)
    }

    /// Whether each cell's codes, which lie at `stored`, are whole and decode to what lies at `decoded`.
    fn agree(&self, codes: &[u8], stored: &[usize], decoded: &[usize]) -> bool {
        const CELLS: usize = 256;
        // A code for no symbol, or an escape, makes a cell longer than any can be.
        let lengths: [u64; 256] = std::array::from_fn(|code| match self.lengths.get(code) {
            Some(&length @ 1..) => length.into(),
            _ => 1 << 32,
        });
        let mut sums = Vec::new();
        (0..stored.len() - 1).step_by(CELLS).all(|first| {
            // Running sums spare each cell a loop, whose end cannot be predicted.
            let rows = first..(first + CELLS).min(stored.len() - 1);
            let (start, mut sum) = (stored[first], 0u64);
            sums.clear();
            sums.push(0);
            sums.extend(codes[start..stored[rows.end]].iter().map(|&code| {
                sum += lengths[usize::from(code)];
                sum
            }));
            rows.into_iter().all(|row| {
                let (from, to, bytes) = (stored[row], stored[row + 1], decoded[row + 1] - decoded[row]);
                sums[to - start] - sums[from - start] == bytes as u64
                    || self.decoded_len(&codes[from..to]) == Some(bytes)
            })
        })
    }

    /// None if the codes end within an escape, or name no symbol.
    fn decoded_len(&self, codes: &[u8]) -> Option<usize> {
        let (mut codes, mut len) = (codes.iter(), 0);
        while let Some(&code) = codes.next() {
            len += match code {
                ESCAPE_CODE => codes.next().map(|_| 1)?,
                _ => Some(usize::from(self.lengths[usize::from(code)])).filter(|&length| length > 0)?,
            };
        }
        Some(len)
    }

    fn parse(input: &mut Input<'_>, rows: usize) -> Result<Self> {
        let (mut symbols, mut lengths, given) = ([Symbol::ZERO; SYMBOLS], [0; SYMBOLS], input.counted()?);
        // The decoder trusts the lengths.
        require(given.len() <= SYMBOLS && given.iter().all(|&length| length <= 8), "a symbol is too long")?;
        lengths[..given.len()].copy_from_slice(given);
        for (symbol, &length) in symbols.iter_mut().zip(given) {
            let mut bytes = [0; 8];
            bytes[..length.into()].copy_from_slice(input.take(length.into())?);
            *symbol = Symbol::from_slice(&bytes);
        }
        Ok(Self { symbols, lengths, offsets: Ints::parse(input, rows + 1)? })
    }
}

fn span(offsets: &Ints, rows: Range<usize>) -> Range<usize> {
    offsets.get(rows.start) as usize..offsets.get(rows.end) as usize
}

fn checked_offsets(offsets: &Ints, rows: usize) -> Result<Vec<usize>> {
    let mut all = Vec::new();
    offsets.read(&Picks::Run(0..rows + 1), &mut all, |at| at as usize);
    require(all[0] == 0 && all.is_sorted() && all[rows] <= i32::MAX as usize, "cells are out of order")?;
    Ok(all)
}

/// None unless it saves a fifth.
fn compress(offsets: &[u32], data: &[u8]) -> Option<(Box<Symbols>, Box<[u8]>)> {
    let cells = || offsets.windows(2).map(|ends| &data[ends[0] as usize..ends[1] as usize]);
    // An odd stride does not fall in step with rows that alternate.
    let compressor =
        Compressor::train(&cells().step_by((data.len() / SAMPLE_BYTES_MIN).min(SAMPLE_SHARE) | 1).collect());
    let (mut codes, mut ends) = (Vec::with_capacity(data.len()), Vec::with_capacity(offsets.len()));
    ends.push(0);
    for cell in cells() {
        codes.reserve(2 * cell.len() + 2);
        // SAFETY: there is room for an escape of every byte, and the compressor says how many bytes it wrote. Its safe
        // call allocates for each cell.
        unsafe {
            let len = compressor.compress_into(cell, codes.spare_capacity_mut());
            codes.set_len(codes.len() + len);
        }
        ends.push(codes.len() as i64);
    }
    let mut symbols = Symbols { symbols: [Symbol::ZERO; SYMBOLS], lengths: [0; SYMBOLS], offsets: Ints::new(&ends) };
    let count = compressor.n_symbols();
    symbols.symbols[..count].copy_from_slice(&compressor.symbol_table()[..count]);
    symbols.lengths[..count].copy_from_slice(&compressor.symbol_lengths()[..count]);
    let bytes = codes.len() + size_of::<Symbols>() + symbols.offsets.heap_bytes();
    (bytes * 5 <= data.len() * 4).then(|| (Box::new(symbols), codes[..].into()))
}

/// Whether a sample has nearly every byte, as what is compressed or encrypted does.
fn looks_random(data: &[u8]) -> bool {
    let mut counts = [0u16; 256];
    data.iter().step_by((data.len() / 2048) | 1).take(2048).for_each(|&byte| counts[usize::from(byte)] += 1);
    counts.iter().filter(|&&count| count > 1).count() > 224
}
