//! Passwords for the PostgreSQL port, and what a node keeps in their place.

use std::fmt;
use std::num::NonZero;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use ring::rand::{SecureRandom, SystemRandom};
use ring::{digest, hmac, pbkdf2};

/// The least that clients accept. A password has 128 random bits, so more would only slow them.
const ITERATIONS: NonZero<u32> = NonZero::new(4096).unwrap();
const SALT_BYTES: usize = 16;

type Key = [u8; digest::SHA256_OUTPUT_LEN];

/// Checks a SCRAM-SHA-256 proof of a password, but cannot make one. It prints as PostgreSQL stores it.
pub struct Verifier {
    /// How often the client hashes its password.
    pub iterations: u32,
    /// What it hashes it with.
    pub salt: Vec<u8>,
    stored_key: Key,
    server_key: Key,
}

/// Bytes that nobody can guess.
pub fn secret_bytes<const N: usize>() -> [u8; N] {
    let mut bytes = [0; N];
    SystemRandom::new().fill(&mut bytes).expect("the system gives random bytes");
    bytes
}

impl Verifier {
    /// A new password, which a URL can hold as it is, and its verifier.
    pub fn generate() -> (String, Self) {
        let password = format!("{:032x}", u128::from_le_bytes(secret_bytes()));
        let (salt, mut salted) = (secret_bytes::<SALT_BYTES>(), Key::default());
        pbkdf2::derive(pbkdf2::PBKDF2_HMAC_SHA256, ITERATIONS, &salt, password.as_bytes(), &mut salted);
        let (stored_key, server_key) = (hash(&sign(&salted, b"Client Key")), sign(&salted, b"Server Key"));
        (password, Self { iterations: ITERATIONS.get(), salt: salt.into(), stored_key, server_key })
    }

    /// One that no password fits, for a name that no user has. It looks the same each time, as a real one does.
    pub fn decoy(secret: &[u8], name: &str) -> Self {
        let salt = sign(secret, name.as_bytes())[..SALT_BYTES].into();
        Self { iterations: ITERATIONS.get(), salt, stored_key: Key::default(), server_key: Key::default() }
    }

    /// Reads what it prints as.
    pub fn parse(text: &str) -> Option<Self> {
        let (hashing, keys) = text.strip_prefix("SCRAM-SHA-256$")?.split_once('$')?;
        let ((iterations, salt), (stored, server)) = (hashing.split_once(':')?, keys.split_once(':')?);
        let key = |text| Key::try_from(STANDARD.decode(text).ok()?).ok();
        let salt = STANDARD.decode(salt).ok().filter(|salt| salt.len() == SALT_BYTES)?;
        Some(Self { iterations: iterations.parse().ok()?, salt, stored_key: key(stored)?, server_key: key(server)? })
    }

    /// The server's signature of an exchange, if the client's `proof` of it is right.
    pub fn countersign(&self, exchange: &[u8], proof: &[u8]) -> Option<Key> {
        let (proof, mask) = (Key::try_from(proof).ok()?, sign(&self.stored_key, exchange));
        let client_key: Key = std::array::from_fn(|at| proof[at] ^ mask[at]);
        // The time that this takes tells nothing, as no client knows the mask, and so the hash.
        (hash(&client_key) == self.stored_key).then(|| sign(&self.server_key, exchange))
    }
}

impl fmt::Display for Verifier {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [salt, stored, server] = [&self.salt[..], &self.stored_key, &self.server_key].map(|it| STANDARD.encode(it));
        write!(f, "SCRAM-SHA-256${}:{salt}${stored}:{server}", self.iterations)
    }
}

fn sign(key: &[u8], text: &[u8]) -> Key {
    hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, key), text).as_ref().try_into().expect("a 32-byte digest")
}

fn hash(bytes: &[u8]) -> Key {
    digest::digest(&digest::SHA256, bytes).as_ref().try_into().expect("a 32-byte digest")
}
