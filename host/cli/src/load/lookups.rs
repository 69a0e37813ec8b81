//! Asks the cluster, before the first write, for the rows that the input's rows depend on.

use anyhow::Result;
use futures::{StreamExt, TryStreamExt, stream};
use wasmgrid_client::{Grid, UntypedCache};
use wasmgrid_model::Schema;
use wasmgrid_record::{Batch, Column};

use super::check::Checked;
use super::check::keys::describe;
use super::faults::Faults;
use crate::output::progress;

const IN_FLIGHT_MAX: usize = 4;

/// Adds a fault for each row that has no row in `parent`.
pub async fn parents(grid: &Grid, parent: &str, schema: &Schema, checked: &Checked, faults: &mut Faults) -> Result<()> {
    let parent = grid.untyped(parent).await?.definition().clone();
    let (name, affinity) = (&parent.name, &schema.affinity_column().name);
    let why = format!("load `{name}` first, or check that `{affinity}` is the column that refers to it");
    let lacking = async |keys: Batch| grid.lacking(&parent, &keys.columns[0]).await;
    report_missing(name, lacking, schema, &[schema.affinity], checked, &why, faults).await
}

/// Adds a fault for each new row, if the input lacks a column that cannot be null.
pub async fn required(
    schema: &Schema,
    cache: Option<&UntypedCache>,
    checked: &Checked,
    faults: &mut Faults,
) -> Result<()> {
    let lacking = schema.all().into_iter().find(|at| !schema.column(*at).nullable && !checked.columns.contains(at));
    let Some(lacking) = lacking.filter(|_| checked.rows.rows > 0) else { return Ok(()) };
    let why = format!("a new row needs the column `{}`, which is missing", schema.column(lacking).name);
    let Some(cache) = cache else {
        faults.add(checked.header_line.unwrap_or(1), why);
        return Ok(());
    };
    let lacking = async |keys: Batch| {
        let found = cache.get_all(keys, &schema.key[..1]).await?.found;
        Ok((0..found.len() as u32).filter(|&at| !found[at as usize]).collect())
    };
    report_missing(&cache.definition().name, lacking, schema, &schema.key, checked, &why, faults).await
}

/// Asks `lacking` for the positions of the rows whose cells in `columns` have no row in `cache`.
async fn report_missing(
    cache: &str,
    lacking: impl AsyncFn(Batch) -> wasmgrid_model::Result<Vec<u32>>,
    schema: &Schema,
    columns: &[u16],
    checked: &Checked,
    why: &str,
    faults: &mut Faults,
) -> Result<()> {
    let names: Vec<String> = columns.iter().map(|&at| schema.column(at).name.clone()).collect();
    let key: Vec<usize> =
        columns.iter().filter_map(|at| checked.columns.iter().position(|other| other == at)).collect();
    let bar = progress(Some(checked.rows.bytes), "Looking up");
    let lookups = stream::iter(checked.rows.iter()).map(async |rows| {
        let rows = rows?;
        let cells: Vec<&Column> = key.iter().map(|&at| &rows.batch.columns[at]).collect();
        // The rows of one parent mostly come together, and one question does for them all.
        let is_new =
            |&row: &u32| row == 0 || cells.iter().any(|cells| cells.get(row as usize) != cells.get(row as usize - 1));
        let starts: Vec<u32> = (0..rows.batch.len() as u32).filter(is_new).collect();
        let mut keys = Batch::new(cells.iter().map(|cells| cells.ty()));
        keys.columns.iter_mut().zip(cells).for_each(|(to, from)| to.gather_from(from, &starts));
        anyhow::Ok((rows, starts, lacking(keys).await?))
    });
    let mut lookups = std::pin::pin!(lookups.buffered(IN_FLIGHT_MAX));
    while let Some((rows, starts, missing)) = lookups.try_next().await? {
        bar.inc(rows.batch.bytes() as u64);
        for run in missing.into_iter().map(|run| run as usize) {
            let key = describe(&rows.batch, starts[run] as usize, &key, &names);
            for row in starts[run] as usize..starts.get(run + 1).map_or(rows.batch.len(), |&next| next as usize) {
                faults.add(rows.lines.get(row), format_args!("`{cache}` has no row for {key}; {why}"));
            }
        }
    }
    Ok(())
}
