//! Asks the cluster, before the first write, for the rows that the input's rows depend on.

use std::time::Duration;

use anyhow::Result;
use futures::StreamExt;
use futures::stream::FuturesOrdered;
use wasmgrid_client::{Grid, UntypedCache};
use wasmgrid_model::Schema;
use wasmgrid_record::{Batch, Column};

use crate::check::Checked;
use crate::check::keys::describe;
use crate::faults::Faults;
use crate::{Progress, Stage};

const IN_FLIGHT_MAX: usize = 4;
/// The slowest link that the keys in flight are given time for, beyond the time-out.
const BYTES_PER_SECOND_MIN: usize = 128 << 10;

/// The questions about one input, and the faults that their answers show.
pub struct Lookups<'a> {
    pub grid: &'a Grid,
    pub schema: &'a Schema,
    pub checked: &'a Checked,
    pub progress: Progress,
    pub faults: Faults,
}

impl Lookups<'_> {
    /// Adds a fault for each row that has no row in `parent`.
    pub async fn parents(&mut self, parent: &str) -> Result<()> {
        if !self.checked.columns.contains(&self.schema.affinity) {
            return Ok(());
        }
        let (grid, parent) = (self.grid, self.grid.untyped(parent).await?.definition().clone());
        let (name, affinity) = (&parent.name, &self.schema.affinity_column().name);
        let why = format!("load `{name}` first, or check that `{affinity}` is the column that refers to it");
        let parent = &*parent;
        let lacking =
            |keys: Batch, timeout| async move { grid.with_timeout(timeout).lacking(parent, &keys.columns[0]).await };
        self.report_missing(name, &[self.schema.affinity], lacking, &why).await
    }

    /// Adds a fault for each new row, if the input lacks a column that cannot be null and has no default.
    pub async fn required(&mut self, cache: Option<&UntypedCache>) -> Result<()> {
        let Self { schema, checked, .. } = *self;
        let needed = schema.shown().filter(|(_, column)| !column.nullable && column.default.is_none());
        let absent = needed.map(|(at, _)| at).find(|at| !checked.columns.contains(at));
        let Some(absent) = absent.filter(|_| checked.rows.rows > 0) else { return Ok(()) };
        let why = format!("a new row needs the column `{}`, which is missing", schema.column(absent).name);
        let Some(cache) = cache.filter(|_| schema.key.iter().all(|at| checked.columns.contains(at))) else {
            self.faults.add(checked.header_line.unwrap_or(1), why);
            return Ok(());
        };
        let lacking = |keys: Batch, timeout| async move {
            let found = cache.with_timeout(timeout).get_all(keys, &schema.key[..1]).await?.found;
            Ok((0..found.len() as u32).filter(|&at| !found[at as usize]).collect())
        };
        self.report_missing(&cache.definition().name, &schema.key, lacking, &why).await
    }

    /// Asks `lacking`, with a time-out, for the positions of the rows whose cells in `columns` have no row in `cache`.
    async fn report_missing<F: Future<Output = wasmgrid_model::Result<Vec<u32>>>>(
        &mut self,
        cache: &str,
        columns: &[u16],
        lacking: impl Fn(Batch, Duration) -> F,
        why: &str,
    ) -> Result<()> {
        let Self { grid, schema, checked, .. } = *self;
        let names: Vec<String> = columns.iter().map(|&at| schema.column(at).name.clone()).collect();
        let key: Vec<usize> =
            columns.iter().filter_map(|at| checked.columns.iter().position(|other| other == at)).collect();
        let mut meter = self.progress.start(Stage::LookingUp, Some(checked.rows.bytes));
        let (mut unasked, mut asked) = (checked.rows.iter(), FuturesOrdered::new());
        loop {
            for rows in unasked.by_ref().take(IN_FLIGHT_MAX - asked.len()) {
                let rows = rows?;
                let (starts, keys) = runs(&rows.batch, &key);
                let sending = Duration::from_secs((IN_FLIGHT_MAX * keys.bytes() / BYTES_PER_SECOND_MIN) as u64);
                let answer = lacking(keys, grid.timeout() + sending);
                asked.push_back(async move { (rows, starts, answer.await) });
            }
            let Some((rows, starts, missing)) = asked.next().await else { return Ok(()) };
            meter.add(rows.batch.bytes());
            for run in missing?.into_iter().map(|run| run as usize) {
                let key = describe(&rows.batch, starts[run] as usize, &key, &names);
                for row in starts[run] as usize..starts.get(run + 1).map_or(rows.batch.len(), |&next| next as usize) {
                    self.faults.add(rows.lines.get(row), format_args!("`{cache}` has no row for {key}; {why}"));
                }
            }
        }
    }
}

/// The first row of each run that has the same cells in the columns `key`, and those cells. The rows of one parent
/// mostly come together, and one question does for them all.
fn runs(rows: &Batch, key: &[usize]) -> (Vec<u32>, Batch) {
    let cells: Vec<&Column> = key.iter().map(|&at| &rows.columns[at]).collect();
    let is_new =
        |&row: &u32| row == 0 || cells.iter().any(|cells| cells.get(row as usize) != cells.get(row as usize - 1));
    let starts: Vec<u32> = (0..rows.len() as u32).filter(is_new).collect();
    let mut keys = Batch::new(cells.iter().map(|cells| cells.ty()));
    keys.columns.iter_mut().zip(cells).for_each(|(to, from)| to.gather_from(from, &starts));
    (starts, keys)
}
