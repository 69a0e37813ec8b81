//! Who may ask. The secret is in the path and not in a cookie, which a browser would send to every port of the host.

use std::fmt;

use axum::extract::{Request, State};
use axum::http::{HeaderName, HeaderValue, StatusCode, header};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use ring::digest::{SHA256, digest};
use wasmgrid_client::{Error, Result};

const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; \
                      base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'";
const HEADERS: [(HeaderName, &str); 4] = [
    (header::CONTENT_SECURITY_POLICY, POLICY),
    (header::REFERRER_POLICY, "same-origin"),
    (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
    (header::CACHE_CONTROL, "no-store"),
];

#[derive(Clone, Copy)]
pub struct Secret([u8; 16]);

impl Secret {
    pub fn new() -> Result<Self> {
        let random = ring::rand::generate(&ring::rand::SystemRandom::new());
        Ok(Self(random.map_err(|_| Error::unavailable("the system gave no random bytes"))?.expose()))
    }

    /// By their hashes, so that the time taken says nothing of the secret.
    fn is(self, text: &str) -> bool {
        digest(&SHA256, self.to_string().as_bytes()).as_ref() == digest(&SHA256, text.as_bytes()).as_ref()
    }
}

impl fmt::Display for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&hex::encode(self.0))
    }
}

pub async fn check(State(secret): State<Secret>, request: Request, next: Next) -> Response {
    let mut response = match refusal(secret, &request) {
        Some(refusal) => refusal.into_response(),
        None => next.run(request).await,
    };
    response.headers_mut().extend(HEADERS.map(|(name, value)| (name, HeaderValue::from_static(value))));
    response
}

fn refusal(secret: Secret, request: &Request) -> Option<(StatusCode, &'static str)> {
    let text = |name| request.headers().get(name).map(|value: &HeaderValue| value.to_str().unwrap_or_default());
    let host = text(header::HOST).unwrap_or_default();
    // Any port, since a tunnel may have another.
    if !matches!(host.split_once(':').map_or(host, |(name, _)| name), "127.0.0.1" | "localhost") {
        return Some((StatusCode::MISDIRECTED_REQUEST, "The console answers only at 127.0.0.1 or localhost.\n"));
    }
    if text(header::ORIGIN).is_some_and(|origin| origin.strip_prefix("http://") != Some(host)) {
        return Some((StatusCode::FORBIDDEN, "The console answers only its own page.\n"));
    }
    let is_known = secret.is(request.uri().path().split('/').nth(1).unwrap_or_default());
    (!is_known).then_some((StatusCode::FORBIDDEN, "Open the whole address that the command printed.\n"))
}
