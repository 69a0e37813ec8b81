//! The rows that a job emits, gathered into columns.

use wasmgrid_record::{Column, FieldDef, FieldType, Type, ValueError};

#[cfg(target_family = "wasm")]
use crate::host::Host;
use crate::row::Names;
use crate::{Context, Error, Result, Shape, ValueRef};

/// Rows go to the host once they take about this much.
const BATCH_BYTES: usize = 256 << 10;
/// What a cell counts for, beside its text.
const CELL_BYTES: usize = 8;

/// The rows that the host has yet to get.
pub(crate) struct Emitter {
    names: Names,
    /// One whose field has no type is text until it gets a value.
    columns: Vec<Column>,
    bytes: usize,
    /// [`Emitter::send`]. Through a pointer, so that only a module which emits imports the host's function.
    send: fn(&mut Self, &Context),
}

impl Context {
    /// Adds a [`Record`](crate::Record) or a [`Row`](crate::Row) to the rows that the caller gets, of which there may be
    /// any number. All of a job's rows have the same columns.
    ///
    /// The job waits while the caller is behind, and fails if the caller did not ask for rows. Those of a job that
    /// writes leave only once it has committed.
    pub fn emit<T: Shape>(&self, row: &T) -> Result<()> {
        let (names, mut emitter) = (row.names(), self.emitter.borrow_mut());
        let emitter = emitter.get_or_insert_with(|| Emitter::new(names.clone(), T::FIELDS));
        if !emitter.names.is_shared_with(&names) {
            emitter.check_names(&names)?;
        }
        emitter.push(row)?;
        if emitter.bytes >= BATCH_BYTES {
            emitter.send(self);
        }
        Ok(())
    }

    /// Sends the rows that are left when the job has succeeded.
    pub(crate) fn end_rows(&self) {
        if let Some(mut emitter) = self.emitter.take().filter(|emitter| emitter.bytes > 0) {
            (emitter.send)(&mut emitter, self);
        }
    }
}

impl Emitter {
    #[cold]
    fn new(names: Names, fields: &[FieldDef<'_>]) -> Box<Self> {
        let ty = |at: usize| fields.get(at).and_then(|field| field.ty.for_new_column()).unwrap_or(Type::Text);
        let columns = (0..names.iter().count()).map(|at| Column::new(ty(at))).collect();
        Box::new(Self { names, columns, bytes: 0, send: Self::send })
    }

    fn check_names(&mut self, names: &Names) -> Result<()> {
        if !self.names.iter().eq(names.iter()) {
            let list = |names: &Names| names.iter().collect::<Vec<_>>().join(", ");
            let (first, now) = (list(&self.names), list(names));
            return Err(Error::refused(format!(
                "the job has emitted rows of ({first}), so it cannot emit one of ({now})"
            )));
        }
        self.names = names.clone();
        Ok(())
    }

    #[inline]
    fn push<T: Shape>(&mut self, row: &T) -> Result<()> {
        let (count, mut bytes) = (if T::FIELDS.is_empty() { self.columns.len() } else { T::FIELDS.len() }, 0);
        for at in 0..count {
            let value = row.cell(at);
            if let Err(error) = self.columns[at].push(value) {
                self.push_misfit(at, T::FIELDS.get(at), value, error)?;
            }
            bytes += match value {
                ValueRef::Text(text) => CELL_BYTES + text.len(),
                ValueRef::Bytes(bytes) => CELL_BYTES + bytes.len(),
                _ => CELL_BYTES,
            };
        }
        self.bytes += bytes;
        Ok(())
    }

    /// Gives a column the value's own type, if its field and its cells allow that. Otherwise it takes the row back.
    #[cold]
    fn push_misfit(
        &mut self,
        at: usize,
        field: Option<&FieldDef<'_>>,
        value: ValueRef<'_>,
        error: ValueError,
    ) -> Result<()> {
        let is_open = !field.is_some_and(|field| matches!(field.ty, FieldType::Exactly(_)));
        if is_open
            && let Some(mut column) = type_of(value).and_then(|ty| self.columns[at].converted(ty).ok())
            && column.push(value).is_ok()
        {
            self.columns[at] = column;
            return Ok(());
        }
        let rows = self.columns[at].len();
        self.columns.iter_mut().for_each(|column| column.truncate(rows));
        Err(Error::refused(format!("the emitted column `{}`: {error}", self.names.iter().nth(at).unwrap_or_default())))
    }

    fn send(&mut self, cx: &Context) {
        let next = self.columns.iter().map(|column| Column::with_capacity(column.ty(), column.len())).collect();
        cx.host.emit(self.names.iter().map(String::from).collect(), std::mem::replace(&mut self.columns, next));
        self.bytes = 0;
    }
}

/// The type of a column that nothing but this value tells of. Other values must fit a decimal too, so it gets room.
fn type_of(value: ValueRef<'_>) -> Option<Type> {
    Some(match value {
        ValueRef::Null => return None,
        ValueRef::Bool(_) => Type::Bool,
        ValueRef::Int(_) => Type::Int,
        ValueRef::Float(_) => Type::Float,
        ValueRef::Decimal(number) => {
            let Type::Decimal { precision, scale } = FieldType::AnyDecimal.for_new_column()? else { return None };
            Type::Decimal { precision, scale: number.scale().clamp(scale, precision) }
        }
        ValueRef::Text(_) => Type::Text,
        ValueRef::Bytes(_) => Type::Bytes,
        ValueRef::Date(_) => Type::Date,
        ValueRef::Timestamp(_) => Type::Timestamp,
        ValueRef::Uuid(_) => Type::Uuid,
    })
}
