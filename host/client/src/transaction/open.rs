//! Transactions that last until they are committed or dropped, and what a node's SQL does with one.

use std::ops::Deref;
use std::sync::Arc;

use wasmgrid_model::{GroupId, PartitionId, Result, TransactionId};
use wasmgrid_net::message::{Lent, LockedRead, Stay, Ticket};
use wasmgrid_record::Batch;
use wasmgrid_routing::{Activity, Attempts};

use super::{Parts, Transaction};
use crate::Grid;

/// A [`Transaction`] that nothing runs again, for work that cannot be a closure. Dropping it rolls it back.
///
/// It waits for other transactions, and has a conflict only in a deadlock or with the loss of a primary.
#[derive(Debug)]
pub struct OpenTransaction(Transaction);

/// What a step has done.
#[doc(hidden)]
pub struct Stepped {
    pub ticket: Ticket,
    pub wrote: bool,
    /// Whether it waited for a lock.
    pub waited: bool,
}

impl Grid {
    /// Begins a transaction, with no round trip. Prefer [`Grid::transaction`], which deals with conflicts itself.
    pub fn begin(&self) -> OpenTransaction {
        self.attempt(TransactionId { interactive: true, ..Attempts::of_client(&self.router).id() })
    }

    /// Begins this attempt.
    #[doc(hidden)]
    pub fn attempt(&self, id: TransactionId) -> OpenTransaction {
        OpenTransaction(Transaction(Arc::new(Parts::new(self.clone(), id))))
    }

    /// Goes on with a client's attempt, until [`OpenTransaction::give_back`].
    #[doc(hidden)]
    pub fn borrow(&self, Lent { id, stays }: Lent) -> Result<OpenTransaction> {
        let borrowed = self.attempt(id);
        borrowed.0.0.take_over(stays).map(|()| borrowed)
    }
}

impl OpenTransaction {
    /// Commits. After an error of kind [`Conflict`](crate::ErrorKind::Conflict), do all its work again in a new one.
    pub async fn commit(self) -> Result<()> {
        self.0.0.commit().await.map(drop)
    }

    /// Rolls back, and waits until its locks are free. It fails with a conflict if it had lost any, so that what it
    /// read may never have stood together.
    pub async fn rollback(self) -> Result<()> {
        self.0.0.release().await
    }

    /// Leaves the locks to the lender.
    #[doc(hidden)]
    pub async fn give_back(self) -> Result<Vec<Stay>> {
        self.0.0.give_back().await
    }
}

impl Deref for OpenTransaction {
    type Target = Transaction;

    fn deref(&self) -> &Transaction {
        &self.0
    }
}

impl Drop for OpenTransaction {
    fn drop(&mut self) {
        drop(self.0.0.end_on_drop());
    }
}

/// For a node's SQL, which must itself see to it that nothing is committed after a failure.
#[doc(hidden)]
impl Transaction {
    pub fn attempt(&self) -> TransactionId {
        self.0.id
    }

    /// The groups in which it has taken steps.
    pub fn groups(&self) -> Vec<GroupId> {
        self.0.groups()
    }

    /// While the result lives, the transaction is not idle.
    pub fn activity(&self) -> Result<Activity> {
        self.0.presence()?.activity()
    }

    /// Takes a lock, and gives the row if it reads one.
    pub async fn lock(&self, at: PartitionId, read: LockedRead) -> Result<Option<Batch>> {
        Ok(self.0.lock(at, read).await?.into_iter().next().map(|row| row.rows))
    }

    /// Takes a step of the caller's own making, from the ticket so far.
    pub async fn step_by<T, F>(&self, at: PartitionId, step: impl FnOnce(Option<Ticket>) -> F) -> Result<T>
    where
        F: Future<Output = Result<(Stepped, T)>>,
    {
        let (mut part, _gate) = self.0.part(at).await?;
        let (Stepped { ticket, wrote, waited }, value) = step(part.ticket).await?;
        (part.ticket, part.written, part.contended) = (Some(ticket), part.written || wrote, part.contended || waited);
        Ok(value)
    }

    /// Notes that others may have staged changes in a partition that it has locked.
    pub async fn note_written(&self, at: PartitionId) -> Result<()> {
        self.0.part(at).await.map(|(mut part, _gate)| part.written = true)
    }
}
