//! Runs many executions of one `INSERT` as one statement, as JDBC's batches and `executemany` send them.
//!
//! Each is answered at once, but the answers stay in the output until the rows are in. If that fails they are taken back.

use std::sync::Arc;

use wasmgrid_expr::Expr;
use wasmgrid_model::{Reservation, Result};
use wasmgrid_sql::Statement;

use super::Session;
use super::extended::SMALL_BYTES;

/// A batch runs once its parameters take this much, or its answers fill the output.
const BATCH_BYTES_MAX: u64 = 4 << 20;

pub struct Batch {
    statement: Arc<Statement>,
    rows: Vec<Vec<Expr>>,
    /// Where the first row's answer is in the output.
    answers_at: usize,
    memory: Reservation,
}

impl Session {
    pub(super) fn is_batching(&self, statement: &Arc<Statement>) -> bool {
        self.batch.as_ref().is_some_and(|batch| Arc::ptr_eq(&batch.statement, statement))
    }

    /// Whether more executions may follow this one, or it follows others.
    pub(super) fn suits_batch(&self, statement: &Arc<Statement>, is_last: bool) -> bool {
        statement.is_batchable() && (self.batch.is_some() || !is_last && self.wire.next_tag() != Some(b'S'))
    }

    /// `memory` is that of large parameters.
    pub(super) async fn add_to_batch(
        &mut self,
        statement: &Arc<Statement>,
        parameters: Vec<Expr>,
        memory: Option<Reservation>,
    ) -> Result<()> {
        if !self.is_batching(statement) || self.batch.as_ref().is_some_and(|it| it.memory.bytes() > BATCH_BYTES_MAX) {
            self.run_batch().await?;
            self.begin_work(false);
            let (answers_at, memory) = (self.wire.output.len(), self.reserve(0)?);
            self.batch = Some(Batch { statement: statement.clone(), rows: Vec::new(), answers_at, memory });
        }
        let batch = self.batch.as_mut().expect("it was there, or has been made");
        batch.memory.grow(memory.map_or(SMALL_BYTES as u64, |it| it.bytes()))?;
        batch.rows.push(parameters);
        self.complete("INSERT", Some(1));
        Ok(())
    }

    /// Must come before any other statement runs, and before any output is sent.
    pub(super) async fn run_batch(&mut self) -> Result<()> {
        let Some(Batch { statement, rows, .. }) = &mut self.batch else { return Ok(()) };
        self.block.changes += 1;
        let (rows, work) = (std::mem::take(rows), self.block.work.as_mut());
        let run = Box::pin(self.seat.port.engine.execute_many(statement, rows, &self.caller, work));
        let outcome = self.wire.unless_gone(run).await;
        if outcome.is_ok() {
            self.batch = None;
        }
        self.forget_batch();
        outcome
    }

    /// Takes back the answers for rows that are not in.
    pub(super) fn forget_batch(&mut self) {
        if let Some(batch) = self.batch.take() {
            self.wire.output.truncate(batch.answers_at);
        }
    }
}
