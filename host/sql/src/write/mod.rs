//! Statements that write rows.
//!
//! Such a statement is a query and a [`Write`], which makes [`Edit`]s of the query's rows. An edit is applied where its
//! rows are kept, and gives the changes that any other writer would send.

mod edit;
mod in_job;
mod recipe;

use std::borrow::Cow;
use std::collections::HashSet;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use wasmgrid_expr::to_column;
use wasmgrid_model::{CacheDef, Error, Result, SqlState, timestamp_at};
use wasmgrid_record::{Batch, Column as Cells, ValueRef};

pub use self::edit::{Action, Conflict, Edit, Edited, Revision, gather};
pub use self::in_job::write_in_job;
pub use self::recipe::Recipe;
use crate::exec::Chunk;
use crate::plan::Column;

/// What a statement does with the rows of its query.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Write {
    pub cache: Arc<CacheDef>,
    pub edit: Edit,
    /// The query's value for each of the edit's columns, and then those that `extra` tells of.
    pub given: Vec<Column>,
    pub extra: Extra,
    /// What it returns. An insert's edit makes these, and the query of any other statement does.
    pub returned: Vec<Column>,
}

/// What a query gives beside the values to write.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Extra {
    Nothing,
    /// For each of these columns, whether the row is to get a generated value there.
    Generated(Vec<u16>),
    /// The key that the row has now. The values are then a whole row, whose key may be another.
    OldKey,
}

impl Write {
    pub fn command(&self) -> &'static str {
        match self.edit.action {
            Action::Insert { .. } => "INSERT",
            Action::Delete => "DELETE",
            Action::Put | Action::Revise(_) => "UPDATE",
        }
    }

    pub fn is_insert(&self) -> bool {
        matches!(self.edit.action, Action::Insert { .. })
    }

    /// The columns that its query must give, in order.
    pub fn source(&self) -> Vec<Column> {
        self.given.iter().chain(self.returned.iter().filter(|_| !self.is_insert())).copied().collect()
    }

    /// Whether [`edits`](Self::edits) must get all the statement's rows at once.
    pub fn needs_all_rows(&self) -> bool {
        matches!(self.extra, Extra::OldKey) || self.revises_on_conflict()
    }

    /// The given columns of some of its query's rows.
    pub fn given_rows(&self, source: &Chunk) -> Result<Batch> {
        let columns = source.columns.iter().zip(&self.given).map(|(array, column)| to_column(array, column.ty));
        Ok(Batch { columns: columns.collect::<Result<_>>()? })
    }

    /// What it returns for some of its query's rows, whose edits have given this.
    pub fn result(&self, mut source: Chunk, edited: Edited) -> Chunk {
        if self.is_insert() {
            return edited.into_chunk(&self.returned);
        }
        Chunk { columns: source.columns.split_off(self.given.len()), rows: source.rows }
    }

    /// The identity columns in which some given rows need a value, and how many do.
    pub fn identities_needed(&self, rows: &Batch) -> Vec<(u16, usize)> {
        let is_identity = |at: u16| self.cache.schema.column(at).is_identity();
        let masks = self.generated().iter().zip(&rows.columns[self.edit.columns.len()..]);
        let needed = masks.filter(|(at, _)| is_identity(**at)).map(|(&at, mask)| (at, count_true(mask)));
        needed.filter(|(_, count)| *count > 0).collect()
    }

    /// Has the affinity keys that are to be generated made one by one, and not with the other values.
    fn fill_affinities(&self, rows: &mut Batch, mut make: impl FnMut() -> Result<Cells>) -> Result<()> {
        let affinity = self.cache.schema.affinity;
        let Some(at) = self.generated().iter().position(|&column| column == affinity) else { return Ok(()) };
        let (given, masks) = rows.columns.split_at_mut(self.edit.columns.len());
        let (keys, mask) = (&mut given[self.edit.place_of(affinity)], &mut masks[at]);
        let mut made = Cells::new(keys.ty());
        for _ in 0..count_true(mask) {
            made.extend_from(&make()?, 0..1);
        }
        *keys = merge(keys, &made, mask);
        mask.truncate(0);
        mask.extend_nulls(keys.len());
        Ok(())
    }

    /// The edits for some given rows, in their order. `edit` is its own, resolved, and `identities` has the first
    /// value for each column that needs some.
    pub fn edits<'a>(
        &self,
        edit: &'a Edit,
        mut rows: Batch,
        identities: &[(u16, i64)],
        now_micros: i64,
    ) -> Result<Vec<(Cow<'a, Edit>, Batch)>> {
        let extra = Batch { columns: rows.columns.split_off(edit.columns.len()) };
        if let Extra::OldKey = self.extra {
            return Ok(self.moves(edit, &rows, &extra));
        }
        let now = timestamp_at(now_micros as u64);
        for (&at, mask) in self.generated().iter().zip(&extra.columns) {
            let first = identities.iter().find(|(column, _)| *column == at).map_or(0, |(_, first)| *first);
            let made = self.cache.schema.column(at).default_cells(count_true(mask), now, first)?;
            let cells = &mut rows.columns[edit.place_of(at)];
            *cells = if made.len() == mask.len() { made } else { merge(cells, &made, mask) };
        }
        if self.revises_on_conflict() {
            self.check_distinct(&rows)?;
        }
        Ok(vec![(Cow::Borrowed(edit), rows)])
    }

    fn generated(&self) -> &[u16] {
        if let Extra::Generated(columns) = &self.extra { columns } else { &[] }
    }

    fn revises_on_conflict(&self) -> bool {
        matches!(self.edit.action, Action::Insert { conflict: Some(Conflict::Revise(_)), .. })
    }

    fn check_distinct(&self, rows: &Batch) -> Result<()> {
        let (keys, mut seen) = (self.edit.keys(&self.cache, rows), HashSet::new());
        let is_whole = |row: &usize| keys.iter().all(|cells| !cells.is_null(*row));
        if (0..rows.len()).filter(is_whole).all(|row| seen.insert(edit::packed(&keys, row))) {
            return Ok(());
        }
        let message = "ON CONFLICT DO UPDATE cannot write one row twice; give each key once";
        Err(Error::refused(message).with_state(SqlState::CARDINALITY_VIOLATION))
    }

    /// A row whose key changes is deleted and inserted. All are deleted first, so that one may take another's key.
    fn moves<'a>(&self, edit: &'a Edit, rows: &Batch, old_keys: &Batch) -> Vec<(Cow<'a, Edit>, Batch)> {
        let (schema, new_keys) = (&self.cache.schema, edit.keys(&self.cache, rows));
        let is_same = |row: u32, at: usize| new_keys[at].get(row as usize) == old_keys.columns[at].get(row as usize);
        let (stay, moved): (Vec<u32>, Vec<u32>) =
            (0..rows.len() as u32).partition(|&row| (0..new_keys.len()).all(|at| is_same(row, at)));
        // One that keeps its affinity key leaves its children without a parent only until it is inserted again.
        let (near, far): (Vec<u32>, Vec<u32>) = moved.iter().partition(|&&row| is_same(row, schema.affinity_in_key()));
        let delete = |is_checked| Edit { columns: schema.key.clone(), action: Action::Delete, is_checked, ..*edit };
        let insert = Edit { action: Action::Insert { returning: None, conflict: None }, ..edit.clone() };
        let mut edits = vec![
            (Cow::Borrowed(edit), gather(rows, &stay)),
            (Cow::Owned(delete(edit.is_checked)), gather(old_keys, &far)),
            (Cow::Owned(delete(false)), gather(old_keys, &near)),
            (Cow::Owned(insert), gather(rows, &moved)),
        ];
        edits.retain(|(_, rows)| !rows.is_empty());
        edits
    }
}

fn count_true(mask: &Cells) -> usize {
    (0..mask.len()).filter(|&row| mask.get(row) == ValueRef::Bool(true)).count()
}

/// The given cells, with the next of those that were made wherever the mask is true.
fn merge(given: &Cells, made: &Cells, mask: &Cells) -> Cells {
    let (mut merged, mut used) = (Cells::with_capacity(given.ty(), given.len()), 0);
    for row in 0..given.len() {
        if mask.get(row) == ValueRef::Bool(true) {
            merged.extend_from(made, used..used + 1);
            used += 1;
        } else {
            merged.extend_from(given, row..row + 1);
        }
    }
    merged
}
