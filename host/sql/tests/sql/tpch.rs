//! The TPC-H tables and queries, from the `tpchgen` crate. The benchmarks use them too.

use datafusion::arrow::array::{RecordBatch, RecordBatchReader};
use datafusion::arrow::compute::cast;
use datafusion::arrow::datatypes::{DataType, FieldRef};
use tpchgen::generators::*;
use tpchgen_arrow::*;
use wasmgrid_client::{Batch, CacheSpec, ColumnDef, Grid, Type};
use wasmgrid_store::arrow::{column_type, data_type, from_array};
use wasmgrid_workload::load_batches;

use super::oracle::Oracle;

/// The values of `:1`, `:2` and so on in each query.
const VALUES: [&str; 22] = [
    "90",
    "15,BRASS,EUROPE",
    "BUILDING,1995-03-15",
    "1993-07-01",
    "ASIA,1994-01-01",
    "1994-01-01,0.06,24",
    "FRANCE,GERMANY",
    "BRAZIL,AMERICA,ECONOMY ANODIZED STEEL",
    "green",
    "1993-10-01",
    "GERMANY,0.0001 / SCALE",
    "MAIL,SHIP,1994-01-01",
    "special,requests",
    "1995-09-01",
    "1996-01-01",
    "Brand#45,MEDIUM POLISHED,49,14,23,45,19,3,36,9",
    "Brand#23,MED BOX",
    "300",
    "Brand#12,Brand#23,Brand#34,1,10,20",
    "forest,1994-01-01,CANADA",
    "SAUDI ARABIA",
    "13,31,23,29,30,18,17",
];

/// One of the 22 queries, as a single statement.
pub fn query(number: usize, scale: f64) -> String {
    let mut text = tpchgen::q_and_a::queries::query(number as i32).unwrap().replace("day (3)", "day");
    let values: Vec<&str> = VALUES[number - 1].split(',').collect();
    for (at, value) in values.iter().enumerate().rev() {
        text = text.replace(&format!(":{}", at + 1), &value.replace("SCALE", &format!("{scale:?}")));
    }
    match text.replace("revenue:s", "revenue").split(';').collect::<Vec<_>>()[..] {
        [view, select, ..] if view.contains("create view") => {
            format!("{}) {select}", view.replacen("create view", "with", 1).replacen(") as", ") as (", 1))
        }
        _ => text,
    }
}

/// Fills the grid and an oracle. Lines are colocated with their orders, and supplies with their parts.
pub async fn load(grid: &Grid, scale: f64) -> Oracle {
    let group = CacheSpec { memory_only: true, partitions: Some(24), backups: Some(0), ..CacheSpec::default() };
    let everywhere = CacheSpec { memory_only: true, replicated: true, ..CacheSpec::default() };
    let child = |parent: &str| CacheSpec { colocate_with: Some(parent.into()), ..CacheSpec::default() };
    let tables: [(&str, &str, CacheSpec, Box<dyn RecordBatchReader + Send>); 8] = [
        ("region", "r_regionkey", everywhere.clone(), Box::new(RegionArrow::new(RegionGenerator::new(scale, 1, 1)))),
        ("nation", "n_nationkey", everywhere.clone(), Box::new(NationArrow::new(NationGenerator::new(scale, 1, 1)))),
        ("supplier", "s_suppkey", everywhere, Box::new(SupplierArrow::new(SupplierGenerator::new(scale, 1, 1)))),
        ("customer", "c_custkey", group.clone(), Box::new(CustomerArrow::new(CustomerGenerator::new(scale, 1, 1)))),
        ("part", "p_partkey", group.clone(), Box::new(PartArrow::new(PartGenerator::new(scale, 1, 1)))),
        (
            "partsupp",
            "ps_partkey,ps_suppkey",
            child("part"),
            Box::new(PartSuppArrow::new(PartSuppGenerator::new(scale, 1, 1))),
        ),
        ("orders", "o_orderkey", group, Box::new(OrderArrow::new(OrderGenerator::new(scale, 1, 1)))),
        (
            "lineitem",
            "l_orderkey,l_linenumber",
            child("orders"),
            Box::new(LineItemArrow::new(LineItemGenerator::new(scale, 1, 1))),
        ),
    ];
    let oracle = Oracle::new();
    for (name, key, placement, rows) in tables {
        let key: Vec<String> = key.split(',').map(String::from).collect();
        let columns = rows.schema().fields().iter().map(column).collect();
        let spec = CacheSpec { name: name.into(), columns, affinity: key.first().cloned(), key, ..placement };
        let batches: Vec<Batch> = rows.map(|rows| convert(&rows.unwrap(), &spec)).collect();
        load_batches(&grid.create_untyped(&spec).await.unwrap(), batches.iter().cloned()).await.unwrap();
        oracle.put(&spec, batches);
    }
    oracle
}

fn column(field: &FieldRef) -> ColumnDef {
    let ty = match field.data_type() {
        DataType::Int32 => Type::Int,
        DataType::Utf8View => Type::Text,
        other => column_type(other).unwrap(),
    };
    ColumnDef { nullable: false, ..ColumnDef::new(field.name(), ty) }
}

fn convert(rows: &RecordBatch, spec: &CacheSpec) -> Batch {
    let types = spec.columns.iter().map(|column| column.ty);
    let columns =
        rows.columns().iter().zip(types).map(|(array, ty)| from_array(&cast(array, &data_type(ty)).unwrap(), ty));
    Batch { columns: columns.map(Result::unwrap).collect() }
}
