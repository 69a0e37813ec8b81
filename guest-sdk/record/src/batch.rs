//! Rows as columns of equal length.

use std::ops::Range;

use crate::{Column, Type, Value, ValueError};

/// Rows as columns of equal length. Which columns they are is said beside it.
#[derive(Clone, Debug, Default, PartialEq, serde::Serialize, serde::Deserialize)]
#[cfg_attr(feature = "rkyv", derive(rkyv::Archive, rkyv::Serialize, rkyv::Deserialize))]
pub struct Batch {
    /// The columns. Whoever adds to one adds to all.
    pub columns: Vec<Column>,
}

impl Batch {
    /// A batch with no rows.
    pub fn new(types: impl IntoIterator<Item = Type>) -> Self {
        Self { columns: types.into_iter().map(Column::new).collect() }
    }

    /// A batch with no rows and this one's types.
    pub fn empty_like(&self) -> Self {
        Self::new(self.columns.iter().map(Column::ty))
    }

    /// How many rows it has.
    #[inline]
    pub fn len(&self) -> usize {
        self.columns.first().map_or(0, Column::len)
    }

    /// Whether it has no rows.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// The bytes that its cells take.
    pub fn bytes(&self) -> usize {
        self.columns.iter().map(Column::bytes).sum()
    }

    /// A copy of one row.
    pub fn row(&self, row: usize) -> Vec<Value> {
        self.columns.iter().map(|column| column.get(row).to_value()).collect()
    }

    /// Adds a run of rows from a batch of the same types.
    pub fn extend_from(&mut self, source: &Self, rows: Range<usize>) {
        self.columns.iter_mut().zip(&source.columns).for_each(|(to, from)| to.extend_from(from, rows.clone()));
    }

    /// Adds the listed rows from a batch of the same types.
    pub fn gather_from(&mut self, source: &Self, rows: &[u32]) {
        self.columns.iter_mut().zip(&source.columns).for_each(|(to, from)| to.gather_from(from, rows));
    }

    /// Keeps the first `rows` rows.
    pub fn truncate(&mut self, rows: usize) {
        self.columns.iter_mut().for_each(|column| column.truncate(rows));
    }

    /// Refuses a batch that is unsound. One that was deserialized must pass this before it is read.
    pub fn check(&self) -> Result<(), ValueError> {
        if self.columns.iter().any(|column| column.len() != self.len()) {
            return Err(ValueError::new("a batch's columns differ in length"));
        }
        self.columns.iter().try_for_each(Column::check)
    }
}
