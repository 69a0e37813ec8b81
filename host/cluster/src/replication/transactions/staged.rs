//! The changes that a transaction has made in a partition and not committed, which only its own reads see.

use std::sync::Arc;

use foldhash::HashMap;
use parking_lot::Mutex;
use smallvec::SmallVec;
use wasmgrid_model::{
    CacheDef, CacheId, Change, ChangeKind, Changes, Error, Memory, Reservation, Result, affinity_hash,
};
use wasmgrid_record::{Batch, Column, ValueRef};
use wasmgrid_store::Snapshot;

/// The memory for each locked key and each staged row, in the tables that find them.
const ENTRY_BYTES: usize = 64;

pub(in crate::replication) struct Staged {
    changes: Changes,
    locked_keys: usize,
    /// The time by which it first judged which rows have expired.
    pub seen: Option<i64>,
    /// By a hash of its key, where a row was written: the change and the row in it. Only reads keep it up to date.
    written: HashMap<(CacheId, u64), Places>,
    /// The same by its affinity hash, if its key has other columns too and its cache has a parent or children.
    families: HashMap<(CacheId, u64), Places>,
    /// How many rows of each change are in `written`.
    entered: Vec<usize>,
    /// The changes that have more.
    stale: Vec<usize>,
    rows_entered: usize,
    memory: Memory,
    reserved: Reservation,
}

type Places = SmallVec<[(u32, u32); 2]>;

impl Staged {
    pub fn new(memory: &Memory) -> Arc<Mutex<Self>> {
        Arc::new(Mutex::new(Self::empty(memory)))
    }

    /// Leaves it empty.
    pub fn take(&mut self) -> Self {
        std::mem::replace(self, Self::empty(&self.memory))
    }

    /// Keeps checked changes, and counts `new_keys` more locks, unless that passes a limit.
    pub fn add(&mut self, changes: Vec<Change>, new_keys: usize) -> Result<()> {
        self.locked_keys += new_keys;
        // Deletes must go on when the node is full, since they are how memory is freed.
        let grows = changes.iter().any(|change| change.kind.adds());
        for change in changes {
            let (at, start) = self.changes.push(change);
            if self.entered.get(at).is_none_or(|&entered| entered == start) {
                self.stale.push(at);
            }
            self.entered.resize(self.changes.as_slice().len(), 0);
        }
        self.check_room(&[])?;
        self.reserve()?;
        if grows && self.memory.room_for_writes() == 0 {
            return Err(Error::unavailable(
                "a node is out of memory for writes; delete rows, write fewer at a time, add nodes, or raise its \
                 --max-memory",
            ));
        }
        Ok(())
    }

    pub fn changes(&self) -> &[Change] {
        self.changes.as_slice()
    }

    /// Refuses what would be too much with these changes on top.
    pub fn check_room(&self, more: &[Change]) -> Result<()> {
        self.changes
            .check_room(size_of::<u64>() * self.locked_keys + more.iter().map(Change::message_bytes).sum::<usize>())
    }

    /// Gives up its changes, and keeps their memory reserved.
    pub fn take_changes(&mut self) -> Vec<Change> {
        self.changes.take()
    }

    /// These columns of the row with `key`, as it would be after the changes. No rows if there would be none.
    pub fn get(&mut self, committed: &Snapshot, cache: &CacheDef, key: &Batch, columns: &[u16]) -> Result<Batch> {
        self.enter_rows(committed)?;
        let mut row = cache.schema.batch(columns)?;
        // Each column is as the last put that named it left it, since the last delete.
        let mut cells: Vec<Option<ValueRef<'_>>> = vec![None; columns.len()];
        let (mut put, mut deleted) = (false, false);
        let emptied_at = self.emptied_at(cache.id);
        let places = self.written.get(&(cache.id, key_hash(key.columns.iter(), 0))).map_or(&[][..], |places| places);
        for &(change, at) in places.iter().rev().take_while(|(change, _)| Some(*change as usize) > emptied_at) {
            let (change, at) = (&self.changes.as_slice()[change as usize], at as usize);
            if !key_columns(cache, change).zip(&key.columns).all(|(ours, theirs)| ours.get(at) == theirs.get(0)) {
                continue;
            }
            deleted = change.kind == ChangeKind::Delete;
            if !deleted {
                put = true;
                for (cell, &column) in cells.iter_mut().zip(columns) {
                    *cell = cell.or_else(|| Some(change.column(column)?.get(at)));
                }
            }
            if deleted || cells.iter().all(Option::is_some) {
                break;
            }
        }
        let found = !deleted && emptied_at.is_none() && committed.get(cache.id, key, 0, columns, &mut row)?;
        if !put {
            return Ok(row);
        }
        let mut merged = row.empty_like();
        for ((out, cell), old) in merged.columns.iter_mut().zip(cells).zip(&row.columns) {
            out.push(cell.unwrap_or_else(|| if found { old.get(0) } else { ValueRef::Null }))?;
        }
        Ok(merged)
    }

    /// The rows of a checked change whose keys would have no row after the changes so far.
    pub fn absent(&mut self, committed: &Snapshot, change: &Change) -> Result<Vec<u32>> {
        let uncommitted = committed.absent(change)?;
        if self.changes().iter().all(|other| other.cache != change.cache) {
            return Ok(uncommitted);
        }
        self.enter_rows(committed)?;
        let (cache, emptied_at) = (committed.cache(change.cache)?, self.emptied_at(change.cache));
        let is_absent = |&row: &u32| {
            let places = self.written.get(&(cache.id, key_hash(key_columns(cache, change), row as usize)));
            let is_same = |&&(other, at): &&(u32, u32)| {
                let mut pairs = key_columns(cache, &self.changes()[other as usize]).zip(key_columns(cache, change));
                Some(other as usize) > emptied_at
                    && pairs.all(|(old, new)| old.get(at as usize) == new.get(row as usize))
            };
            match places.into_iter().flatten().rfind(is_same) {
                Some(&(other, _)) => !self.changes()[other as usize].kind.adds(),
                None => emptied_at.is_some() || uncommitted.binary_search(&row).is_ok(),
            }
        };
        Ok((0..change.rows.len() as u32).filter(is_absent).collect())
    }

    /// The position of the last change that empties a cache.
    fn emptied_at(&self, cache: CacheId) -> Option<usize> {
        self.changes().iter().rposition(|change| change.cache == cache && change.kind == ChangeKind::Truncate)
    }

    /// See [`Editing::view`](super::Editing::view). It takes time for the rows asked about, not for all the changes.
    pub fn view(
        &mut self,
        committed: &Snapshot,
        cache: CacheId,
        keys: &[&Column],
        related: &[CacheId],
    ) -> Result<Snapshot> {
        let matters = |change: &Change| change.cache == cache || related.contains(&change.cache);
        if !self.changes().iter().any(matters) {
            return Ok(committed.clone());
        }
        self.enter_rows(committed)?;
        let empties = (0..).zip(self.changes()).filter(|(_, it)| it.kind == ChangeKind::Truncate && matters(it));
        let mut places: Vec<(u32, u32)> = empties.map(|(at, _)| (at, 0)).collect();
        let affinities = keys[committed.cache(cache)?.schema.affinity_in_key()];
        for row in 0..affinities.len() {
            places.extend(self.written.get(&(cache, key_hash(keys.iter().copied(), row))).into_iter().flatten());
        }
        let mut hashes: Vec<u64> = (0..affinities.len()).map(|row| affinity_hash(affinities.get(row))).collect();
        hashes.sort_unstable();
        hashes.dedup();
        for &other in related {
            let index = if committed.cache(other)?.schema.key.len() == 1 { &self.written } else { &self.families };
            places.extend(hashes.iter().filter_map(|&hash| index.get(&(other, hash))).flatten());
        }
        Ok(if places.is_empty() { committed.clone() } else { committed.overlaid(&self.changes_at(places)) })
    }

    /// These rows of the changes, in the order in which they were made.
    fn changes_at(&self, mut places: Vec<(u32, u32)>) -> Vec<Change> {
        places.sort_unstable();
        places.dedup();
        let pick = |places: &[(u32, u32)]| {
            let Change { cache, kind, columns, rows } = &self.changes()[places[0].0 as usize];
            let mut picked = rows.empty_like();
            picked.gather_from(
                rows,
                &places.iter().map(|&(_, row)| row).filter(|_| !rows.is_empty()).collect::<Vec<_>>(),
            );
            Change { cache: *cache, kind: *kind, columns: columns.clone(), rows: picked }
        };
        places.chunk_by(|one, other| one.0 == other.0).map(pick).collect()
    }

    fn empty(memory: &Memory) -> Self {
        let (changes, written, families, entered, stale) = Default::default();
        let (reserved, memory) = (memory.reservation(), memory.clone());
        Self {
            changes,
            locked_keys: 0,
            seen: None,
            written,
            families,
            entered,
            stale,
            rows_entered: 0,
            memory,
            reserved,
        }
    }

    fn enter_rows(&mut self, committed: &Snapshot) -> Result<()> {
        for at in std::mem::take(&mut self.stale) {
            let change = &self.changes.as_slice()[at];
            let Ok(cache) = committed.cache(change.cache) else { continue };
            let rows = std::mem::replace(&mut self.entered[at], change.rows.len())..change.rows.len();
            let is_related = cache.parent.is_some() || committed.caches().iter().any(|it| it.parent == Some(cache.id));
            let affinities = change.column(cache.schema.affinity).filter(|_| is_related && cache.schema.key.len() > 1);
            self.rows_entered += rows.len() * (1 + usize::from(affinities.is_some()));
            for row in rows {
                let key = (cache.id, key_hash(key_columns(cache, change), row));
                self.written.entry(key).or_default().push((at as u32, row as u32));
                if let Some(affinities) = affinities {
                    let family = (cache.id, affinity_hash(affinities.get(row)));
                    self.families.entry(family).or_default().push((at as u32, row as u32));
                }
            }
        }
        self.reserve()
    }

    fn reserve(&mut self) -> Result<()> {
        let bytes = self.changes.bytes() + ENTRY_BYTES * (self.locked_keys + self.rows_entered);
        self.reserved.grow((bytes as u64).saturating_sub(self.reserved.bytes()))
    }
}

fn key_columns<'a>(cache: &'a CacheDef, change: &'a Change) -> impl Iterator<Item = &'a Column> {
    cache.schema.key.iter().map(|&at| change.column(at).expect("a checked change has its key"))
}

fn key_hash<'a>(columns: impl Iterator<Item = &'a Column>, row: usize) -> u64 {
    columns.fold(0, |hash, column| hash.rotate_left(7) ^ affinity_hash(column.get(row)))
}
