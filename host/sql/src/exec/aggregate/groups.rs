//! Numbers the distinct values of some keys, with DataFusion's hash tables.

use std::sync::Arc;

use arrow_array::{ArrayRef, BooleanArray};
use arrow_schema::{Field, Schema};
use datafusion_expr::EmitTo;
use datafusion_physical_plan::aggregates::group_values::{GroupValues, new_group_values};
use datafusion_physical_plan::aggregates::order::GroupOrdering;
use wasmgrid_expr::SqlType;
use wasmgrid_model::Result;

use super::SLICE_BYTES_MAX;
use crate::budget::{Budget, Held};
use crate::error::fault;
use crate::exec::Chunk;

pub struct Groups {
    /// None if there are no keys, and so one group.
    table: Option<Box<dyn GroupValues>>,
    assigned: Vec<usize>,
    count: usize,
    held: Held,
}

impl Groups {
    pub fn new(types: impl IntoIterator<Item = SqlType>, budget: &Budget) -> Result<Self> {
        let fields: Vec<Field> = types.into_iter().map(|ty| Field::new("", ty.arrow(), true)).collect();
        let table = (!fields.is_empty()).then(|| new_group_values(Arc::new(Schema::new(fields)), &GroupOrdering::None));
        Ok(Self { table: table.transpose().map_err(fault)?, assigned: Vec::new(), count: 0, held: budget.nothing() })
    }

    pub fn len(&self) -> usize {
        self.count
    }

    /// Finds or makes the group of each row.
    pub fn assign(&mut self, keys: &[ArrayRef], rows: usize) -> Result<()> {
        let Some(table) = &mut self.table else {
            self.assigned.resize(rows, 0);
            self.count = 1;
            return Ok(());
        };
        table.intern(keys, &mut self.assigned).map_err(fault)?;
        self.count = table.len();
        // The room for its next growth is taken now, as that gives no warning.
        self.held.set(table.size() + table.size() / 2)
    }

    /// The groups of the rows that were last assigned.
    pub fn assigned(&self) -> &[usize] {
        &self.assigned
    }

    /// Assigns some rows, and tells which of them are the first of their groups.
    pub fn first_seen(&mut self, keys: Chunk) -> Result<BooleanArray> {
        let mut first = Vec::with_capacity(keys.rows);
        for slice in keys.slices(SLICE_BYTES_MAX) {
            let before = self.count;
            self.assign(&slice.columns, slice.rows)?;
            let mut unseen = vec![true; self.count - before];
            first.extend(
                self.assigned
                    .iter()
                    .map(|group| group.checked_sub(before).is_some_and(|new| std::mem::take(&mut unseen[new]))),
            );
        }
        Ok(first.into())
    }

    /// The keys of all groups, in the order of their numbers.
    pub fn finish(self) -> Result<Vec<ArrayRef>> {
        self.table.map_or(Ok(Vec::new()), |mut table| table.emit(EmitTo::All).map_err(fault))
    }
}
