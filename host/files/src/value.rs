//! The one parser of values: for a file's columns, and for a single value that was typed.

use std::fmt::Write;

use wasmgrid_model::{ColumnDef, Error, Schema};
use wasmgrid_record::{Batch, Column, Date, Decimal, Type, Uuid, Value, ValueRef};

use crate::Options;
use crate::chunk::{Field, Kind, Lines};
use crate::faults::Faults;
use crate::read::json::{Members, Str, cell_text};
use crate::spelling::moment::{Moment, iso_date};
use crate::spelling::number::{self, Number};
use crate::spelling::{Evidence, Misread, Side, boolean, may_mean_null};

/// Reads a value as a load reads a column that has only this cell. So one that reads two ways, as `03/04/2024` and
/// `1,234` do, is refused, and blank text is null unless the type is `text`.
pub fn parse_value(ty: Type, text: &str) -> Result<Value, Error> {
    let mut reader = ColumnReader { column: ColumnDef::new("", ty), evidence: Evidence::default(), is_csv: false };
    let mut out = Column::new(ty);
    reader.push_text(&mut out, text, || 0).map_err(Error::refused)?;
    let advice = match reader.evidence.doubt {
        Some(_) if !reader.is_numeric() => "could have the day or the month first; write it as in 2024-03-25",
        Some(_) if text.contains(',') => "could be a fraction or thousands; write it as in 1234.5",
        _ => return Ok(out.get(0).to_value()),
    };
    Err(Error::refused(format!("{} {advice}", ValueRef::Text(text).quoted())))
}

/// One row, as a JSON object whose values are still to be read.
pub struct JsonRow<'a>(Members<'a>);

impl<'a> JsonRow<'a> {
    /// Refuses text that is not one object.
    pub fn new(text: &'a str) -> Result<Self, Error> {
        let refuse = |error| Error::refused(format!("the row is not a JSON object such as '{{\"id\": 1}}': {error}"));
        serde_json::from_str(text).map(Self).map_err(refuse)
    }

    /// The positions in `schema` of the columns that it names, and a batch with its values, each read by [`parse_value`].
    pub fn read(&self, schema: &Schema) -> Result<(Vec<u16>, Batch), Error> {
        let Members(members) = &self.0;
        let columns = members.iter().map(|(Str(name), _)| schema.position(name)).collect::<Result<Vec<_>, _>>()?;
        let mut row = schema.batch(&columns)?;
        for ((Str(name), value), cells) in members.iter().zip(&mut row.columns) {
            let text = cell_text(value).map_err(Error::refused);
            let value = text.and_then(|text| text.map_or(Ok(Value::Null), |text| parse_value(cells.ty(), &text)));
            let pushed = value.and_then(|value| Ok(cells.push(value.as_ref())?));
            pushed.map_err(|error| error.context(format_args!("column `{name}`")))?;
        }
        Ok((columns, row))
    }
}

/// Reads the cells of one column.
pub(crate) struct ColumnReader {
    pub column: ColumnDef,
    pub evidence: Evidence,
    is_csv: bool,
}

impl ColumnReader {
    /// Reads `field` as `column`, on the side that an earlier pass found, or that the flags give.
    pub fn new(column: ColumnDef, field: &Field, earlier: Option<&Self>, options: &Options) -> Self {
        let side = match (&field.kind, column.ty) {
            (Kind::Typed(ty), _) if *ty != Type::Text => Some(Side::First),
            (_, Type::Date | Type::Timestamp) => options.date_side(),
            _ => options.number_side(),
        };
        let evidence = earlier.map_or(Evidence { side, ..Evidence::default() }, |earlier| earlier.evidence.clone());
        Self { column, evidence: Evidence { doubt: None, ..evidence }, is_csv: field.kind == Kind::Csv }
    }

    /// The cells in the column's type. One that cannot be read as that becomes null.
    pub fn convert(&mut self, cells: Column, lines: &Lines, faults: &mut Faults) -> Column {
        let cells = self.convert_type(cells, lines, faults);
        if self.column.check_cells(&cells).is_err() {
            for row in 0..cells.len() {
                if let Err(cause) = self.column.check_value(cells.get(row)) {
                    faults.add_cell(lines.get(row), &self.column.name, cause);
                }
            }
        }
        cells
    }

    fn convert_type(&mut self, cells: Column, lines: &Lines, faults: &mut Faults) -> Column {
        if cells.ty() == self.column.ty && (self.column.nullable || !cells.has_nulls()) {
            return cells;
        }
        let mut out = Column::with_capacity(self.column.ty, cells.len());
        let mut printed = String::new();
        for row in 0..cells.len() {
            let line = || lines.get(row);
            let pushed = match cells.get(row) {
                ValueRef::Text(text) => self.push_text(&mut out, text, line),
                ValueRef::Null => self.push_null(&mut out),
                value if out.push(value).is_ok() => Ok(()),
                ValueRef::Uuid(id) if out.push(ValueRef::Bytes(&id.to_bytes())).is_ok() => Ok(()),
                ValueRef::Bytes(bytes)
                    if bytes
                        .try_into()
                        .is_ok_and(|bytes| out.push(ValueRef::Uuid(Uuid::from_bytes(bytes))).is_ok()) =>
                {
                    Ok(())
                }
                value => {
                    printed.clear();
                    write!(printed, "{value}")
                        .map_err(|e| e.to_string())
                        .and_then(|()| self.push_text(&mut out, &printed, line))
                }
            };
            if let Err(cause) = pushed {
                faults.add_cell(line(), &self.column.name, cause);
                out.push_null();
            }
        }
        out
    }

    /// Whether it holds numbers, as against dates or anything else.
    pub fn is_numeric(&self) -> bool {
        matches!(self.column.ty, Type::Int | Type::Float | Type::Decimal { .. })
    }

    #[inline]
    fn push_text(&mut self, out: &mut Column, text: &str, line: impl Fn() -> u64) -> Result<(), String> {
        let value = match self.read_plain(text) {
            Some(value) => value,
            None if text.trim().is_empty() => return self.push_null(out),
            None => match self.read_spelled(text.trim(), line) {
                Ok(value) => value,
                Err(misread) => return self.push_rare(out, text, misread),
            },
        };
        out.push(value).map_err(|error| error.to_string())
    }

    /// Bytes, and whatever else only [`Value::parse`] reads, such as a decimal with fifty zeros at its end.
    fn push_rare(&self, out: &mut Column, text: &str, misread: Misread) -> Result<(), String> {
        match Value::parse(self.column.ty, text.trim()) {
            Ok(value) if misread == Misread::Unreadable => out.push(value.as_ref()).map_err(|error| error.to_string()),
            _ => Err(self.explain(text, misread)),
        }
    }

    fn push_null(&self, out: &mut Column) -> Result<(), String> {
        if !self.column.nullable {
            return Err("there is no value, and the column cannot be null".into());
        }
        out.push_null();
        Ok(())
    }

    /// The spellings that a clean file has, and that teach nothing about the column's side.
    #[inline]
    fn read_plain<'a>(&self, text: &'a str) -> Option<ValueRef<'a>> {
        match self.column.ty {
            Type::Text => Some(ValueRef::Text(text)),
            Type::Int => number::plain(text).filter(|&(_, scale)| scale == 0).map(|(int, _)| ValueRef::Int(int)),
            Type::Decimal { .. } => number::plain(text)
                .filter(|&(_, scale)| scale == 0 || self.evidence.side == Some(Side::First))
                .map(|(mantissa, scale)| ValueRef::Decimal(Decimal::new(mantissa.into(), scale))),
            Type::Date => match iso_date(text)? {
                (date, "") => Date::from_days(date.to_epoch_days()).map(ValueRef::Date),
                _ => None,
            },
            Type::Timestamp => {
                iso_date(text).and(Moment::read(text, Side::First)).map(|at| ValueRef::Timestamp(at.timestamp))
            }
            _ => None,
        }
    }

    fn read_spelled(&mut self, text: &str, line: impl Fn() -> u64) -> Result<ValueRef<'static>, Misread> {
        let evidence = &mut self.evidence;
        // Whether a reading fits the column is no evidence: `1.005` with a digit too many is not 1005.
        let value = match self.column.ty {
            Type::Int => evidence.read(text, line, Number::read)?.int().map(ValueRef::Int),
            Type::Decimal { .. } => evidence.read(text, line, Number::read)?.decimal().map(ValueRef::Decimal),
            Type::Float => {
                let bits = evidence.read(text, line, |text, side| number::float(text, side).map(f64::to_bits))?;
                Some(ValueRef::Float(f64::from_bits(bits)))
            }
            Type::Date => evidence.read(text, line, Moment::read)?.date().map(ValueRef::Date),
            Type::Timestamp => Some(ValueRef::Timestamp(evidence.read(text, line, Moment::read)?.timestamp)),
            Type::Bool => boolean(text).map(ValueRef::Bool),
            Type::Uuid => text.parse().ok().map(ValueRef::Uuid),
            Type::Text | Type::Bytes => None,
        };
        value.ok_or(Misread::Unreadable)
    }

    #[cold]
    fn explain(&self, text: &str, misread: Misread) -> String {
        let shown = ValueRef::Text(text).quoted();
        if misread == Misread::OtherSide {
            let what =
                if self.is_numeric() { "has another decimal separator" } else { "orders day and month otherwise" };
            return match &self.evidence.witness {
                Some((line, witness)) => format!("{shown} {what} than {witness:?} on line {line}; spell them alike"),
                None => format!("{shown} {what} than the flags say"),
            };
        }
        let wanted = match self.column.ty {
            Type::Int => "a whole number of at most 64 bits",
            Type::Float => "a number that a float can hold",
            Type::Decimal { .. } => "a number such as -1234.50, of at most 38 digits",
            Type::Date => "a date with a four-digit year and no time, such as 2024-03-25",
            Type::Timestamp => {
                "a time with a four-digit year, to the microsecond at most, such as 2024-03-25T09:30:00Z"
            }
            Type::Bytes => "bytes in hexadecimal, such as 0x00ff",
            Type::Uuid => "a uuid, such as a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11",
            _ => "true or false",
        };
        let hint = if may_mean_null(text) && self.is_csv {
            format!("; if it means null, pass --null '{text}'")
        } else {
            String::new()
        };
        format!("{shown} is not {wanted}{hint}")
    }
}
