//! Writing the rows of a query. It gives a row for each that it has written.

use async_trait::async_trait;
use wasmgrid_model::Result;

use super::chunk::Gathering;
use super::{Chunk, Env, Operator, Rows, open_as};
use crate::plan::{Plan, ids};
use crate::write::{Edit, Edited, Write};

/// Rows are written this many at a time, so that each partition gets few and large edits.
const LOT_ROWS: usize = 1 << 16;
const LOT_BYTES: usize = 8 << 20;

struct Writing<'a> {
    input: Option<Rows<'a>>,
    write: &'a Write,
    edit: Edit,
    env: Env,
}

pub async fn open<'a>(input: &'a Plan, write: &'a Write, env: &Env) -> Result<Rows<'a>> {
    let edit = write.edit.resolved(&env.run.parameters, env.run.now_micros, env.site.checks_writes())?;
    let input = Some(open_as(input, &ids(&write.source()), env).await?);
    Ok(Box::new(Writing { input, write, edit, env: env.clone() }))
}

#[async_trait]
impl Operator for Writing<'_> {
    async fn next(&mut self) -> Result<Option<Chunk>> {
        while self.input.is_some() {
            let (lot, bytes) = self.lot().await?;
            if lot.rows == 0 {
                break;
            }
            // The rows as columns, and again by partition.
            let _copies = self.env.budget().hold(2 * bytes)?;
            let source = lot.finish([], self.env.budget())?;
            let (write, site) = (self.write, &self.env.site);
            let (rows, mut identities) = (write.given_rows(&source.chunk)?, Vec::new());
            for (column, count) in write.identities_needed(&rows) {
                identities.push((column, site.identities(&write.cache, column, count).await?));
            }
            let mut edited = Edited::default();
            for (edit, rows) in write.edits(&self.edit, rows, &identities, self.env.run.now_micros)? {
                edited = site.edit(&write.cache, &edit, &rows).await?;
            }
            let written = write.result(source.chunk, edited);
            if written.rows > 0 {
                return Ok(Some(written));
            }
        }
        Ok(None)
    }
}

impl Writing<'_> {
    /// The next rows to write together, and what a copy of them takes.
    async fn lot(&mut self) -> Result<(Gathering, usize)> {
        let (mut lot, mut bytes) = (Gathering::new(self.env.budget()), 0);
        while let Some(input) = &mut self.input
            && (self.write.needs_all_rows() || lot.rows < LOT_ROWS && bytes < LOT_BYTES)
        {
            match input.next().await? {
                Some(chunk) => {
                    bytes += chunk.copied_bytes();
                    lot.push(chunk)?;
                }
                None => self.input = None,
            }
        }
        Ok((lot, bytes))
    }
}
