//! A connection's messages in both directions, buffered so that a round trip is one read and one write.

use std::time::Duration;

use bytes::BytesMut;
use pgwire::messages::response::{ErrorResponse, NoticeResponse};
use pgwire::messages::{DecodeContext, Message, PgWireFrontendMessage, ProtocolVersion};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio_rustls::server::TlsStream;
use wasmgrid_model::{Error, Memory, Reservation, Result, SqlState};

use crate::limits::{LOGIN_MESSAGE_BYTES_MAX, MESSAGE_BYTES_MAX};
use crate::{refused, value};

/// Output is sent once there is this much, and input is read ahead until there is.
pub const BUFFER_BYTES: usize = 64 << 10;
/// The room that a read is offered. Ordinary messages and their decoded forms are counted as part of the connection.
const READ_BYTES: usize = 4 << 10;
/// A client may send a statement and hang up. If that statement is quick, it still counts.
const GRACE: Duration = Duration::from_secs(1);
/// How long a last message may take to leave.
const FAREWELL_TIME_MAX: Duration = Duration::from_secs(1);

pub struct Wire {
    stream: TlsStream<TcpStream>,
    input: BytesMut,
    /// Whole messages that have not been sent, from `sent` on.
    pub output: Vec<u8>,
    sent: usize,
    scratch: BytesMut,
    context: DecodeContext,
    /// For a large message, from when it is announced until the next is read.
    large: Reservation,
    /// Whether the connection is lost, or no message can be found in what it sends.
    pub is_broken: bool,
}

impl Wire {
    pub fn new(stream: TlsStream<TcpStream>, memory: &Memory) -> Self {
        let mut context = DecodeContext::new(ProtocolVersion::PROTOCOL3_0);
        (context.awaiting_frontend_ssl, context.authentication_in_progress) = (false, true);
        let (input, output, scratch) = Default::default();
        Self { stream, input, output, sent: 0, scratch, context, large: memory.reservation(), is_broken: false }
    }

    pub fn tls(&self) -> &tokio_rustls::rustls::ServerConnection {
        self.stream.get_ref().1
    }

    /// From now on, messages may be large.
    pub fn trust(&mut self) {
        self.context.authentication_in_progress = false;
    }

    /// The type of the next message, if that has begun to arrive.
    pub fn next_tag(&self) -> Option<u8> {
        self.input.first().copied()
    }

    /// The same, once it has.
    pub async fn peek(&mut self) -> Result<u8> {
        self.shrink();
        self.fill(1).await.map(|()| self.input[0])
    }

    /// The next message. The first is a start-up message or a request to cancel.
    pub async fn receive(&mut self) -> Result<PgWireFrontendMessage> {
        self.shrink();
        let start = usize::from(!self.context.awaiting_frontend_startup);
        self.fill(start + 4).await?;
        let length = u32::from_be_bytes(*self.input[start..].first_chunk().expect("it was filled")) as usize;
        let most = if self.context.authentication_in_progress { LOGIN_MESSAGE_BYTES_MAX } else { MESSAGE_BYTES_MAX };
        if !(4..=most).contains(&length) {
            return Err(self.violated(format!("a message has 4 to {most} bytes, not {length}; send less at once")));
        }
        if length > 4 * BUFFER_BYTES {
            // The buffer, the decoded message, and the values that are read from that.
            self.large.grow(3 * length as u64).map_err(|error| self.broken(error))?;
        }
        self.fill(start + length).await?;
        let text = check_text(&self.input[..start + length]);
        let message = PgWireFrontendMessage::decode(&mut self.input, &self.context);
        self.context.awaiting_frontend_startup = false;
        match message {
            Ok(Some(message)) => text.map(|()| message),
            Ok(None) => Err(self.violated("a message is too short")),
            Err(error) => Err(self.violated(format!("a message is malformed: {error}"))),
        }
    }

    /// Runs `work`, and drops it if the client goes away meanwhile. The engine's futures are large, so they come boxed.
    pub async fn unless_gone<T>(&mut self, work: impl Future<Output = Result<T>> + Unpin) -> Result<T> {
        let gone = async {
            while self.input.len() < BUFFER_BYTES {
                if !self.read().await {
                    return tokio::time::sleep(GRACE).await;
                }
            }
            std::future::pending().await
        };
        tokio::select! {
            biased;
            outcome = work => outcome,
            () = gone => Err(self.lost()),
        }
    }

    pub fn send(&mut self, message: impl Message) {
        self.scratch.clear();
        match message.encode(&mut self.scratch) {
            Ok(()) => self.output.extend_from_slice(&self.scratch),
            Err(_) => self.is_broken = true,
        }
        if self.scratch.len() > READ_BYTES {
            self.scratch = BytesMut::new();
        }
    }

    /// Adds a message whose body `write` gives, or nothing if that fails.
    pub fn send_with(&mut self, tag: u8, write: impl FnOnce(&mut Vec<u8>) -> Result<()>) -> Result<()> {
        let start = self.output.len();
        self.output.push(tag);
        value::with_length(&mut self.output, 4, write).inspect_err(|_| self.output.truncate(start))
    }

    pub fn send_error(&mut self, severity: &str, error: &Error) {
        let mut fields = fields(severity, error.state(), error.message());
        // JDBC and asyncpg prepare a statement again if they find this as the error's source.
        fields.extend(error.message().starts_with("cached plan").then(|| (b'R', "RevalidateCachedQuery".into())));
        self.send(ErrorResponse::new(fields));
    }

    pub fn send_notice(&mut self, severity: &str, state: SqlState, message: &str) {
        self.send(NoticeResponse::new(fields(severity, state, message)));
    }

    pub fn is_full(&self) -> bool {
        self.output.len() >= BUFFER_BYTES
    }

    /// Sends the output, waiting while the client is behind.
    pub async fn flush(&mut self) -> Result<()> {
        // A row may be far larger than the buffer.
        let held = self.large.bytes();
        if self.output.len() > 4 * BUFFER_BYTES {
            self.large.set(held + self.output.capacity() as u64);
        }
        while self.sent < self.output.len() {
            match self.stream.write(&self.output[self.sent..]).await {
                Ok(count @ 1..) => self.sent += count,
                _ => return Err(self.lost()),
            }
        }
        self.sent = 0;
        self.output.clear();
        self.output.shrink_to(2 * BUFFER_BYTES);
        self.large.set(held);
        self.stream.flush().await.map_err(|_| self.lost())
    }

    /// Ends the connection, saying why if the client is to know.
    pub async fn close(mut self, cause: Option<Error>) {
        cause.inspect(|error| self.send_error("FATAL", error));
        let farewell = async { self.flush().await.is_ok() && self.stream.shutdown().await.is_ok() };
        let _ = tokio::time::timeout(FAREWELL_TIME_MAX, farewell).await;
    }

    /// The error for a client that does not keep to the protocol.
    pub fn violated(&mut self, message: impl Into<String>) -> Error {
        self.broken(refused(SqlState::PROTOCOL_VIOLATION, message))
    }

    /// Makes an error the connection's last.
    pub fn broken(&mut self, error: Error) -> Error {
        self.is_broken = true;
        error
    }

    fn lost(&mut self) -> Error {
        self.broken(Error::unavailable("the client has gone").with_state(SqlState::CONNECTION_FAILURE))
    }

    fn shrink(&mut self) {
        if self.large.bytes() > 0 {
            self.input = BytesMut::from(&self.input[..]);
            self.large.set(0);
        }
    }

    async fn fill(&mut self, bytes: usize) -> Result<()> {
        self.input.reserve(bytes.saturating_sub(self.input.len()));
        while self.input.len() < bytes {
            if !self.read().await {
                return Err(self.lost());
            }
        }
        Ok(())
    }

    async fn read(&mut self) -> bool {
        if self.input.capacity() == self.input.len() || self.input.is_empty() {
            self.input.reserve(READ_BYTES);
        }
        self.stream.read_buf(&mut self.input).await.is_ok_and(|count| count > 0)
    }
}

/// pgwire would replace what is not UTF-8 in a statement, and take one that has no end for an empty one.
fn check_text(message: &[u8]) -> Result<()> {
    let (strings, body) = match message {
        [b'Q', _, _, _, _, body @ ..] if memchr::memchr(0, body).map(|end| end + 1) != Some(body.len()) => {
            return Err(refused(SqlState::PROTOCOL_VIOLATION, "a query must end with its only zero byte"));
        }
        [b'Q', _, _, _, _, body @ ..] => (1, body),
        [b'P', _, _, _, _, body @ ..] => (2, body),
        _ => return Ok(()),
    };
    body.split(|&byte| byte == 0).take(strings).try_for_each(|string| value::utf8(string).map(drop))
}

/// The fields of an error or a notice.
pub fn fields(severity: &str, state: SqlState, message: &str) -> Vec<(u8, String)> {
    const MESSAGE_BYTES_MAX: usize = 8 << 10;
    let message = message[..message.floor_char_boundary(MESSAGE_BYTES_MAX)].replace('\0', "\\0");
    vec![(b'S', severity.into()), (b'V', severity.into()), (b'C', state.to_string()), (b'M', message)]
}
