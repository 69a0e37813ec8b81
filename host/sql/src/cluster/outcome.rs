//! What a statement gives to a caller in this process.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use arrow_array::ArrayRef;
use arrow_array::cast::AsArray;
use arrow_array::types::Int64Type;
use futures::Stream;
use tokio::sync::mpsc;
use wasmgrid_client::Transaction;
use wasmgrid_expr::ResultColumn;
use wasmgrid_model::{PartitionId, Result};
use wasmgrid_routing::Activity;

use super::planned::Planned;
use crate::budget::Held;
use crate::error::fault;
use crate::exec::Chunk;

/// What a statement did, and its rows.
pub struct Outcome {
    /// PostgreSQL's name for it, such as `SELECT` or `CREATE TABLE`.
    pub command: &'static str,
    /// The rows that it wrote or removed, if it is a statement that does.
    pub count: Option<u64>,
    /// Remarks for its user.
    pub notices: Vec<String>,
    /// None if it is a statement that gives no rows.
    pub columns: Arc<[ResultColumn]>,
    /// Its rows.
    pub rows: Rows,
    pub(super) plan: Option<Arc<Planned>>,
    /// A partition of this node's that a short query read.
    pub(super) near: Option<PartitionId>,
}

/// A statement's rows. They are all there only if the stream ends without an error. Dropping it stops the query.
#[derive(Default)]
pub struct Rows {
    ready: std::vec::IntoIter<Part>,
    _held: Option<Held>,
    rest: Option<mpsc::Receiver<Result<Lot>>>,
    /// The transaction, which is not idle while rows are awaited.
    within: Option<(Transaction, Option<Activity>)>,
}

/// Some rows of a result.
pub enum Part {
    /// Any number of rows, which may be none.
    Arrays {
        /// An array of `SqlType::arrow()` for each column.
        columns: Vec<ArrayRef>,
        /// Their length.
        rows: usize,
    },
    /// One row as it is stored, packed as [`cells`](wasmgrid_record::cells).
    Row(Vec<u8>),
}

/// The rows that a running query hands over at once.
pub(super) struct Lot {
    pub parts: Vec<Part>,
    pub held: Held,
    /// With the last, how many rows there were in all.
    pub total: Option<u64>,
}

impl Outcome {
    /// That of a statement that gives no rows and counts none.
    pub(crate) fn done(command: &'static str) -> Self {
        let (notices, columns, rows) = Default::default();
        Self { command, count: None, notices, columns, rows, plan: None, near: None }
    }

    /// That of a plan, which has written `count` rows if it writes.
    pub(super) fn of(plan: &Arc<Planned>, count: u64, rows: Rows) -> Self {
        let (command, count, columns) =
            (plan.command(), plan.writes().then_some(count), plan.result().described.clone());
        Self { command, count, notices: Vec::new(), columns, rows, plan: Some(plan.clone()), near: None }
    }

    /// Refuses a write's rows if an int, which was worked out in 64 bits, does not fit its column's type.
    pub(super) fn check_ranges(&self) -> Result<()> {
        for part in self.rows.ready.as_slice() {
            let Part::Arrays { columns, .. } = part else { continue };
            for (array, ResultColumn { ty, .. }) in columns.iter().zip(&*self.columns) {
                let ints = array.as_primitive_opt::<Int64Type>();
                if ints.is_some_and(|ints| ints.iter().flatten().any(|int| !ty.kind.holds(int))) {
                    return Err(ty.result_out_of_range());
                }
            }
        }
        Ok(())
    }
}

impl Rows {
    pub(super) fn all(parts: Vec<Part>) -> Self {
        Self { ready: parts.into_iter(), ..Self::default() }
    }

    pub(super) fn starting(first: Lot, rest: mpsc::Receiver<Result<Lot>>, within: Option<Transaction>) -> Self {
        let rest = first.total.is_none().then_some(rest);
        let within = within.filter(|_| rest.is_some()).map(|transaction| (transaction, None));
        Self { ready: first.parts.into_iter(), _held: Some(first.held), rest, within }
    }

    /// Takes them all, if they are at hand in one part, and no more than this many.
    pub(super) fn take_few(&mut self, rows_max: usize) -> Option<std::vec::IntoIter<Part>> {
        let are_few = match self.ready.as_slice() {
            [] | [Part::Row(_)] => self.rest.is_none(),
            [Part::Arrays { rows, .. }] => self.rest.is_none() && *rows <= rows_max,
            _ => false,
        };
        are_few.then(|| std::mem::take(&mut self.ready))
    }
}

impl Stream for Rows {
    type Item = Result<Part>;

    fn poll_next(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        let this = self.get_mut();
        loop {
            if let Some(part) = this.ready.next() {
                return Poll::Ready(Some(Ok(part)));
            }
            let Some(rest) = &mut this.rest else { return Poll::Ready(None) };
            if let Some((transaction, activity @ None)) = &mut this.within {
                *activity = transaction.activity().ok();
            }
            let next = ready!(rest.poll_recv(context)).unwrap_or_else(|| Err(fault("a query ended without a word")));
            this.within.iter_mut().for_each(|(_, activity)| *activity = None);
            this.rest.take_if(|_| !matches!(next, Ok(Lot { total: None, .. })));
            match next {
                Ok(Lot { parts, held, .. }) => (this.ready, this._held) = (parts.into_iter(), Some(held)),
                Err(error) => return Poll::Ready(Some(Err(error))),
            }
        }
    }
}

impl From<Chunk> for Part {
    fn from(Chunk { columns, rows }: Chunk) -> Self {
        Self::Arrays { columns, rows }
    }
}
