//! A segment as bytes, for files and for other machines: a version, the count of rows, a bit for each dead one if any
//! is, and each column that is not all null after its position. Stored data must stay readable, so any change to these
//! bytes, or to those of `encoding`, needs a new version.

use std::sync::Arc;

use wasmgrid_model::limits::COLUMNS_MAX;
use wasmgrid_model::{CacheDef, Error, Result, Schema};
use wasmgrid_record::{Batch, Column};

use super::{Dead, SEGMENT_BYTES, Segment, ascend};
use crate::cell::{Keys, bit, key_order};
use crate::encoding::Packed;
use crate::encoding::bytes::{Input, malformed, put_count, put_counted, require};
use crate::part::PART_ROWS_MAX;
use crate::picks::Picks;

const VERSION: u8 = 1;

impl Segment {
    /// Appends the bytes that [`Segment::read`] takes. They have no checksum, and do not say how long they are.
    pub fn write(&self, out: &mut Vec<u8>) {
        out.reserve(self.bytes());
        out.push(VERSION);
        put_count(out, self.rows);
        put_counted(out, self.dead.as_ref().map_or(&[], |dead| &dead.bits));
        put_count(out, self.packed().count());
        for (at, packed) in self.packed() {
            out.extend(at.to_le_bytes());
            packed.write(out);
        }
    }

    /// What [`Segment::write`] appends.
    pub fn to_bytes(&self) -> Vec<u8> {
        let mut bytes = Vec::new();
        self.write(&mut bytes);
        bytes
    }

    /// Reads one segment from bytes that need not be trusted, and checks every cell against its type.
    pub fn read(bytes: &[u8]) -> Result<Self> {
        let segment = Self::parse(bytes)?;
        segment.packed().try_for_each(|(_, packed)| packed.verify(segment.rows))?;
        Ok(segment)
    }

    /// As [`Segment::read`], but it looks at no cell, which makes it as fast as a copy.
    ///
    /// # Safety
    ///
    /// The bytes were written by [`Segment::write`], or have passed [`Segment::read`]. Decoding trusts that text is
    /// UTF-8, and that its compression is sound.
    pub unsafe fn read_trusted(bytes: &[u8]) -> Result<Self> {
        Self::parse(bytes)
    }

    /// As [`Segment::read`] and then [`Segment::rows`], but each cell is decoded only once. It refuses dead rows.
    pub fn read_rows(bytes: &[u8], schema: &Schema, positions: &[u16]) -> Result<Batch> {
        let (segment, mut rows) = (Self::parse(bytes)?, schema.batch(positions)?);
        require(segment.dead.is_none(), "it has dead rows")?;
        for (&at, out) in positions.iter().zip(&mut rows.columns) {
            match segment.column(at) {
                Some(packed) if packed.ty == out.ty() => *out = packed.verified_cells(segment.rows)?,
                Some(_) => return Err(malformed("a column has another type than was expected")),
                None => out.extend_nulls(segment.rows),
            }
        }
        Ok(rows)
    }

    /// Reads the layout. No cell may be decoded until its column is verified.
    fn parse(bytes: &[u8]) -> Result<Self> {
        let input = &mut Input(bytes);
        let version = input.byte()?;
        if version != VERSION {
            return Err(Error::refused(format!(
                "a segment of rows has format {version}, and this release reads only {VERSION}; use a newer release"
            )));
        }
        let (rows, dead) = (input.count()?, input.counted()?);
        require(rows <= PART_ROWS_MAX, "it has too many rows")?;
        let fits = dead.len() == rows.div_ceil(8) && !(rows..dead.len() * 8).any(|row| bit(dead, row));
        require(dead.is_empty() || fits, "its dead rows are not among its rows")?;
        let mut columns = Vec::new();
        for _ in 0..input.count()? {
            let at = usize::from(u16::from_le_bytes(input.array()?));
            require((columns.len()..COLUMNS_MAX).contains(&at) && rows > 0, "a column is out of place")?;
            let packed = Packed::parse(input, rows)?;
            columns.resize(at, None);
            columns.push(Some(Arc::new(packed)));
        }
        require(input.0.is_empty(), "more follows it")?;
        let dead = Some(Dead::from_bits(dead)).filter(|dead| dead.count > 0).map(Arc::new);
        let segment = Self { rows, columns: columns.into(), dead };
        // Many rows could decode to far more than their bytes. One row cannot.
        require(rows <= 1 || segment.small_bytes() <= SEGMENT_BYTES, "it is too large")?;
        Ok(segment)
    }

    /// Refuses a segment that a partition cannot adopt for this cache: one with other types, a null where none may
    /// be, or keys that are missing, repeated or out of order.
    pub fn check(&self, cache: &CacheDef) -> Result<()> {
        self.check_with(cache, |at| !cache.schema.column(at).nullable)
    }

    /// The same, for one that was taken earlier, when a column outside the key may still have allowed nulls.
    pub fn check_past(&self, cache: &CacheDef) -> Result<()> {
        self.check_with(cache, |at| cache.schema.key.contains(&at))
    }

    fn check_with(&self, cache: &CacheDef, is_required: impl Fn(u16) -> bool) -> Result<()> {
        let (schema, name) = (&cache.schema, &cache.name);
        if self.columns().any(|(at, ty)| schema.columns.get(usize::from(at)).is_none_or(|column| column.ty != ty)) {
            return Err(Error::refused(format!("a segment of rows has other columns than `{name}`")));
        }
        if self.rows == 0 {
            return Ok(());
        }
        for at in (0..schema.columns.len() as u16).filter(|&at| is_required(at)) {
            if self.column(at).is_none_or(|packed| packed.nulls.iter().any(|&byte| byte != 0)) {
                return Err(cache.null_in(at));
            }
        }
        require(schema.key.iter().all(|&at| self.key_column(at).large.is_empty()), "a key is kept apart")?;
        let (positions, cells) = self.keys(schema, &Picks::Run(0..self.rows));
        let keys = Keys::within(schema, &positions, &cells);
        require(ascend(keys.columns(), true), "its keys are out of order")
    }

    /// The positions and cells of the picked rows' keys.
    pub(crate) fn keys(&self, schema: &Schema, picks: &Picks<'_>) -> (Vec<u16>, Batch) {
        let read = |at: u16| {
            let mut column = Column::new(schema.column(at).ty);
            self.key_column(at).read(picks, &mut column);
            column
        };
        (key_order(schema).collect(), Batch { columns: key_order(schema).map(read).collect() })
    }

    #[inline]
    pub(crate) fn key_column(&self, position: u16) -> &Packed {
        self.column(position).expect("a key is never null")
    }
}
