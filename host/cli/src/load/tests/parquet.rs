//! Parquet files of other programs, whose types are not all ours.

use std::sync::Arc;

use ::parquet::arrow::ArrowWriter;
use arrow_array::types::Int32Type;
use arrow_array::*;

use super::*;

fn file(cells: impl Array + 'static) -> Vec<u8> {
    let ids: ArrayRef = Arc::new(Int16Array::from_iter_values(1..=cells.len() as i16));
    let rows = RecordBatch::try_from_iter([("id", ids), ("x", Arc::new(cells))]).unwrap();
    let mut writer = ArrowWriter::try_new(Vec::new(), rows.schema(), None).unwrap();
    writer.write(&rows).unwrap();
    writer.into_inner().unwrap()
}

#[test]
fn other_types_become_ours_with_nothing_lost() {
    for (file, row) in [
        (file(UInt64Array::from(vec![u64::MAX])), "1|18446744073709551615"),
        (file(Float32Array::from(vec![0.5])), "1|0.5"),
        (file(DictionaryArray::<Int32Type>::from_iter(["0171"])), "1|\"0171\""),
        (file(LargeStringArray::from(vec![None::<&str>])), "1|null"),
        (file(TimestampNanosecondArray::from(vec![1000]).with_timezone("UTC")), "1|1970-01-01T00:00:00.000001Z"),
        (file(TimestampMillisecondArray::from(vec![-1000])), "1|1969-12-31T23:59:59Z"),
        (file(Time64MicrosecondArray::from(vec![60_000_000])), "1|\"00:01:00\""),
    ] {
        assert_eq!(load("t.parquet", file, "", "").unwrap().lines(), [row]);
    }
}

#[test]
fn a_cell_goes_into_a_column_of_another_type_only_if_it_fits() {
    let prices = file(Float64Array::from(vec![1.234, 2.0]));
    assert_eq!(load("t", &prices, "id text, x decimal(9,3)", "").unwrap().lines(), ["\"1\"|1.234", "\"2\"|2.000"]);
    assert_refused(load("t", &prices, "id int, x int", ""), &["1 fault", "row 1, column `x`", "1.234"]);
}

#[test]
fn what_no_column_can_hold_is_named() {
    let lists = file(ListArray::from_iter_primitive::<Int32Type, _, _>([Some([Some(1)])]));
    assert_refused(load("t", &lists, "", ""), &["`x`", "--skip-unknown"]);
    assert_eq!(load("t", &lists, "id int", "--skip-unknown").unwrap().lines(), ["1"]);
    assert_refused(
        load("t", file(TimestampNanosecondArray::from(vec![0, 1])), "", ""),
        &["row 2, column `x`", "microseconds"],
    );
    assert_refused(load("t", file(Date32Array::from(vec![0, i32::MAX])), "", ""), &["row 2, column `x`"]);
}
