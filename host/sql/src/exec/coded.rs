//! Text with few values, kept as a code for each row.
//!
//! Scans and joins give such columns, and joins and groups then work on each value once instead of on each row. Any
//! chunk may have a column in either form. Only an operator that opened its input with `open_coded` meets codes.

use std::sync::Arc;

use arrow_array::cast::AsArray;
use arrow_array::types::UInt32Type;
use arrow_array::{Array, ArrayRef, DictionaryArray, UInt32Array};
use async_trait::async_trait;
use wasmgrid_model::Result;

use super::aggregate::Groups;
use super::{Chunk, Operator, Rows, chunk};
use crate::budget::Budget;
use crate::error::fault;

/// The values of a coded column.
const VALUES_MAX: usize = 4096;
/// The length of each, so that what a copy of some rows takes is known without looking at them.
pub const VALUE_BYTES_MAX: usize = 64;

/// A row is null if its code is, or if its code's value is.
pub type Codes = DictionaryArray<UInt32Type>;

/// An input's rows, with no codes.
pub struct Decoded<'a>(pub Rows<'a>);

#[async_trait]
impl Operator for Decoded<'_> {
    async fn next(&mut self) -> Result<Option<Chunk>> {
        self.0.next().await?.map(Chunk::plain).transpose()
    }
}

pub fn codes(array: &ArrayRef) -> Option<&Codes> {
    array.as_dictionary_opt()
}

/// Whether these can be the values of a coded column.
pub fn suits(values: &ArrayRef) -> bool {
    values.len() <= VALUES_MAX && is_short_text(values)
}

fn is_short_text(cells: &ArrayRef) -> bool {
    cells.as_string_view_opt().is_some_and(|cells| cells.lengths().all(|length| length as usize <= VALUE_BYTES_MAX))
}

/// `values` must be such as [`suits`] accepts.
pub fn coded(codes: UInt32Array, values: ArrayRef) -> Result<ArrayRef> {
    Ok(Arc::new(Codes::try_new(codes, values).map_err(fault)?))
}

pub fn plain(array: &ArrayRef) -> Result<ArrayRef> {
    codes(array).map_or_else(|| Ok(array.clone()), |codes| expand(codes.keys(), codes.values()))
}

pub fn all_plain(arrays: &[ArrayRef]) -> Result<Vec<ArrayRef>> {
    arrays.iter().map(plain).collect()
}

/// The value of each code.
pub fn expand(codes: &UInt32Array, values: &ArrayRef) -> Result<ArrayRef> {
    arrow_select::take::take(values, codes, None).map_err(fault)
}

/// One column from parts in either form. It is coded if some of them are, and their values together suit that.
pub fn concat(parts: &[ArrayRef], budget: &Budget) -> Result<ArrayRef> {
    let Some(first) = parts.iter().find_map(codes) else { return chunk::concat(parts) };
    let alike = |part| codes(part).filter(|it| Arc::ptr_eq(it.values(), first.values())).map(|it| it.keys() as _);
    if let Some(alike) = parts.iter().map(alike).collect::<Option<Vec<&dyn Array>>>() {
        let all = arrow_select::concat::concat(&alike).map_err(fault)?;
        return coded(all.as_primitive().clone(), first.values().clone());
    }
    let (mut values, mut all) = (Groups::new([wasmgrid_expr::SqlType::Text], budget)?, Vec::new());
    for part in parts {
        let is_short = codes(part).is_some() || is_short_text(part);
        if is_short {
            values.assign(std::slice::from_ref(part), part.len())?;
        }
        if !is_short || values.len() > VALUES_MAX {
            return chunk::concat(&all_plain(parts)?);
        }
        all.extend(values.assigned().iter().map(|&code| code as u32));
    }
    coded(all.into(), values.finish()?.remove(0))
}

#[cfg(test)]
pub mod tests {
    use arrow_array::StringViewArray;
    use fastrand::Rng;
    use wasmgrid_model::Memory;

    use super::*;

    /// Some rows of text with nulls of both kinds, in either form.
    pub fn column(random: &mut Rng, rows: usize) -> ArrayRef {
        let count = random.u32(1..9);
        let value = |_| (random.u8(..6) > 0).then(|| "word".repeat(random.usize(..6)));
        let values: ArrayRef = Arc::new((0..count).map(value).collect::<StringViewArray>());
        let codes = (0..rows).map(|_| (random.u8(..6) > 0).then(|| random.u32(..count))).collect();
        let column = coded(codes, values).unwrap();
        if random.u8(..4) == 0 { plain(&column).unwrap() } else { column }
    }

    #[test]
    fn joined_parts_keep_their_cells() {
        let (mut random, budget) = (Rng::with_seed(1), Budget::new(&Memory::unlimited(), u64::MAX));
        for round in 0..300 {
            let mut parts: Vec<_> = (0..random.usize(1..4)).map(|_| column(&mut random, 20)).collect();
            match round % 4 {
                0 => parts.push(parts[0].slice(3, 5)),
                1 => parts.push(Arc::new(StringViewArray::from(vec!["long".repeat(VALUE_BYTES_MAX)]))),
                _ => {}
            }
            let joined = concat(&parts, &budget).unwrap();
            assert!(codes(&joined).is_none_or(|codes| suits(codes.values())));
            assert_eq!(&plain(&joined).unwrap(), &chunk::concat(&all_plain(&parts).unwrap()).unwrap());
        }
    }
}
