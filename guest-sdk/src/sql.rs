//! SQL inside a job.

use wasmgrid_record::{Column, FieldDef, cells};

use crate::host::ColumnInfo;
#[cfg(target_family = "wasm")]
use crate::host::Host;
use crate::lane::Lane;
use crate::row::Names;
use crate::{AsValue, Batches, Context, Error, Result, Shape};

/// A query that has not run yet.
#[must_use = "a query runs when it is fetched"]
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

    /// Runs the query. A record's fields are found among the result's columns by name; a `Row` takes them all.
    pub fn fetch<T: Shape>(self) -> Result<Vec<T>> {
        let (result, first) = self.cx.host.sql(self.text, &self.parameters)?;
        let names = Names::Listed(result.iter().map(|column| column.name.clone()).collect());
        let mut batches = Batches::new(self.cx, names.clone(), first);
        let positions = T::FIELDS.iter().map(|field| position(field, &names, &result)).collect::<Result<Vec<_>>>()?;
        let mut rows = Vec::new();
        loop {
            let mut columns = batches.fetch();
            let Some(count) = columns.first().map(Column::len) else { return Ok(rows) };
            if !positions.is_empty() {
                let take = |&at: &usize| std::mem::replace(&mut columns[at], Column::new(result[at].ty));
                columns = positions.iter().map(take).collect();
            }
            let columns = Lane::all(columns, T::FIELDS);
            for row in 0..count {
                rows.push(T::from_columns(&names, &columns, row).map_err(Error::refused)?);
            }
        }
    }
}

fn position(field: &FieldDef<'_>, names: &Names, result: &[ColumnInfo]) -> Result<usize> {
    let at = names.position(field.name)?;
    if names.iter().skip(at + 1).any(|other| other.eq_ignore_ascii_case(field.name)) {
        return Err(Error::refused(format!("the query gives two columns `{}`; rename one with `as`", field.name)));
    }
    field.check_type(result[at].ty).map_err(Error::refused)?;
    Ok(at)
}
