//! Turns one column of an input into the type of the cache's column.

use std::fmt::Write;

use wasmgrid_model::ColumnDef;
use wasmgrid_record::{Column, Date, Decimal, Type, Value, ValueRef};

use crate::load::Options;
use crate::load::chunk::{Field, Kind, Lines};
use crate::load::faults::Faults;
use crate::load::spelling::moment::{Moment, iso_date};
use crate::load::spelling::number::{self, Number};
use crate::load::spelling::{Evidence, Misread, Side, boolean};

/// Reads the cells of one column.
pub struct Cells {
    pub column: ColumnDef,
    pub evidence: Evidence,
}

impl Cells {
    /// Reads `field` as `column`, on the side that an earlier pass found, or that the flags give.
    pub fn new(column: ColumnDef, field: &Field, earlier: Option<&Self>, options: &Options) -> Self {
        let side = match (&field.kind, column.ty) {
            (Kind::Typed(ty), _) if *ty != Type::Text => Some(Side::First),
            (_, Type::Date | Type::Timestamp) => options.date_side(),
            _ => options.number_side(),
        };
        let evidence = earlier.map_or(Evidence { side, ..Evidence::default() }, |cells| cells.evidence.clone());
        Self { column, evidence: Evidence { doubt: None, ..evidence } }
    }

    /// The cells in the column's type. One that has a fault becomes null.
    pub fn convert(&mut self, cells: Column, lines: &Lines, faults: &mut Faults) -> Column {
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
            None if self.column.ty == Type::Bytes => {
                let bytes = Value::parse(Type::Bytes, text.trim());
                return bytes.and_then(|bytes| out.push(bytes.as_ref())).map_err(|error| error.to_string());
            }
            None => self.read_spelled(text.trim(), line).map_err(|misread| self.explain(text, misread))?,
        };
        out.push(value).map_err(|error| error.to_string())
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
            _ => boolean(text).map(ValueRef::Bool),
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
            _ => "true or false",
        };
        let means_null =
            ["null", "na", "n/a", "#n/a", "nan", "none", "\\n", "-"].contains(&&*text.to_ascii_lowercase());
        let hint =
            if means_null { format!("; if it means null in a CSV file, pass --null '{text}'") } else { String::new() };
        format!("{shown} is not {wanted}{hint}")
    }
}
