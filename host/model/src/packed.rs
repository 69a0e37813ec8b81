//! A change to one row, as a few bytes. A batch would take several allocations for each column, at every step.

use std::cell::RefCell;

use serde::{Deserialize, Serialize};
use wasmgrid_record::{Batch, Column, Date, Decimal, Timestamp, Type, Uuid, ValueRef};

use crate::limits::COLUMNS_MAX;
use crate::{CacheId, Change, ChangeKind, ClusterMap, Error, PartitionId, Result};

/// Most rows are packed without growing their buffer.
const USUAL_BYTES: usize = 128;
/// A thread keeps the columns into which it unpacks, unless a row was larger than this.
const KEPT_BYTES_MAX: usize = 4 << 10;

/// A change to one row. In postcard, it is the cache and the kind, then each column's position, type and cell. The log
/// holds these bytes, so their layout cannot change.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, rkyv::Archive, rkyv::Serialize, rkyv::Deserialize)]
pub struct PackedRow(#[serde(serialize_with = "as_bytes")] Vec<u8>);

#[derive(Serialize, Deserialize)]
enum Cell<'a> {
    Null,
    Bool(bool),
    Int(i64),
    Float(f64),
    Decimal(i128, u8),
    Text(&'a str),
    Bytes(#[serde(serialize_with = "as_bytes")] &'a [u8]),
    Date(i32),
    Timestamp(i64),
    Uuid([u8; 16]),
}

impl PackedRow {
    /// Packs cells, each with its column's position and type. Whether they fit is checked as they are unpacked.
    pub fn new<'a>(cache: CacheId, kind: ChangeKind, cells: impl Iterator<Item = (u16, Type, ValueRef<'a>)>) -> Self {
        let start = extend(Vec::with_capacity(USUAL_BYTES), &(cache, kind));
        Self(cells.fold(start, |bytes, (at, ty, value)| extend(bytes, &(at, ty, Cell::from(value)))))
    }

    /// Packs the first row of a sound change.
    pub fn of(change: &Change) -> Self {
        let cells = change.columns.iter().zip(&change.rows.columns);
        Self::new(change.cache, change.kind, cells.map(|(&at, column)| (at, column.ty(), column.get(0))))
    }

    /// Adds a cell.
    pub fn push(&mut self, position: u16, ty: Type, value: ValueRef<'_>) {
        self.0 = extend(std::mem::take(&mut self.0), &(position, ty, Cell::from(value)));
    }

    /// Its cells, each with its column's position and type, none of which is checked. It ends after an error.
    pub fn cells(&self) -> impl Iterator<Item = Result<(u16, Type, ValueRef<'_>)>> {
        let mut rest = &self.0[..];
        let mut start = Some(take::<(CacheId, ChangeKind)>(&mut rest).map(drop));
        std::iter::from_fn(move || {
            let cell = match start.take() {
                Some(Err(error)) => Err(error),
                _ if rest.is_empty() => return None,
                _ => take(&mut rest).and_then(|(at, ty, cell): (u16, Type, Cell<'_>)| {
                    Ok((at, ty, cell.value().ok_or_else(malformed)?))
                }),
            };
            Some(cell.inspect_err(|_| rest = &[]))
        })
    }

    /// The bytes that it takes.
    pub fn bytes(&self) -> usize {
        self.0.len()
    }

    /// Its cache.
    pub fn cache(&self) -> Result<CacheId> {
        take(&mut &self.0[..])
    }

    /// The partition of its affinity key. The other cells are not checked.
    pub fn locate(&self, map: &ClusterMap) -> Result<PartitionId> {
        let mut rest = &self.0[..];
        let (cache, _): (CacheId, ChangeKind) = take(&mut rest)?;
        let cache = map.cache(cache)?;
        while !rest.is_empty() {
            let (position, _, cell): (u16, Type, Cell<'_>) = take(&mut rest)?;
            if position == cache.schema.affinity {
                return Ok(map.group(cache.group)?.locate(cell.value().ok_or_else(malformed)?));
            }
        }
        Err(cache.lacks_key(cache.schema.affinity))
    }

    /// The change, which has yet to pass [`Change::check`].
    pub fn to_change(&self) -> Result<Change> {
        let mut change = empty_change();
        self.unpack(&mut change).map(|()| change)
    }

    /// Lends the same change to `look`. That allocates nothing while a thread's rows have the same types.
    pub fn with<T>(&self, look: impl FnOnce(&Change) -> T) -> Result<T> {
        thread_local!(static SCRATCH: RefCell<Change> = RefCell::new(empty_change()));
        SCRATCH.with(|scratch| match scratch.try_borrow_mut() {
            Ok(mut change) if self.bytes() <= KEPT_BYTES_MAX => self.unpack(&mut change).map(|()| look(&change)),
            _ => self.to_change().map(|change| look(&change)),
        })
    }

    /// Makes `change` this one, in the columns that it has if their types fit.
    pub fn unpack(&self, change: &mut Change) -> Result<()> {
        let mut rest = &self.0[..];
        (change.cache, change.kind) = take(&mut rest)?;
        let (positions, columns) = (&mut change.columns, &mut change.rows.columns);
        positions.clear();
        while !rest.is_empty() {
            let (position, ty, cell): (u16, Type, Cell<'_>) = take(&mut rest)?;
            let at = positions.len();
            match columns.get_mut(at) {
                Some(column) if column.ty() == ty => column.truncate(0),
                Some(column) => *column = Column::new(ty.check()?),
                None if at < COLUMNS_MAX => columns.push(Column::new(ty.check()?)),
                None => return Err(malformed()),
            }
            columns[at].push(cell.value().ok_or_else(malformed)?)?;
            positions.push(position);
        }
        columns.truncate(positions.len());
        Ok(())
    }
}

impl<'a> From<ValueRef<'a>> for Cell<'a> {
    fn from(value: ValueRef<'a>) -> Self {
        match value {
            ValueRef::Null => Self::Null,
            ValueRef::Bool(flag) => Self::Bool(flag),
            ValueRef::Int(number) => Self::Int(number),
            ValueRef::Float(number) => Self::Float(number),
            ValueRef::Decimal(number) => Self::Decimal(number.mantissa(), number.scale()),
            ValueRef::Text(text) => Self::Text(text),
            ValueRef::Bytes(bytes) => Self::Bytes(bytes),
            ValueRef::Date(date) => Self::Date(date.days()),
            ValueRef::Timestamp(time) => Self::Timestamp(time.micros()),
            ValueRef::Uuid(id) => Self::Uuid(id.to_bytes()),
        }
    }
}

impl<'a> Cell<'a> {
    /// None if no type has such a value.
    #[inline]
    fn value(self) -> Option<ValueRef<'a>> {
        Some(match self {
            Self::Null => ValueRef::Null,
            Self::Bool(flag) => ValueRef::Bool(flag),
            Self::Int(number) => ValueRef::Int(number),
            Self::Float(number) => ValueRef::Float(number),
            Self::Decimal(mantissa, scale) => ValueRef::Decimal(Decimal::new(mantissa, scale)),
            Self::Text(text) => ValueRef::Text(text),
            Self::Bytes(bytes) => ValueRef::Bytes(bytes),
            Self::Date(days) => ValueRef::Date(Date::from_days(days)?),
            Self::Timestamp(micros) => ValueRef::Timestamp(Timestamp::from_micros(micros)?),
            Self::Uuid(bytes) => ValueRef::Uuid(Uuid::from_bytes(bytes)),
        })
    }
}

fn empty_change() -> Change {
    Change { cache: CacheId(0), kind: ChangeKind::Put, columns: Vec::new(), rows: Batch::default() }
}

/// serde would write a slice a byte at a time.
pub(crate) fn as_bytes<S: serde::Serializer>(bytes: &[u8], serializer: S) -> Result<S::Ok, S::Error> {
    serializer.serialize_bytes(bytes)
}

fn extend(bytes: Vec<u8>, value: &impl Serialize) -> Vec<u8> {
    postcard::to_extend(value, bytes).expect("a vector takes any cell")
}

#[inline(always)]
fn take<'a, T: Deserialize<'a>>(bytes: &mut &'a [u8]) -> Result<T> {
    let (value, rest) = postcard::take_from_bytes(bytes).map_err(|_| malformed())?;
    *bytes = rest;
    Ok(value)
}

#[cold]
fn malformed() -> Error {
    Error::refused("a row is malformed")
}
