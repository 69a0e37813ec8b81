//! Puts, inserts and deletes.

use std::cell::RefCell;

use wasmgrid_model::{CacheDef, Change, ChangeKind, Error, Result};
use wasmgrid_record::{Column, ValueRef, cells};

use crate::{Handle, Session, View, Writes, handle};

impl Session {
    /// Writes one row. `key` may be empty if the fields include all of the key that has no default.
    pub fn put(&mut self, cache: u32, key: &[u8], row: &[u8]) -> Result<()> {
        self.write(cache, ChangeKind::Put, key, row)
    }

    /// As [`Session::put`], unless the key exists.
    pub fn insert(&mut self, cache: u32, key: &[u8], row: &[u8]) -> Result<()> {
        self.write(cache, ChangeKind::Insert, key, row)
    }

    /// Removes the row with this key, and tells whether there was one.
    pub fn delete(&mut self, cache: u32, key: &[u8]) -> Result<bool> {
        let handle = handle(&mut self.handles, cache)?;
        handle.set_key(key)?;
        let (cache, columns) = (handle.cache.id, handle.cache.schema.key.clone());
        let change = Change { cache, kind: ChangeKind::Delete, columns, rows: handle.key.clone() };
        Ok(self.view.write(handle, &change)? > 0)
    }

    fn write(&mut self, cache: u32, kind: ChangeKind, key: &[u8], row: &[u8]) -> Result<()> {
        let handle = handle(&mut self.handles, cache)?;
        let mut change = handle.change.take().map_or_else(|| handle.new_change(), Ok)?;
        change.kind = kind;
        change.rows.truncate(0);
        handle.add_fields(&mut change, row)?;
        if key.is_empty() {
            self.view.add_default_key(handle, &mut change)?;
        } else {
            handle.add_key(&mut change, key)?;
        }
        self.view.write(handle, &change)?;
        handle.change = Some(change);
        Ok(())
    }
}

impl View {
    /// Applies a change of one row that has its whole key.
    fn write(&mut self, handle: &Handle, change: &Change) -> Result<u64> {
        let cache = &*handle.cache;
        if handle.replicated.is_some() {
            return Err(is_replicated(cache));
        }
        // The draft has the better words for a null in the key.
        let affinity = change.column(cache.schema.affinity).filter(|column| !column.is_null(0));
        let at = affinity.map_or(Ok(0), |affinity| self.locate(cache, affinity.get(0)))?;
        let whole = self.completed(at, cache, change)?;
        self.drafts.get_mut(at).ok_or_else(reads_only)?.write(whole.as_ref().unwrap_or(change))
    }

    /// Fills the key columns that the fields lack.
    fn add_default_key(&self, handle: &Handle, change: &mut Change) -> Result<()> {
        for (&at, cells) in change.columns.iter().zip(&mut change.rows.columns).skip(handle.columns.len()) {
            let column = handle.cache.schema.column(at);
            if column.default.is_none() {
                let cause = "it is in the key, so give the record a field for it, or pass the key beside the record";
                return Err(in_column(Error::refused(cause), &handle.cache, at));
            }
            *cells = self.key_default(&handle.cache, at)?;
            // It must not replace a row whose writer chose that key.
            if column.is_unique_by_default() {
                change.kind = ChangeKind::Insert;
            }
        }
        Ok(())
    }
}

/// A view, as a statement both reads and writes it.
pub(crate) struct Shared<'a>(pub RefCell<&'a mut View>);

impl Writes for Shared<'_> {
    fn permit(&self, cache: &CacheDef) -> Result<()> {
        let scope = &self.0.borrow().scope;
        match (scope.writes, scope.map.group(cache.group)?.replicated) {
            (false, _) => Err(reads_only()),
            (_, true) => Err(is_replicated(cache)),
            _ => Ok(()),
        }
    }

    fn place(&self, cache: &CacheDef, affinity: ValueRef<'_>) -> Result<usize> {
        self.0.borrow().locate(cache, affinity)
    }

    fn identities(&self, cache: &CacheDef, column: u16, count: usize) -> Result<i64> {
        self.0.borrow().surroundings.identities(cache, column, count)
    }

    fn new_key(&self, cache: &CacheDef) -> Result<Column> {
        self.0.borrow().key_default(cache, cache.schema.affinity)
    }

    fn write(&self, changes: Vec<(usize, Vec<Change>)>) -> Result<()> {
        let drafts = &mut self.0.borrow_mut().drafts;
        changes.iter().try_for_each(|(at, changes)| drafts[*at].check_room_for(changes))?;
        changes.iter().for_each(|(at, changes)| drafts[*at].write_checked(changes));
        Ok(())
    }
}

impl Handle {
    /// A change with no rows: the fields, then the key columns that they lack.
    fn new_change(&self) -> Result<Change> {
        let schema = &self.cache.schema;
        let lacking = schema.key.iter().filter(|at| !self.columns.contains(at));
        let columns: Vec<u16> = self.columns.iter().chain(lacking).copied().collect();
        Ok(Change { cache: self.cache.id, kind: ChangeKind::Put, rows: schema.batch(&columns)?, columns })
    }

    fn add_fields(&self, change: &mut Change, row: &[u8]) -> Result<()> {
        let miscounted =
            || Error::refused(format!("a row needs a value for each of its {} fields", self.columns.len()));
        let mut values = cells::Reader::new(row);
        for (&at, column) in self.columns.iter().zip(&mut change.rows.columns) {
            let value = values.next().ok_or_else(miscounted)??;
            column.push(value).map_err(|error| in_column(error.into(), &self.cache, at))?;
        }
        values.next().map_or(Ok(()), |_| Err(miscounted()))
    }

    fn add_key(&mut self, change: &mut Change, key: &[u8]) -> Result<()> {
        self.set_key(key)?;
        for (at, column) in change.columns.iter().zip(&mut change.rows.columns) {
            let Some(part) = self.cache.schema.key.iter().position(|key| key == at) else { continue };
            let given = self.key.columns[part].get(0);
            if column.is_empty() {
                column.push(given)?;
            } else if column.get(0) != given {
                let cause = format!("the row has {}, but its key has {}", column.get(0).quoted(), given.quoted());
                return Err(in_column(Error::refused(cause), &self.cache, *at));
            }
        }
        Ok(())
    }
}

pub(crate) fn reads_only() -> Error {
    Error::refused("this job may only read; have it take a `&Transaction` to write")
}

fn is_replicated(cache: &CacheDef) -> Error {
    Error::refused(format!(
        "`{0}` is replicated, so a job can only read it; write it from a client, or emit the rows and run the job with \
         `--into {0}`",
        cache.name
    ))
}

#[cold]
fn in_column(error: Error, cache: &CacheDef, at: u16) -> Error {
    error.context(format_args!("column `{}` of `{}`", cache.schema.column(at).name, cache.name))
}
