//! Rows whose columns are known by name, and what they have in common with records.

use std::fmt;
use std::rc::Rc;

use wasmgrid_record::{FieldDef, ValueError, cells};

use crate::lane::{Lane, LanesRow};
use crate::{AsValue, Error, ErrorKind, Field, Record, Result, Value, ValueRef};

/// A row whose columns are known by name. As JSON it is an object, with its columns in order.
#[derive(Clone)]
pub struct Row {
    names: Names,
    values: Vec<Value>,
}

/// What a row can be read as: a [`Record`], or a [`Row`].
#[diagnostic::on_unimplemented(message = "`{Self}` is not a record", note = "put `#[derive(Record)]` on the struct")]
pub trait Shape: Sized {
    /// None, if it takes whichever columns there are.
    #[doc(hidden)]
    const FIELDS: &'static [FieldDef<'static>];

    #[doc(hidden)]
    fn from_columns(names: &Names, columns: &[Lane], row: usize) -> Result<Self, ValueError>;

    #[doc(hidden)]
    fn from_cells(names: &Names, cells: cells::Reader<'_>) -> Result<Self, ValueError>;

    #[doc(hidden)]
    fn pack(&self, names: &Names, cells: &mut Vec<u8>) -> Result<()>;

    #[doc(hidden)]
    fn names(&self) -> Names;

    #[doc(hidden)]
    fn cell(&self, at: usize) -> ValueRef<'_>;
}

/// The names of the columns that were opened.
#[derive(Clone)]
pub enum Names {
    Fields(&'static [FieldDef<'static>]),
    Listed(Rc<[String]>),
}

impl Row {
    pub(crate) fn blank(names: &Names) -> Self {
        Self { names: names.clone(), values: names.iter().map(|_| Value::Null).collect() }
    }

    /// A column's value as `T`. It fails if there is no such column, or if the value does not fit.
    pub fn get<T: Field>(&self, column: &str) -> Result<T> {
        let value = self.values[self.names.position(column)?].as_ref();
        T::from_value(value).ok_or_else(|| Error::refused(ValueError::misread::<T>(column, value)))
    }

    /// Changes a column's value. Whether it fits the column is checked when the row is written.
    pub fn set(&mut self, column: &str, value: impl AsValue) -> Result<&mut Self> {
        self.values[self.names.position(column)?] = value.as_value().to_value();
        Ok(self)
    }

    /// Each column's name and value, in order.
    pub fn iter(&self) -> impl Iterator<Item = (&str, &Value)> {
        self.names.iter().zip(&self.values)
    }
}

impl serde::Serialize for Row {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_map(self.iter())
    }
}

impl fmt::Debug for Row {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_map().entries(self.iter()).finish()
    }
}

impl Shape for Row {
    const FIELDS: &'static [FieldDef<'static>] = &[];

    fn from_columns(names: &Names, columns: &[Lane], row: usize) -> Result<Self, ValueError> {
        Ok(Self { names: names.clone(), values: columns.iter().map(|column| column.get(row).to_value()).collect() })
    }

    fn from_cells(names: &Names, cells: cells::Reader<'_>) -> Result<Self, ValueError> {
        Ok(Self { names: names.clone(), values: cells.map(|cell| cell.map(Value::from)).collect::<Result<_, _>>()? })
    }

    /// The row may have come from elsewhere, so its values are matched by name.
    fn pack(&self, names: &Names, cells: &mut Vec<u8>) -> Result<()> {
        if names.iter().eq(self.names.iter()) {
            self.values.iter().for_each(|value| cells::push(cells, value.as_ref()));
            return Ok(());
        }
        self.names.iter().try_for_each(|name| names.position(name).map(drop))?;
        for name in names.iter() {
            cells::push(cells, self.values[self.names.position(name)?].as_ref());
        }
        Ok(())
    }

    fn names(&self) -> Names {
        self.names.clone()
    }

    fn cell(&self, at: usize) -> ValueRef<'_> {
        self.values[at].as_ref()
    }
}

#[diagnostic::do_not_recommend]
impl<T: Record> Shape for T {
    const FIELDS: &'static [FieldDef<'static>] = <T as Record>::FIELDS;

    #[inline(always)]
    fn from_columns(_: &Names, columns: &[Lane], row: usize) -> Result<Self, ValueError> {
        T::build(&mut LanesRow { lanes: &columns[..<T as Record>::FIELDS.len()], row })
    }

    #[inline]
    fn from_cells(_: &Names, mut cells: cells::Reader<'_>) -> Result<Self, ValueError> {
        T::build(&mut cells)
    }

    #[inline]
    fn pack(&self, _: &Names, cells: &mut Vec<u8>) -> Result<()> {
        (0..<T as Record>::FIELDS.len()).for_each(|field| cells::push(cells, self.value(field)));
        Ok(())
    }

    #[inline]
    fn names(&self) -> Names {
        Names::Fields(<T as Record>::FIELDS)
    }

    #[inline]
    fn cell(&self, at: usize) -> ValueRef<'_> {
        self.value(at)
    }
}

impl Names {
    pub(crate) fn iter(&self) -> impl Iterator<Item = &str> {
        let (fields, listed): (&[FieldDef], &[String]) = match self {
            Self::Fields(fields) => (fields, &[]),
            Self::Listed(listed) => (&[], listed),
        };
        fields.iter().map(|field| field.name).chain(listed.iter().map(String::as_str))
    }

    /// Whether they are the very same list.
    #[inline]
    pub(crate) fn is_shared_with(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Fields(own), Self::Fields(other)) => std::ptr::eq(*own, *other),
            (Self::Listed(own), Self::Listed(other)) => Rc::ptr_eq(own, other),
            _ => false,
        }
    }

    pub(crate) fn position(&self, name: &str) -> Result<usize> {
        self.iter().position(|known| known.eq_ignore_ascii_case(name)).ok_or_else(|| {
            let known = self.iter().collect::<Vec<_>>().join("`, `");
            Error::new(ErrorKind::NotFound, format!("no column `{name}` among `{known}`"))
        })
    }
}
