//! A query's result, in the grid's own names and types.

use std::collections::HashMap;
use std::sync::Arc;

use datafusion::arrow::array::{Array, ArrayRef, RecordBatch};
use datafusion::arrow::compute::{CastOptions, cast_with_options};
use datafusion::arrow::datatypes::{DataType, Schema};
use datafusion::common::TableReference;
use datafusion::common::tree_node::{TreeNode, TreeNodeRecursion};
use datafusion::logical_expr::LogicalPlan;
use wasmgrid_model::limits::COLUMNS_MAX;
use wasmgrid_model::{CacheDef, Error, ErrorKind, Result};
use wasmgrid_record::{Batch, Column, Decimal, Type};
use wasmgrid_store::BATCH_BYTES;
use wasmgrid_store::arrow::{data_type, from_array};

use crate::error::unwrap;
use crate::parse::Spelling;
use crate::table::CacheTable;

/// The columns of a result.
pub struct Output {
    pub names: Vec<String>,
    types: Vec<Type>,
}

impl Output {
    pub fn new(names: Vec<String>, schema: &Schema) -> Self {
        Self { names, types: schema.fields().iter().map(|field| nearest_type(field.data_type())).collect() }
    }

    /// A batch with no rows.
    pub fn empty(&self) -> Batch {
        Batch::new(self.types.iter().copied())
    }

    /// Adds rows to a batch of these columns. It fails, naming the column, on a value that is outside its type.
    pub fn append(&self, to: &mut Batch, rows: &RecordBatch) -> Result<()> {
        let convert = |((array, &ty), name): ((&ArrayRef, &Type), &String)| {
            column(array, ty)
                .map_err(|error| error.context(format_args!("column `{name}`")).with_kind(ErrorKind::JobFailed))
        };
        let columns = rows.columns().iter().zip(&self.types).zip(&self.names).map(convert).collect::<Result<_>>()?;
        let rows = Batch { columns };
        if to.is_empty() {
            *to = rows;
        } else {
            to.extend_from(&rows, 0..rows.len());
        }
        Ok(())
    }
}

/// The rows in runs of about [`BATCH_BYTES`] at most.
pub fn slices(rows: RecordBatch) -> impl Iterator<Item = RecordBatch> {
    let size = |array: &ArrayRef| match array.data_type() {
        DataType::Utf8View | DataType::BinaryView => array.get_buffer_memory_size(),
        _ => array.to_data().get_slice_memory_size().unwrap_or(0),
    };
    let (count, bytes) = (rows.num_rows(), rows.columns().iter().map(size).sum::<usize>());
    let step = count.div_ceil(bytes / BATCH_BYTES + 1).max(1);
    (0..count).step_by(step).map(move |start| rows.slice(start, step.min(count - start)))
}

/// The names of a plan's columns, in the case that their caches or aliases gave them, and each different.
pub fn column_names(plan: &LogicalPlan, caches: &[Arc<CacheDef>], spelling: &Spelling) -> Result<Vec<String>> {
    let schema = plan.schema();
    if !(1..=COLUMNS_MAX).contains(&schema.fields().len()) {
        return Err(Error::refused(format!("a result has 1 to {COLUMNS_MAX} columns; name those that you need")));
    }
    let tables = tables(plan)?;
    let declared = |cache: &CacheDef, name: &str| Some(cache.schema.column(cache.schema.find(name)?).name.clone());
    let name_of = |(table, name): (Option<&TableReference>, &String)| {
        let written = (table.and_then(|table| declared(tables.get(table)?, name)))
            .or_else(|| spelling.aliases.get(name).cloned())
            .or_else(|| caches.iter().find_map(|cache| declared(cache, name)))
            .or_else(|| spelling.words.get(name).cloned())
            .unwrap_or_else(|| name.clone());
        match table {
            Some(table) if schema.fields().iter().filter(|field| field.name() == name).count() > 1 => {
                format!("{}.{written}", table.table())
            }
            _ => written,
        }
    };
    Ok(schema.iter().map(|(table, field)| name_of((table, field.name()))).collect())
}

/// The caches, by the names and aliases under which a plan reads them.
fn tables(plan: &LogicalPlan) -> Result<HashMap<TableReference, Arc<CacheDef>>> {
    let mut tables = HashMap::new();
    let note = |node: &LogicalPlan| {
        let (alias, node) = match node {
            LogicalPlan::SubqueryAlias(alias) => (Some(&alias.alias), &*alias.input),
            _ => (None, node),
        };
        if let LogicalPlan::TableScan(scan) = node
            && let Some(table) = CacheTable::of(scan)
        {
            tables.entry(alias.unwrap_or(&scan.table_name).clone()).or_insert_with(|| table.cache.clone());
        }
        Ok(TreeNodeRecursion::Continue)
    };
    plan.apply(note).map_err(unwrap)?;
    Ok(tables)
}

/// The column type that holds these values. Intervals, times of day and lists become text.
fn nearest_type(from: &DataType) -> Type {
    use DataType::*;
    match *from {
        Boolean => Type::Bool,
        Decimal32(precision, scale)
        | Decimal64(precision, scale)
        | Decimal128(precision, scale)
        | Decimal256(precision, scale) => {
            let whole = precision.saturating_add(scale.min(0).unsigned_abs());
            Type::Decimal {
                precision: whole.min(Decimal::DIGITS_MAX),
                scale: (scale.max(0) as u8).min(Decimal::DIGITS_MAX),
            }
        }
        Binary | LargeBinary | BinaryView | FixedSizeBinary(_) => Type::Bytes,
        Date32 | Date64 => Type::Date,
        Timestamp(..) => Type::Timestamp,
        Dictionary(_, ref values) => nearest_type(values),
        _ if from.is_integer() => Type::Int,
        _ if from.is_floating() => Type::Float,
        _ => Type::Text,
    }
}

fn column(array: &ArrayRef, ty: Type) -> Result<Column> {
    if let (DataType::Decimal256(_, scale), Type::Decimal { scale: kept, .. }) = (array.data_type(), ty)
        && *scale > kept as i8
    {
        return Err(Error::job_failed(format!("it has more than {kept} decimal places; round or cast it")));
    }
    let exact = CastOptions { safe: false, ..CastOptions::default() };
    let array = cast_with_options(array, &data_type(ty), &exact).map_err(|error| unwrap(error.into()))?;
    from_array(&array, ty)
}
