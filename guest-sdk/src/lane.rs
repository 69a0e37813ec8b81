//! A batch's columns, arranged to be read row by row.

use std::rc::Rc;

use wasmgrid_record::{Column, FieldDef, FieldType, Source, Type, ValueError, Values};

use crate::{Decimal, Field, ValueRef};

/// A column that is being read into records.
///
/// The cells of an int, decimal or text column are moved out of it, if they fit 64 bits and their field can hold the
/// nulls among them. One bounds check then stands in for the checks of type, layout and null that each cell would need.
pub struct Lane {
    numbers: Vec<i64>,
    scale: u8,
    /// Offsets and data.
    texts: Option<(Vec<u32>, Rc<String>)>,
    /// Those of the moved cells.
    nulls: Vec<u8>,
    /// Empty if its cells were moved.
    column: Column,
}

/// One row, with a lane per field.
pub(crate) struct LanesRow<'a> {
    pub lanes: &'a [Lane],
    pub row: usize,
}

impl Lane {
    /// A lane per column. `fields` are those that the columns were checked against, if any.
    pub(crate) fn all(columns: Vec<Column>, fields: &[FieldDef<'_>]) -> Vec<Self> {
        columns.into_iter().enumerate().map(|(at, column)| Self::new(column, fields.get(at))).collect()
    }

    fn new(column: Column, field: Option<&FieldDef<'_>>) -> Self {
        let ty = column.ty();
        let scale = if let Type::Decimal { scale, .. } = ty { scale } else { 0 };
        let empty = |column| Self { numbers: Vec::new(), scale, texts: None, nulls: Vec::new(), column };
        if !field.is_some_and(|field| field.ty != FieldType::Any && (field.nullable || !column.has_nulls())) {
            return empty(column);
        }
        let moved = |nulls| Self { nulls, ..empty(Column::new(Type::Int)) };
        match column.into_parts() {
            (Values::I64(numbers), nulls) if ty != Type::Timestamp => Self { numbers, ..moved(nulls) },
            (Values::I128(wide), nulls)
                if ty != Type::Uuid && wide.iter().all(|&number| i64::try_from(number).is_ok()) =>
            {
                Self { numbers: wide.iter().map(|&number| number as i64).collect(), ..moved(nulls) }
            }
            (Values::Text { offsets, data }, nulls) => Self { texts: Some((offsets, Rc::new(data))), ..moved(nulls) },
            (values, nulls) => empty(Column::from_parts(ty, values, nulls)),
        }
    }

    pub(crate) fn len(&self) -> usize {
        self.numbers.len() + self.texts.as_ref().map_or(0, |(offsets, _)| offsets.len() - 1) + self.column.len()
    }

    /// A cell of a lane that was made without a field.
    pub(crate) fn get(&self, row: usize) -> ValueRef<'_> {
        self.column.get(row)
    }

    #[inline(always)]
    fn read<F: Field>(&self, row: usize) -> Option<F> {
        if F::NULLABLE && self.nulls.get(row / 8).is_some_and(|byte| byte >> (row % 8) & 1 == 1) {
            return F::from_value(ValueRef::Null);
        }
        match F::TYPE {
            FieldType::Exactly(Type::Int) => match self.numbers.get(row) {
                Some(&number) => F::from_value(ValueRef::Int(number)),
                None => self.read_unmoved(row),
            },
            FieldType::AnyDecimal | FieldType::Exactly(Type::Decimal { .. }) => match self.numbers.get(row) {
                Some(&number) => F::from_value(ValueRef::Decimal(Decimal::from_digits(number, self.scale))),
                None => self.read_unmoved(row),
            },
            FieldType::Exactly(Type::Text) => match &self.texts {
                Some((offsets, data)) => {
                    F::from_shared_text(data, offsets[row] as usize..offsets[row.wrapping_add(1)] as usize)
                }
                None => self.read_unmoved(row),
            },
            _ => F::from_cell(&self.column, row),
        }
    }

    /// In line though it is rare, since a loop that holds a call keeps its variables in memory.
    #[inline(always)]
    fn read_unmoved<F: Field>(&self, row: usize) -> Option<F> {
        std::hint::cold_path();
        F::from_cell(&self.column, row)
    }

    #[cold]
    #[inline(never)]
    fn misread<F>(&self, name: &str, row: usize) -> ValueError {
        let value = match (self.numbers.get(row), &self.texts) {
            (Some(&number), _) => ValueRef::Decimal(Decimal::from_digits(number, self.scale)),
            (_, Some((offsets, data))) => ValueRef::Text(&data[offsets[row] as usize..offsets[row + 1] as usize]),
            _ => self.column.get(row),
        };
        ValueError::misread::<F>(name, value)
    }
}

impl Source for LanesRow<'_> {
    #[inline(always)]
    fn field<F: Field>(&mut self, at: usize, name: &str) -> Result<F, ValueError> {
        let (lane, row) = (&self.lanes[at], self.row);
        lane.read(row).ok_or_else(|| lane.misread::<F>(name, row))
    }
}
