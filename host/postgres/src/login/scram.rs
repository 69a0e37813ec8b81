//! The server's side of SCRAM-SHA-256 (RFC 5802 and 7677), with or without binding to the TLS channel. It does no I/O.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use wasmgrid_net::Verifier;

pub const PLAIN: &str = "SCRAM-SHA-256";
pub const BOUND: &str = "SCRAM-SHA-256-PLUS";

/// An exchange that waits for the client's proof.
pub struct Challenge {
    /// What the client's last message must begin with: the channel and the nonce.
    expected: String,
    client_first: String,
    /// The server's first message.
    pub text: String,
}

impl Challenge {
    /// Reads the client's first message. `channel` is the digest of the node's certificate, and `nonce` is random.
    pub fn new(mechanism: &str, message: &[u8], verifier: &Verifier, channel: &[u8], nonce: &[u8]) -> Option<Self> {
        // `y` says that the client saw no offer to bind, so somebody has removed it.
        let (header, channel) = match mechanism {
            PLAIN => ("n,,", &[][..]),
            BOUND => ("p=tls-server-end-point,,", channel),
            _ => return None,
        };
        let client_first = str::from_utf8(message).ok()?.strip_prefix(header)?;
        // The name is the one in the start-up message.
        let theirs = client_first.strip_prefix("n=")?.split(',').nth(1)?.strip_prefix("r=")?;
        let nonce = format!("{theirs}{}", STANDARD.encode(nonce));
        Some(Self {
            expected: format!("c={},r={nonce}", STANDARD.encode([header.as_bytes(), channel].concat())),
            client_first: client_first.into(),
            text: format!("r={nonce},s={},i={}", STANDARD.encode(&verifier.salt), verifier.iterations),
        })
    }

    /// The server's last message, if the client's proves that it has the password.
    pub fn verify(&self, message: &[u8], verifier: &Verifier) -> Option<String> {
        let proof = str::from_utf8(message).ok()?.strip_prefix(&self.expected)?.strip_prefix(",p=")?;
        let exchange = format!("{},{},{}", self.client_first, self.text, self.expected);
        let signature = verifier.countersign(exchange.as_bytes(), &STANDARD.decode(proof).ok()?)?;
        Some(format!("v={}", STANDARD.encode(signature)))
    }
}
