//! Rust structs as rows.

use std::fmt;

use crate::{Batch, Column, Field, Type, ValueError, ValueRef, cells};

/// A struct whose fields are some of a cache's columns. Derive it.
#[diagnostic::on_unimplemented(message = "`{Self}` is not a record", note = "put `#[derive(Record)]` on the struct")]
pub trait Record: Sized {
    /// Its fields, in order.
    const FIELDS: &'static [FieldDef<'static>];

    /// Makes one by asking `source` for each field, in order.
    fn build(source: &mut impl Source) -> Result<Self, ValueError>;

    /// The value of the field at a position in [`FIELDS`](Self::FIELDS).
    fn value(&self, field: usize) -> ValueRef<'_>;

    /// Reads a row from a column per field. It fails, naming the column, if a value does not fit its field.
    #[inline]
    fn read(columns: &[Column], row: usize) -> Result<Self, ValueError> {
        Self::build(&mut ColumnsRow { columns: &columns[..Self::FIELDS.len()], row })
    }

    /// Adds itself to a batch whose first columns are its fields.
    /// If a value does not fit it names the column, and leaves those columns as they were.
    fn append(&self, batch: &mut Batch) -> Result<(), ValueError> {
        let rows = batch.len();
        for (at, field) in Self::FIELDS.iter().enumerate() {
            if let Err(error) = batch.columns[at].push(self.value(at)) {
                batch.columns[..at].iter_mut().for_each(|column| column.truncate(rows));
                return Err(ValueError::new(format!("column `{}`: {error}", field.name)));
            }
        }
        Ok(())
    }
}

/// One row, from which a [`Record`] takes its fields.
pub trait Source {
    /// The value of the field at this position, which stands for the column `name`.
    fn field<F: Field>(&mut self, at: usize, name: &str) -> Result<F, ValueError>;
}

/// What a field assumes of its column.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct FieldDef<'a> {
    /// The column's name.
    pub name: &'a str,
    /// The column's type.
    pub ty: FieldType,
    /// Whether the field can hold a null. It decides only how a new cache is made.
    pub nullable: bool,
    /// Whether it is in the key. The fields that say so, if any, are the whole key in order.
    pub key: bool,
    /// Whether it is the affinity column.
    pub affinity: bool,
    /// Whether a new cache gets an index on it.
    pub index: bool,
}

/// The types of column that a field can stand for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FieldType {
    /// Every type.
    Any,
    /// A decimal of any precision and scale.
    AnyDecimal,
    /// This type alone.
    Exactly(Type),
}

impl<'a> FieldDef<'a> {
    /// A field that assumes only that the column exists.
    pub const fn named(name: &'a str) -> Self {
        Self { name, ty: FieldType::Any, nullable: true, key: false, affinity: false, index: false }
    }

    /// Reads the WIT's `field`.
    pub fn from_codes(name: &'a str, ty: (u8, u8, u8), marks: u32) -> Result<Self, ValueError> {
        let ty = match ty {
            (0, 0, 0) => FieldType::Any,
            (4, 0, 0) => FieldType::AnyDecimal,
            codes => FieldType::Exactly(Type::from_codes(codes)?),
        };
        if marks > 3 {
            return Err(ValueError::new(format!("{marks} is not a field's marks")));
        }
        Ok(Self { ty, key: marks & 1 != 0, affinity: marks & 2 != 0, ..Self::named(name) })
    }

    /// The type and marks of the WIT's `field`.
    #[inline]
    pub fn codes(&self) -> ((u8, u8, u8), u32) {
        let ty = match self.ty {
            FieldType::Any => (0, 0, 0),
            FieldType::AnyDecimal => (4, 0, 0),
            FieldType::Exactly(ty) => ty.codes(),
        };
        (ty, u32::from(self.key) | u32::from(self.affinity) << 1)
    }

    /// Refuses a column of a type that the field cannot stand for.
    pub fn check_type(&self, column: Type) -> Result<(), ValueError> {
        let fix = match (self.ty, column) {
            (FieldType::Any, _) | (FieldType::AnyDecimal, Type::Decimal { .. }) => return Ok(()),
            (FieldType::Exactly(own), _) if own == column => return Ok(()),
            (FieldType::Exactly(Type::Decimal { .. }), Type::Decimal { .. }) => "correct or remove its `#[decimal]`",
            (_, Type::Bool) => "make it a `bool`",
            (_, Type::Int) => "make it an `i64`",
            (_, Type::Float) => "make it an `f64`",
            (_, Type::Decimal { .. }) => "make it a `Decimal`",
            (_, Type::Text) => "make it a `String`",
            (_, Type::Bytes) => "make it a `Vec<u8>`",
            (_, Type::Date) => "make it a `Date`",
            (_, Type::Timestamp) => "make it a `Timestamp`",
            (_, Type::Uuid) => "make it a `Uuid`",
        };
        Err(ValueError::new(format!("field `{}` is {}, but its column is {column}; {fix}", self.name, self.ty)))
    }
}

impl FieldType {
    /// The type that a new cache gives the column: `decimal(38,9)` for a decimal that does not say, and none for `Any`.
    pub const fn for_new_column(self) -> Option<Type> {
        match self {
            Self::Any => None,
            Self::AnyDecimal => Some(Type::Decimal { precision: 38, scale: 9 }),
            Self::Exactly(ty) => Some(ty),
        }
    }
}

impl fmt::Display for FieldType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Any => f.write_str("of any type"),
            Self::AnyDecimal => f.write_str("decimal"),
            Self::Exactly(ty) => ty.fmt(f),
        }
    }
}

impl ValueError {
    /// The error for a `value` of the column `name` that an `F` cannot hold.
    #[cold]
    pub fn misread<F>(name: &str, value: ValueRef<'_>) -> Self {
        misread(name, value, std::any::type_name::<F>())
    }
}

fn misread(name: &str, value: ValueRef<'_>, rust_type: &str) -> ValueError {
    ValueError::new(match value {
        ValueRef::Null => format!("column `{name}` holds a null; read it as an `Option`"),
        _ => format!("column `{name}` holds {}, which does not fit `{rust_type}`", value.quoted()),
    })
}

struct ColumnsRow<'a> {
    columns: &'a [Column],
    row: usize,
}

impl Source for ColumnsRow<'_> {
    #[inline(always)]
    fn field<F: Field>(&mut self, at: usize, name: &str) -> Result<F, ValueError> {
        #[cold]
        #[inline(never)]
        fn explain(name: &str, column: &Column, row: usize, rust_type: &str) -> ValueError {
            misread(name, column.get(row), rust_type)
        }
        let column = &self.columns[at];
        F::from_cell(column, self.row).ok_or_else(|| explain(name, column, self.row, std::any::type_name::<F>()))
    }
}

impl Source for cells::Reader<'_> {
    #[inline]
    fn field<F: Field>(&mut self, _: usize, name: &str) -> Result<F, ValueError> {
        let value = self.next().unwrap_or_else(|| Err(ValueError::new("the row has too few values")))?;
        F::from_value(value).ok_or_else(|| ValueError::misread::<F>(name, value))
    }
}
