//! Serves transactions: their steps in this node's partitions, and the commits of which it is the home.

mod commit;
mod deadlocks;
mod sweep;

use std::collections::BTreeSet;

use wasmgrid_model::limits::TRANSACTION_PARTITIONS_MAX;
use wasmgrid_model::{Error, PartitionId, Result};
use wasmgrid_net::Reply;
use wasmgrid_net::message::{Act, Response, Share, TransactionRequest, TransactionResponse};

pub(crate) use self::commit::Commit;
pub(crate) use self::deadlocks::break_deadlocks;
pub(crate) use self::sweep::sweep;
use crate::Services;

/// Starts on a request whose role has been checked. A commit goes on if its caller goes away.
pub(crate) fn serve(services: &Services, request: TransactionRequest, reply: Reply) {
    let services = services.clone();
    tokio::spawn(async move { reply.finish(answer(&services, request).await) });
}

async fn answer(services: &Services, TransactionRequest { id, at, act }: TransactionRequest) -> Result<Response> {
    let participant = services.cluster.transactions();
    let response = match act {
        Act::Step(step) => {
            let (ticket, found) = participant.step(id, at, step).await?;
            TransactionResponse::Stepped { ticket, found }
        }
        Act::Keep(partitions) => {
            partitions.into_iter().for_each(|at| participant.keep(id, at));
            return Ok(Response::Done);
        }
        Act::Release(ticket) => return participant.release(id, at, ticket).await.map(|()| Response::Done),
        Act::Commit { write, own, others } => {
            check_partitions(at, &others)?;
            let commit = Commit { services, id, home: at, own, others, write, stamp_max: None };
            let verdict = Box::pin(commit.run(|rows| rows.to_le_bytes().into())).await?;
            let rows = |answer: Vec<u8>| answer.try_into().map_err(|_| Error::refused("that id belongs to a job"));
            TransactionResponse::Verdict(verdict.and_then(rows).map(u64::from_le_bytes))
        }
        Act::Prepare { home, share } => TransactionResponse::Verdict(participant.prepare(id, at, home, share).await),
        Act::Finish(committed) => return participant.finish(id, at, committed).await.map(|()| Response::Done),
        Act::Waits => TransactionResponse::Waits(participant.waits()),
        Act::Deadlocked => {
            participant.break_deadlock(id, at);
            return Ok(Response::Done);
        }
        Act::Ask => TransactionResponse::Outcome(participant.outcome(id, at).await?),
    };
    Ok(response.into())
}

fn check_partitions(home: PartitionId, others: &[(PartitionId, Share)]) -> Result<()> {
    let mut seen = BTreeSet::from([home]);
    if others.len() < TRANSACTION_PARTITIONS_MAX && others.iter().all(|(at, _)| seen.insert(*at)) {
        return Ok(());
    }
    Err(Error::refused(format!("a commit names at most {TRANSACTION_PARTITIONS_MAX} partitions, each once")))
}
