//! Finds repeated keys in bounded memory.
//!
//! Each key's hash goes into one of many buckets, which spill to a temporary file. A bucket is small enough to search
//! for repeats. Only if there are some are the rows read again, to name their lines.

use std::collections::hash_map::Entry;
use std::ops::Range;

use anyhow::Result;
use foldhash::{HashMap, HashSet};
use wasmgrid_record::{Batch, Values};
use xxhash_rust::xxh3::xxh3_64_with_seed;

use crate::faults::Faults;
use crate::spool::{Scratch, Spool};

const BUCKETS: usize = 256;
/// A bucket spills when it has this many hashes, so all of them hold 16 MiB.
const BUCKET_HASHES_MAX: usize = 8192;
/// Repeated hashes past this many are counted, but not traced to their lines.
const SUSPECTS_MAX: usize = 250_000;
/// Two keys are the same if their hashes agree under both seeds, which makes 128 bits.
const SEEDS: [u64; 2] = [0x9e37_79b9_7f4a_7c15, 0xc2b2_ae3d_27d4_eb4f];

/// The keys seen so far.
pub struct Keys {
    buckets: Vec<Bucket>,
    scratch: Scratch,
}

#[derive(Clone, Default)]
struct Bucket {
    held: Vec<[u8; 8]>,
    spilled: Vec<Range<u64>>,
}

impl Keys {
    pub fn new() -> Self {
        Self { buckets: vec![Bucket::default(); BUCKETS], scratch: Scratch::default() }
    }

    /// Notes the keys of `rows`, which are in the columns `key`.
    pub fn add(&mut self, rows: &Batch, key: &[usize]) -> Result<()> {
        for (_, hash) in hashes(rows, key, SEEDS[0]) {
            let bucket = &mut self.buckets[hash as usize % BUCKETS];
            bucket.held.push(hash.to_le_bytes());
            if bucket.held.len() == BUCKET_HASHES_MAX {
                bucket.spilled.push(self.scratch.append(bucket.held.as_flattened())?);
                bucket.held.clear();
            }
        }
        Ok(())
    }

    /// Adds a fault for each row of `spool` whose key an earlier row has.
    pub fn report(self, spool: &Spool, key: &[usize], names: &[String], unit: &str, faults: &mut Faults) -> Result<()> {
        let suspects = self.suspects(faults)?;
        let mut first_lines = HashMap::default();
        for rows in spool.iter().take_while(|_| !suspects.is_empty()) {
            let rows = rows?;
            for ((row, hash), (_, second)) in hashes(&rows.batch, key, SEEDS[0]).zip(hashes(&rows.batch, key, SEEDS[1]))
            {
                if !suspects.contains(&hash) {
                    continue;
                }
                let line = rows.lines.get(row);
                match first_lines.entry((hash, second)) {
                    Entry::Vacant(entry) => drop(entry.insert(line)),
                    Entry::Occupied(first) => {
                        let (key, first) =
                            (std::fmt::from_fn(|f| f.write_str(&describe(&rows.batch, row, key, names))), first.get());
                        faults.add(line, format_args!("the key {key} is also on {unit} {first}"));
                    }
                }
            }
        }
        Ok(())
    }

    /// The hashes that were added more than once.
    fn suspects(self, faults: &mut Faults) -> Result<HashSet<u64>> {
        let (mut suspects, mut seen) = (HashSet::default(), HashSet::default());
        let mut piece = vec![[0; 8]; BUCKET_HASHES_MAX];
        for bucket in self.buckets {
            seen.clear();
            let mut search = |hashes: &[[u8; 8]]| {
                for hash in hashes.iter().map(|&bytes| u64::from_le_bytes(bytes)).filter(|&hash| !seen.insert(hash)) {
                    if suspects.len() < SUSPECTS_MAX {
                        suspects.insert(hash);
                    } else if !suspects.contains(&hash) {
                        faults.add_unseen(1);
                    }
                }
            };
            for span in bucket.spilled {
                self.scratch.read(span.start, piece.as_flattened_mut())?;
                search(&piece);
            }
            search(&bucket.held);
        }
        Ok(suspects)
    }
}

/// The cells of one row in the columns `key`, as a message shows them: `id = 47, name = "x"`.
pub fn describe(rows: &Batch, row: usize, key: &[usize], names: &[String]) -> String {
    let cells = key.iter().zip(names).map(|(&at, name)| format!("{name} = {}", rows.columns[at].get(row).quoted()));
    cells.collect::<Vec<_>>().join(", ")
}

/// Each row's number and the hash of its key. A row with a null there has its fault already, and is left out.
fn hashes(rows: &Batch, key: &[usize], seed: u64) -> impl Iterator<Item = (usize, u64)> {
    fn mix<B: AsRef<[u8]>>(hashes: &mut [u64], cells: impl Iterator<Item = B>) {
        hashes.iter_mut().zip(cells).for_each(|(hash, cell)| *hash = xxh3_64_with_seed(cell.as_ref(), *hash));
    }
    fn spans<'a>(offsets: &'a [u32], data: &'a [u8]) -> impl Iterator<Item = &'a [u8]> {
        offsets.windows(2).map(|span| &data[span[0] as usize..span[1] as usize])
    }
    let mut hashes = vec![seed; rows.len()];
    for &at in key {
        match rows.columns[at].values() {
            Values::Bool(cells) => mix(&mut hashes, cells.iter().map(|&cell| [u8::from(cell)])),
            Values::I32(cells) => mix(&mut hashes, cells.iter().map(|cell| cell.to_le_bytes())),
            Values::I64(cells) => mix(&mut hashes, cells.iter().map(|cell| cell.to_le_bytes())),
            Values::I128(cells) => mix(&mut hashes, cells.iter().map(|cell| cell.to_le_bytes())),
            Values::F64(cells) => mix(&mut hashes, cells.iter().map(|cell| cell.to_le_bytes())),
            Values::Text { offsets, data } => mix(&mut hashes, spans(offsets, data.as_bytes())),
            Values::Bytes { offsets, data } => mix(&mut hashes, spans(offsets, data)),
        }
    }
    let with_nulls: Vec<_> = key.iter().map(|&at| &rows.columns[at]).filter(|column| column.has_nulls()).collect();
    hashes.into_iter().enumerate().filter(move |&(row, _)| !with_nulls.iter().any(|column| column.is_null(row)))
}
