//! The conversion to and from Arrow.

use arrow_array::{Date32Array, Decimal128Array, Int32Array};
use wasmgrid_record::Type;
use wasmgrid_store::arrow::{column_type, from_array, to_array};

use crate::columns::random_batch;
use crate::for_seeds;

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
