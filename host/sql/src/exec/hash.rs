//! Hashes of keys that are the same on every node, whatever its processor.

use arrow_array::cast::AsArray;
use arrow_array::{Array, ArrayRef};
use arrow_row::{RowConverter, SortField};
use arrow_schema::DataType;
use wasmgrid_expr::INLINE_BYTES_MAX;
use wasmgrid_model::Result;
use xxhash_rust::xxh3::xxh3_64;

use crate::error::fault;

pub fn mix(bits: u128) -> u64 {
    const ODD: [u64; 2] = [0x9e37_79b9_7f4a_7c15, 0xd6e8_feb8_6659_fd93];
    let folded = |value: u64, by: u64| {
        let product = u128::from(value) * u128::from(by);
        product as u64 ^ (product >> 64) as u64
    };
    folded(folded(bits as u64, ODD[0]) ^ (bits >> 64) as u64, ODD[1])
}

/// A hash of each row's keys.
pub fn hashes(keys: &[ArrayRef], rows: usize) -> Result<Vec<u64>> {
    let mut hashes = vec![1u64; rows];
    for key in keys {
        let mut cells = vec![0; rows];
        add_bits(key, 0, &mut cells)?;
        key.nulls().iter().for_each(|nulls| (!nulls.inner()).set_indices().for_each(|row| cells[row] = u128::MAX));
        hashes.iter_mut().zip(cells).for_each(|(hash, cell)| *hash = mix(cell ^ u128::from(*hash) << 64));
    }
    Ok(hashes)
}

/// The bits that a key's cells take, if those tell all of its values apart.
pub fn width(key: &ArrayRef) -> Option<u32> {
    let is_inline =
        |views: &[u128]| views.iter().all(|view| *view as u32 as usize <= INLINE_BYTES_MAX).then_some(u128::BITS);
    match key.data_type() {
        DataType::Boolean => Some(1),
        DataType::Utf8View => is_inline(key.as_string_view().views()),
        DataType::BinaryView => is_inline(key.as_binary_view().views()),
        other => other.primitive_width().map(|bytes| bytes as u32 * 8),
    }
}

/// Adds the bits of each cell, shifted. A long cell gives a hash, which no short one's bits equal. Nulls give anything.
pub fn add_bits(key: &ArrayRef, shift: u32, into: &mut [u128]) -> Result<()> {
    fn add(into: &mut [u128], shift: u32, cells: impl Iterator<Item = u128>) {
        into.iter_mut().zip(cells).for_each(|(bits, cell)| *bits |= cell << shift);
    }
    fn view<'a>(view: u128, bytes: impl FnOnce() -> &'a [u8]) -> u128 {
        if view as u32 as usize <= INLINE_BYTES_MAX {
            view
        } else {
            u128::from(xxh3_64(bytes())) << 64 | u128::from(view as u64)
        }
    }
    match (key.data_type(), key.data_type().primitive_width()) {
        (DataType::Boolean, _) => add(into, shift, key.as_boolean().values().iter().map(u128::from)),
        (DataType::Utf8View, _) => {
            let cells = key.as_string_view();
            add(
                into,
                shift,
                cells.views().iter().enumerate().map(|(row, it)| view(*it, || cells.value(row).as_bytes())),
            );
        }
        (DataType::BinaryView, _) => {
            let cells = key.as_binary_view();
            add(into, shift, cells.views().iter().enumerate().map(|(row, it)| view(*it, || cells.value(row))));
        }
        (_, Some(4)) => add(into, shift, key.to_data().buffer::<u32>(0).iter().map(|cell| u128::from(*cell))),
        (_, Some(8)) => add(into, shift, key.to_data().buffer::<u64>(0).iter().map(|cell| u128::from(*cell))),
        (DataType::Decimal128(..), _) => {
            add(into, shift, key.to_data().buffer::<i128>(0).iter().map(|cell| *cell as u128))
        }
        (other, _) => {
            let converter = RowConverter::new(vec![SortField::new(other.clone())]).map_err(fault)?;
            let rows = converter.convert_columns(std::slice::from_ref(key)).map_err(fault)?;
            add(into, shift, rows.iter().map(|row| u128::from(xxh3_64(row.data()))));
        }
    }
    Ok(())
}
