//! Checks all of an input against a cache, and only then writes it.

mod lookups;
pub(crate) mod prepare;

use wasmgrid_client::{Grid, Transaction, UntypedCache};
use wasmgrid_model::{CacheSpec, ChangeKind, ColumnDef, Error, ErrorKind, Result, Schema};
use wasmgrid_record::Batch;

use self::lookups::Lookups;
use self::prepare::{Prepared, prepare, respell};
use crate::check::Checked;
use crate::chunk::nulls;
use crate::faults::Faults;
use crate::{Input, Options, Progress, Stage, plain};

/// A load that knows its cache, and has not read its input yet.
pub struct Load {
    grid: Grid,
    spec: CacheSpec,
    existing: Option<UntypedCache>,
}

/// A load whose input has no fault. Nothing has been written or created yet.
pub struct CheckedLoad {
    load: Load,
    schema: Schema,
    checked: Checked,
    remarks: Vec<String>,
}

impl Load {
    /// Finds the cache that `wanted` names.
    ///
    /// If `wanted` has a key, a cache that is not there will be created, with the input's columns; those in `wanted`
    /// set the types of some. One that is there must then agree with it, so that the same load can be run again.
    pub async fn open(grid: &Grid, wanted: CacheSpec) -> Result<Self> {
        let existing = match grid.untyped(&wanted.name).await {
            Ok(cache) if wanted.key.is_empty() => cache,
            Ok(cache) => agreeing(grid, cache, wanted)?,
            Err(error) if error.kind() != ErrorKind::NotFound => return Err(error),
            Err(error) if wanted.key.is_empty() => {
                return Err(Error::not_found(format!("{error}; to create it from the input, pass --key")));
            }
            Err(_) => return Ok(Self { grid: grid.clone(), spec: wanted, existing: None }),
        };
        Ok(Self { grid: grid.clone(), spec: existing.definition().spec(&grid.map())?, existing: Some(existing) })
    }

    /// Whether it will create the cache, which takes an admin's credentials.
    pub fn creates(&self) -> bool {
        self.existing.is_none()
    }

    /// Reads all of `input`, and looks up the rows that it depends on. The error lists the first faults.
    pub async fn check(mut self, mut input: Input, options: Options, progress: Progress) -> Result<CheckedLoad> {
        let (name, unit) = (input.name.clone(), input.unit());
        let (spec, new_in) = (self.spec, self.existing.is_none().then(|| self.grid.map()));
        input.progress = progress.clone();
        // Off the runtime's thread, which keeps the connections alive meanwhile.
        let prepared = tokio::task::spawn_blocking(move || prepare(&input, spec, new_in.as_deref(), &options)).await;
        let Prepared { spec, checked, remarks } = prepared.map_err(Into::into).flatten().map_err(plain)?;
        self.spec = spec;

        let (grid, schema) = (&self.grid, self.spec.schema()?);
        let mut lookups = Lookups { grid, schema: &schema, checked: &checked, progress, faults: Faults::default() };
        if let Some(parent) = self.spec.colocate_with.as_ref().filter(|_| !self.spec.allow_orphans) {
            lookups.parents(parent).await.map_err(plain)?;
        }
        lookups.required(self.existing.as_ref()).await.map_err(plain)?;
        lookups.faults.refuse(&name, unit).map_err(plain)?;
        Ok(CheckedLoad { load: self, schema, checked, remarks })
    }
}

impl CheckedLoad {
    /// The columns that the cache will be created with, unless it exists.
    pub fn new_columns(&self) -> Option<&[ColumnDef]> {
        self.load.creates().then_some(&self.schema.columns)
    }

    /// How many rows the input has.
    pub fn rows(&self) -> u64 {
        self.checked.rows.rows
    }

    /// A sentence on each choice that may surprise the user, such as a column that is text because of one cell.
    pub fn remarks(&self) -> &[String] {
        &self.remarks
    }

    /// Creates the cache if need be, and writes the rows. After an error of the kind `Partial` or `OutcomeUnknown`, the
    /// same load finishes the work, unless the cache makes its keys; after any other, nothing has changed.
    pub async fn write(&self, progress: Progress) -> Result<()> {
        let Load { grid, spec, existing } = &self.load;
        if let Some(cache) = existing {
            return self.fill(cache, &progress).await;
        }
        let cache = grid.create_untyped(spec).await?;
        match self.fill(&cache, &progress).await {
            Err(error) if !is_partial(&error) => Err(undo(grid, &cache, error).await),
            filled => filled,
        }
    }

    /// Writes the rows as part of a transaction. The cache must exist.
    pub async fn write_in(&self, transaction: &Transaction, progress: Progress) -> Result<()> {
        let Load { spec, existing, .. } = &self.load;
        let absent = || Error::not_found(format!("`{}` does not exist, and a transaction creates no cache", spec.name));
        let (cache, Checked { columns, rows, .. }) = (existing.as_ref().ok_or_else(absent)?, &self.checked);
        let mut meter = progress.start(Stage::Writing, Some(rows.bytes));
        for rows in rows.iter() {
            let batch = rows.map_err(plain)?.into_owned().batch;
            meter.add(batch.bytes());
            transaction.write(cache, ChangeKind::Put, columns, self.widened(cache, batch)).await?;
        }
        Ok(())
    }

    /// Adds the columns that the input first had after these rows.
    fn widened(&self, cache: &UntypedCache, mut batch: Batch) -> Batch {
        let (rows, late) = (batch.len(), &self.checked.columns[batch.columns.len()..]);
        batch.columns.extend(late.iter().map(|&at| nulls(cache.schema().column(at).ty, rows)));
        batch
    }

    async fn fill(&self, cache: &UntypedCache, progress: &Progress) -> Result<()> {
        self.send_all(cache, progress).await.map_err(|error| match error {
            _ if is_partial(&error) && cache.definition().makes_key(&self.checked.columns) => Error::new(
                error.kind(),
                format!("{error}\nthe rows were given new keys, so loading them again repeats some"),
            ),
            _ if is_partial(&error) => {
                Error::new(error.kind(), format!("{error}\nonce that is mended, the same command finishes the load"))
            }
            _ => error,
        })
    }

    async fn send_all(&self, cache: &UntypedCache, progress: &Progress) -> Result<()> {
        let Checked { columns, rows, .. } = &self.checked;
        let mut meter = progress.start(Stage::Writing, Some(rows.bytes));
        let mut loader = cache.loader(ChangeKind::Put, columns);
        for rows in rows.iter() {
            let batch = match rows {
                Ok(rows) => rows.into_owned().batch,
                Err(error) if loader.flush().await? > 0 => return Err(plain(error).with_kind(ErrorKind::Partial)),
                Err(error) => return Err(plain(error)),
            };
            meter.add(batch.bytes());
            loader.send(self.widened(cache, batch)).await?;
        }
        loader.finish().await.map(drop)
    }
}

/// Refuses a cache that is not as `wanted` would have created it.
fn agreeing(grid: &Grid, cache: UntypedCache, mut wanted: CacheSpec) -> Result<UntypedCache> {
    let columns: Vec<ColumnDef> = cache.schema().shown().map(|(_, column)| column.clone()).collect();
    respell(&mut wanted, &columns);
    let is_there = |given: &&ColumnDef| columns.iter().any(|column| column.name == given.name && column.ty == given.ty);
    if let Some(given) = wanted.columns.iter().find(|given| !is_there(given)) {
        let name = &wanted.name;
        return Err(Error::refused(format!(
            "`{name}` exists, and has no column `{given}`; leave that out, or drop the cache"
        )));
    }
    grid.matching(cache, &wanted)
}

/// Drops a cache that was created and took no row, and returns the error to report.
async fn undo(grid: &Grid, cache: &UntypedCache, cause: Error) -> Error {
    let name = &cache.definition().name;
    if cache.is_empty().await == Ok(true) && grid.drop_cache(name).await.is_ok() {
        return cause.context(format_args!("nothing was written, and `{name}` was dropped again"));
    }
    cause.with_kind(ErrorKind::Partial).context(format_args!("`{name}` was created, but not filled"))
}

fn is_partial(error: &Error) -> bool {
    matches!(error.kind(), ErrorKind::Partial | ErrorKind::OutcomeUnknown)
}
