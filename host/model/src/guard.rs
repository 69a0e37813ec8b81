//! Writes of one row that depend on the row as their primary finds it, and what their callers are told.

use serde::{Deserialize, Serialize};
use wasmgrid_record::{Type, ValueRef};

use crate::{CacheDef, Error, PackedRow, Result};

/// How a write of one row depends on the stored one.
#[derive(Clone, Debug, PartialEq, rkyv::Archive, rkyv::Serialize, rkyv::Deserialize)]
pub enum Guard {
    /// There must be none.
    Absent,
    /// There must be one, with these cells. A null equals a null.
    Matches(PackedRow),
    /// The write's cell in this column is added to the stored one. No row, or a null, counts as 0.
    Add(u16),
}

/// What came of a guarded write.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, rkyv::Archive, rkyv::Serialize, rkyv::Deserialize)]
pub enum Ruling {
    /// It applied. The number is a count of rows or, for a sum, its int, its decimal's mantissa or its float's bits.
    Applied(i128),
    /// It changed nothing, since the stored row was this.
    Unmet(Option<PackedRow>),
}

/// What starts each remembered answer that is not just a word, so that its length tells it from one.
const LONG_FORM: [u8; 8] = [0; 8];

impl Ruling {
    /// The same in the 64 bits that a plain write is answered with, if it fits.
    pub fn word(&self) -> Option<u64> {
        let Self::Applied(number) = self else { return None };
        i64::try_from(*number).ok().map(i64::cast_unsigned)
    }

    /// The ruling with this [`word`](Self::word).
    pub fn of_word(word: u64) -> Self {
        Self::Applied(word.cast_signed().into())
    }

    /// As a partition remembers it for a retry. The log holds these bytes.
    pub fn to_answer(&self) -> Vec<u8> {
        match self.word() {
            Some(word) => word.to_le_bytes().into(),
            None => postcard::to_extend(self, LONG_FORM.to_vec()).expect("a vector takes any ruling"),
        }
    }

    /// Reads what [`Ruling::to_answer`] gives.
    pub fn from_answer(answer: &[u8]) -> Result<Self> {
        let ruling = match answer.split_first_chunk() {
            Some((&word, [])) => Some(Self::of_word(u64::from_le_bytes(word))),
            Some((&LONG_FORM, rest)) => postcard::from_bytes(rest).ok(),
            _ => None,
        };
        ruling.ok_or_else(|| Error::refused("the write's id was used for something else; pick another"))
    }
}

impl CacheDef {
    /// Refuses to add `amount` to the column at this position, unless that is a number outside the key.
    pub fn check_addable(&self, position: u16, amount: ValueRef<'_>) -> Result<()> {
        let column = self.schema.column(position);
        let cause = match column.ty {
            _ if self.schema.key.contains(&position) => "it is in the key".to_owned(),
            Type::Int | Type::Float | Type::Decimal { .. } if amount != ValueRef::Null => return Ok(()),
            Type::Int | Type::Float | Type::Decimal { .. } => "the amount is null".to_owned(),
            ty => format!("it is {ty}, not a number"),
        };
        Err(Error::refused(format!("cannot add to column `{}` of `{}`: {cause}", column.name, self.name)))
    }
}
