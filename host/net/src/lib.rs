//! QUIC, credentials and messages.

pub mod message;
