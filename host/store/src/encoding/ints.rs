//! Integers, bit-packed in blocks. Any one of them can be read by itself.

use std::ops::Range;

use bitpacking::{BitPacker, BitPacker8x};
use wasmgrid_model::Result;

use super::bytes::{Input, require};
use crate::picks::{Picks, partition_point};
use crate::vector::{prefetch, widely};

const BLOCK: usize = BitPacker8x::BLOCK_LEN;
/// A block's values are dealt out to this many lanes, each of which is packed into 32-bit words.
const LANES: usize = 8;
/// One word of each lane.
const STRIPE_BYTES: usize = LANES * size_of::<u32>();
/// Lets a read take two words without asking whether it needs them.
const PADDING_BYTES: usize = 2 * STRIPE_BYTES;
const SLOPE_FRACTION_BITS: u32 = 8;
/// Sorted values are searched this many at a time.
pub(crate) const GROUP: usize = 32;
/// Fewer rows of a block than this are read one by one.
const UNPACK_ROWS_MIN: usize = 12;
/// Rows that follow one another for this long on average are read as stretches.
const STRETCH_ROWS_MIN: usize = 48;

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

    #[inline(always)]
    pub fn get(&self, row: usize) -> i64 {
        let (block, at) = (self.blocks[row / BLOCK], row % BLOCK);
        let mut rest = self.bits(block.start.into(), block.width.min(32), at);
        if block.width > 32 {
            rest |= self.bits(self.high_start(row / BLOCK), block.width - 32, at) << 32;
        }
        block.line(at).wrapping_add(rest.wrapping_mul(self.step.into()) as i64)
    }

    /// Starts bringing a group of values into the processor's cache.
    #[inline]
    pub fn prefetch(&self, group: usize) {
        let block = self.blocks[group * GROUP / BLOCK];
        let byte =
            |at: usize| (usize::from(block.start) + at / LANES * usize::from(block.width.min(32)) / 32) * STRIPE_BYTES;
        let (first, last) =
            (byte(group * GROUP % BLOCK), byte(group * GROUP % BLOCK + GROUP - 1) + 2 * STRIPE_BYTES - 1);
        [first, first.midpoint(last), last].into_iter().filter_map(|at| self.data.get(at)).for_each(prefetch);
    }

    /// Where a value lies, or would, in one group of values that are sorted. All are compared at once, since each step
    /// of a binary search would wait for the one before.
    pub fn search_group(&self, group: usize, value: i64) -> Range<usize> {
        let (start, end) = (group * GROUP, self.len.min((group + 1) * GROUP));
        let (block, first) = (self.blocks[start / BLOCK], start % BLOCK);
        let fits = block.width < 30 && u64::from(self.step) << block.width <= 1 << 30 && block.slope < 1 << 23;
        let above = value.checked_sub(block.base).and_then(|above| i32::try_from(above).ok());
        let Some(above) = above.filter(|_| fits && end - start == GROUP && block.base < i64::MAX / 2) else {
            let below = partition_point(start..end, |row| self.get(row) < value);
            return below..partition_point(below..end, |row| self.get(row) == value);
        };
        let (width, step) = (usize::from(block.width), self.step);
        let counts = widely(
            #[inline(always)]
            || {
                // Each lane counts those that are less in its low byte, and those that are not greater above that.
                let mut counts = [0u32; LANES];
                for at in (first..first + GROUP).step_by(LANES) {
                    let bit = at / LANES * width;
                    let stripes =
                        &self.data[(usize::from(block.start) + bit / 32) * STRIPE_BYTES..][..2 * STRIPE_BYTES];
                    let (words, shift) = (stripes.as_chunks().0, bit as u32 % 32);
                    for (lane, count) in counts.iter_mut().enumerate() {
                        let (low, high) = (u32::from_le_bytes(words[lane]), u32::from_le_bytes(words[LANES + lane]));
                        let rest = (low >> shift | high << 1 << (31 - shift)) & ((1 << width) - 1);
                        let own = (rest * step + ((block.slope * (at + lane) as u32) >> SLOPE_FRACTION_BITS)) as i32;
                        *count += u32::from(own < above) + (u32::from(own <= above) << 8);
                    }
                }
                counts.iter().sum::<u32>() as usize
            },
        );
        start + counts % 256..start + counts / 256
    }

    /// Appends what `map` makes of the picked values. A list of them must ascend.
    #[inline]
    pub fn read<T>(&self, picks: &Picks<'_>, out: &mut Vec<T>, map: impl Fn(i64) -> T + Copy) {
        if picks.len() < UNPACK_ROWS_MIN {
            return picks.iter().for_each(|row| out.push(map(self.get(row))));
        }
        out.reserve(picks.len());
        let mut low = [0; BLOCK];
        match picks {
            Picks::Run(rows) => {
                for (number, within) in blocks_of(rows.clone()) {
                    self.unpack_low(number, &mut low);
                    self.read_block(number, within, &low, out, map);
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
                self.unpack_low(number, &mut packed);
                append(
                    out,
                    &packed[within],
                    #[inline(always)]
                    |rest| rest.wrapping_sub(first) < count,
                );
            } else {
                self.unpack_low(number, &mut packed);
                self.read_block(number, within, &packed, out, |value| (low..high).contains(&value.into()));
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
            let count = rows[..rows.len().min(BLOCK)].partition_point(|row| row - start < BLOCK as u32);
            let (mut own, later) = rows.split_at(count);
            let within = own.iter().map(|row| (row - start) as usize % BLOCK);
            rows = later;
            if count < UNPACK_ROWS_MIN || block.width > 32 {
                within.for_each(|at| out.push(map(self.get(number * BLOCK + at))));
                continue;
            }
            self.unpack_low(number, low);
            if (own[count - 1] - own[0]) as usize >= count + count / STRETCH_ROWS_MIN {
                let step = u64::from(self.step);
                out.extend(within.map(|at| map(block.line(at).wrapping_add((u64::from(low[at]) * step) as i64))));
                continue;
            }
            // Only a few rows are left out, as dead ones are.
            while let Some(&first) = own.first() {
                let count = partition_point(0..own.len(), |at| (own[at] - first) as usize == at);
                self.read_block(number, (first - start) as usize..(first - start) as usize + count, low, out, map);
                own = &own[count..];
            }
        }
    }

    /// Takes the block's `low` halves. It has a loop for each case, so that each compiles to vector instructions.
    #[inline]
    fn read_block<T>(
        &self,
        number: usize,
        within: Range<usize>,
        low: &[u32; BLOCK],
        out: &mut Vec<T>,
        map: impl Fn(i64) -> T,
    ) {
        let (block, step, low) = (self.blocks[number], u64::from(self.step), &low[within.clone()]);
        let value = move |above: u64| map(block.base.wrapping_add(above as i64));
        if block.width > 32 {
            let mut high = [0; BLOCK];
            self.unpack(self.high_start(number), block.width - 32, &mut high);
            let rests =
                low.iter().zip(&high[within.clone()]).map(|(&low, &high)| u64::from(low) | u64::from(high) << 32);
            let above = |(rest, at): (u64, usize)| rest.wrapping_mul(step).wrapping_add(rise(block.slope, at) as u64);
            out.extend(rests.zip(within).map(above).map(value));
        } else if block.slope > 0 {
            let (slope, mut next) = (u64::from(block.slope), u64::from(block.slope) * within.start as u64);
            let mut risen = move || {
                next += slope;
                (next - slope) >> SLOPE_FRACTION_BITS
            };
            if step > 1 {
                append(out, low, move |rest| value(risen().wrapping_add(u64::from(rest) * step)));
            } else {
                append(out, low, move |rest| value(risen() + u64::from(rest)));
            }
        } else if step > 1 {
            append(out, low, move |rest| value(u64::from(rest) * (step & u64::from(u32::MAX))));
        } else {
            append(out, low, move |rest| value(rest.into()));
        }
    }

    #[inline]
    fn unpack_low(&self, number: usize, out: &mut [u32; BLOCK]) {
        self.unpack(self.blocks[number].start.into(), self.blocks[number].width.min(32), out);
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

    #[inline(always)]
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

/// Appends what `map` makes of each number. `Vec::extend` would not be inlined, and so not get the wider instructions.
#[inline(always)]
fn append<T>(out: &mut Vec<T>, numbers: &[u32], mut map: impl FnMut(u32) -> T) {
    out.reserve(numbers.len());
    let room = &mut out.spare_capacity_mut()[..numbers.len()];
    widely(
        #[inline(always)]
        move || {
            for (slot, &number) in room.iter_mut().zip(numbers) {
                slot.write(map(number));
            }
        },
    );
    // SAFETY: that many were written just past the end.
    unsafe { out.set_len(out.len() + numbers.len()) };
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
