//! Integers, bit-packed in blocks. Any one of them can be read by itself.

use std::ops::Range;

use bitpacking::{BitPacker, BitPacker8x};
use wasmgrid_model::Result;

use super::bytes::{Input, require};
use crate::picks::Picks;

const BLOCK: usize = BitPacker8x::BLOCK_LEN;
/// A block's values are dealt out to this many lanes, each of which is packed into 32-bit words.
const LANES: usize = 8;
/// One word of each lane.
const STRIPE_BYTES: usize = LANES * size_of::<u32>();
/// Lets a read take two words without asking whether it needs them.
const PADDING_BYTES: usize = 2 * STRIPE_BYTES;
const SLOPE_FRACTION_BITS: u32 = 8;
/// Fewer rows of a block than this are read one by one.
const UNPACK_ROWS_MIN: usize = 12;

pub(crate) struct Ints {
    len: usize,
    /// What any two values differ by a multiple of.
    step: u32,
    blocks: Box<[Block]>,
    data: Box<[u8]>,
}

/// Value `i` is `base + i * slope + packed[i] * step`.
#[derive(Clone, Copy)]
struct Block {
    base: i64,
    slope: u32,
    /// In stripes.
    start: u16,
    /// Past 32, the low halves come first and then the rest.
    width: u8,
}

impl Ints {
    pub fn new(values: &[i64]) -> Self {
        let (step, packer) = (common_step(values), BitPacker8x::new());
        let (mut blocks, mut data) = (Vec::with_capacity(values.len().div_ceil(BLOCK)), Vec::new());
        for values in values.chunks(BLOCK) {
            let block = Block::fit(values, step, data.len() / STRIPE_BYTES);
            let mut rests = [0u64; BLOCK];
            for (at, (rest, value)) in rests.iter_mut().zip(values).enumerate() {
                *rest = value.wrapping_sub(block.line(at)) as u64;
            }
            if step > 1 {
                rests.iter_mut().for_each(|rest| *rest /= u64::from(step));
            }
            for (shift, width) in [(0, block.width.min(32)), (32, block.width.saturating_sub(32))] {
                if width > 0 {
                    let start = data.len();
                    data.resize(start + usize::from(width) * STRIPE_BYTES, 0);
                    packer.compress(&rests.map(|rest| (rest >> shift) as u32), &mut data[start..], width);
                    data.truncate(start + stripes(values.len(), width) * STRIPE_BYTES);
                }
            }
            blocks.push(block);
        }
        Self { len: values.len(), step, blocks: blocks.into(), data: padded(&data) }
    }

    pub fn heap_bytes(&self) -> usize {
        size_of_val(&self.blocks[..]) + self.data.len()
    }

    #[inline]
    pub fn get(&self, row: usize) -> i64 {
        let (block, at) = (self.blocks[row / BLOCK], row % BLOCK);
        let mut rest = self.bits(block.start.into(), block.width.min(32), at);
        if block.width > 32 {
            rest |= self.bits(self.high_start(row / BLOCK), block.width - 32, at) << 32;
        }
        block.line(at).wrapping_add(rest.wrapping_mul(self.step.into()) as i64)
    }

    /// Appends what `map` makes of the picked values.
    #[inline]
    pub fn read<T>(&self, picks: &Picks<'_>, out: &mut Vec<T>, map: impl Fn(i64) -> T + Copy) {
        if picks.len() < UNPACK_ROWS_MIN {
            return out.extend(picks.iter().map(|row| map(self.get(row))));
        }
        out.reserve(picks.len());
        let mut low = [0; BLOCK];
        match picks {
            Picks::Run(rows) => {
                for (number, within) in blocks_of(rows.clone()) {
                    self.read_block(number, within.clone(), &mut low, out, map);
                }
            }
            Picks::List { rows, base } => self.read_list(rows, *base, &mut low, out, map),
        }
    }

    /// Appends whether each of a run of values is in `low..high`. Most blocks are settled without unpacking them.
    pub fn test(&self, rows: Range<usize>, low: i128, high: i128, out: &mut Vec<bool>) {
        let (mut packed, step) = ([0; BLOCK], i128::from(self.step));
        for (number, within) in blocks_of(rows) {
            let block = self.blocks[number];
            let least = i128::from(block.base);
            let most = least + i128::from(rise(block.slope, BLOCK)) + ((1 << block.width) - 1) * step;
            let wraps = most > i64::MAX.into();
            if !wraps && (most < low || least >= high || low >= high) {
                out.resize(out.len() + within.len(), false);
            } else if !wraps && low <= least && most < high {
                out.resize(out.len() + within.len(), true);
            } else if !wraps && block.slope == 0 && block.width < 32 {
                let steps = |end: i128| ((end.clamp(least, most + 1) - least) as u64).div_ceil(step as u64) as u32;
                let (first, count) = (steps(low), steps(high) - steps(low));
                self.unpack(block.start.into(), block.width, &mut packed);
                out.extend(packed[within].iter().map(|rest| rest.wrapping_sub(first) < count));
            } else {
                self.read_block(number, within, &mut packed, out, |value| (low..high).contains(&value.into()));
            }
        }
    }

    pub fn write(&self, out: &mut Vec<u8>) {
        out.extend(self.step.to_le_bytes());
        for block in &self.blocks {
            out.extend(block.base.to_le_bytes());
            out.extend(block.slope.to_le_bytes());
            out.push(block.width);
        }
        out.extend_from_slice(&self.data[..self.data.len() - PADDING_BYTES]);
    }

    /// Reads `len` values, which are at most one more than a segment has rows.
    pub fn parse(input: &mut Input<'_>, len: usize) -> Result<Self> {
        let (step, mut start, mut blocks) = (u32::from_le_bytes(input.array()?), 0, Vec::new());
        require(step > 0, "a step is zero")?;
        for (_, within) in blocks_of(0..len) {
            let (base, slope) = (i64::from_le_bytes(input.array()?), u32::from_le_bytes(input.array()?));
            let width = input.byte()?;
            require(width <= 64, "a number has over 64 bits")?;
            blocks.push(Block { base, slope, start: start as u16, width });
            start += stripes(within.len(), width.min(32)) + stripes(within.len(), width.saturating_sub(32));
        }
        Ok(Self { len, step, blocks: blocks.into(), data: padded(input.take(start * STRIPE_BYTES)?) })
    }

    #[inline]
    fn read_list<T>(
        &self,
        mut rows: &[u32],
        base: u32,
        low: &mut [u32; BLOCK],
        out: &mut Vec<T>,
        map: impl Fn(i64) -> T + Copy,
    ) {
        while let Some(first) = rows.first() {
            let number = (first - base) as usize / BLOCK;
            let (block, start) = (self.blocks[number], base + (number * BLOCK) as u32);
            let count = rows.iter().position(|row| row.wrapping_sub(start) >= BLOCK as u32).unwrap_or(rows.len());
            let within = rows[..count].iter().map(|row| (row - start) as usize % BLOCK);
            if count < UNPACK_ROWS_MIN || block.width > 32 {
                out.extend(within.map(|at| map(self.get(number * BLOCK + at))));
            } else {
                self.unpack(block.start.into(), block.width, low);
                let step = u64::from(self.step);
                out.extend(within.map(|at| map(block.line(at).wrapping_add((u64::from(low[at]) * step) as i64))));
            }
            rows = &rows[count..];
        }
    }

    /// A loop for each case, so that each compiles to vector instructions.
    #[inline]
    fn read_block<T>(
        &self,
        number: usize,
        within: Range<usize>,
        low: &mut [u32; BLOCK],
        out: &mut Vec<T>,
        map: impl Fn(i64) -> T,
    ) {
        let (block, step) = (self.blocks[number], u64::from(self.step));
        self.unpack(block.start.into(), block.width.min(32), low);
        let low = low[within.clone()].iter().map(|&rest| u64::from(rest));
        if block.width > 32 {
            let mut high = [0; BLOCK];
            self.unpack(self.high_start(number), block.width - 32, &mut high);
            let rests = low.zip(&high[within.clone()]).map(|(low, &high)| low | u64::from(high) << 32);
            let value = |(rest, at): (u64, usize)| block.line(at).wrapping_add(rest.wrapping_mul(step) as i64);
            out.extend(rests.zip(within).map(value).map(map));
        } else if block.slope > 0 {
            let mut risen = u64::from(block.slope) * within.start as u64;
            out.extend(low.map(|rest| {
                let above = (risen >> SLOPE_FRACTION_BITS).wrapping_add(rest * step);
                risen += u64::from(block.slope);
                map(block.base.wrapping_add(above as i64))
            }));
        } else if step > 1 {
            out.extend(low.map(|rest| map(block.base.wrapping_add((rest * step) as i64))));
        } else {
            out.extend(low.map(|rest| map(block.base.wrapping_add(rest as i64))));
        }
    }

    fn unpack(&self, start: usize, width: u8, out: &mut [u32; BLOCK]) {
        let (packer, data) = (BitPacker8x::new(), &self.data[start * STRIPE_BYTES..]);
        if data.len() >= usize::from(width) * STRIPE_BYTES {
            packer.decompress(data, out, width);
        } else {
            // The last block is stored only as far as it has values.
            let mut whole = [0; 32 * STRIPE_BYTES];
            whole[..data.len()].copy_from_slice(data);
            packer.decompress(&whole, out, width);
        }
    }

    #[inline]
    fn bits(&self, start: usize, width: u8, at: usize) -> u64 {
        let bit = at / LANES * usize::from(width);
        let bytes = &self.data[(start + bit / 32) * STRIPE_BYTES + at % LANES * 4..][..STRIPE_BYTES + 4];
        let word = |at: usize| u64::from(u32::from_le_bytes([bytes[at], bytes[at + 1], bytes[at + 2], bytes[at + 3]]));
        (word(0) | word(STRIPE_BYTES) << 32) >> (bit % 32) & ((1 << width) - 1)
    }

    fn high_start(&self, number: usize) -> usize {
        usize::from(self.blocks[number].start) + stripes(BLOCK.min(self.len - number * BLOCK), 32)
    }
}

impl Block {
    /// Lies flat, or follows the line from the first value to the last if that saves bits.
    fn fit(values: &[i64], step: u32, start: usize) -> Self {
        let bits = |spread: u64| (u64::BITS - spread.leading_zeros()) as u8;
        let (least, most) = extremes(values.iter().copied());
        let width = bits(most.abs_diff(least) / u64::from(step));
        let flat = Self { base: least, slope: 0, start: start as u16, width };
        let climb = (i128::from(values[values.len() - 1]) - i128::from(values[0])) << SLOPE_FRACTION_BITS;
        let climbs = climb >> SLOPE_FRACTION_BITS > (most.abs_diff(least) / 2).into();
        if !climbs || least < i64::MIN / 2 || most > i64::MAX / 2 {
            return flat;
        }
        let Ok(slope) = u32::try_from(climb / (values.len() as i128 - 1)) else { return flat };
        // Otherwise the line would pass between the steps.
        if step > 1 && u64::from(slope) % (u64::from(step) << SLOPE_FRACTION_BITS) != 0 {
            return flat;
        }
        let (base, top) = extremes(values.iter().enumerate().map(|(at, value)| value - rise(slope, at)));
        let width = bits(top.abs_diff(base) / u64::from(step));
        if width < flat.width { Self { base, slope, width, ..flat } } else { flat }
    }

    #[inline]
    fn line(self, at: usize) -> i64 {
        self.base.wrapping_add(rise(self.slope, at))
    }
}

#[inline]
fn rise(slope: u32, at: usize) -> i64 {
    ((u64::from(slope) * at as u64) >> SLOPE_FRACTION_BITS) as i64
}

/// The least and the greatest.
#[inline]
pub(crate) fn extremes(values: impl Iterator<Item = i64>) -> (i64, i64) {
    values.fold((i64::MAX, i64::MIN), |(least, most), value| (least.min(value), most.max(value)))
}

/// Whole amounts of money, and timestamps of whole seconds, have a large one.
fn common_step(values: &[i64]) -> u32 {
    let mut step = 0;
    for value in values {
        let mut other = value.abs_diff(values[0]);
        while step != 0 && other % step != 0 {
            (step, other) = (other % step, step);
        }
        if step == 0 {
            step = other;
        }
        if step == 1 {
            break;
        }
    }
    u32::try_from(step).unwrap_or(1).max(1)
}

/// The blocks that a run of rows lies in, each with its rows there.
fn blocks_of(rows: Range<usize>) -> impl Iterator<Item = (usize, Range<usize>)> {
    (rows.start / BLOCK..rows.end.div_ceil(BLOCK))
        .map(move |number| (number, rows.start.saturating_sub(number * BLOCK)..BLOCK.min(rows.end - number * BLOCK)))
}

fn stripes(count: usize, width: u8) -> usize {
    (count.div_ceil(LANES) * usize::from(width)).div_ceil(32)
}

fn padded(data: &[u8]) -> Box<[u8]> {
    [data, &[0; PADDING_BYTES]].concat().into()
}
