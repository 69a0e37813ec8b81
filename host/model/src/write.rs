//! Writes: what they change, and how a retry is recognised.

use wasmgrid_record::{Batch, Column, Values};

use crate::limits::{ROW_BYTES_MAX, WRITE_BYTES_MAX};
use crate::{CacheDef, CacheId, Error, ErrorKind, Result, SqlState, partition_of};

/// A change to some rows of one cache, all in one partition. Later rows win over earlier ones.
#[derive(
    Clone, Debug, PartialEq, serde::Serialize, serde::Deserialize, rkyv::Archive, rkyv::Serialize, rkyv::Deserialize,
)]
pub struct Change {
    /// The cache.
    pub cache: CacheId,
    /// What happens to each row.
    pub kind: ChangeKind,
    /// The position in the schema of each column of `rows`. It includes the whole key.
    pub columns: Vec<u16>,
    /// The rows.
    pub rows: Batch,
}

/// What a [`Change`] does to each of its rows.
#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    serde::Serialize,
    serde::Deserialize,
    rkyv::Archive,
    rkyv::Serialize,
    rkyv::Deserialize,
)]
pub enum ChangeKind {
    /// Writes the named columns. The others keep their values; in a new row they get their defaults, or are null.
    Put,
    /// As `Put`, but the whole write fails if a key exists.
    Insert,
    /// Removes the row, if there is one.
    Delete,
    /// Removes all the cache's rows in the partition. The change itself has none.
    Truncate,
    /// As `Delete`, for a row that has expired. Only a primary makes one.
    Expire,
    /// As `Delete`, for a row that its cache has no room for. Only a primary makes one.
    Evict,
}

/// A put of whole rows, all in one partition, as a sealed segment of the store.
#[derive(
    Clone, Debug, PartialEq, serde::Serialize, serde::Deserialize, rkyv::Archive, rkyv::Serialize, rkyv::Deserialize,
)]
pub struct SealedRows {
    /// The cache.
    pub cache: CacheId,
    /// How many columns the cache had for the writer. Any that were added since keep their values.
    pub columns: u16,
    /// The segment's bytes.
    #[serde(serialize_with = "crate::packed::as_bytes")]
    pub segment: Vec<u8>,
}

/// Makes a write apply once, however often it is sent. It counts per partition.
#[derive(
    Clone, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize, rkyv::Archive, rkyv::Serialize, rkyv::Deserialize,
)]
pub enum WriteId {
    /// Made by the client. A caller has one write in flight to a partition at a time, so the partition
    /// need only remember its last.
    Auto {
        /// Random.
        caller: u64,
        /// The cluster's time in microseconds, and above that of the caller's previous write.
        stamp: u64,
    },
    /// Chosen by the user, and remembered for a day.
    Chosen {
        /// The user's id, with whatever else tells this write from others in the partition that share it.
        id: String,
        /// A hash of what was asked for, so that an id used again for something else is refused.
        fingerprint: u64,
    },
}

impl ChangeKind {
    /// Whether it writes rows, rather than removes them.
    #[inline]
    pub fn adds(self) -> bool {
        matches!(self, Self::Put | Self::Insert)
    }
}

impl Change {
    /// The change that empties a cache in one partition.
    pub fn truncate(cache: &CacheDef) -> Self {
        Self { cache: cache.id, kind: ChangeKind::Truncate, columns: cache.schema.key.clone(), rows: cache.key_batch() }
    }

    /// Whether it changes nothing, whatever rows there are.
    #[inline]
    pub fn is_void(&self) -> bool {
        self.rows.is_empty() && self.kind != ChangeKind::Truncate
    }

    /// The cells of the column at `position` in the schema, if the change names it.
    pub fn column(&self, position: u16) -> Option<&Column> {
        self.rows.columns.get(self.columns.iter().position(|&at| at == position)?)
    }

    /// About what it takes in a message, which for a few rows is mostly not their cells.
    pub fn message_bytes(&self) -> usize {
        const PART_BYTES: usize = 48;
        self.rows.bytes() + PART_BYTES * (self.columns.len() + 1)
    }

    /// Refuses a change that is malformed or too large, lacks its key, or has a cell that its column does not take.
    pub fn check(&self, cache: &CacheDef) -> Result<()> {
        let schema = &cache.schema;
        schema.check_batch(&self.columns, &self.rows)?;
        if let Some(&missing) = schema.key.iter().find(|at| !self.columns.contains(at)) {
            return Err(cache.lacks_key(missing));
        }
        for (&at, cells) in self.columns.iter().zip(&self.rows.columns) {
            let column = schema.column(at);
            if !column.nullable && cells.has_nulls() {
                return Err(cache.null_in(at));
            }
            // A key that is out of range has no row, so it can be deleted.
            if self.kind.adds() {
                cache.check_cells(at, cells)?;
            }
        }
        if self.kind == ChangeKind::Truncate && !self.rows.is_empty() {
            return Err(Error::refused("a truncation has no rows"));
        }
        let bytes = self.rows.bytes();
        if bytes > ROW_BYTES_MAX && (0..self.rows.len()).any(|row| row_bytes(&self.rows, row) > ROW_BYTES_MAX) {
            return Err(Error::refused(format!("a row is larger than the limit of {} MiB", ROW_BYTES_MAX >> 20)));
        }
        if bytes > WRITE_BYTES_MAX {
            return Err(Error::refused(format!("a write is larger than the limit of {} MiB", WRITE_BYTES_MAX >> 20)));
        }
        Ok(())
    }

    /// Refuses a checked change unless all its rows belong in partition `number` of `partitions`.
    pub fn check_placed(&self, cache: &CacheDef, number: u32, partitions: u32) -> Result<()> {
        let placed = |cells: &Column| (0..cells.len()).all(|row| partition_of(cells.get(row), partitions) == number);
        if self.column(cache.schema.affinity).is_some_and(placed) {
            return Ok(());
        }
        Err(Error::refused(format!(
            "a row of `{}` was sent to partition {number}, where it does not belong",
            cache.name
        )))
    }
}

impl CacheDef {
    /// Refuses cells of the column at `position` that are outside its declared type.
    #[inline]
    pub fn check_cells(&self, position: u16, cells: &Column) -> Result<()> {
        let column = self.schema.column(position);
        column
            .check_cells(cells)
            .map_err(|error| error.context(format_args!("column `{}` of `{}`", column.name, self.name)))
    }

    /// The error for an insert of a key that has a row. `key` has the key's columns.
    #[cold]
    pub fn key_taken<'a>(&self, key: impl IntoIterator<Item = &'a Column>, row: usize) -> Error {
        let (name, key) = (&self.name, self.describe_key(key, row));
        let message = format!("`{name}` already has a row with {key}; replace it with put, or with ON CONFLICT in SQL");
        Error::new(ErrorKind::AlreadyExists, message).with_state(SqlState::UNIQUE_VIOLATION)
    }

    /// One key as a message shows it, such as `id = 7, name = "x"`.
    pub fn describe_key<'a>(&self, key: impl IntoIterator<Item = &'a Column>, row: usize) -> String {
        let part =
            |(&at, cells): (&u16, &Column)| format!("{} = {}", self.schema.column(at).name, cells.get(row).quoted());
        self.schema.key.iter().zip(key).map(part).collect::<Vec<_>>().join(", ")
    }

    /// The error for a null in the column at this position.
    #[cold]
    pub fn null_in(&self, position: u16) -> Error {
        let message = format!("column `{}` of `{}` cannot be null", self.schema.column(position).name, self.name);
        Error::refused(message).with_state(SqlState::NOT_NULL_VIOLATION)
    }

    /// The error for a row without the key column at this position.
    pub(crate) fn lacks_key(&self, position: u16) -> Error {
        let name = &self.schema.column(position).name;
        Error::refused(format!("a row of `{}` needs its key column `{name}`", self.name))
            .with_state(SqlState::NOT_NULL_VIOLATION)
    }
}

/// The text and bytes of one row. Cells of fixed width are too small to matter.
fn row_bytes(rows: &Batch, row: usize) -> usize {
    let cell = |column: &Column| match column.values() {
        Values::Text { offsets, .. } | Values::Bytes { offsets, .. } => (offsets[row + 1] - offsets[row]) as usize,
        _ => 0,
    };
    rows.columns.iter().map(cell).sum()
}
