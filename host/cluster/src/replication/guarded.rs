//! Writes of one row that depend on the stored one: conditions and sums. The log gets the plain write that each comes to.

use wasmgrid_model::{Guard, PackedRow, PartitionId, Result, Ruling, WriteId, affinity_hash};

use super::replica::Keys;
use super::writes::check_change;
use super::{Begun, Replication};

impl Replication {
    /// The way of those that cannot go at once, or that fail their condition.
    pub(super) async fn write_guarded(
        &self,
        at: PartitionId,
        id: WriteId,
        row: &PackedRow,
        guard: &Guard,
    ) -> Result<Ruling> {
        let change = row.to_change()?;
        let key = affinity_hash(check_change(&self.map(), at, &change)?.get(0));
        let mut turn = match self.take_turn(at, Keys::One(key), id, "a conditional write".into()).await? {
            Begun::Done(answer) => return Ruling::from_answer(&answer),
            Begun::Turn(turn) => turn,
        };
        turn.look_at(std::slice::from_ref(&change)).await?;
        let (ruling, put) = turn.snapshot().rule(&change, guard)?;
        let changes = match (&ruling, put) {
            // It is logged all the same, or an earlier attempt that is still on its way could apply after all.
            (Ruling::Unmet(_), _) => Vec::new(),
            (_, Some(put)) => turn.complete(put.to_change()?).await?,
            (_, None) => turn.complete(change).await?,
        };
        turn.commit(changes, ruling.to_answer()).await.map(|()| ruling)
    }
}
