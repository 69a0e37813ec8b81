//! Asks other nodes, within a time.

use std::time::Duration;

use wasmgrid_model::{Error, Result};
use wasmgrid_net::message::{PeerRequest, PeerResponse, Response, unexpected};
use wasmgrid_net::{Pool, Target};

/// Makes one call within `limit`. `None` is a plain `Done`.
pub(crate) async fn ask(
    pool: &Pool,
    target: Target<'_>,
    request: PeerRequest,
    limit: Duration,
) -> Result<Option<PeerResponse>> {
    from_peer(within(pool, target.address, limit, pool.call(target, request)).await?)
}

/// Waits for a node at most so long, and then no longer trusts the connection.
pub(crate) async fn within<T>(
    pool: &Pool,
    address: &str,
    limit: Duration,
    call: impl Future<Output = Result<T>>,
) -> Result<T> {
    tokio::time::timeout(limit, call).await.unwrap_or_else(|_| {
        pool.reset(address);
        Err(Error::unanswered(format!("the node at {address} did not answer within {limit:?}")))
    })
}

pub(crate) fn from_peer(response: Response) -> Result<Option<PeerResponse>> {
    match response {
        Response::Peer(response) => Ok(Some(*response)),
        Response::Done => Ok(None),
        _ => Err(unexpected()),
    }
}
