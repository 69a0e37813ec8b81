//! Plain DataFusion in one process, over tables in memory. The benchmarks use it too.

use std::sync::Arc;

use datafusion::arrow::array::{ArrayRef, RecordBatch};
use datafusion::arrow::compute::cast;
use datafusion::arrow::datatypes::DataType;
use datafusion::datasource::MemTable;
use datafusion::prelude::{SessionConfig, SessionContext};
use wasmgrid_client::{Batch, CacheSpec, QueryRows, Value};
use wasmgrid_store::arrow::{data_type, from_array, schema, to_record_batch};

pub struct Oracle(SessionContext);

impl Oracle {
    pub fn new() -> Self {
        let config = SessionConfig::new().set_bool("datafusion.sql_parser.parse_float_as_decimal", true);
        Self(SessionContext::new_with_config(config))
    }

    /// Adds or replaces a table, with its batches dealt to the cores.
    pub fn put(&self, spec: &CacheSpec, batches: impl IntoIterator<Item = Batch>) {
        let schema = schema(&spec.schema().unwrap().columns);
        let mut shares = vec![Vec::new(); self.0.copied_config().target_partitions()];
        for (at, rows) in (0..shares.len()).cycle().zip(batches) {
            shares[at].push(to_record_batch(schema.clone(), rows).unwrap());
        }
        self.0.deregister_table(&spec.name).unwrap();
        self.0.register_table(&spec.name, Arc::new(MemTable::try_new(schema, shares).unwrap())).unwrap();
    }

    pub async fn run(&self, text: &str) -> datafusion::error::Result<Vec<RecordBatch>> {
        self.0.sql(text).await?.collect().await
    }

    /// Says how `rows` differ from its own answer, order apart.
    pub async fn check(&self, text: &str, rows: &QueryRows) -> Result<(), String> {
        let (mut expected, mut places) = (Vec::new(), Vec::new());
        for part in self.run(text).await.map_err(|error| format!("one process fails: {error}"))? {
            let scale = |array: &ArrayRef| {
                if let DataType::Decimal128(_, scale) = array.data_type() { Some(*scale as u8) } else { None }
            };
            places = part.columns().iter().map(scale).collect();
            assert_eq!(part.num_columns(), rows.columns().len());
            let convert = |(at, column): (usize, &wasmgrid_client::ColumnDef)| {
                from_array(&cast(part.column(at), &data_type(column.ty)).unwrap(), column.ty).unwrap()
            };
            let part = Batch { columns: rows.columns().iter().enumerate().map(convert).collect() };
            expected.extend((0..part.len()).map(|row| line(&part.row(row), &places)));
        }
        let mut found: Vec<String> = rows.iter().map(|row| line(&row.values(), &places)).collect();
        found.sort_unstable();
        expected.sort_unstable();
        match (0..found.len().max(expected.len())).find(|&at| found.get(at) != expected.get(at)) {
            None => Ok(()),
            Some(at) => {
                let (counts, rows) = ((found.len(), expected.len()), (found.get(at), expected.get(at)));
                Err(format!("the grid and one process give {counts:?} rows; the first to differ are {rows:?}"))
            }
        }
    }
}

/// The last digits of a sum of floats depend on the order of adding, and DataFusion cuts a quotient after fewer `places`.
fn line(row: &[Value], places: &[Option<u8>]) -> String {
    let cell = |(at, value): (usize, &Value)| match (value, places.get(at)) {
        (Value::Float(number), _) => format!("{number:.9e}"),
        (Value::Decimal(number), Some(&Some(kept))) if kept < number.scale() => {
            format!("{}e-{kept}", number.mantissa() / 10i128.pow((number.scale() - kept).into()))
        }
        _ => value.to_string(),
    };
    row.iter().enumerate().map(cell).collect::<Vec<_>>().join("|")
}
