//! Chooses each column's type from all of its cells: the narrowest that loses nothing.

use anyhow::Result;
use wasmgrid_model::ColumnDef;
use wasmgrid_record::{Decimal, Type, ValueRef};

use crate::chunk::{Field, Kind, find_name};
use crate::read::Input;
use crate::spelling::moment::Moment;
use crate::spelling::number::{self, Number};
use crate::spelling::{Side, may_mean_null};
use crate::{Options, Stage};

/// A column with this many cells that can only be text is not looked at further.
const TEXT_CELLS_MAX: u64 = 16;
/// A narrow decimal is chosen only if later rows can be this many digits larger.
const SPARE_DIGITS: u32 = 3;
/// Programs print a float with at least this many digits, unless fewer give it exactly.
const FLOAT_DIGITS_MIN: u32 = 15;
/// Money has no more places than this, however many digits it has before them.
const MONEY_SCALE_MAX: u32 = 4;
/// With more places, the product of two decimals has less room before the point than an int.
const ROOMY_SCALE_MAX: u32 = 9;

/// A column that was chosen.
pub struct Inferred {
    pub column: ColumnDef,
    /// If it is text although most of its values are not: the line and the cell that made it so.
    pub spoiler: Option<(u64, String)>,
    /// Whether that cell is the last, and a word below numbers or dates, as `Total` is.
    pub ends_in_label: bool,
}

/// The types that a column's cells so far still allow.
struct Survey {
    /// Whether they are all booleans, and whether one is more than `no`, which is also Norway.
    boolean: Option<bool>,
    /// On each side, whether they are all numbers.
    numbers: [Option<Numbers>; 2],
    /// On each side, whether they are all dates, and whether one has a time.
    moments: [Option<bool>; 2],
    typed_cells: u64,
    /// Those that only text can hold. Words such as `NA` are left out, as they may outnumber the values.
    text_cells: u64,
    spoiler: Option<(u64, String)>,
    ends_in_label: bool,
    /// The first cell that is a number only among measurements, and its line.
    doubtful: Option<(u64, String)>,
}

/// What a cell's spelling says, if it reads as a number.
#[derive(Clone, Copy, PartialEq)]
enum Look {
    Number,
    /// `12E3` or `+47`: a number if another cell has a fraction or a minus, and otherwise a code.
    Doubtful,
    /// `0171`.
    Code,
}

#[derive(Clone, Copy, Default)]
struct Numbers {
    whole_digits: u32,
    scale: u32,
    beyond_int: bool,
    beyond_decimal: bool,
    beyond_float: bool,
    /// Whether one has a space in it, as telephone numbers do.
    spaced: bool,
    /// Whether one has a fraction, a minus or a signed exponent, or is not finite, as no code does.
    measured: bool,
    /// Whether one has a long fraction, and as many digits as a float that is printed in full.
    in_full: bool,
    /// Whether they differ in their number of places, or one has an exponent, unlike those of a decimal column.
    ragged: bool,
    /// Whether there is any.
    seen: bool,
}

/// The input's named columns. Its faults are left for the check to report.
pub fn columns(input: &Input, key: &[String], options: &Options) -> Result<Vec<Inferred>> {
    let (mut fields, mut surveys) = (Vec::new(), Vec::new());
    input.read(key, options, Stage::ChoosingTypes, |chunk| {
        surveys.resize_with(chunk.fields.len(), || Survey::new(options));
        for ((survey, field), cells) in surveys.iter_mut().zip(&chunk.fields).zip(&chunk.rows.batch.columns) {
            let is_json = matches!(field.kind, Kind::Json { strings: false, .. });
            for row in 0..cells.len() {
                match cells.get(row) {
                    _ if survey.text_cells >= TEXT_CELLS_MAX => break,
                    ValueRef::Text(text) => survey.see(text.trim(), is_json, || chunk.rows.lines.get(row)),
                    _ => {}
                }
            }
        }
        fields = chunk.fields;
        if fields.is_empty() {
            chunk.faults.refuse(&input.name, input.unit())?;
        }
        Ok(fields.is_empty() || fields.iter().any(|field| matches!(field.kind, Kind::Csv | Kind::Json { .. })))
    })?;
    let named = fields.iter().zip(surveys).filter(|(field, _)| !field.name.trim().is_empty());
    let in_key = |field: &Field| find_name(key.iter().map(String::as_str), field.name.trim()).is_some();
    Ok(named.map(|(field, survey)| survey.conclude(field, in_key(field))).collect())
}

impl Survey {
    fn new(options: &Options) -> Self {
        let allows = |flag: Option<Side>, side| flag.is_none_or(|flag| flag == side);
        Self {
            boolean: Some(false),
            numbers: Side::BOTH.map(|side| allows(options.number_side(), side).then(Numbers::default)),
            moments: Side::BOTH.map(|side| allows(options.date_side(), side).then_some(false)),
            typed_cells: 0,
            text_cells: 0,
            spoiler: None,
            ends_in_label: false,
            doubtful: None,
        }
    }

    fn see(&mut self, text: &str, is_json: bool, line: impl Fn() -> u64) {
        if text.is_empty() {
            return;
        }
        let is_word = |word: &&str| word.eq_ignore_ascii_case(text);
        let boolean = self.boolean.filter(|_| ["true", "false", "yes", "no"].iter().any(is_word));
        let look = if is_json { Look::Number } else { look(text) };
        let numbers = [0, 1].map(|at| self.numbers[at].filter(|_| look != Look::Code)?.with(text, Side::BOTH[at]));
        let moments = [0, 1].map(|at| Some(self.moments[at]? | Moment::read(text, Side::BOTH[at])?.has_time));
        if boolean.is_none() && numbers.iter().all(Option::is_none) && moments == [None, None] {
            self.text_cells += u64::from(!may_mean_null(text));
            self.ends_in_label = self.spoiler.is_none() && !text.contains(|c: char| c.is_ascii_digit());
            self.spoiler.get_or_insert_with(|| (line(), ValueRef::Text(text).quoted()));
            return;
        }
        if look == Look::Doubtful {
            self.doubtful.get_or_insert_with(|| (line(), ValueRef::Text(text).quoted()));
        }
        self.typed_cells += 1;
        self.ends_in_label = false;
        (self.boolean, self.numbers, self.moments) = (boolean.map(|sure| sure || !is_word(&"no")), numbers, moments);
    }

    fn conclude(mut self, field: &Field, in_key: bool) -> Inferred {
        let numbers = self.numbers.iter().flatten().next();
        if let Some(code) = self.doubtful.take().filter(|_| numbers.is_some_and(|numbers| !numbers.measured)) {
            self.text_cells += 1;
            self.spoiler.get_or_insert(code);
        }
        let ty = match field.kind {
            Kind::Typed(ty) => Some(ty),
            _ if self.spoiler.is_some() || self.typed_cells == 0 => None,
            // Whoever put quotes around whole numbers meant them as text.
            Kind::Json { numbers: false, .. } => self.narrowest(2, in_key).filter(|&ty| ty != Type::Int),
            Kind::Json { .. } => self.narrowest(1, in_key),
            Kind::Csv => self.narrowest(2, in_key),
            #[cfg(feature = "parquet")]
            Kind::Unsupported(_) => None,
        };
        let surprising = self.typed_cells >= self.text_cells.max(1) && !matches!(field.kind, Kind::Typed(_));
        let (column, spoiler) = (ColumnDef::new(field.name.trim(), ty.unwrap_or(Type::Text)), self.spoiler);
        Inferred { column, spoiler: spoiler.filter(|_| surprising), ends_in_label: self.ends_in_label }
    }

    /// The type, with numbers read on the first so many sides. If both are left, the check reports any doubt.
    fn narrowest(&self, number_sides: usize, in_key: bool) -> Option<Type> {
        if let Some(numbers) = self.numbers[..number_sides].iter().flatten().next() {
            return numbers.narrowest(in_key);
        }
        let moment = self.moments[0].or(self.moments[1]).map(|time| if time { Type::Timestamp } else { Type::Date });
        moment.or((self.boolean == Some(true)).then_some(Type::Bool))
    }
}

impl Numbers {
    #[inline]
    fn with(mut self, text: &str, side: Side) -> Option<Self> {
        if let Some((int, 0)) = number::plain(text).filter(|_| text.len() <= 15) {
            self.whole_digits = self.whole_digits.max(int.unsigned_abs().checked_ilog10().unwrap_or(0) + 1);
            let (measured, ragged) = (self.measured || int < 0, self.ragged || self.scale > 0);
            return Some(Self { measured, ragged, seen: true, ..self });
        }
        let Some(number) = Number::read(text, side) else {
            let float = number::float(text, side)?;
            let is_float = !float.is_finite() || text.contains('.') && number::prints_as(float, text);
            return is_float.then_some(Self { beyond_int: true, beyond_decimal: true, measured: true, ..self });
        };
        let (whole_digits, scale) = number.shape();
        let exponent = text.split_once(['e', 'E']).map(|(_, exponent)| exponent);
        let is_signed = text.starts_with('-') || exponent.is_some_and(|exponent| exponent.starts_with(['+', '-']));
        Some(Self {
            whole_digits: self.whole_digits.max(whole_digits),
            scale: self.scale.max(scale),
            beyond_int: self.beyond_int || scale > 0 || number.int().is_none(),
            beyond_float: self.beyond_float || !number.survives_float(),
            spaced: self.spaced || text.contains(' '),
            measured: self.measured || scale > 0 || is_signed || exponent.is_some() && text.contains(['.', ',']),
            in_full: self.in_full || scale > MONEY_SCALE_MAX && number.significant_digits() >= FLOAT_DIGITS_MIN,
            ragged: self.ragged || exponent.is_some() || self.seen && scale != self.scale,
            seen: true,
            ..self
        })
    }

    fn narrowest(self, in_key: bool) -> Option<Type> {
        let digits = self.whole_digits + self.scale;
        let decimal = |precision| Some(Type::Decimal { precision, scale: self.scale as u8 });
        // An exact column may show any one of these signs.
        let float_signs = [self.in_full, self.ragged, self.scale > ROOMY_SCALE_MAX].map(u8::from);
        match self {
            Self { spaced: true, scale: 0, .. } => None,
            Self { beyond_int: false, .. } => Some(Type::Int),
            _ if self.beyond_decimal || digits > Decimal::DIGITS_MAX.into() => {
                (!self.beyond_float).then_some(Type::Float)
            }
            Self { beyond_float: false, .. } if !in_key && float_signs.iter().sum::<u8>() > 1 => Some(Type::Float),
            _ if digits + SPARE_DIGITS <= Type::NARROW_DECIMAL_DIGITS_MAX.into() => {
                decimal(Type::NARROW_DECIMAL_DIGITS_MAX)
            }
            _ => decimal(Decimal::DIGITS_MAX),
        }
    }
}

/// Codes read as numbers, but would not print as themselves again.
fn look(text: &str) -> Look {
    match text.trim_start_matches('-').as_bytes() {
        [b'0', b'0'..=b'9', ..] => Look::Code,
        // As programs print a round number.
        [b'1'..=b'9', b'e', b'0'..=b'9'] | [b'1'..=b'9', b'e', b'0'..=b'9', b'0'..=b'9'] => Look::Number,
        [b'+', rest @ ..] if !rest.contains(&b'.') && !rest.contains(&b',') => Look::Doubtful,
        bytes @ [b'0'..=b'9', ..]
            if bytes.iter().any(u8::is_ascii_alphabetic) && bytes.iter().all(u8::is_ascii_alphanumeric) =>
        {
            Look::Doubtful
        }
        _ => Look::Number,
    }
}
