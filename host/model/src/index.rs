//! Indexes by name, as SQL knows them. The store keeps one order for each column that leads an index.

use crate::limits::{INDEXES_MAX, KEY_COLUMNS_MAX, NAME_BYTES_MAX};
use crate::{CacheDef, ClusterMap, Error, ErrorKind, Result, Schema, SqlState, unknown_name};

/// An index.
#[derive(
    Clone, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize, rkyv::Archive, rkyv::Serialize, rkyv::Deserialize,
)]
pub struct IndexDef {
    /// No cache, view or other index has it.
    pub name: String,
    /// The name of each column, and whether it was declared descending. Only the first column is put in order.
    pub columns: Vec<(String, bool)>,
}

impl IndexDef {
    /// The position of its first column.
    pub fn leading(&self, schema: &Schema) -> Result<u16> {
        match &self.columns[..] {
            [(first, _), ..] if self.columns.len() <= KEY_COLUMNS_MAX => schema.position(first),
            _ => Err(Error::refused(format!("an index has 1 to {KEY_COLUMNS_MAX} columns"))),
        }
    }

    pub(crate) fn is_led_by(&self, column: &str) -> bool {
        self.columns.first().is_some_and(|(first, _)| first == column)
    }
}

impl CacheDef {
    /// All its indexes. One that was given no name has the one that PostgreSQL would give it.
    pub fn indexes(&self) -> Vec<IndexDef> {
        let columns = self.schema.indexes.iter().map(|&at| &self.schema.column(at).name);
        let unnamed = columns.filter(|column| !self.named_indexes.iter().any(|index| index.is_led_by(column)));
        let define = |column: &String| IndexDef {
            name: format!("{}_{column}_idx", self.name),
            columns: vec![(column.clone(), false)],
        };
        self.named_indexes.iter().cloned().chain(unnamed.map(define)).collect()
    }

    /// Keeps the column at `position` in order, or ceases to.
    pub(crate) fn set_indexed(&mut self, position: u16, indexed: bool) {
        let Self { schema, named_indexes, .. } = self;
        named_indexes.retain(|index| indexed || !index.is_led_by(&schema.column(position).name));
        schema.indexes.retain(|&other| other != position);
        schema.indexes.extend(indexed.then_some(position));
        schema.indexes.sort_unstable();
    }

    pub(crate) fn create_index(&mut self, index: &IndexDef, map: &ClusterMap) -> Result<()> {
        let leading = index.leading(&self.schema)?;
        // An index without a name would be lost behind this one.
        let (column, mut all) = (&self.schema.column(leading).name, self.indexes());
        let unnamed = all.drain(self.named_indexes.len()..).filter(|other| other.is_led_by(column));
        self.named_indexes.extend(unnamed);
        self.name_index(index, map)?;
        self.set_indexed(leading, true);
        Ok(())
    }

    pub(crate) fn drop_index(&mut self, name: &str) -> Result<()> {
        let all = self.indexes();
        let index = all.iter().find(|index| index.name.eq_ignore_ascii_case(name));
        let index = index.ok_or_else(|| unknown_name("index", name, all.iter().map(|index| &*index.name)))?;
        let leading = index.leading(&self.schema)?;
        self.named_indexes.retain(|other| other != index);
        let is_needed = self.named_indexes.iter().any(|other| other.is_led_by(&self.schema.column(leading).name));
        self.set_indexed(leading, is_needed);
        Ok(())
    }

    pub(crate) fn name_index(&mut self, index: &IndexDef, map: &ClusterMap) -> Result<()> {
        if self.named_indexes.len() >= INDEXES_MAX {
            return Err(Error::refused(format!("a cache has at most {INDEXES_MAX} named indexes")));
        }
        if !(1..=NAME_BYTES_MAX).contains(&index.name.len()) {
            return Err(Error::refused(format!("an index's name has 1 to {NAME_BYTES_MAX} bytes")));
        }
        map.check_free(&index.name)?;
        if self.named_indexes.iter().any(|other| other.name.eq_ignore_ascii_case(&index.name)) {
            return Err(taken("an index", &index.name));
        }
        let respell = |(name, descending): &(String, bool)| {
            Ok((self.schema.column(self.schema.position(name)?).name.clone(), *descending))
        };
        let columns = index.columns.iter().map(respell).collect::<Result<_>>()?;
        self.named_indexes.push(IndexDef { name: index.name.clone(), columns });
        Ok(())
    }
}

impl ClusterMap {
    /// The cache that has the index with this name, if any does.
    pub fn find_index(&self, name: &str) -> Option<&CacheDef> {
        let has_it = |cache: &&CacheDef| cache.indexes().iter().any(|index| index.name.eq_ignore_ascii_case(name));
        self.caches.values().map(|cache| &**cache).find(has_it)
    }

    /// Refuses a name that a cache, view or index has.
    pub fn check_free(&self, name: &str) -> Result<()> {
        match (self.find_cache(name), self.find_view(name), self.find_index(name)) {
            (Some(cache), ..) => Err(taken("a cache", &cache.name)),
            (_, Some(view), _) => Err(taken("a view", &view.name)),
            (.., Some(_)) => Err(taken("an index", name)),
            _ => Ok(()),
        }
    }
}

fn taken(what: &str, name: &str) -> Error {
    let message = format!("there is already {what} `{name}`; drop it, or pick another name");
    Error::new(ErrorKind::AlreadyExists, message).with_state(SqlState::DUPLICATE_TABLE)
}
