//! Reads files as `load` does, up to its first request to the cluster.

mod inference;
#[cfg(feature = "parquet")]
mod parquet;
mod random;
mod refusals;
mod spellings;
mod values;

use wasmgrid_model::{CacheSpec, ClusterMap, ColumnDef};
use wasmgrid_record::Batch;

use crate::chunk::nulls;
use crate::load::prepare::{Prepared, prepare};
use crate::*;

/// The columns and rows of a file that was accepted.
#[derive(Debug)]
struct Loaded {
    columns: Vec<ColumnDef>,
    rows: Batch,
    remarks: Vec<String>,
}

impl Loaded {
    /// The rows, with `|` between cells and quotes around text.
    fn lines(&self) -> Vec<String> {
        let line = |row| self.rows.columns.iter().map(|cells| cells.get(row).quoted()).collect::<Vec<_>>().join("|");
        (0..self.rows.len()).map(line).collect()
    }
}

/// Loads a file into a cache with these `columns`, the first being its key; with none, into a new one with the key `id`.
fn load(name: &str, content: impl AsRef<[u8]>, columns: &str, flags: &str) -> Result<Loaded, String> {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join(name);
    std::fs::write(&path, content).unwrap();
    let (mut spec, options) = settings(flags);
    spec.columns.extend(ColumnDef::parse_list(columns).unwrap());
    if spec.key.is_empty() {
        spec.key = vec![spec.columns.first().map_or("id", |column| &column.name).to_owned()];
    }
    let new_in = columns.is_empty().then(ClusterMap::default);
    let prepared = Input::open(&path).and_then(|input| prepare(&input, spec, new_in.as_ref(), &options).map_err(plain));
    let Prepared { spec, checked, remarks } = prepared.map_err(|error| error.to_string())?;

    let mut rows = Batch::new(spec.columns.iter().map(|column| column.ty));
    for part in checked.rows.iter() {
        let part = &part.unwrap().batch;
        part.check().unwrap();
        for (position, to) in (0..).zip(&mut rows.columns) {
            let from = checked.columns.iter().position(|&at| at == position).and_then(|at| part.columns.get(at));
            to.extend_from(from.unwrap_or(&nulls(to.ty(), part.len())), 0..part.len());
        }
    }
    Ok(Loaded { columns: spec.columns, rows, remarks })
}

/// What these flags of `wasmgrid load` ask for.
fn settings(flags: &str) -> (CacheSpec, Options) {
    let (mut spec, mut options) = (CacheSpec { name: "cache".into(), ..CacheSpec::default() }, Options::default());
    for flag in flags.split("--").skip(1) {
        match flag.trim().split_once(' ').unwrap_or((flag, "")) {
            ("key", names) => spec.key = names.split(',').map(String::from).collect(),
            ("affinity", name) => spec.affinity = Some(name.into()),
            ("index", name) => spec.indexes.push(name.into()),
            ("encoding", name) => options.encoding = Some(name.parse().unwrap()),
            ("delimiter", mark) => options.delimiter = Some(mark.parse().unwrap()),
            ("decimal-separator", "point") => options.decimal_separator = Some(DecimalSeparator::Point),
            ("decimal-separator", "comma") => options.decimal_separator = Some(DecimalSeparator::Comma),
            ("date-order", "mdy") => options.date_order = Some(DateOrder::MonthFirst),
            ("null", text) => options.null = Some(text.into()),
            ("skip-unknown", "") => options.skip_unknown = true,
            _ => panic!("no test has needed --{flag} before"),
        }
    }
    (spec, options)
}

#[track_caller]
fn assert_refused(result: Result<Loaded, String>, parts: &[&str]) {
    let message = result.map(|loaded| loaded.lines()).expect_err(parts[0]);
    for part in parts {
        assert!(message.contains(part), "{part:?} is not in: {message}");
    }
}

fn gzip(content: impl AsRef<[u8]>) -> Vec<u8> {
    let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    std::io::Write::write_all(&mut encoder, content.as_ref()).unwrap();
    encoder.finish().unwrap()
}
