//! A sealed column as bytes.

use wasmgrid_model::Result;
use wasmgrid_record::{Column, Type, ValueRef, Values};

use super::bytes::{Input, malformed, put_count, put_counted, require};
use super::{Dictionary, Form, Ints, POWERS_OF_TEN, Packed, Summary, Text};
use crate::cell::{bit, spans};
use crate::cells::{Large, Stored};
use crate::picks::Picks;

const INTS: u8 = 1;
const HALVES: u8 = 2;
const SCALED: u8 = 3;
const DICTIONARY: u8 = 4;
const TEXT: u8 = 5;

impl Packed {
    pub fn write(&self, out: &mut Vec<u8>) {
        let (code, precision, scale) = self.ty.codes();
        out.extend([code, precision, scale]);
        self.summary.write(out);
        put_counted(out, &self.nulls);
        self.form.write(out);
        put_count(out, self.large.len());
        for (row, large) in &self.large {
            put_count(out, *row as usize);
            put_counted(out, spans(large.cell()).expect("a large cell has text or bytes").1);
        }
    }

    /// Reads a column's layout. Until it has passed [`Packed::verify`], it must not be decoded.
    pub fn parse(input: &mut Input<'_>, rows: usize) -> Result<Self> {
        let [code, precision, scale] = input.array()?;
        let ty = Type::from_codes((code, precision, scale))?;
        let (summary, nulls) = (Summary::parse(input)?, input.counted()?);
        let fits = nulls.len() <= rows.div_ceil(8) && !(rows..nulls.len() * 8).any(|row| bit(nulls, row));
        require(fits, "a null lies past the last row")?;
        let form = Form::parse(input, ty, rows)?;
        let mut large: Vec<(u32, Large)> = Vec::new();
        for _ in 0..input.count()? {
            let (row, mut cell) = (input.count()?, Column::new(ty));
            let ascends = large.last().is_none_or(|(before, _)| (*before as usize) < row);
            require(ascends && row < rows && !bit(nulls, row), "a large cell is out of place")?;
            push_bytes(&mut cell, input.counted()?)?;
            large.push((row as u32, Large::new(&cell, 0)));
        }
        Ok(Self { ty, nulls: nulls.into(), large: large.into(), form, summary })
    }

    /// Checks every cell, and what the summary says of them.
    pub fn verify(&self, rows: usize) -> Result<()> {
        self.verify_form(rows)?;
        let summary = match &self.form {
            Form::Dictionary(dictionary) => Summary::of_dictionary(dictionary, self.summary.data_bytes, &self.large),
            _ => Summary::of(&self.checked_cells(rows)?, &self.large),
        };
        require(summary == self.summary, "a column is not what its summary says")
    }

    /// All the cells of a column that has only been parsed.
    pub fn verified_cells(&self, rows: usize) -> Result<Column> {
        if self.large.is_empty() && !matches!(self.form, Form::Dictionary(_)) {
            return self.verify_form(rows).and_then(|()| self.checked_cells(rows));
        }
        let mut column = Column::new(self.ty);
        self.verify(rows)?;
        Stored::Packed(self).read(&Picks::Run(0..rows), &mut column);
        Ok(column)
    }

    /// Checks that it can be decoded, and to no more than the summary says.
    fn verify_form(&self, rows: usize) -> Result<()> {
        let data_bytes = match &self.form {
            Form::Text(text) => text.verify(rows)?,
            Form::Dictionary(dictionary) => dictionary.verify(rows)?,
            _ => 0,
        };
        require(data_bytes == self.summary.data_bytes, "a column is not as large as it says")
    }

    fn checked_cells(&self, rows: usize) -> Result<Column> {
        let (all, mut column) = (Picks::Run(0..rows), Column::new(self.ty));
        if self.ty == Type::Text {
            // Not through `read`, which takes the cells for UTF-8.
            let (mut offsets, mut data) = (vec![0], Vec::new());
            self.read_text(&all, &mut offsets, &mut data);
            let data = String::from_utf8(data).map_err(|_| malformed("text is not UTF-8"))?;
            column = Column::from_parts(self.ty, Values::Text { offsets, data }, self.nulls.to_vec());
        } else {
            self.read(&all, &mut column);
        }
        column.check()?;
        let limits = match self.ty {
            Type::Bool => 0..2,
            Type::Date => i32::MIN.into()..i32::MAX.into(),
            _ => return Ok(column),
        };
        // Filters compare these before they are narrowed.
        let mut within = Vec::new();
        self.ints().inspect(|ints| ints.test(0..rows, limits.start, limits.end, &mut within));
        require(!within.contains(&false), "a value is outside its type").map(|()| column)
    }
}

impl Summary {
    fn write(&self, out: &mut Vec<u8>) {
        [self.least, self.most].iter().for_each(|rank| out.extend(rank.to_le_bytes()));
        [self.data_bytes, self.widest].into_iter().for_each(|bytes| put_count(out, bytes));
    }

    fn parse(input: &mut Input<'_>) -> Result<Self> {
        let (least, most) = (i128::from_le_bytes(input.array()?), i128::from_le_bytes(input.array()?));
        Ok(Self { least, most, data_bytes: input.count()?, widest: input.count()? })
    }
}

impl Form {
    fn write(&self, out: &mut Vec<u8>) {
        match self {
            Self::Ints(ints) => {
                out.push(INTS);
                ints.write(out);
            }
            Self::Halves { low, high } => {
                out.push(HALVES);
                low.write(out);
                high.write(out);
            }
            Self::Scaled { ints, digits } => {
                out.extend([SCALED, *digits]);
                ints.write(out);
            }
            Self::Dictionary(Dictionary { values, codes }) => {
                out.push(DICTIONARY);
                write_values(values, out);
                codes.write(out);
            }
            Self::Text(text) => {
                out.push(TEXT);
                text.write(out);
            }
        }
    }

    fn parse(input: &mut Input<'_>, ty: Type, rows: usize) -> Result<Self> {
        Ok(match (input.byte()?, Column::new(ty).values()) {
            (TEXT, Values::Text { .. } | Values::Bytes { .. }) => Self::Text(Text::parse(input, rows)?),
            (DICTIONARY, Values::Text { .. } | Values::Bytes { .. } | Values::I64(_)) => {
                let values = parse_values(input, ty, rows)?.into();
                Self::Dictionary(Dictionary { values, codes: Ints::parse(input, rows)? })
            }
            (INTS, Values::Bool(_) | Values::I32(_) | Values::I64(_) | Values::I128(_) | Values::F64(_)) => {
                Self::Ints(Ints::parse(input, rows)?)
            }
            (HALVES, Values::I128(_)) => {
                Self::Halves { low: Ints::parse(input, rows)?, high: Ints::parse(input, rows)? }
            }
            (SCALED, Values::F64(_)) => {
                let digits = input.byte()?;
                require(usize::from(digits) < POWERS_OF_TEN.len(), "floats have too many digits")?;
                Self::Scaled { ints: Ints::parse(input, rows)?, digits }
            }
            _ => return Err(malformed("a column's encoding does not suit its type")),
        })
    }
}

fn write_values(values: &Column, out: &mut Vec<u8>) {
    put_count(out, values.len());
    if let Values::I64(ints) = values.values() {
        return Ints::new(ints).write(out);
    }
    let (offsets, data) = spans(values).expect("no other values get a dictionary");
    offsets.windows(2).for_each(|ends| put_counted(out, &data[ends[0] as usize..ends[1] as usize]));
}

fn parse_values(input: &mut Input<'_>, ty: Type, rows: usize) -> Result<Column> {
    let (count, mut values) = (input.count()?, Column::new(ty));
    require(count <= rows, "a dictionary has more values than its column")?;
    if matches!(ty, Type::Text | Type::Bytes) {
        (0..count).try_for_each(|_| push_bytes(&mut values, input.counted()?))?;
        return Ok(values.clone());
    }
    let mut ints = Vec::with_capacity(count);
    Ints::parse(input, count)?.read(&Picks::Run(0..count), &mut ints, |int| int);
    values = Column::from_parts(ty, Values::I64(ints), Vec::new());
    Ok(values.check().map(|()| values)?)
}

fn push_bytes(column: &mut Column, bytes: &[u8]) -> Result<()> {
    let value = match column.ty() {
        Type::Text => ValueRef::Text(str::from_utf8(bytes).map_err(|_| malformed("text is not UTF-8"))?),
        _ => ValueRef::Bytes(bytes),
    };
    column.push(value).map_err(|_| malformed("a cell does not suit its type"))
}
