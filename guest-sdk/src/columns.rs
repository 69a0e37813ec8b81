//! A batch of rows as whole columns.

use wasmgrid_record::{Column, Type, Values};

use crate::row::Names;
use crate::{Error, Result};

/// A batch of rows as columns of equal length.
///
/// The typed views fail if the column is of another type or holds a null, which would pass for a zero.
/// [`column`](Self::column) serves every column.
pub struct Columns {
    names: Names,
    columns: Vec<Column>,
}

impl Columns {
    pub(crate) fn new(names: Names, columns: Vec<Column>) -> Self {
        Self { names, columns }
    }

    /// How many rows it has: one or more.
    pub fn rows(&self) -> usize {
        self.columns[0].len()
    }

    /// A column of any type, with its nulls.
    pub fn column(&self, name: &str) -> Result<&Column> {
        Ok(&self.columns[self.names.position(name)?])
    }

    /// An `int` column.
    pub fn ints(&self, name: &str) -> Result<&[i64]> {
        match self.without_nulls(name)? {
            (Values::I64(cells), Type::Int) => Ok(cells),
            (_, ty) => Err(other_type(name, ty, "int")),
        }
    }

    /// A `float` column.
    pub fn floats(&self, name: &str) -> Result<&[f64]> {
        match self.without_nulls(name)? {
            (Values::F64(cells), _) => Ok(cells),
            (_, ty) => Err(other_type(name, ty, "float")),
        }
    }

    /// A `bool` column.
    pub fn bools(&self, name: &str) -> Result<&[bool]> {
        match self.without_nulls(name)? {
            (Values::Bool(cells), _) => Ok(cells),
            (_, ty) => Err(other_type(name, ty, "bool")),
        }
    }

    /// A `decimal` column of up to 18 digits: each value's digits without the point, and the scale of them all.
    pub fn decimals(&self, name: &str) -> Result<(&[i64], u8)> {
        match self.without_nulls(name)? {
            (Values::I64(cells), Type::Decimal { scale, .. }) => Ok((cells, scale)),
            (_, ty) => Err(other_type(name, ty, "a decimal of up to 18 digits")),
        }
    }

    /// A `text` column, borrowed rather than copied.
    pub fn texts<'a>(&'a self, name: &str) -> Result<impl ExactSizeIterator<Item = &'a str> + use<'a>> {
        match self.without_nulls(name)? {
            (Values::Text { offsets, data }, _) => {
                Ok(offsets.windows(2).map(|span| &data[span[0] as usize..span[1] as usize]))
            }
            (_, ty) => Err(other_type(name, ty, "text")),
        }
    }

    fn without_nulls(&self, name: &str) -> Result<(&Values, Type)> {
        let column = self.column(name)?;
        if column.has_nulls() {
            return Err(Error::refused(format!("column `{name}` holds a null; read it with `column`")));
        }
        Ok((column.values(), column.ty()))
    }
}

fn other_type(name: &str, ty: Type, wanted: &str) -> Error {
    Error::refused(format!("column `{name}` is {ty}, not {wanted}; read it with `column`"))
}
