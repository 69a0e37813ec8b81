//! QUIC, credentials and messages.
//!
//! A connection carries QUIC streams of frames. Small requests share one stream, so that a burst of them costs one
//! packet; a request that moves many rows gets its own, and with it back-pressure.

mod authority;
mod calls;
mod credentials;
mod endpoint;
mod frame;
mod link;
#[allow(missing_docs, reason = "rkyv does not carry the docs of a variant's fields over to its resolver")]
pub mod message;
mod offers;
mod outbox;
mod password;
mod pool;
mod port;
mod reply;
mod server;
mod socket;
mod threads;

pub use authority::{Issued, ROOT_FILE, issue_certificates, issue_certificates_for};
pub use calls::PROMPT_TIME_MAX;
pub use credentials::{Credentials, role_of};
pub use endpoint::{Endpoint, IO_THREADS_MAX};
pub use frame::FRAME_BYTES_MAX;
pub use link::{Responses, StreamChoice};
pub use password::{Verifier, secret_bytes};
pub use pool::{Pool, Target};
pub use reply::Reply;
pub use server::{Handler, Server};
pub use socket::note_job_in_place;
pub use wasmgrid_model::Role;

#[cfg(test)]
mod tests;
#[cfg(test)]
mod wire;
