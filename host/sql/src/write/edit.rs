//! What a statement does with some rows of one partition, worked out beside that partition's rows.

use std::collections::HashSet;

use arrow_array::{ArrayRef, new_null_array};
use serde::{Deserialize, Serialize};
use wasmgrid_expr::{Constant, Expr, Meter, SqlType, array_of, from_column_as, to_column};
use wasmgrid_model::{CacheDef, CacheId, Change, ChangeKind, Result};
use wasmgrid_record::{Batch, Column as Cells, cells};
use wasmgrid_store::Snapshot;

use super::Recipe;
use crate::exec::Chunk;
use crate::plan::Column;

/// What its expressions may build at once. No more could be written or sent.
const BUILT_BYTES_MAX: usize = 32 << 20;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Edit {
    pub cache: CacheId,
    /// The position of each column of the rows that it is given. The whole key is among them.
    pub columns: Vec<u16>,
    pub action: Action,
    /// Whether it looks for taken keys and for orphans itself, or leaves that to the commit.
    pub is_checked: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Action {
    /// Writes rows that are known to exist.
    Put,
    /// Removes rows that are known to exist.
    Delete,
    Insert {
        /// What a new row returns, and the columns that it reads.
        returning: Option<(Recipe, Vec<u16>)>,
        conflict: Option<Conflict>,
    },
    /// Is given keys, and revises the rows that have them.
    Revise(Revision),
}

/// What becomes of a row whose key is taken.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Conflict {
    Skip,
    Revise(Revision),
}

/// A change that is worked out from a stored row.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Revision {
    /// It takes these columns of the stored row, and then those of the given one. It gives the change's columns, and
    /// then what is returned.
    pub recipe: Recipe,
    pub stored: Vec<u16>,
    pub given: Vec<u16>,
    pub kind: ChangeKind,
    pub columns: Vec<u16>,
}

/// What an edit has done.
#[derive(Default, Serialize, Deserialize)]
pub struct Edited {
    pub count: u64,
    /// What its rows return, each with its place among those that were given.
    pub returned: Vec<(u32, Vec<Constant>)>,
    /// Whether it waited for a lock.
    pub waited: bool,
}

/// An edit that is being applied.
struct Applying<'a> {
    edit: &'a Edit,
    cache: &'a CacheDef,
    view: &'a Snapshot,
    rows: &'a Batch,
    meter: Meter<'a>,
    changes: Vec<Change>,
    edited: Edited,
}

impl Edit {
    /// The same for one run of its statement.
    pub fn resolved(&self, parameters: &[Expr], now_micros: i64, is_checked: bool) -> Result<Self> {
        let revision = |it: &Revision| -> Result<Revision> {
            let (stored, given, columns) = (it.stored.clone(), it.given.clone(), it.columns.clone());
            Ok(Revision { recipe: it.recipe.resolved(parameters, now_micros)?, stored, given, kind: it.kind, columns })
        };
        let action = match &self.action {
            Action::Revise(it) => Action::Revise(revision(it)?),
            Action::Insert { returning, conflict } => Action::Insert {
                returning: match returning {
                    Some((recipe, read)) => Some((recipe.resolved(parameters, now_micros)?, read.clone())),
                    None => None,
                },
                conflict: match conflict {
                    Some(Conflict::Revise(it)) => Some(Conflict::Revise(revision(it)?)),
                    other => other.clone(),
                },
            },
            plain => plain.clone(),
        };
        Ok(Self { cache: self.cache, columns: self.columns.clone(), action, is_checked })
    }

    /// Where one of its columns is in the rows that it is given.
    pub fn place_of(&self, position: u16) -> usize {
        self.columns.iter().position(|&at| at == position).expect("an edit has its key and its generated columns")
    }

    /// The key's columns of some given rows.
    pub fn keys<'a>(&self, cache: &CacheDef, rows: &'a Batch) -> Vec<&'a Cells> {
        cache.schema.key.iter().map(|&at| &rows.columns[self.place_of(at)]).collect()
    }

    /// The changes that it makes to a partition. Its expressions are stopped once `check` fails.
    pub fn apply(
        &self,
        cache: &CacheDef,
        view: &Snapshot,
        rows: &Batch,
        check: &dyn Fn() -> Result<()>,
    ) -> Result<(Vec<Change>, Edited)> {
        let (meter, changes, edited) = (Meter { bytes_max: BUILT_BYTES_MAX, check }, Vec::new(), Edited::default());
        let mut applying = Applying { edit: self, cache, view, rows, meter, changes, edited };
        match &self.action {
            Action::Put => applying.add(ChangeKind::Put, &self.columns, rows.clone()),
            Action::Delete => applying.add(ChangeKind::Delete, &self.columns, rows.clone()),
            Action::Insert { returning, conflict } => applying.insert(returning.as_ref(), conflict.as_ref())?,
            Action::Revise(revision) => {
                let (old, taken, _) = applying.look_up(&revision.stored)?;
                applying.revise(revision, old, taken)?;
            }
        }
        let Applying { changes, edited, .. } = applying;
        if self.is_checked && changes.iter().any(|change| change.kind != ChangeKind::Put) {
            changes.iter().try_for_each(|change| change.check(cache))?;
            view.check(&changes)?;
        }
        Ok((changes, edited))
    }
}

impl Applying<'_> {
    fn insert(&mut self, returning: Option<&(Recipe, Vec<u16>)>, conflict: Option<&Conflict>) -> Result<()> {
        let columns = &self.edit.columns;
        let mut all =
            Change { cache: self.cache.id, kind: ChangeKind::Insert, columns: Vec::new(), rows: self.rows.clone() };
        let mut new: Vec<u32> = (0..self.rows.len() as u32).collect();
        if let Some(conflict) = conflict {
            // A row must be a sound one even if it is not inserted.
            all.columns.clone_from(columns);
            all.check(self.cache)?;
            let revision = if let Conflict::Revise(revision) = conflict { Some(revision) } else { None };
            let (old, taken, absent) = self.look_up(revision.map_or(&[], |it| &it.stored))?;
            (all.rows, new) = (gather(self.rows, &absent), absent);
            revision.map_or(Ok(()), |revision| self.revise(revision, old, taken))?;
        }
        if let Some((recipe, read)) = returning {
            let input = Chunk { columns: self.arrays(read, recipe.input(), &new), rows: new.len() };
            let output = recipe.run(input, &mut new, &self.meter)?;
            self.keep_returned(&output.columns, &recipe.output, &new)?;
        }
        self.add(ChangeKind::Insert, columns, all.rows);
        Ok(())
    }

    /// These columns of the rows that have the given keys, the given rows that have those, and the other given rows.
    /// A key counts only the first time.
    fn look_up(&self, columns: &[u16]) -> Result<(Batch, Vec<u32>, Vec<u32>)> {
        let parts = self.edit.keys(self.cache, self.rows);
        let keys = Batch { columns: parts.iter().copied().cloned().collect() };
        let (mut old, mut taken, mut absent) = (self.cache.schema.batch(columns)?, Vec::new(), Vec::new());
        let mut seen = HashSet::new();
        for row in (0..keys.len()).filter(|&row| keys.len() == 1 || seen.insert(packed(&parts, row))) {
            let exists = self.view.get(self.cache.id, &keys, row, columns, &mut old)?;
            if exists { &mut taken } else { &mut absent }.push(row as u32);
            if old.bytes() > BUILT_BYTES_MAX {
                return Err(wasmgrid_model::Error::refused(format!(
                    "the rows that ON CONFLICT reads in one partition pass {} MiB; insert fewer at a time",
                    BUILT_BYTES_MAX >> 20
                )));
            }
        }
        Ok((old, taken, absent))
    }

    fn revise(&mut self, revision: &Revision, old: Batch, mut taken: Vec<u32>) -> Result<()> {
        let Revision { recipe, stored, given, kind, columns } = revision;
        let (of_stored, of_given) = recipe.input().split_at(stored.len());
        let old = old.columns.into_iter().zip(of_stored).map(|(cells, column)| from_column_as(cells, column.ty));
        let input = Chunk { columns: old.chain(self.arrays(given, of_given, &taken)).collect(), rows: taken.len() };
        let output = recipe.run(input, &mut taken, &self.meter)?;
        let (values, returned) = output.columns.split_at(columns.len());
        self.keep_returned(returned, &recipe.output[columns.len()..], &taken)?;
        let values = values.iter().zip(&recipe.output).map(|(array, column)| to_column(array, column.ty));
        self.add(*kind, columns, Batch { columns: values.collect::<Result<_>>()? });
        Ok(())
    }

    /// Some columns of some given rows. One that is not given is null.
    fn arrays(&self, positions: &[u16], types: &[Column], rows: &[u32]) -> Vec<ArrayRef> {
        let array = |(position, column): (&u16, &Column)| match self.edit.columns.iter().position(|at| at == position) {
            Some(at) => {
                let mut cells = Cells::with_capacity(self.rows.columns[at].ty(), rows.len());
                cells.gather_from(&self.rows.columns[at], rows);
                from_column_as(cells, column.ty)
            }
            None => new_null_array(&column.ty.arrow(), rows.len()),
        };
        positions.iter().zip(types).map(array).collect()
    }

    fn keep_returned(&mut self, arrays: &[ArrayRef], columns: &[Column], places: &[u32]) -> Result<()> {
        for (array, column) in arrays.iter().zip(columns) {
            // One that no result can hold must fail before the write commits.
            if matches!(column.ty, SqlType::Date | SqlType::Timestamp | SqlType::TimestampTz) {
                to_column(array, column.ty)?;
            }
        }
        let row = |row| arrays.iter().zip(columns).map(|(array, it)| Constant::from_cell(array, row, it.ty)).collect();
        let rows = places.iter().enumerate().filter(|_| !columns.is_empty()).map(|(at, &place)| (place, row(at)));
        self.edited.returned.extend(rows);
        Ok(())
    }

    fn add(&mut self, kind: ChangeKind, columns: &[u16], rows: Batch) {
        if !rows.is_empty() {
            self.edited.count += rows.len() as u64;
            self.changes.push(Change { cache: self.cache.id, kind, columns: columns.to_vec(), rows });
        }
    }
}

impl Edited {
    /// Adds what an edit has done with some of the rows, which had these places.
    pub fn add(&mut self, part: Self, places: &[u32]) {
        self.count += part.count;
        self.returned.extend(part.returned.into_iter().map(|(at, row)| (places[at as usize], row)));
    }

    /// A row for each that was written, in the order in which they were given.
    pub fn into_chunk(mut self, columns: &[Column]) -> Chunk {
        self.returned.sort_unstable_by_key(|(place, _)| *place);
        let array = |(at, column): (usize, &Column)| {
            array_of(&self.returned.iter().map(|(_, row)| &row[at]).collect::<Vec<_>>(), column.ty)
        };
        Chunk { columns: columns.iter().enumerate().map(array).collect(), rows: self.count as usize }
    }
}

/// Some rows of a batch.
pub fn gather(batch: &Batch, rows: &[u32]) -> Batch {
    let mut gathered = batch.empty_like();
    gathered.gather_from(batch, rows);
    gathered
}

/// One row's key, as bytes that no other key has.
pub(super) fn packed(keys: &[&Cells], row: usize) -> Vec<u8> {
    let mut packed = Vec::new();
    keys.iter().for_each(|column| cells::push(&mut packed, column.get(row)));
    packed
}
