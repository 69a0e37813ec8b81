//! Reads and writes of rows.

use bytes::{Buf, BufMut};
use wasmgrid_model::limits::COLUMNS_MAX;
use wasmgrid_model::{
    CacheId, Change, Error, GroupId, Guard, PackedRow, PartitionId, Result, Ruling, SealedRows, WriteId,
};
use wasmgrid_record::{Batch, ValueRef, cells};

use super::Request;

/// Most gets are packed without growing their buffer.
const USUAL_GET_BYTES: usize = 96;

use super::AsOf;

/// A read or write, sent to the primary of the partitions that it names.
#[derive(Debug, rkyv::Archive, rkyv::Serialize, rkyv::Deserialize)]
pub enum DataRequest {
    /// Looks up keys. Answered by [`DataResponse::Found`].
    Get {
        /// The cache.
        cache: CacheId,
        /// The columns wanted.
        columns: Vec<u16>,
        /// The key columns, in key order.
        keys: Batch,
        /// The moment.
        as_of: AsOf,
    },
    /// Looks up one key, as [`OneGet::pack`] packs it. Answered by [`DataResponse::Row`].
    GetOne(Vec<u8>),
    /// Applies a change to some rows of one partition. Answered by [`DataResponse::Written`].
    Write {
        /// The same on every attempt.
        id: WriteId,
        /// The partition's number.
        partition: u32,
        /// The change.
        change: Change,
    },
    /// Applies a change to one row. Answered by [`DataResponse::Written`].
    WriteOne {
        /// The same on every attempt.
        id: WriteId,
        /// The change.
        row: PackedRow,
    },
    /// The same, depending on the stored row. Answered by [`DataResponse::Ruled`], or by `Written` with its
    /// [word](Ruling::word).
    WriteIf {
        /// The same on every attempt.
        id: WriteId,
        /// The change.
        row: PackedRow,
        /// How it depends.
        guard: Guard,
    },
    /// Puts a batch of a load. Answered by `Done`.
    Load {
        /// The same on every attempt.
        id: WriteId,
        /// The partition's number.
        partition: u32,
        /// The rows.
        rows: SealedRows,
    },
}

/// The answer to a [`DataRequest`].
#[derive(Debug, rkyv::Archive, rkyv::Serialize, rkyv::Deserialize)]
pub enum DataResponse {
    /// The rows that exist, in the order of their keys.
    Found {
        /// For each key, whether it has a row.
        found: Vec<bool>,
        /// A row for each key that has one.
        rows: Batch,
    },
    /// The row's [`cells`], or none if there is no such row.
    Row(Vec<u8>),
    /// How many rows it wrote or removed.
    Written(u64),
    /// What came of a guarded write.
    Ruled(Box<Ruling>),
}

/// A get of one row. It says where the row is, so that a node answers it without looking at the map.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct OneGet<'a> {
    /// The key's partition.
    pub at: PartitionId,
    /// The cache.
    pub cache: CacheId,
    /// The columns wanted, of which there is at least one.
    pub columns: &'a [u16],
    /// The key's [`cells`], in key order.
    pub key: &'a [u8],
}

impl<'a> OneGet<'a> {
    /// The request for these columns of the row with `key`.
    #[inline]
    pub fn pack(at: PartitionId, cache: CacheId, columns: &[u16], key: impl Iterator<Item = ValueRef<'a>>) -> Request {
        let mut bytes = Vec::with_capacity(USUAL_GET_BYTES);
        [at.group.0, at.number, cache.0, columns.len() as u32].into_iter().for_each(|number| bytes.put_u32_le(number));
        columns.iter().for_each(|&column| bytes.put_u16_le(column));
        key.for_each(|value| cells::push(&mut bytes, value));
        DataRequest::GetOne(bytes).into()
    }

    /// Reads a packed get, with `columns` as room for its columns. Whether they and the key suit the cache is not checked.
    pub fn read(mut bytes: &'a [u8], columns: &'a mut Vec<u16>) -> Result<Self> {
        let malformed = || Error::refused("a malformed get arrived");
        let mut head = bytes.split_off(..16).ok_or_else(malformed)?;
        let [group, number, cache, count] = [(); 4].map(|()| head.get_u32_le());
        if !(1..=COLUMNS_MAX).contains(&(count as usize)) {
            return Err(Error::refused(format!("ask for at least one column, and at most {COLUMNS_MAX}")));
        }
        let listed = bytes.split_off(..2 * count as usize).ok_or_else(malformed)?;
        columns.clear();
        columns.extend(listed.as_chunks().0.iter().copied().map(u16::from_le_bytes));
        Ok(Self { at: PartitionId::new(GroupId(group), number), cache: CacheId(cache), columns, key: bytes })
    }
}
