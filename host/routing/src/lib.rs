//! Gets a request to the nodes that serve its partitions, through failures. A client and a node that coordinates a
//! call use the same code.
//!
//! | To | Use |
//! | --- | --- |
//! | ask one node, and another if it fails | [`Router::call`], or [`Router::retry`] for more than one message |
//! | cover many partitions, each exactly once | [`Router::fan_out`] |
//! | do so at one moment | [`Router::fan_out_at_once`], or any request through [`Router::at_snapshot`] |
//! | run a job in either way | [`Dispatch`] |
//! | keep a call open to every primary | [`Router::subscribe`] |
//! | take a transaction's steps | [`Router::step`], with a [`Presence`] for each of its [`Attempts`] |
//! | fix the nodes beforehand, as a query's plan does | [`primaries`], then [`until_lost`] beside the work |
//!
//! The retry loop and the fan-out take a closure that makes one [`Attempt`]. An error from it with
//! [`Retry::Soon`](wasmgrid_model::Retry::Soon) is retried by the newest map until the router's time-out; any other is
//! final.

mod attempt;
mod defaults;
mod dispatch;
mod fan_out;
mod follower;
mod moment;
mod nodes;
mod relays;
mod retry;
mod router;
mod subscription;
mod transaction;
mod tries;
mod write_ids;

pub use attempt::Attempt;
pub use dispatch::{Dispatch, OnLog, Yield, describe_module, fetch_module, keep_module};
pub use fan_out::{Piece, list_causes};
pub use nodes::{primaries, until_lost};
pub use retry::{Policy, Route};
pub use router::Router;
pub use subscription::Subscription;
pub use transaction::{Activity, Attempts, Presence};
