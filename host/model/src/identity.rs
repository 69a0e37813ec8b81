//! Defaults for new rows, and the identities among them.
//!
//! Raft hands identities out in blocks, so no two writers ever get the same, and a writer seldom has to ask.

use std::collections::BTreeMap;

use wasmgrid_record::{Batch, Timestamp};

use crate::{CacheDef, CacheId, CacheSpec, ClusterMap, ColumnDefault, Error, Result, SqlState};

/// The most that a writer takes ahead of its need, and so the largest gap that it leaves when it ends.
const AHEAD_MAX: u64 = 1 << 20;
/// Nor does it take more than this share of a narrow type's values.
const AHEAD_SHARE: u64 = 1 << 15;

/// The identities that one writer has been handed, and not used yet.
#[derive(Default)]
pub struct Identities(BTreeMap<(CacheId, u16), Block>);

#[derive(Clone, Copy, Default)]
struct Block {
    next: i64,
    left: u64,
    /// How many it had at first.
    size: u64,
}

impl Identities {
    /// The first of `count` identities in a row. `fetch` asks the cluster for as many as it is given, and tells the first.
    pub async fn take<F>(&mut self, cache: &CacheDef, column: u16, count: u64, fetch: impl Fn(u64) -> F) -> Result<i64>
    where
        F: Future<Output = Result<i64>>,
    {
        let block = self.0.entry((cache.id, column)).or_default();
        if block.left < count {
            // Doubling from the first need, a short-lived writer wastes few, and a busy one soon stops asking.
            let ahead_max = (cache.schema.column(column).int_range().end().unsigned_abs() / AHEAD_SHARE).min(AHEAD_MAX);
            let wanted = count.max((2 * block.size).min(ahead_max));
            let (first, size) = match fetch(wanted).await {
                Err(error) if error.state() == SqlState::SEQUENCE_GENERATOR_LIMIT_EXCEEDED => {
                    (fetch(count).await?, count)
                }
                first => (first?, wanted),
            };
            // What is left of the last block is of use if nobody else has taken any since.
            let goes_on = block.next.checked_add_unsigned(block.left) == Some(first);
            let (next, left) = if goes_on { (block.next, block.left + size) } else { (first, size) };
            *block = Block { next, left, size };
        }
        let first = block.next;
        (block.next, block.left) = (first.saturating_add_unsigned(count), block.left - count);
        Ok(first)
    }
}

impl ClusterMap {
    /// The last identity of a column that was handed out, if any was.
    pub fn last_identity(&self, cache: CacheId, column: u16) -> Option<i64> {
        self.identities.get(&cache)?.get(&column).copied()
    }

    /// The first and last of the next `count` identities of a column, unless it has fewer left.
    pub fn next_identities(&self, cache: CacheId, position: u16, count: u64) -> Result<(i64, i64)> {
        let cache = self.cache(cache)?;
        cache.schema.check_positions(&[position])?;
        let column = cache.schema.column(position);
        let Some(ColumnDefault::Identity { start, .. }) = column.default else {
            return Err(Error::refused(format!("column `{}` of `{}` is not an identity", column.name, cache.name)));
        };
        let first = self.last_identity(cache.id, position).map_or(Some(start), |last| last.checked_add(1));
        let last = first.and_then(|first| first.checked_add_unsigned(count.max(1) - 1));
        first.zip(last).filter(|(_, last)| column.int_range().contains(last)).ok_or_else(|| {
            let (name, ty) = (&column.name, column.sql_type());
            Error::refused(format!("column `{name}` of `{}` has run out of {ty} identities", cache.name))
                .with_state(SqlState::SEQUENCE_GENERATOR_LIMIT_EXCEEDED)
        })
    }

    /// The request that would make a cache again, with its identities going on from where they are.
    pub fn continuation(&self, cache: &CacheDef) -> Result<CacheSpec> {
        let mut spec = cache.spec(self)?;
        for (at, column) in (0..).zip(&mut spec.columns) {
            let most = *column.int_range().end();
            if let (Some(ColumnDefault::Identity { start, .. }), Some(last)) =
                (&mut column.default, self.last_identity(cache.id, at))
            {
                *start = last.saturating_add(1).min(most);
            }
        }
        Ok(spec)
    }
}

impl CacheDef {
    /// The columns that have a default, and are not among `columns`.
    #[inline]
    pub fn defaults_left_out(&self, columns: &[u16]) -> impl Iterator<Item = u16> {
        let all = if columns.len() == self.schema.columns.len() { &[][..] } else { &self.schema.columns };
        (0..).zip(all).filter(move |(at, column)| column.default.is_some() && !columns.contains(at)).map(|(at, _)| at)
    }

    /// The key's columns that have a default, and are not among `columns`.
    #[inline]
    pub fn key_left_out(&self, columns: &[u16]) -> impl Iterator<Item = u16> {
        self.schema
            .key
            .iter()
            .copied()
            .filter(move |at| self.schema.column(*at).default.is_some() && !columns.contains(at))
    }

    /// Whether rows that hold these `columns` are given a key that no row has yet.
    pub fn makes_key(&self, columns: &[u16]) -> bool {
        self.key_left_out(columns).any(|at| self.schema.column(at).is_unique_by_default())
    }

    /// Gives `count` new rows, which hold these `columns`, the defaults of the columns that are `lacking`.
    /// `identities` tells the first of that many for a column.
    pub async fn complete<F: Future<Output = Result<i64>>>(
        &self,
        (columns, rows): (&mut Vec<u16>, &mut Batch),
        lacking: Vec<u16>,
        count: usize,
        now: Timestamp,
        identities: impl Fn(u16) -> F,
    ) -> Result<()> {
        for at in lacking {
            let column = self.schema.column(at);
            let first = if column.is_identity() && count > 0 { identities(at).await? } else { 0 };
            rows.columns.push(column.default_cells(count, now, first)?);
            columns.push(at);
        }
        Ok(())
    }
}

/// A clock's reading, in microseconds since 1970, as a default's time.
pub fn timestamp_at(micros: u64) -> Timestamp {
    /// The end of the year 9999.
    const MICROS_MAX: u64 = 253_402_300_799_999_999;
    Timestamp::from_micros(micros.min(MICROS_MAX) as i64).expect("it is in the years 1970 to 9999")
}
