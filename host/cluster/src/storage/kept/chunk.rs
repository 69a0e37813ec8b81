//! Some kept changes, end to end as records.
//!
//! A record has its entry's number in 8 bytes, its kind in one, and the lengths of its old and its new row in 4 each,
//! all little-endian. If the kind's high bit is set, a transaction's stamp follows in 16. Then come the rows, as
//! `cells` of all columns by position. Checkpoints hold these bytes, so their layout cannot change.

use std::sync::Arc;

use wasmgrid_model::{Effect, Stamp};
use wasmgrid_store::Segment;

const KIND_AT: usize = 8;
const OLD_LENGTH_AT: usize = 9;
const NEW_LENGTH_AT: usize = 13;
const HEAD_BYTES: usize = 17;
const STAMPED: u8 = 0x80;
/// Most records are made without growing their buffer.
const USUAL_BYTES: usize = 512;
const CHUNK_OVERHEAD_BYTES: usize = 160;
/// By their codes.
const KINDS: [Kind; 5] = [
    Kind::Row(Effect::Put),
    Kind::Row(Effect::Delete),
    Kind::Row(Effect::Expire),
    Kind::Row(Effect::Evict),
    Kind::Truncate,
];

/// The kept changes of some entries in a row, or of part of one. Clones share them.
#[derive(Clone)]
pub struct Chunk {
    pub(super) first: u64,
    pub(super) last: u64,
    /// Beside a segment, there is one for each row that replaced another, with the row's number as its new row.
    pub(super) records: Arc<Vec<u8>>,
    segment: Option<Segment>,
}

/// One kept change.
#[derive(Clone, Copy)]
pub struct KeptChange<'a> {
    /// The number of its entry.
    pub seq: u64,
    /// What happened to the row, or none if the whole cache was truncated.
    pub effect: Option<Effect>,
    /// The stamp of its transaction, if another partition decided that. Snapshots have it from there on.
    pub decided: Option<Stamp>,
    /// The row before, as `cells` by position, or no bytes if there was none. Columns added since are left off.
    pub old: &'a [u8],
    /// The same of the row afterwards.
    pub new: &'a [u8],
}

/// The entry that makes some changes.
#[derive(Clone, Copy)]
pub(crate) struct Origin {
    pub seq: u64,
    /// See [`KeptChange::decided`].
    pub decided: Option<Stamp>,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Kind {
    Row(Effect),
    Truncate,
}

/// A record that is being made: [`begin`](Record::begin), [`then_new`](Record::then_new), [`end`](Record::end).
#[derive(Default)]
pub(super) struct Record {
    bytes: Vec<u8>,
    /// Where the row starts that is being written.
    row_at: usize,
}

impl Chunk {
    pub(super) fn new(first: u64, last: u64, records: Vec<u8>, segment: Option<Segment>) -> Self {
        Self { first, last, records: Arc::new(records), segment }
    }

    /// If it is a batch of a load, the rows that were put.
    pub fn segment(&self) -> Option<&Segment> {
        self.segment.as_ref()
    }

    /// The rows that a [`segment`](Self::segment) replaced, in order, each with the number of the row that did.
    pub fn replaced(&self) -> impl Iterator<Item = (usize, &[u8])> {
        self.changes().filter_map(|change| Some((u32::from_le_bytes(change.new.try_into().ok()?) as usize, change.old)))
    }

    /// Its changes, if it has no segment.
    pub(super) fn changes(&self) -> impl Iterator<Item = KeptChange<'_>> {
        let mut rest = &self.records[..];
        std::iter::from_fn(move || take_change(&mut rest))
    }

    pub(super) fn bytes(&self) -> u64 {
        (CHUNK_OVERHEAD_BYTES + self.records.capacity() + self.segment.as_ref().map_or(0, Segment::bytes)) as u64
    }
}

impl Record {
    /// Starts over, and gives the place for the old row's cells.
    #[inline]
    pub fn begin(&mut self, Origin { seq, decided }: Origin) -> &mut Vec<u8> {
        let mut head = [0; HEAD_BYTES];
        head[..KIND_AT].copy_from_slice(&seq.to_le_bytes());
        self.bytes.clear();
        self.bytes.reserve(USUAL_BYTES);
        self.bytes.extend_from_slice(&head);
        if let Some(Stamp { map_index, counter }) = decided {
            self.bytes[KIND_AT] = STAMPED;
            self.bytes.extend([map_index, counter].into_iter().flat_map(u64::to_le_bytes));
        }
        self.row_at = self.bytes.len();
        &mut self.bytes
    }

    /// Gives the place for the new row's cells.
    #[inline]
    pub fn then_new(&mut self) -> &mut Vec<u8> {
        self.end_row(OLD_LENGTH_AT);
        &mut self.bytes
    }

    #[inline]
    pub fn end(&mut self, kind: Kind) -> &[u8] {
        self.end_row(NEW_LENGTH_AT);
        self.bytes[KIND_AT] |= KINDS.iter().position(|&known| known == kind).expect("every kind has a code") as u8;
        &self.bytes
    }

    #[inline]
    fn end_row(&mut self, length_at: usize) {
        let length = (self.bytes.len() - self.row_at) as u32;
        self.bytes[length_at..length_at + 4].copy_from_slice(&length.to_le_bytes());
        self.row_at = self.bytes.len();
    }
}

#[inline]
fn take_change<'a>(rest: &mut &'a [u8]) -> Option<KeptChange<'a>> {
    let (seq, [code]) = (u64::from_le_bytes(take(rest)?), take(rest)?);
    let (old, new) = (u32::from_le_bytes(take(rest)?) as usize, u32::from_le_bytes(take(rest)?) as usize);
    let decided = match code & STAMPED {
        0 => None,
        _ => Some(Stamp { map_index: u64::from_le_bytes(take(rest)?), counter: u64::from_le_bytes(take(rest)?) }),
    };
    let effect = match *KINDS.get(usize::from(code & !STAMPED))? {
        Kind::Row(effect) => Some(effect),
        Kind::Truncate => None,
    };
    Some(KeptChange { seq, effect, decided, old: rest.split_off(..old)?, new: rest.split_off(..new)? })
}

#[inline]
fn take<const BYTES: usize>(rest: &mut &[u8]) -> Option<[u8; BYTES]> {
    rest.split_off(..BYTES)?.try_into().ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_record_keeps_its_form_in_a_checkpoint() {
        let (mut record, decided) = (Record::default(), Some(Stamp { map_index: 3, counter: 4 }));
        record.begin(Origin { seq: 7, decided }).push(0);
        record.then_new().extend([1, 1]);
        let word = u64::to_le_bytes;
        let stored = [&word(7)[..], &[0x82, 1, 0, 0, 0, 2, 0, 0, 0], &word(3), &word(4), &[0, 1, 1]].concat();
        assert_eq!(record.end(Kind::Row(Effect::Expire)), stored);
        let change = take_change(&mut &stored[..]).unwrap();
        assert_eq!((change.seq, change.effect, change.decided), (7, Some(Effect::Expire), decided));
        assert_eq!((change.old, change.new), (&[0][..], &[1, 1][..]));
    }
}
