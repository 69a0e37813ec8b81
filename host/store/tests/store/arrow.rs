//! The conversion to and from Arrow.

use arrow_array::cast::AsArray;
use arrow_array::types::UInt32Type;
use arrow_array::{Date32Array, Decimal128Array, Int32Array};
use wasmgrid_model::CacheDef;
use wasmgrid_record::{Batch, Type, Value};
use wasmgrid_store::arrow::{Form, column_type, from_array, to_array};
use wasmgrid_store::{Rows, Snapshot};

use crate::columns::random_batch;
use crate::{for_seeds, rows_of};

#[test]
fn any_slice_of_an_array_reads_back_as_its_cells() {
    for_seeds(100, |random| {
        for column in random_batch(random).columns {
            let array = to_array(column.clone());
            array.to_data().validate_full().unwrap();
            assert_eq!(column_type(array.data_type()), Some(column.ty()));
            let start = random.usize(..=column.len());
            let back = from_array(&array.slice(start, column.len() - start), column.ty()).unwrap();
            back.check().unwrap();
            assert!((0..back.len()).map(|row| back.get(row)).eq((start..column.len()).map(|row| column.get(row))));
        }
    });
}

#[test]
fn what_does_not_fit_is_refused() {
    let decimals = Decimal128Array::from(vec![12_340]).with_precision_and_scale(10, 3).unwrap();
    let read = |precision, scale| from_array(&decimals, Type::Decimal { precision, scale });
    assert_eq!(read(4, 2).unwrap().get(0).to_string(), "12.34");
    assert!(read(4, 1).is_err());
    assert!(read(4, 3).unwrap_err().message().contains("12.340"));
    assert!(from_array(&Date32Array::from(vec![i32::MAX]), Type::Date).is_err());
    assert!(from_array(&Int32Array::from(vec![1]), Type::Int).is_err());
}

/// Whether a scan gives the same cells as arrays, in whatever form, as it does in a batch.
pub fn assert_arrays_match(snapshot: &Snapshot, cache: &CacheDef, random: &mut fastrand::Rng) {
    let (ty, form) = (cache.schema.column(1).ty, Form { dictionary: random.bool(), narrow: random.bool() });
    let open = || snapshot.scan(cache.id, &[1], Rows::All).unwrap();
    let (mut cursor, mut found) = (open(), Vec::new());
    while let Some((rows, arrays)) = cursor.next_arrays(&[form], random.usize(1..2000)) {
        arrays[0].to_data().validate_full().unwrap();
        assert_eq!(arrays[0].len(), rows);
        match arrays[0].as_dictionary_opt::<UInt32Type>() {
            Some(coded) => {
                let values = from_array(coded.values(), ty).unwrap();
                found
                    .extend(coded.keys_iter().map(|code| code.map_or(Value::Null, |code| values.get(code).to_value())));
            }
            None => found.extend(rows_of([Batch { columns: vec![from_array(&arrays[0], ty).unwrap()] }]).concat()),
        }
    }
    assert_eq!(found, rows_of(open().batches()).concat());
}
