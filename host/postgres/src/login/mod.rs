//! From a new connection to a session: TLS, the start-up message, and a password or certificate.

mod scram;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use bytes::BytesMut;
use futures::FutureExt;
use pgwire::messages::response::ErrorResponse;
use pgwire::messages::startup::{
    Authentication, GssEncRequest, NegotiateProtocolVersion, PasswordMessageFamily, SecretKey, SslRequest, Startup,
};
use pgwire::messages::{Message, PgWireFrontendMessage as Frontend};
use ring::digest;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::time::{Instant, sleep, timeout_at};
use tokio_rustls::TlsAcceptor;
use tokio_rustls::rustls::server::NoServerSessionStorage;
use wasmgrid_model::{Error, Result, SqlState, User};
use wasmgrid_net::{Credentials, Role, Verifier, role_of, secret_bytes};

use self::scram::{BOUND, Challenge, PLAIN};
use crate::limits::{LOGIN_PENALTY, LOGIN_TIME_MAX};
use crate::port::{Port, Seat};
use crate::session::Session;
use crate::settings::Settings;
use crate::wire::{Wire, fields};
use crate::{DATABASE, brief, refused, unsupported};

/// The first byte of a client that starts with TLS.
const HANDSHAKE: u8 = 22;
const CANCEL_CODE: i32 = 80_877_102;
/// A node that has just started, or lost its leader, soon has a lease.
const LEASE_WAIT_MAX: Duration = Duration::from_secs(3);

/// The node's side of TLS.
pub struct Tls {
    acceptor: TlsAcceptor,
    /// The digest of its certificate, to which a password's proof can be bound.
    channel: digest::Digest,
}

impl Tls {
    pub fn new(credentials: &Credentials) -> Result<Self> {
        let mut config = credentials.open_tls()?;
        config.alpn_protocols = vec![b"postgresql".into()];
        (config.send_tls13_tickets, config.session_storage) = (0, Arc::new(NoServerSessionStorage {}));
        let channel = digest::digest(&digest::SHA256, credentials.certificate());
        Ok(Self { acceptor: Arc::new(config).into(), channel })
    }
}

/// Gives a session, or tells the client why not. A request to cancel is served here.
pub async fn log_in(port: &Arc<Port>, mut stream: TcpStream) -> Option<Box<Session>> {
    let deadline = Instant::now() + LOGIN_TIME_MAX;
    let address = stream.peer_addr().ok()?;
    if let Opening::Cancel(key) = timeout_at(deadline, open(&mut stream)).await.ok()?? {
        return cancel(port, key, async { drop(stream) }).await;
    }
    let stream = timeout_at(deadline, port.tls.acceptor.accept(stream)).await.ok()?;
    let stream = stream.inspect_err(|error| tracing::debug!(%address, %error, "no TLS with a client")).ok()?;
    let mut wire = Wire::new(stream, port.cluster.memory());
    let admitted = match timeout_at(deadline, wire.receive()).await.ok()? {
        Ok(Frontend::Startup(startup)) => timeout_at(deadline, admit(port, &mut wire, startup)).await.ok()?,
        Ok(Frontend::CancelRequest(request)) => {
            let SecretKey::I32(secret) = request.secret_key else { return None };
            return cancel(port, u64::from(request.pid as u32) << 32 | u64::from(secret as u32), wire.close(None))
                .await;
        }
        other => Err(other.err()?),
    };
    match admitted {
        Ok((seat, role, settings)) => return Some(Box::new(Session::new(wire, seat, role, settings))),
        Err(error) if error.state() == SqlState::INVALID_PASSWORD => {
            // Not the name, for which people type their password.
            tracing::warn!(%address, "a login to the PostgreSQL port had a wrong name or password");
            port.failed_logins.fetch_add(1, Relaxed);
            sleep(LOGIN_PENALTY).await;
            wire.close(Some(error)).await;
        }
        Err(error) => wire.close(Some(error)).await,
    }
    None
}

enum Opening {
    Tls,
    Cancel(u64),
}

/// Reads what comes before TLS, and not a byte more, so that nothing sent in the clear can pass for encrypted.
async fn open(stream: &mut TcpStream) -> Option<Opening> {
    let mut head = [0; 8];
    if stream.peek(&mut head[..1]).await.ok()? == 1 && head[0] == HANDSHAKE {
        return Some(Opening::Tls);
    }
    stream.read_exact(&mut head).await.ok()?;
    if GssEncRequest::is_gss_enc_request_packet(&head) {
        stream.write_all(b"N").await.ok()?;
        stream.read_exact(&mut head).await.ok()?;
    }
    if SslRequest::is_ssl_request_packet(&head) {
        return stream.write_all(b"S").await.ok().map(|()| Opening::Tls);
    }
    if head[4..] == CANCEL_CODE.to_be_bytes() {
        return stream.read_u64().await.ok().map(Opening::Cancel);
    }
    let (message, mut answer) = ("this port needs TLS; connect with sslmode=require or verify-full", BytesMut::new());
    let refusal = ErrorResponse::new(fields("FATAL", SqlState::INVALID_AUTHORIZATION_SPECIFICATION, message));
    refusal.encode(&mut answer).ok()?;
    stream.write_all(&answer).await.ok()?;
    // Closing a socket with bytes unread would reset it, and could lose the answer.
    let _ = stream.read(&mut [0; 1024]).now_or_never();
    None
}

/// The client waits for `close` before it goes on. A wrong key is slowed like a wrong password.
async fn cancel(port: &Port, key: u64, close: impl Future<Output = ()>) -> Option<Box<Session>> {
    let is_known = port.cancel_anywhere(key).await;
    close.await;
    if !is_known {
        sleep(LOGIN_PENALTY).await;
    }
    None
}

async fn admit(port: &Arc<Port>, wire: &mut Wire, startup: Startup) -> Result<(Seat, Role, Settings)> {
    let mut given = startup.parameters;
    let unknown: Vec<String> =
        given.extract_if(.., |name, _| name.starts_with("_pq_.")).map(|(name, _)| name).collect();
    if startup.protocol_number_minor > 0 || !unknown.is_empty() {
        wire.send(NegotiateProtocolVersion::new(Startup::PROTOCOL_VERSION_3_0, unknown));
    }
    await_lease(port).await?;
    let name = given.remove("user").unwrap_or_default();
    let certified = wire.tls().peer_certificates().and_then(|chain| role_of(chain.first()?));
    let (role, user) = match certified.filter(|role| role.name() == name) {
        Some(role) => (role.min(Role::Admin), None),
        None => prove(port, wire, &name).await.map(|user| (user.role, Some(user)))?,
    };
    wire.send(Authentication::Ok);
    let seat = port.seat(user)?;
    let settings = settings(Settings::new(name, role, (seat.key >> 32) as i32), given)?;
    wire.trust();
    Ok((seat, role, settings))
}

/// Without a lease the node may not know of a dropped user, and could serve nothing.
async fn await_lease(port: &Port) -> Result<()> {
    let deadline = Instant::now() + LEASE_WAIT_MAX;
    while !port.cluster.membership().is_leased() {
        if Instant::now() > deadline {
            let message = "the node is not part of a working cluster just now; connect to another, or try again";
            return Err(Error::unavailable(message).with_state(SqlState::CANNOT_CONNECT_NOW));
        }
        sleep(Duration::from_millis(20)).await;
    }
    Ok(())
}

async fn prove(port: &Port, wire: &mut Wire, name: &str) -> Result<User> {
    let map = port.cluster.map();
    let (user, decoy) = (map.users.get(name), Verifier::decoy(&map.cluster.to_le_bytes(), name));
    let verifier = user.and_then(|user| Verifier::parse(&user.verifier)).unwrap_or(decoy);
    let wrong =
        || refused(SqlState::INVALID_PASSWORD, format!("password authentication failed for user \"{}\"", brief(name)));

    let first = ask(wire, Authentication::SASL(vec![BOUND.into(), PLAIN.into()])).await?;
    let first = first.into_sasl_initial_response().map_err(|_| wrong())?;
    let (channel, nonce) = (port.tls.channel.as_ref(), secret_bytes::<18>());
    let challenge = Challenge::new(&first.auth_method, &first.data.unwrap_or_default(), &verifier, channel, &nonce);
    let challenge = challenge.ok_or_else(wrong)?;

    let last = ask(wire, Authentication::SASLContinue(challenge.text.clone().into())).await?;
    let signature = challenge.verify(&last.into_sasl_response().map_err(|_| wrong())?.data, &verifier);
    let (user, signature) = user.zip(signature).ok_or_else(wrong)?;
    wire.send(Authentication::SASLFinal(signature.into()));
    Ok(user.clone())
}

async fn ask(wire: &mut Wire, question: Authentication) -> Result<PasswordMessageFamily> {
    wire.send(question);
    wire.flush().await?;
    match wire.receive().await? {
        Frontend::PasswordMessageFamily(answer) => Ok(answer),
        _ => Err(wire.violated("expected a SASL response; use a driver that has SCRAM-SHA-256")),
    }
}

/// Applies the rest of a start-up message.
fn settings(mut settings: Settings, mut given: BTreeMap<String, String>) -> Result<Settings> {
    if let Some(other) = given.remove("database").filter(|name| name != DATABASE) {
        let message = format!("database \"{}\" does not exist; the only one is `{DATABASE}`", brief(&other));
        return Err(refused(SqlState::INVALID_CATALOG_NAME, message));
    }
    if given.remove("replication").is_some_and(|wanted| !["false", "off", "no", "0"].contains(&&*wanted)) {
        return Err(unsupported("a replication connection", "follow a table with `wasmgrid watch`"));
    }
    // A backslash keeps a space within a word. No zero byte can be in the text.
    let options = given.remove("options").unwrap_or_default().replace("\\ ", "\0");
    for option in options.split_ascii_whitespace().filter(|word| *word != "-c") {
        let option = option.trim_start_matches("--").trim_start_matches("-c").replace('\0', " ");
        let (name, value) = option.split_once('=').ok_or_else(|| {
            refused(SqlState::SYNTAX_ERROR, format!("`{}` is not an option; write -c NAME=VALUE", brief(&option)))
        })?;
        settings.set(&name.replace('-', "_"), value)?;
    }
    given.iter().try_for_each(|(name, value)| settings.set(name, value))?;
    settings.between_transactions();
    Ok(settings)
}
