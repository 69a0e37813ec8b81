//! Requests whose answers wait for disks. Their limit is on silence, so a slow disk is not taken for a lost node.

use std::pin::pin;
use std::time::Duration;

use tokio::time::timeout;
use wasmgrid_model::Result;
use wasmgrid_net::message::{PeerRequest, PeerResponse, Response, unexpected};
use wasmgrid_net::{Pool, Reply, StreamChoice, Target};

use crate::peer::{from_peer, within};

/// How often a node says that it is still at work on a request.
const SIGN_INTERVAL: Duration = Duration::from_millis(300);

/// Waits for the answer for as long as the node gives a sign of life within each `silence_max`.
pub(super) async fn ask_patiently(
    pool: &Pool,
    target: Target<'_>,
    request: PeerRequest,
    stream: StreamChoice,
    silence_max: Duration,
) -> Result<PeerResponse> {
    let mut answers = within(pool, target.address, silence_max, pool.open(target, request, stream)).await?;
    loop {
        let response = within(pool, target.address, silence_max, answers.next()).await?;
        if let Some(answer) = from_peer(response.ok_or_else(unexpected)?)? {
            return Ok(answer);
        }
    }
}

/// The other side of [`ask_patiently`].
pub(super) async fn with_signs_of_life<T>(reply: &Reply, work: impl Future<Output = Result<T>>) -> Result<T> {
    let mut work = pin!(work);
    loop {
        if let Ok(outcome) = timeout(SIGN_INTERVAL, &mut work).await {
            return outcome;
        }
        // The work goes on without its caller, as it may be half done.
        let _ = reply.send(Response::Done).await;
    }
}
