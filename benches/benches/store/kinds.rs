//! What rows of other kinds cost: real ones, and ones that nothing compresses. Each kind fills one partition.
//!
//! `STORE_CSV` may list CSV files as `PATH` does folders, such as Chinook's. The first column of each is its key.

use std::fs::File;
use std::hint::black_box;
use std::path::Path;
use std::sync::Arc;
use std::time::Instant;

use datafusion::arrow::array::RecordBatchReader;
use datafusion::arrow::compute::cast;
use datafusion::arrow::csv::ReaderBuilder;
use datafusion::arrow::csv::reader::Format;
use datafusion::arrow::datatypes::{DataType, FieldRef};
use tpchgen::generators::{LineItemGenerator, OrderGenerator};
use tpchgen_arrow::{LineItemArrow, OrderArrow};
use wasmgrid_model::{CacheDef, CacheId, Change, ChangeKind, ColumnDef, GroupId, Memory, Schema};
use wasmgrid_record::{Batch, Type, ValueRef};
use wasmgrid_store::arrow::{column_type, data_type, from_array};
use wasmgrid_store::{Partition, Rows};

const TPCH_SCALE: f64 = 0.03;
const RANDOM_ROWS: usize = 150_000;
const ROWS_PER_CHANGE: usize = 1000;
const GETS: usize = 50_000;

pub fn report() {
    println!("                              bytes a row             ns a row            ns a cell    ns");
    println!("rows of              count  unsealed   sealed   unsealed   and sealed       scan     get");
    measure(
        "lineitem",
        &["l_orderkey", "l_linenumber"],
        read(LineItemArrow::new(LineItemGenerator::new(TPCH_SCALE, 1, 1))),
    );
    measure("orders", &["o_orderkey"], read(OrderArrow::new(OrderGenerator::new(TPCH_SCALE, 1, 1))));
    measure("random ints", &["id"], random("id int, value bytes"));
    measure("random bytes", &["id"], random("id bytes, value bytes"));
    for path in std::env::var_os("STORE_CSV").iter().flat_map(std::env::split_paths) {
        let (columns, rows) = read_csv(&path);
        measure(&path.file_stem().unwrap().to_string_lossy(), &[&columns[0].name.clone()], (columns, rows));
    }
}

fn measure(name: &str, key: &[&str], (columns, rows): (Vec<ColumnDef>, Batch)) {
    let key: Vec<String> = key.iter().map(|&name| name.into()).collect();
    let schema = Schema::new(&columns, &key, Some(&key[0])).unwrap();
    let (id, all, count) = (CacheId(1), schema.all(), rows.len());
    let keys = Batch { columns: schema.key.iter().map(|&at| rows.columns[usize::from(at)].clone()).collect() };
    let cache = Arc::new(CacheDef::new(id, GroupId(1), name, schema));
    let mut order: Vec<u32> = (0..count as u32).collect();
    fastrand::Rng::with_seed(1).shuffle(&mut order);
    let change = |listed: &[u32]| {
        let mut some = rows.empty_like();
        some.gather_from(&rows, listed);
        [Change { cache: id, kind: ChangeKind::Put, columns: all.clone(), rows: some }]
    };
    let changes: Vec<[Change; 1]> = order.chunks(ROWS_PER_CHANGE).map(change).collect();
    let load = |seals: bool| {
        let partition = Partition::new(&Memory::unlimited());
        partition.set_caches(std::slice::from_ref(&cache));
        let time = nanoseconds(count, || {
            for change in &changes {
                partition.apply(change);
                if seals {
                    partition.upkeep();
                }
            }
            if seals {
                partition.settle();
            }
        });
        (partition.bytes() as f64 / count as f64, time, partition.snapshot())
    };
    let ((plain_bytes, plain_time, _), (sealed_bytes, sealed_time, snapshot)) = (load(false), load(true));

    let mut out = rows.empty_like();
    let scan = nanoseconds(count * all.len(), || {
        let mut cursor = snapshot.scan(id, &all, Rows::All).unwrap();
        while cursor.fill(&mut out, 4096) {
            black_box(&mut out).truncate(0);
        }
    });
    let get = nanoseconds(GETS, || {
        for &row in order.iter().cycle().take(GETS) {
            out.truncate(0);
            assert!(snapshot.get(id, &keys, row as usize, &all, &mut out).unwrap());
        }
    });
    println!(
        "{name:<18} {count:>7} {plain_bytes:>9.1} {sealed_bytes:>8.1} {plain_time:>10.0} {sealed_time:>12.0} \
         {scan:>10.2} {get:>7.0}"
    );
}

fn nanoseconds(count: usize, work: impl FnOnce()) -> f64 {
    let start = Instant::now();
    work();
    start.elapsed().as_nanos() as f64 / count as f64
}

/// Rows with a random key and 64 random bytes.
fn random(columns: &str) -> (Vec<ColumnDef>, Batch) {
    let (columns, mut random) = (ColumnDef::parse_list(columns).unwrap(), fastrand::Rng::with_seed(2));
    let (mut rows, mut bytes) = (Batch::new(columns.iter().map(|column| column.ty)), [0; 80]);
    for _ in 0..RANDOM_ROWS {
        random.fill(&mut bytes);
        let key =
            if columns[0].ty == Type::Int { ValueRef::Int(random.i64(..)) } else { ValueRef::Bytes(&bytes[..16]) };
        rows.columns[0].push(key).unwrap();
        rows.columns[1].push(ValueRef::Bytes(&bytes[16..])).unwrap();
    }
    (columns, rows)
}

fn read_csv(path: &Path) -> (Vec<ColumnDef>, Batch) {
    let open = || File::open(path).unwrap_or_else(|error| panic!("{}: {error}", path.display()));
    let (schema, _) = Format::default().with_header(true).infer_schema(open(), None).unwrap();
    read(ReaderBuilder::new(Arc::new(schema)).with_header(true).build(open()).unwrap())
}

fn read(reader: impl RecordBatchReader) -> (Vec<ColumnDef>, Batch) {
    let column = |field: &FieldRef| {
        let ty = match field.data_type() {
            DataType::Int32 => Type::Int,
            DataType::Timestamp(..) => Type::Timestamp,
            other => column_type(other).unwrap_or(Type::Text),
        };
        ColumnDef::new(field.name(), ty)
    };
    let columns: Vec<ColumnDef> = reader.schema().fields().iter().map(column).collect();
    let mut rows = Batch::new(columns.iter().map(|column| column.ty));
    for batch in reader.map(Result::unwrap) {
        for (array, out) in batch.columns().iter().zip(&mut rows.columns) {
            let cells = from_array(&cast(array, &data_type(out.ty())).unwrap(), out.ty()).unwrap();
            out.extend_from(&cells, 0..cells.len());
        }
    }
    (columns, rows)
}
