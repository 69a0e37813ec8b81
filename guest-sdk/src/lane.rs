//! A batch's columns, arranged to be read row by row.

use wasmgrid_record::{Column, FieldDef, FieldType, Source, Type, ValueError, Values};

use crate::{AsValue, Decimal, Field, ValueRef};

/// A column that is being read into records.
///
/// The cells of an int or narrow decimal column with no nulls are moved to `numbers`. For them, one bounds check then
/// stands in for the checks of type, layout and null that each cell would need.
pub struct Lane {
    numbers: Vec<i64>,
    scale: u8,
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
        let typed = |at: usize| fields.get(at).is_some_and(|field| field.ty != FieldType::Any);
        columns.into_iter().enumerate().map(|(at, column)| Self::new(column, typed(at))).collect()
    }

    fn new(column: Column, typed: bool) -> Self {
        let ty = column.ty();
        let scale = if let Type::Decimal { scale, .. } = ty { scale } else { 0 };
        let movable = typed && ty != Type::Timestamp && !column.has_nulls();
        let (numbers, column) = match column.into_parts() {
            (Values::I64(numbers), _) if movable => (numbers, Column::new(ty)),
            (values, nulls) => (Vec::new(), Column::from_parts(ty, values, nulls)),
        };
        Self { numbers, scale, column }
    }

    pub(crate) fn len(&self) -> usize {
        self.numbers.len() + self.column.len()
    }

    /// A cell of a lane that was made without a field.
    pub(crate) fn get(&self, row: usize) -> ValueRef<'_> {
        self.column.get(row)
    }

    #[cold]
    #[inline(never)]
    fn misread<F>(&self, name: &str, row: usize) -> ValueError {
        match self.numbers.get(row) {
            Some(&number) => ValueError::misread::<F>(name, Decimal::new(number.into(), self.scale).as_value()),
            None => ValueError::misread::<F>(name, self.column.get(row)),
        }
    }
}

impl Source for LanesRow<'_> {
    #[inline(always)]
    fn field<F: Field>(&mut self, at: usize, name: &str) -> Result<F, ValueError> {
        let (lane, row) = (&self.lanes[at], self.row);
        let field = match (F::TYPE, lane.numbers.get(row)) {
            (FieldType::Exactly(Type::Int), Some(&number)) => F::from_value(ValueRef::Int(number)),
            (FieldType::AnyDecimal | FieldType::Exactly(Type::Decimal { .. }), Some(&number)) => {
                F::from_value(ValueRef::Decimal(Decimal::new(number.into(), lane.scale)))
            }
            _ => F::from_cell(&lane.column, row),
        };
        field.ok_or_else(|| lane.misread::<F>(name, row))
    }
}
