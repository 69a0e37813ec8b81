//! Makes batches of a table's rows from what a client sends to `COPY`.

use std::sync::Arc;

use wasmgrid_expr::{PgType, Zone, assign};
use wasmgrid_model::{CacheDef, ColumnDef, Error, Result};
use wasmgrid_record::{Batch, Column, Decimal, Type, ValueRef};

use super::records::{Records, bad, field};
use super::{Format, Layout, chosen};
use crate::value::{self, utf8};

pub struct Reader {
    layout: Layout,
    table: Arc<CacheDef>,
    targets: Vec<Target>,
    records: Records,
    /// Counts the header too.
    count: u64,
    plain: Vec<u8>,
    pub rows: Batch,
}

/// A column that is copied into.
struct Target {
    column: ColumnDef,
    ty: PgType,
    zone: Zone,
    is_never_null: bool,
    is_null_in_quotes: bool,
}

impl Reader {
    pub fn new(layout: Layout, table: Arc<CacheDef>, positions: &[u16], zone: Zone) -> Result<Self> {
        let columns: Vec<&ColumnDef> = positions.iter().map(|&at| table.schema.column(at)).collect();
        let names: Vec<&str> = columns.iter().map(|column| &*column.name).collect();
        let options = chosen(&layout.never_null, &names)?.into_iter().zip(chosen(&layout.null_in_quotes, &names)?);
        let target = |(&column, (is_never_null, is_null_in_quotes)): (&&ColumnDef, _)| Target {
            column: column.clone(),
            ty: PgType::of_column(column),
            zone,
            is_never_null,
            is_null_in_quotes,
        };
        let (targets, rows) =
            (columns.iter().zip(options).map(target).collect(), Batch::new(columns.iter().map(|it| it.ty)));
        Ok(Self { layout, table, targets, records: Records::default(), count: 0, plain: Vec::new(), rows })
    }

    /// Adds the rows that are whole with these bytes. With `is_all`, no more will come.
    pub fn read(&mut self, bytes: &[u8], is_all: bool) -> Result<()> {
        let mut column = None;
        self.read_records(bytes, is_all, &mut column).map_err(|error| {
            let column = column.map(|at: usize| format!(", column `{}`", self.targets[at].column.name));
            error.context(format_args!(
                "COPY `{}`, row {}{}",
                self.table.name,
                self.count + 1,
                column.unwrap_or_default()
            ))
        })
    }

    /// The memory that it holds.
    pub fn bytes(&self) -> usize {
        self.rows.columns.iter().map(Column::heap_bytes).sum::<usize>() + self.records.bytes() + self.plain.capacity()
    }

    /// On an error, `column` is where it was.
    fn read_records(&mut self, bytes: &[u8], is_all: bool, column: &mut Option<usize>) -> Result<()> {
        let (layout, is_binary) = (&self.layout, self.layout.format == Format::Binary);
        self.records.add(bytes, layout)?;
        while let Some(record) = self.records.next(layout, is_all)? {
            let (mut rest, is_header) = (Some(record), layout.has_header && self.count == 0);
            if !is_header || layout.matches_header {
                for (at, (target, cells)) in self.targets.iter().zip(&mut self.rows.columns).enumerate() {
                    *column = Some(at);
                    let field = field(&mut rest, layout, &mut self.plain)?;
                    let may_be_null = if field.is_quoted { target.is_null_in_quotes } else { !target.is_never_null };
                    match field.bytes.filter(|_| !(field.is_like_null && may_be_null)) {
                        Some(name) if is_header && name.eq_ignore_ascii_case(target.column.name.as_bytes()) => {}
                        _ if is_header => return Err(bad("the header has another name for it")),
                        Some(bytes) => target.push(cells, bytes, is_binary)?,
                        None => cells.push_null(),
                    }
                }
                *column = None;
                if rest.is_some() {
                    return Err(bad("the row has more fields than the COPY has columns"));
                }
            }
            self.count += 1;
        }
        Ok(())
    }
}

impl Target {
    #[inline]
    fn push(&self, cells: &mut Column, bytes: &[u8], is_binary: bool) -> Result<()> {
        if self.plainly(bytes, is_binary).is_some_and(|value| cells.push(value).is_ok()) {
            return Ok(());
        }
        let value = value::read(Some(bytes), is_binary, self.ty, self.zone)?;
        let exact = value.to_value(self.column.ty).filter(|_| self.column.ty != Type::Text);
        let value = match exact {
            Some(value) => value,
            None => assign(value, &self.column)?.to_value(self.column.ty).ok_or_else(|| self.out_of_range())?,
        };
        Ok(cells.push(value.as_ref())?)
    }

    /// The commonest values, which need no rounding and no allocation. The table checks their ranges and lengths.
    #[inline]
    fn plainly<'a>(&self, bytes: &'a [u8], is_binary: bool) -> Option<ValueRef<'a>> {
        match self.column.ty {
            // The modifier of a `varchar` is four more than its length.
            Type::Text if bytes.len() + 4 <= self.ty.modifier as usize => utf8(bytes).ok().map(ValueRef::Text),
            Type::Bytes if is_binary => Some(ValueRef::Bytes(bytes)),
            Type::Int if !is_binary => plain_number(bytes).filter(|it| it.1 == 0).map(|it| ValueRef::Int(it.0)),
            Type::Decimal { .. } if !is_binary => {
                plain_number(bytes).map(|(digits, scale)| ValueRef::Decimal(Decimal::new(digits.into(), scale)))
            }
            _ => None,
        }
    }

    #[cold]
    fn out_of_range(&self) -> Error {
        use wasmgrid_model::SqlState;
        let is_time = matches!(self.column.ty, Type::Date | Type::Timestamp);
        let state = if is_time { SqlState::DATETIME_FIELD_OVERFLOW } else { SqlState::NUMERIC_VALUE_OUT_OF_RANGE };
        crate::refused(state, format!("the value is out of range for {}", self.ty))
    }
}

/// The digits and places of a short number with nothing but a minus and a point in it.
#[inline]
fn plain_number(text: &[u8]) -> Option<(i64, u8)> {
    const BYTES_MAX: usize = 18;
    let (sign, text) = text.strip_prefix(b"-").map_or((1, text), |rest| (-1, rest));
    let (mut digits, mut scale) = (0, 0);
    if !(1..=BYTES_MAX).contains(&text.len()) {
        return None;
    }
    for (at, &byte) in text.iter().enumerate() {
        match byte {
            b'0'..=b'9' => digits = digits * 10 + i64::from(byte - b'0'),
            b'.' if scale == 0 && at + 1 < text.len() => scale = (text.len() - at - 1) as u8,
            _ => return None,
        }
    }
    Some((sign * digits, scale))
}
