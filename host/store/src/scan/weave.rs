//! Several sorted streams as one, for a scan in affinity order of a cache that has not settled.

use wasmgrid_record::{Column, Values};

use super::stream::{Scope, Stream};
use crate::BATCH_BYTES;
use crate::cell::Cell;
use crate::part::Part;
use crate::picks::{Picks, partition_point};

/// How many affinity keys of a stream are decoded at a time.
const KEY_ROWS: usize = 4096;
/// Where the stretches are shorter than this on average, cells are copied one by one.
const STRETCH_ROWS_MIN: usize = 12;
/// The end of a stretch is looked for among this many rows before it is searched for.
const NEAR_ROWS: usize = 24;

pub(super) struct Weave {
    strands: Vec<Strand>,
    /// The rows to come: a strand, and how many of its rows. The first `done` are read.
    stretches: Vec<(u32, u32)>,
    done: usize,
    len: usize,
}

struct Strand {
    stream: Stream,
    /// The affinity keys of its next rows, of which the first `planned` are in stretches or read.
    keys: Column,
    planned: usize,
}

impl Weave {
    pub fn new(scope: &Scope, streams: Vec<Stream>) -> Self {
        let strand = |stream| Strand { stream, keys: Column::new(scope.schema().affinity_column().ty), planned: 0 };
        Self { strands: streams.into_iter().map(strand).collect(), stretches: Vec::new(), done: 0, len: 0 }
    }

    /// How many chosen rows wait to be read.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Chooses more rows unless some wait. Returns false at the end.
    pub fn choose(&mut self, scope: &Scope) -> bool {
        if self.len > 0 {
            return true;
        }
        self.strands.retain_mut(|strand| strand.refill(scope));
        self.stretches.clear();
        let mut heads: Vec<usize> = self.strands.iter().map(|strand| strand.planned).collect();
        let ends: Vec<usize> = self.strands.iter().map(|strand| strand.keys.len()).collect();
        let ints = self
            .strands
            .iter()
            .map(|strand| if let Values::I64(keys) = strand.keys.values() { Some(&keys[..]) } else { None });
        match ints.collect::<Option<Vec<_>>>() {
            Some(keys) => plan(&mut heads, &ends, |strand, at| keys[strand][at], &mut self.stretches),
            None => plan(&mut heads, &ends, |strand, at| Cell::of(&self.strands[strand].keys, at), &mut self.stretches),
        }
        for (strand, head) in self.strands.iter_mut().zip(heads) {
            self.len += head - std::mem::replace(&mut strand.planned, head);
        }
        self.done = 0;
        self.len > 0
    }

    /// Passes over some of the chosen rows.
    pub fn skip(&mut self, mut count: usize) {
        self.len -= count;
        while count > 0 {
            let (strand, rows) = &mut self.stretches[self.done];
            let now = count.min(*rows as usize);
            self.strands[*strand as usize].stream.skip(now);
            (*rows, count) = (*rows - now as u32, count - now);
            self.done += usize::from(*rows == 0);
        }
    }

    /// Calls `visit` with the next `count` chosen rows, though not in their order.
    pub fn for_each_piece(&self, scope: &Scope, count: usize, mut visit: impl FnMut(Part<'_>, Picks<'_>)) {
        for (strand, share) in self.strands.iter().zip(self.shares(count)).filter(|&(_, share)| share > 0) {
            strand.stream.for_each_piece(scope, share, &mut visit);
        }
    }

    /// Appends these columns of the next `count` chosen rows.
    pub fn read(&self, scope: &Scope, positions: &[u16], count: usize, out: &mut [Column]) {
        let shares = self.shares(count);
        // Each strand's cells are read end to end, and then copied from there.
        let mut starts: Vec<usize> =
            shares.iter().scan(0, |end, share| Some(std::mem::replace(end, *end + share))).collect();
        let runs: Vec<_> = self
            .next(count)
            .map(|(strand, rows)| {
                starts[strand] += rows;
                starts[strand] - rows..starts[strand]
            })
            .collect();
        let mut singles = Vec::new();
        if runs.len() * STRETCH_ROWS_MIN > count {
            singles.reserve(count);
            runs.iter().for_each(|run| singles.extend(run.start as u32..run.end as u32));
        }
        for (&at, out) in positions.iter().zip(out) {
            let mut cells = Column::with_capacity(out.ty(), count);
            for (strand, &share) in self.strands.iter().zip(&shares).filter(|&(_, &share)| share > 0) {
                strand.stream.read(scope, at, share, &mut cells);
            }
            if singles.is_empty() {
                runs.iter().for_each(|run| out.extend_from(&cells, run.clone()));
            } else {
                out.gather_from(&cells, &singles);
            }
        }
    }

    /// The stretches of the next `count` rows.
    fn next(&self, mut count: usize) -> impl Iterator<Item = (usize, usize)> {
        self.stretches[self.done..].iter().map_while(move |&(strand, rows)| {
            let now = count.min(rows as usize);
            count -= now;
            (now > 0).then_some((strand as usize, now))
        })
    }

    /// How many of the next `count` rows each strand has.
    fn shares(&self, count: usize) -> Vec<usize> {
        let mut shares = vec![0; self.strands.len()];
        self.next(count).for_each(|(strand, rows)| shares[strand] += rows);
        shares
    }
}

impl Strand {
    /// Decodes more keys if all are planned. Returns false at the end.
    fn refill(&mut self, scope: &Scope) -> bool {
        if self.planned < self.keys.len() {
            return true;
        }
        if !self.stream.choose(scope) {
            return false;
        }
        let (affinity, mut count) = (scope.schema().affinity, self.stream.len().min(KEY_ROWS));
        loop {
            let mut bytes = 0;
            self.stream.for_each_piece(scope, count, |part, picks| bytes += part.data_bytes(affinity, &picks));
            if count == 1 || bytes <= BATCH_BYTES {
                break;
            }
            count /= 2;
        }
        self.keys.truncate(0);
        self.stream.read(scope, affinity, count, &mut self.keys);
        self.planned = 0;
        true
    }
}

/// Merges sorted lists of keys from their `heads` on, until one of them ends.
fn plan<K: Ord + Copy>(
    heads: &mut [usize],
    ends: &[usize],
    key: impl Fn(usize, usize) -> K,
    out: &mut Vec<(u32, u32)>,
) {
    let mut keys: Vec<K> = heads.iter().enumerate().map(|(list, &head)| key(list, head)).collect();
    while let Some(least) = (0..keys.len()).min_by_key(|&list| keys[list]) {
        let bound = (0..keys.len()).filter(|&list| list != least).map(|list| keys[list]).min();
        let start = heads[least];
        let passed = bound.and_then(|bound| {
            let near = start + 1..ends[least].min(start + NEAR_ROWS);
            let far = || partition_point(near.end..ends[least], |at| key(least, at) <= bound);
            Some(near.clone().find(|&at| key(least, at) > bound).unwrap_or_else(far)).filter(|&at| at < ends[least])
        });
        heads[least] = passed.unwrap_or(ends[least]);
        out.push((least as u32, (heads[least] - start) as u32));
        let Some(head) = passed else { return };
        keys[least] = key(least, head);
    }
}
