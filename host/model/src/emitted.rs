//! The rows that a job emits.

use std::collections::BTreeSet;

use wasmgrid_record::{Batch, Column, FieldDef, Type};

use crate::limits::{COLUMNS_MAX, NAME_BYTES_MAX, WRITE_BYTES_MAX};
use crate::{CacheDef, Error, Result};

/// What a column takes beside its cells and its name, about.
const COLUMN_BYTES: usize = 256;

/// Some rows of a job, with a name for each column.
///
/// One that came from a guest or another process must pass [`Emitted::check`] before it is read.
#[derive(Clone, Debug, PartialEq, rkyv::Archive, rkyv::Serialize, rkyv::Deserialize)]
pub struct Emitted {
    /// The names.
    pub names: Vec<String>,
    /// The rows.
    pub rows: Batch,
}

impl Emitted {
    /// The error of a job that emits rows when its caller takes none.
    pub fn unwanted() -> Error {
        Error::job_failed(
            "it emitted rows that nobody asked for; take them with `wasmgrid run`, or a client's `rows` or \
             `into_cache`. For SQL's CALL, declare them with `#[job(emits = ...)]`",
        )
    }

    /// The columns of a job that declares these fields, if any.
    pub fn declared(fields: &[FieldDef<'_>]) -> Result<Vec<(String, Type)>> {
        check_names(fields.iter().map(|field| field.name))?;
        let column = |field: &FieldDef<'_>| {
            let untyped = || Error::refused(format!("the declared column `{}` needs a type", field.name));
            Ok((field.name.to_owned(), field.ty.for_new_column().ok_or_else(untyped)?))
        };
        fields.iter().map(column).collect()
    }

    /// The columns of a call whose first rows are these. Each has the first type that is not open.
    pub fn columns_of<'a>(batches: impl IntoIterator<Item = &'a Self, IntoIter: Clone>) -> Vec<(String, Type)> {
        let batches = batches.into_iter();
        let ty = |at: usize| {
            let mut columns = batches.clone().filter_map(|batch| batch.rows.columns.get(at));
            columns.find(|column| !is_open(column)).map_or(Type::Text, Column::ty)
        };
        let names = batches.clone().take(1).flat_map(|first| &first.names);
        names.enumerate().map(|(at, name)| (name.clone(), ty(at))).collect()
    }

    /// Whether the column at this position leaves its type to other rows.
    pub fn is_open(&self, at: usize) -> bool {
        self.rows.columns.get(at).is_none_or(is_open)
    }

    /// About the memory that it takes.
    pub fn bytes(&self) -> usize {
        self.rows.bytes() + self.names.iter().map(|name| COLUMN_BYTES + name.len()).sum::<usize>()
    }

    /// Refuses rows that are unsound, or past a limit.
    pub fn check(&self) -> Result<()> {
        if self.names.is_empty() || self.names.len() != self.rows.columns.len() {
            return Err(Error::job_failed("emitted rows need one or more columns, and a name for each"));
        }
        check_names(self.names.iter().map(String::as_str))?;
        if self.rows.bytes() > WRITE_BYTES_MAX {
            return Err(Error::job_failed(format!(
                "it emitted more than the limit of {} MiB at once; emit smaller rows",
                WRITE_BYTES_MAX >> 20
            )));
        }
        self.rows.check().map_err(|error| Error::job_failed(format!("the emitted rows are unsound: {error}")))
    }

    /// Gives the rows exactly these columns, unless their names differ or a value does not fit.
    pub fn fit(&mut self, columns: &[(String, Type)]) -> Result<()> {
        let names = || columns.iter().map(|(name, _)| name.as_str());
        if !names().eq(&self.names) {
            let (wanted, found) = (names().collect::<Vec<_>>().join(", "), self.names.join(", "));
            return Err(Error::job_failed(format!("its rows have the columns ({wanted}), but it emitted ({found})")));
        }
        let fix = "give the field one type, and a decimal its `#[decimal(precision, scale)]`";
        self.convert(columns.iter().map(|&(_, ty)| ty), fix)
    }

    /// Gives the rows the types of the cache's columns that have their names, and returns where those are.
    pub fn fit_cache(&mut self, cache: &CacheDef) -> Result<Vec<u16>> {
        let named = |error: Error| error.context(format_args!("cannot put the emitted rows into `{}`", cache.name));
        let positions = self.names.iter().map(|name| cache.schema.position(name));
        let positions = positions.collect::<Result<Vec<_>>>().map_err(named)?;
        let types = positions.iter().map(|&at| cache.schema.column(at).ty);
        self.convert(types, "emit a value that the cache's column can hold").map_err(named)?;
        Ok(positions)
    }

    fn convert(&mut self, types: impl Iterator<Item = Type>, fix: &str) -> Result<()> {
        for ((name, column), ty) in self.names.iter().zip(&mut self.rows.columns).zip(types) {
            if column.ty() != ty {
                let misfit = |error| Error::job_failed(format!("the emitted column `{name}`: {error}; {fix}"));
                *column = column.converted(ty).map_err(misfit)?;
            }
        }
        Ok(())
    }
}

/// Text with only nulls is how a guest gives a column whose type it does not know.
fn is_open(column: &Column) -> bool {
    column.ty() == Type::Text && (0..column.len()).all(|row| column.is_null(row))
}

fn check_names<'a>(names: impl Iterator<Item = &'a str>) -> Result<()> {
    let mut seen = BTreeSet::new();
    for name in names {
        let fault = if !(1..=NAME_BYTES_MAX).contains(&name.len()) {
            format!("an emitted column's name has 1 to {NAME_BYTES_MAX} bytes, not {}", name.len())
        } else if !seen.insert(name.to_ascii_lowercase()) {
            format!("the emitted rows have two columns `{name}`; rename one")
        } else if seen.len() > COLUMNS_MAX {
            format!("emitted rows have at most {COLUMNS_MAX} columns")
        } else {
            continue;
        };
        return Err(Error::job_failed(fault));
    }
    Ok(())
}
