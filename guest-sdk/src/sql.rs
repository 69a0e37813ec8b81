//! SQL inside a job.

use wasmgrid_record::{Column, FieldDef, Type, cells};

#[cfg(target_family = "wasm")]
use crate::host::Host;
use crate::lane::Lane;
use crate::row::Names;
use crate::{AsValue, Batches, Context, Error, Result, Shape, ValueRef};

/// A query that has not run yet.
#[must_use = "a query runs when it is fetched or executed"]
pub struct Query<'a> {
    cx: &'a Context,
    text: &'a str,
    parameters: Vec<u8>,
}

impl<'a> Query<'a> {
    pub(crate) fn new(cx: &'a Context, text: &'a str) -> Self {
        Self { cx, text, parameters: Vec::new() }
    }

    /// Gives the next of `$1`, `$2` and so on its value, which is never read as SQL.
    pub fn bind(mut self, value: impl AsValue) -> Self {
        cells::push(&mut self.parameters, value.as_value());
        self
    }

    /// Runs it, and gives how many rows it wrote or removed, or else how many it found.
    pub fn execute(self) -> Result<u64> {
        let (result, first) = self.cx.host.sql(self.text, &self.parameters)?;
        let is_count = matches!(&result[..], [only] if only.name.is_empty());
        let (mut batches, mut rows) = (Batches::new(self.cx, Names::Fields(&[]), first), 0);
        while let Some(column) = batches.fetch().first() {
            rows += match is_count.then(|| column.get(0)) {
                Some(ValueRef::Int(count)) => count as u64,
                _ => column.len() as u64,
            };
        }
        Ok(rows)
    }

    /// Runs the query. A record's fields are found among the result's columns by name; a `Row` takes them all.
    pub fn fetch<T: Shape>(self) -> Result<Vec<T>> {
        let (result, first) = self.cx.host.sql(self.text, &self.parameters)?;
        let names = Names::Listed(result.iter().map(|column| column.name.clone()).collect());
        let mut batches = Batches::new(self.cx, names.clone(), first);
        let (positions, mut rows) = (positions(T::FIELDS, &names, |at| result[at].ty)?, Vec::new());
        loop {
            let columns = batches.fetch();
            if columns.is_empty() {
                return Ok(rows);
            }
            read_into(&mut rows, &names, &positions, columns)?;
        }
    }
}

/// Where each field is among some named columns, whose types `type_at` gives.
pub(crate) fn positions(fields: &[FieldDef<'_>], names: &Names, type_at: impl Fn(usize) -> Type) -> Result<Vec<usize>> {
    let position = |field: &FieldDef<'_>| {
        let at = names.position(field.name)?;
        if names.iter().skip(at + 1).any(|other| other.eq_ignore_ascii_case(field.name)) {
            return Err(Error::refused(format!("the query gives two columns `{}`; rename one with `as`", field.name)));
        }
        field.check_type(type_at(at)).map_err(Error::refused)?;
        Ok(at)
    };
    fields.iter().map(position).collect()
}

/// Reads one or more columns, among which a record's fields have these `positions`.
pub(crate) fn read_into<T: Shape>(
    rows: &mut Vec<T>,
    names: &Names,
    positions: &[usize],
    mut columns: Vec<Column>,
) -> Result<()> {
    let count = columns[0].len();
    if !positions.is_empty() {
        let take = |&at: &usize| std::mem::replace(&mut columns[at], Column::new(Type::Int));
        columns = positions.iter().map(take).collect();
    }
    let columns = Lane::all(columns, T::FIELDS);
    for row in 0..count {
        rows.push(T::from_columns(names, &columns, row).map_err(Error::refused)?);
    }
    Ok(())
}
