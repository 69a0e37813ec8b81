//! Parquet files of other programs, whose types are not all ours.

use std::sync::Arc;

use ::parquet::arrow::ArrowWriter;
use ::parquet::basic::Compression;
use ::parquet::data_type::{Int96, Int96Type};
use ::parquet::file::properties::WriterProperties;
use ::parquet::file::writer::SerializedFileWriter;
use ::parquet::schema::parser::parse_message_type;
use arrow_array::types::Int32Type;
use arrow_array::*;

use super::*;

fn file(cells: impl Array + 'static) -> Vec<u8> {
    compressed(cells, Compression::UNCOMPRESSED)
}

fn compressed(cells: impl Array + 'static, codec: Compression) -> Vec<u8> {
    let properties = WriterProperties::builder().set_compression(codec).build();
    let ids: ArrayRef = Arc::new(Int16Array::from_iter_values(1..=cells.len() as i16));
    let rows = RecordBatch::try_from_iter([("id", ids), ("x", Arc::new(cells))]).unwrap();
    let mut writer = ArrowWriter::try_new(Vec::new(), rows.schema(), Some(properties)).unwrap();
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

#[test]
fn every_common_codec_is_read() {
    for codec in ["snappy", "gzip(6)", "brotli(1)", "lz4", "lz4_raw", "zstd(1)"] {
        let file = compressed(StringArray::from(vec!["squeezed"]), codec.parse().unwrap());
        assert_eq!(load("t", file, "", "").unwrap().lines(), ["1|\"squeezed\""], "{codec}");
    }
}

/// The parquet crate writes no checksums, so the file is pyarrow's, with `write_page_checksum=True`.
#[test]
fn a_page_that_does_not_match_its_checksum_is_refused() {
    let mut file = include_bytes!("checksums.parquet").to_vec();
    assert_eq!(load("t", &file, "", "").unwrap().lines(), ["1|\"north\"", "2|\"south\""]);
    let at = file.windows(5).position(|bytes| bytes == b"north").unwrap();
    file[at] ^= 1;
    assert_refused(load("t", &file, "", ""), &["damaged", "checksum"]);
}

#[test]
fn an_int96_keeps_its_range_and_is_not_cut() {
    let file = |times: &[(u32, u32)]| {
        let schema = Arc::new(parse_message_type("message m { required int96 id; }").unwrap());
        let times: Vec<_> = times.iter().map(|&(day, nanos)| Int96::from(vec![nanos, 0, day])).collect();
        let mut writer = SerializedFileWriter::new(Vec::new(), schema, Arc::default()).unwrap();
        let mut group = writer.next_row_group().unwrap();
        let mut column = group.next_column().unwrap().unwrap();
        column.typed::<Int96Type>().write_batch(&times, None, None).unwrap();
        column.close().and_then(|()| group.close()).unwrap();
        writer.into_inner().unwrap()
    };
    // Julian days.
    let (first, last) = (1_721_426, 5_373_484);
    let loaded = load("t", file(&[(first, 0), (last, 1000)]), "", "").unwrap();
    assert_eq!(loaded.lines(), ["0001-01-01T00:00:00Z", "9999-12-31T00:00:00.000001Z"]);
    assert_refused(load("t", file(&[(first, 0), (last, 1008)]), "", ""), &["1 fault", "row 2", "microseconds"]);
}
