//! A scan's rows as Arrow arrays, with dictionaries left as they are stored.

use std::sync::Arc;

use arrow_array::types::UInt32Type;
use arrow_array::{ArrayRef, DictionaryArray, UInt32Array};
use arrow_buffer::NullBuffer;
use wasmgrid_record::{Column, Type};

use super::cursor::{Cursor, Feed};
use crate::BATCH_BYTES;
use crate::arrow::{Form, to_array, to_array_in};
use crate::cell::bit;
use crate::encoding::Packed;
use crate::part::Part;
use crate::picks::Picks;

/// For each column of a scan, the dictionary that it met last, and that as an array.
#[derive(Default)]
pub(super) struct Dictionaries(Vec<Option<(Arc<Column>, ArrayRef)>>);

impl Cursor {
    /// The next rows, at least one and up to `rows_max` or about [`BATCH_BYTES`]: how many, and an array for each
    /// column. Panics unless there is a form for each.
    pub fn next_arrays(&mut self, forms: &[Form], rows_max: usize) -> Option<(usize, Vec<ArrayRef>)> {
        assert_eq!(forms.len(), self.columns.len(), "forms for other columns than the scan's");
        let count = self.choose().then(|| self.fit(rows_max, BATCH_BYTES))?;
        let mut columns: Vec<Column> = self.types().map(Column::new).collect();
        let sealed = if let Feed::Stream(stream) = &self.feed { stream.sealed(&self.scope, count) } else { None };
        let arrays = if let Some((held, picks)) = sealed {
            self.dictionaries.0.resize(forms.len(), None);
            let array = |(number, mut column): (usize, Column)| {
                let (at, form, last) = (self.columns[number], forms[number], &mut self.dictionaries.0[number]);
                let packed = held.segment.column(at).filter(|_| form.dictionary);
                packed.and_then(|packed| coded(packed, &picks, last)).unwrap_or_else(|| {
                    Part::Sealed(held).read(at, &picks, &mut column);
                    to_array_in(column, form.narrow)
                })
            };
            columns.into_iter().enumerate().map(array).collect()
        } else {
            self.read(count, &mut columns);
            columns.into_iter().zip(forms).map(|(column, form)| to_array_in(column, form.narrow)).collect()
        };
        self.skip(count);
        Some((count, arrays))
    }
}

fn coded(packed: &Packed, picks: &Picks<'_>, last: &mut Option<(Arc<Column>, ArrayRef)>) -> Option<ArrayRef> {
    let is_whole = matches!(packed.ty, Type::Text | Type::Bytes) && packed.large.is_empty();
    let dictionary = packed.dictionary().filter(|_| is_whole)?;
    last.take_if(|(values, _)| !Arc::ptr_eq(values, &dictionary.values));
    let (_, values) =
        last.get_or_insert_with(|| (dictionary.values.clone(), to_array(Column::clone(&dictionary.values))));
    let mut codes = Vec::new();
    dictionary.codes.read(picks, &mut codes, |code| code as u32);
    let nulls =
        (!packed.nulls.is_empty()).then(|| picks.iter().map(|row| !bit(&packed.nulls, row)).collect::<NullBuffer>());
    // SAFETY: each code was given for one of these values, or was checked against them when its bytes were parsed.
    // Arrow's own check takes longer than decoding them.
    let array =
        unsafe { DictionaryArray::<UInt32Type>::new_unchecked(UInt32Array::new(codes.into(), nulls), values.clone()) };
    Some(Arc::new(array))
}
