//! Reads files as `load` does, up to its first request to the cluster.

mod inference;
#[cfg(feature = "parquet")]
mod parquet;
mod random;
mod refusals;
mod spellings;

use clap::Parser;
use wasmgrid_model::ClusterMap;
use wasmgrid_record::Batch;

use super::*;

#[derive(Parser)]
struct Line {
    #[command(flatten)]
    args: Args,
}

/// The columns and rows of a file that was accepted.
#[derive(Debug)]
struct Loaded {
    columns: Vec<ColumnDef>,
    rows: Batch,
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
    let Line { args } = Line::parse_from(["load", "cache", "file"].into_iter().chain(flags.split_whitespace()));
    let mut spec = args.settings.spec("cache").unwrap();
    spec.columns.extend(ColumnDef::parse_list(columns).unwrap());
    if spec.key.is_empty() {
        spec.key = vec![spec.columns.first().map_or("id", |column| &column.name).to_owned()];
    }
    let new_in = columns.is_empty().then(ClusterMap::default);
    let prepared = Input::open(&path).and_then(|input| prepare(&input, spec, new_in.as_ref(), &args.options));
    let Prepared { spec, checked, .. } = prepared.map_err(|error| format!("{error:#}"))?;

    let mut rows = Batch::new(spec.columns.iter().map(|column| column.ty));
    for part in checked.rows.iter() {
        let part = &part.unwrap().batch;
        part.check().unwrap();
        for (position, to) in (0..).zip(&mut rows.columns) {
            let from = checked.columns.iter().position(|&at| at == position).and_then(|at| part.columns.get(at));
            to.extend_from(from.unwrap_or(&nulls(to.ty(), part.len())), 0..part.len());
        }
    }
    Ok(Loaded { columns: spec.columns, rows })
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
