//! Reads and writes Parquet files.

use std::fs::File;
use std::sync::Arc;

use anyhow::{Context, Result, bail};
use arrow_array::cast::AsArray;
use arrow_array::types::{Int64Type, TimestampMicrosecondType, TimestampNanosecondType};
use arrow_array::{Array, ArrayRef};
use arrow_cast::{CastOptions, cast_with_options};
use arrow_schema::{DataType, Schema, SchemaRef, TimeUnit};
use parquet::arrow::arrow_reader::{ArrowReaderMetadata, ArrowReaderOptions, ParquetRecordBatchReaderBuilder};
use parquet::arrow::arrow_writer::ArrowWriterOptions;
use parquet::arrow::{ArrowSchemaConverter, ArrowWriter, ProjectionMask};
use parquet::basic::{Compression, LogicalType, Type as Physical};
use parquet::file::metadata::RowGroupMetaData;
use parquet::file::properties::WriterProperties;
use parquet::schema::types::{SchemaDescriptor, Type as Stored};
use wasmgrid_model::ColumnDef;
use wasmgrid_model::limits::COLUMNS_MAX;
use wasmgrid_record::{Batch, Column, Type};
use wasmgrid_store::arrow;

use crate::chunk::{CHUNK_BYTES, CHUNK_CELLS, Chunk, Field, Kind, Lines, nulls};
use crate::faults::Faults;
use crate::progress::Meter;

/// The writer holds a row group in memory until it has this size.
const ROW_GROUP_BYTES_MAX: usize = 64 << 20;
const TOO_FINE: &str = "the time is not a whole number of microseconds; round it in the program that wrote the file";

/// A file that is being written.
pub struct Writer {
    file: ArrowWriter<File>,
    schema: SchemaRef,
}

impl Writer {
    pub fn new(file: File, columns: &[ColumnDef]) -> Result<Self> {
        let schema = arrow::schema(columns);
        let properties = WriterProperties::builder().set_compression(Compression::SNAPPY).build();
        let options = ArrowWriterOptions::new().with_properties(properties).with_parquet_schema(marked(&schema)?);
        Ok(Self { file: ArrowWriter::try_new_with_options(file, schema.clone(), options)?, schema })
    }

    pub fn batch(&mut self, rows: &Batch) -> Result<()> {
        self.file.write(&arrow::to_record_batch(self.schema.clone(), rows.clone())?)?;
        if self.file.memory_size() >= ROW_GROUP_BYTES_MAX {
            self.file.flush()?;
        }
        Ok(())
    }

    pub fn finish(self) -> Result<()> {
        Ok(self.file.close().map(drop)?)
    }
}

/// The file's schema, in which uuids are marked as such. Arrow has no type for them.
fn marked(schema: &Schema) -> Result<SchemaDescriptor> {
    let plain = ArrowSchemaConverter::new().convert(schema)?;
    let mark = |(stored, field): (&Arc<Stored>, &Arc<arrow_schema::Field>)| {
        if *field.data_type() != arrow::data_type(Type::Uuid) {
            return Ok(stored.clone());
        }
        let uuid = Stored::primitive_type_builder(field.name(), Physical::FIXED_LEN_BYTE_ARRAY).with_length(16);
        let uuid = uuid.with_repetition(stored.get_basic_info().repetition());
        uuid.with_logical_type(Some(LogicalType::Uuid)).build().map(Arc::new)
    };
    let fields = plain.root_schema().get_fields().iter().zip(schema.fields()).map(mark).collect::<Result<_, _>>()?;
    Ok(SchemaDescriptor::new(Arc::new(Stored::group_type_builder(plain.name()).with_fields(fields).build()?)))
}

/// The rows of a file.
pub fn read(file: File, mut meter: Meter) -> Result<impl Iterator<Item = Result<Chunk>> + Send> {
    // The file's own types, and not those that its writer had in memory, of which there are many more.
    let stored = ArrowReaderMetadata::load(&file, ArrowReaderOptions::new().with_skip_arrow_metadata(true));
    let stored = stored.context("it is truncated, or not a sound Parquet file")?;
    let mut parts = stored.metadata().row_groups().iter().flat_map(RowGroupMetaData::columns);
    if parts.any(|part| part.compression() == Compression::LZO) {
        bail!("it is compressed with LZO; write it with Snappy, Zstandard, gzip, Brotli or LZ4");
    }
    let int96 = int96_columns(&stored);
    let metadata = in_microseconds(&stored, &int96)?;
    let both = metadata.schema().fields().iter().zip(stored.parquet_schema().root_schema().get_fields());
    let fields: Vec<Field> = both.map(|(field, stored)| describe(field, stored)).collect();
    if fields.len() > COLUMNS_MAX {
        bail!("it has more than {COLUMNS_MAX} columns");
    }
    let total_rows = metadata.metadata().file_metadata().num_rows().max(1) as u64;
    let widest = metadata.metadata().row_groups().iter().map(row_bytes).max().unwrap_or(1);
    let batch_rows = (CHUNK_CELLS / fields.len().max(1)).min(CHUNK_BYTES / widest).max(1);
    let reader =
        |file, metadata| ParquetRecordBatchReaderBuilder::new_with_metadata(file, metadata).with_batch_size(batch_rows);
    let batches = reader(file.try_clone()?, metadata).build()?;
    // Only a second reading, in nanoseconds, shows what microseconds leave out of an INT96.
    let only_int96 = ProjectionMask::roots(stored.parquet_schema(), int96.iter().copied());
    let mut fine = (!int96.is_empty()).then(|| reader(file, stored).with_projection(only_int96).build()).transpose()?;

    // A file with no rows still has its columns.
    let first = Chunk::new(fields.clone(), true);
    let mut next_row = 1;
    let chunks = batches.map(move |batch| {
        let batch = batch.with_context(|| format!("it is damaged after row {}", next_row - 1))?;
        let mut chunk = Chunk::new(fields.clone(), true);
        chunk.rows.lines = Lines::run(next_row, batch.num_rows());
        for ((field, array), cells) in fields.iter().zip(batch.columns()).zip(&mut chunk.rows.batch.columns) {
            *cells = column(field, array, next_row, &mut chunk.faults);
        }
        if let Some(fine) = fine.as_mut().and_then(Iterator::next).transpose()? {
            for (&at, nanos) in int96.iter().zip(fine.columns()) {
                for row in cut_short(batch.column(at), nanos) {
                    chunk.faults.add_cell(next_row + row, &fields[at].name, TOO_FINE);
                }
            }
        }
        next_row += batch.num_rows() as u64;
        meter.add_share(batch.num_rows() as f64 / total_rows as f64);
        Ok(chunk)
    });
    Ok([Ok(first)].into_iter().chain(chunks))
}

/// The positions of the columns of timestamps as Spark and Impala store them.
fn int96_columns(stored: &ArrowReaderMetadata) -> Vec<usize> {
    let fields = stored.schema().fields().iter().zip(stored.parquet_schema().root_schema().get_fields());
    let is_int96 = fields.map(|(field, stored)| {
        matches!(field.data_type(), DataType::Timestamp(..)) && stored.get_physical_type() == Physical::INT96
    });
    is_int96.enumerate().filter_map(|(at, is_int96)| is_int96.then_some(at)).collect()
}

/// As nanoseconds, which is the default, an INT96 would wrap around after the year 2262.
fn in_microseconds(stored: &ArrowReaderMetadata, int96: &[usize]) -> Result<ArrowReaderMetadata> {
    let mut fields: Vec<_> = stored.schema().fields().iter().map(|field| field.as_ref().clone()).collect();
    int96.iter().for_each(|&at| fields[at].set_data_type(DataType::Timestamp(TimeUnit::Microsecond, None)));
    let options = ArrowReaderOptions::new().with_schema(Arc::new(Schema::new(fields)));
    Ok(ArrowReaderMetadata::try_new(stored.metadata().clone(), options)?)
}

/// The rows in which two readings of an INT96 column differ. Both sides wrap around alike.
fn cut_short(micros: &ArrayRef, nanos: &ArrayRef) -> impl Iterator<Item = u64> {
    let both =
        micros.as_primitive::<TimestampMicrosecondType>().iter().zip(nanos.as_primitive::<TimestampNanosecondType>());
    (0..).zip(both).filter(|(_, (micros, nanos))| micros.map(|at| at.wrapping_mul(1000)) != *nanos).map(|(row, _)| row)
}

/// Roughly what a row of this group takes once it is decoded.
fn row_bytes(group: &RowGroupMetaData) -> usize {
    let decoded = group
        .columns()
        .iter()
        .map(|column| column.unencoded_byte_array_data_bytes().unwrap_or_else(|| column.uncompressed_size()));
    (decoded.fold(0, i64::saturating_add) / group.num_rows().max(1)).max(1) as usize
}

fn describe(field: &arrow_schema::Field, stored: &Stored) -> Field {
    use DataType::*;
    let ty = match field.data_type() {
        Int8 | Int16 | Int32 | UInt8 | UInt16 | UInt32 => Some(Type::Int),
        UInt64 => Some(Type::Decimal { precision: 20, scale: 0 }),
        Float16 | Float32 => Some(Type::Float),
        Timestamp(..) => Some(Type::Timestamp),
        FixedSizeBinary(16) if stored.get_basic_info().logical_type_ref() == Some(&LogicalType::Uuid) => {
            Some(Type::Uuid)
        }
        FixedSizeBinary(_) => Some(Type::Bytes),
        Null | Time32(_) | Time64(_) | Decimal256(..) => Some(Type::Text),
        other => arrow::column_type(other),
    };
    let kind = ty.map_or_else(|| Kind::Unsupported(field.data_type().to_string()), Kind::Typed);
    Field { name: field.name().clone(), line: 1, kind }
}

/// The cells of `array`, with a fault and a null for each that no column can hold.
fn column(field: &Field, array: &ArrayRef, first_row: u64, faults: &mut Faults) -> Column {
    let Kind::Typed(ty) = field.kind else { return nulls(Type::Text, array.len()) };
    convert(array, ty).unwrap_or_else(|_| {
        let mut column = Column::new(ty);
        for row in 0..array.len() {
            let cell = convert(&array.slice(row, 1), ty).unwrap_or_else(|cause| {
                faults.add_cell(first_row + row as u64, &field.name, cause);
                nulls(ty, 1)
            });
            column.extend_from(&cell, 0..1);
        }
        column
    })
}

fn convert(array: &dyn Array, ty: Type) -> Result<Column> {
    let exact = CastOptions { safe: false, ..CastOptions::default() };
    let DataType::Timestamp(unit, _) = array.data_type() else {
        return Ok(arrow::from_array(&cast_with_options(array, &arrow::data_type(ty), &exact)?, ty)?);
    };
    // Arrow's own cast would drop nanoseconds without a word.
    let micros = |ticks: i64| match unit {
        TimeUnit::Second => ticks.checked_mul(1_000_000),
        TimeUnit::Millisecond => ticks.checked_mul(1000),
        TimeUnit::Microsecond => Some(ticks),
        TimeUnit::Nanosecond => (ticks % 1000 == 0).then_some(ticks / 1000),
    };
    let ticks = cast_with_options(array, &DataType::Int64, &exact)?;
    let cause = if *unit == TimeUnit::Nanosecond { TOO_FINE } else { "the time is not in the years 1 to 9999" };
    let times = ticks.as_primitive::<Int64Type>();
    let times = times.try_unary::<_, TimestampMicrosecondType, _>(|ticks| micros(ticks).context(cause))?;
    Ok(arrow::from_array(&times, ty)?)
}
