//! Frames: a header, then a message in rkyv's layout. A get of one row and its answer are plain bytes instead.
//!
//! The header has the message's length, its kind and its call. The sender's context follows only when it has changed.

use std::cell::RefCell;

use bytes::{Buf, BufMut, Bytes};
use quinn::{ReadError, RecvStream};
use rkyv::api::high::{HighSerializer, HighValidator};
use rkyv::de::Pool;
use rkyv::rancor::{self, Strategy};
use rkyv::ser::allocator::ArenaHandle;
use rkyv::util::AlignedVec;
use wasmgrid_model::{Error, NodeId, Result, Stamp};

use crate::message::{DataRequest, DataResponse, Request, Response};

/// The longest message.
pub const FRAME_BYTES_MAX: usize = 64 << 20;
/// A stream's buffer is freed after use if it is larger than this.
const STREAM_KEPT_BYTES_MAX: usize = 64 << 10;
/// The same for a thread's, which holds a batch of rows without being copied as it grows.
const THREAD_KEPT_BYTES_MAX: usize = 2 << 20;
const HEADER_BYTES: usize = 9;
const CONTEXT_BYTES: usize = 32;
/// Where a header has its kind, and the bit there which says that a context follows.
const KIND_AT: usize = 4;
const HAS_CONTEXT: u8 = 0x80;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Kind {
    Request,
    /// The caller has lost interest. It has no message.
    Cancel,
    Item,
    /// Marks the end, since a dropped stream looks like a finished one.
    Last,
    Failed,
    /// A [`DataRequest::GetOne`].
    Get,
    /// A [`DataResponse::Row`], which is the last answer.
    Row,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Header {
    pub kind: Kind,
    /// Tells apart the calls on a stream.
    pub call: u32,
    pub context: Context,
}

/// What a frame says of its sender, which is seldom new.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Context {
    /// The sender's map.
    pub map_index: u64,
    /// Whom a request is for.
    pub to: NodeId,
    /// The sender's logical time. It counts only in calls to a named node, since any other may be of another cluster.
    pub stamp: Stamp,
}

/// Why a stream can be read no further.
#[derive(Debug)]
pub(crate) enum Broken {
    Ended,
    Lost(ReadError),
    Malformed(Error),
}

/// Reads frames. Dropping one of its futures loses nothing.
pub(crate) struct FrameReader {
    stream: RecvStream,
    unread: Bytes,
    /// The header or message being read.
    partial: AlignedVec,
    /// The frame whose message is being read, and how many of its bytes are to come.
    current: Option<(Header, usize)>,
    /// That of the last frame.
    context: Context,
}

pub(crate) trait Encode:
    for<'a> rkyv::Serialize<HighSerializer<AlignedVec, ArenaHandle<'a>, rancor::Error>>
{
}
impl<T: for<'a> rkyv::Serialize<HighSerializer<AlignedVec, ArenaHandle<'a>, rancor::Error>>> Encode for T {}

/// Hands `message`, encoded, to `then`.
pub(crate) fn encode<R>(message: &impl Encode, then: impl FnOnce(&[u8]) -> R) -> Result<R> {
    thread_local!(static SCRATCH: RefCell<AlignedVec> = RefCell::default());
    let encoded = rkyv::api::high::to_bytes_in::<_, rancor::Error>(message, SCRATCH.take());
    let mut bytes = encoded.ok().filter(|bytes| bytes.len() <= FRAME_BYTES_MAX).ok_or_else(too_large)?;
    let result = then(&bytes);
    recycle(&mut bytes, THREAD_KEPT_BYTES_MAX);
    SCRATCH.set(bytes);
    Ok(result)
}

/// Hands a request's kind and message to `then`.
pub(crate) fn encode_request<R>(request: &Request, then: impl FnOnce(Kind, &[u8]) -> R) -> Result<R> {
    match request {
        Request::Data(DataRequest::GetOne(bytes)) => plain(bytes).map(|bytes| then(Kind::Get, bytes)),
        _ => encode(request, |bytes| then(Kind::Request, bytes)),
    }
}

/// The same for the last answer to a call.
pub(crate) fn encode_last<R>(response: &Response, then: impl FnOnce(Kind, &[u8]) -> R) -> Result<R> {
    match response {
        Response::Data(DataResponse::Row(bytes)) => plain(bytes).map(|bytes| then(Kind::Row, bytes)),
        _ => encode(response, |bytes| then(Kind::Last, bytes)),
    }
}

pub(crate) fn decode_request(kind: Kind, bytes: &[u8]) -> Result<Request> {
    if kind == Kind::Get { Ok(DataRequest::GetOne(bytes.to_vec()).into()) } else { decode(bytes) }
}

/// The inner error is the node's answer.
pub(crate) fn decode_answer(kind: Kind, bytes: &[u8]) -> Result<Result<Response>> {
    match kind {
        Kind::Row => Ok(Ok(DataResponse::Row(bytes.to_vec()).into())),
        Kind::Failed => decode(bytes).map(Err),
        _ => decode(bytes).map(Ok),
    }
}

pub(crate) fn decode<T>(bytes: &[u8]) -> Result<T>
where
    T: rkyv::Archive,
    T::Archived: for<'a> rkyv::bytecheck::CheckBytes<HighValidator<'a, rancor::Error>>
        + rkyv::Deserialize<T, Strategy<Pool, rancor::Error>>,
{
    rkyv::from_bytes::<T, rancor::Error>(bytes).map_err(|_| Error::refused("a malformed message arrived"))
}

impl Header {
    /// One that tells nothing of its sender.
    pub fn bare(kind: Kind, call: u32) -> Self {
        Self { kind, call, context: Context::default() }
    }

    /// Adds a frame to a stream whose last context is `before`.
    pub fn write(self, message: &[u8], before: &mut Context, out: &mut Vec<u8>) {
        let is_new = std::mem::replace(before, self.context) != self.context;
        let mut header = [0; HEADER_BYTES];
        let mut rest = &mut header[..];
        rest.put_u32_le(message.len() as u32);
        rest.put_u8(self.kind as u8 | if is_new { HAS_CONTEXT } else { 0 });
        rest.put_u32_le(self.call);
        out.reserve(HEADER_BYTES + CONTEXT_BYTES + message.len());
        out.extend_from_slice(&header);
        if is_new {
            let Context { map_index, to, stamp } = self.context;
            [map_index, to.0, stamp.map_index, stamp.counter].into_iter().for_each(|number| out.put_u64_le(number));
        }
        out.extend_from_slice(message);
    }

    /// The length of the header that starts with these bytes, as far as they tell.
    fn len(start: &[u8]) -> usize {
        HEADER_BYTES + if start.get(KIND_AT).is_some_and(|kind| kind & HAS_CONTEXT != 0) { CONTEXT_BYTES } else { 0 }
    }

    /// Reads exactly one header, and gives its message's length.
    fn read(mut bytes: &[u8], context: &mut Context) -> Result<(Self, usize)> {
        const KINDS: [Kind; 7] =
            [Kind::Request, Kind::Cancel, Kind::Item, Kind::Last, Kind::Failed, Kind::Get, Kind::Row];
        let (len, kind, call) = (bytes.get_u32_le() as usize, bytes.get_u8() & !HAS_CONTEXT, bytes.get_u32_le());
        let kind = *KINDS.get(usize::from(kind)).ok_or_else(|| Error::refused("a malformed frame arrived"))?;
        if !bytes.is_empty() {
            let [map_index, to, stamped, counter] = [(); 4].map(|()| bytes.get_u64_le());
            *context = Context { map_index, to: NodeId(to), stamp: Stamp { map_index: stamped, counter } };
        }
        if len > FRAME_BYTES_MAX { Err(too_large()) } else { Ok((Self { kind, call, context: *context }, len)) }
    }
}

impl FrameReader {
    pub fn new(stream: RecvStream) -> Self {
        Self { stream, unread: Bytes::new(), partial: AlignedVec::new(), current: None, context: Context::default() }
    }

    /// The next frame's header and length. Follow it with [`Self::message`] or [`Self::skip`].
    pub async fn header(&mut self) -> Result<(Header, usize), Broken> {
        if let Some((header, left)) = self.current {
            return Ok((header, self.partial.len() + left));
        }
        let frame = match self.unread.get(..Header::len(&self.unread)).filter(|_| self.partial.is_empty()) {
            Some(whole) => {
                let frame = Header::read(whole, &mut self.context);
                self.pass(whole.len());
                frame
            }
            None => {
                while self.partial.len() < Header::len(&self.partial) {
                    self.take(Header::len(&self.partial) - self.partial.len()).await?;
                }
                Header::read(&self.partial, &mut self.context)
            }
        };
        self.partial.clear();
        Ok(*self.current.insert(frame.map_err(Broken::Malformed)?))
    }

    /// Hands the current frame's message to `then`. Plain bytes that came in one packet are read where they lie.
    pub async fn message<R>(&mut self, then: impl FnOnce(&[u8]) -> R) -> Result<R, Broken> {
        match self.current {
            Some((Header { kind: Kind::Get | Kind::Row, .. }, left))
                if self.partial.is_empty() && left <= self.unread.len() =>
            {
                let result = then(&self.unread[..left]);
                self.current = None;
                self.pass(left);
                return Ok(result);
            }
            Some((_, left)) => self.partial.reserve(left),
            None => {}
        }
        while self.advance().await? {}
        let result = then(&self.partial);
        recycle(&mut self.partial, STREAM_KEPT_BYTES_MAX);
        Ok(result)
    }

    /// Passes over the current frame's message without holding it.
    pub async fn skip(&mut self) -> Result<(), Broken> {
        while self.advance().await? {
            self.partial.clear();
        }
        Ok(())
    }

    /// Reads more of the current message, or ends the frame and returns false.
    async fn advance(&mut self) -> Result<bool, Broken> {
        self.current = match self.current {
            Some((header, left @ 1..)) => Some((header, left - self.take(left).await?)),
            _ => None,
        };
        Ok(self.current.is_some())
    }

    /// Moves up to `wanted` bytes into `partial`.
    async fn take(&mut self, wanted: usize) -> Result<usize, Broken> {
        if self.unread.is_empty() {
            self.unread = match self.stream.read_chunk(usize::MAX, true).await.map_err(Broken::Lost)? {
                Some(chunk) => chunk.bytes,
                None if self.partial.is_empty() && self.current.is_none() => return Err(Broken::Ended),
                None => return Err(Broken::Malformed(Error::refused("a truncated frame arrived"))),
            };
        }
        let taken = wanted.min(self.unread.len());
        self.partial.extend_from_slice(&self.unread[..taken]);
        self.pass(taken);
        Ok(taken)
    }

    fn pass(&mut self, bytes: usize) {
        self.unread.advance(bytes);
        if self.unread.is_empty() {
            // An empty view would keep the whole packet alive on an idle stream.
            self.unread = Bytes::new();
        }
    }
}

fn plain(bytes: &[u8]) -> Result<&[u8]> {
    if bytes.len() <= FRAME_BYTES_MAX { Ok(bytes) } else { Err(too_large()) }
}

fn recycle(buffer: &mut AlignedVec, kept_bytes_max: usize) {
    buffer.clear();
    if buffer.capacity() > kept_bytes_max {
        *buffer = AlignedVec::new();
    }
}

fn too_large() -> Error {
    Error::refused(format!(
        "a message is larger than the limit of {} MiB; send or ask for less at a time",
        FRAME_BYTES_MAX >> 20
    ))
}
