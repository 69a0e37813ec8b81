//! A query's result, in the grid's own names and types.

use std::sync::Arc;

use wasmgrid_expr::{ResultColumn, to_column};
use wasmgrid_model::{ErrorKind, Result};
use wasmgrid_record::Batch;

use crate::bind::Shown;
use crate::exec::{Chunk, Env, Rows, open_as};
use crate::plan::{Column, Plan, ids};

/// The columns of a result.
pub struct Output {
    pub names: Vec<String>,
    pub columns: Vec<Column>,
    /// The same, as PostgreSQL's clients are told of them.
    pub described: Arc<[ResultColumn]>,
}

impl Output {
    pub fn new(Shown { result, described }: Shown) -> Self {
        let (names, columns) = result.into_iter().unzip();
        Self { names, columns, described: described.into() }
    }

    /// Starts a plan, for these columns.
    pub async fn open<'a>(&self, plan: &'a Plan, env: &Env) -> Result<Rows<'a>> {
        open_as(plan, &ids(&self.columns), env).await
    }

    /// A batch with no rows.
    pub fn empty(&self) -> Batch {
        Batch::new(self.columns.iter().map(|column| column.ty.result_type()))
    }

    /// Adds rows to a batch of these columns. It fails, naming the column, on a value that is outside its type.
    pub fn append(&self, to: &mut Batch, rows: &Chunk) -> Result<()> {
        let convert = |((array, column), name): ((_, &Column), &String)| {
            to_column(array, column.ty)
                .map_err(|error| error.context(format_args!("column `{name}`")).with_kind(ErrorKind::JobFailed))
        };
        let columns = rows.columns.iter().zip(&self.columns).zip(&self.names).map(convert).collect::<Result<_>>()?;
        let rows = Batch { columns };
        if to.is_empty() {
            *to = rows;
        } else {
            to.extend_from(&rows, 0..rows.len());
        }
        Ok(())
    }
}
