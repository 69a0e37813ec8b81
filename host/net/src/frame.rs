//! Frames: a fixed header, then a message in rkyv's layout.

use std::cell::RefCell;

use bytes::{Buf, BufMut, Bytes};
use quinn::{ReadError, RecvStream};
use rkyv::api::high::{HighSerializer, HighValidator};
use rkyv::de::Pool;
use rkyv::rancor::{self, Strategy};
use rkyv::ser::allocator::ArenaHandle;
use rkyv::util::AlignedVec;
use wasmgrid_model::{Error, NodeId, Result, Stamp};

/// The longest message.
pub const FRAME_BYTES_MAX: usize = 64 << 20;
/// A stream's buffer is freed after use if it is larger than this.
const STREAM_KEPT_BYTES_MAX: usize = 64 << 10;
/// The same for a thread's, which holds a batch of rows without being copied as it grows.
const THREAD_KEPT_BYTES_MAX: usize = 2 << 20;
pub(crate) const HEADER_BYTES: usize = 41;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Kind {
    Request,
    /// The caller has lost interest. It has no message.
    Cancel,
    Item,
    /// Marks the end, since a dropped stream looks like a finished one.
    Last,
    Failed,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Header {
    pub kind: Kind,
    /// Tells apart the calls on a stream.
    pub call: u32,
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
        Self { kind, call, map_index: 0, to: NodeId::ANY, stamp: Stamp::default() }
    }

    pub fn write(self, message: &[u8], out: &mut Vec<u8>) {
        out.reserve(HEADER_BYTES + message.len());
        out.put_u32_le(message.len() as u32);
        out.put_u8(self.kind as u8);
        out.put_u32_le(self.call);
        out.put_u64_le(self.map_index);
        out.put_u64_le(self.to.0);
        out.put_u64_le(self.stamp.map_index);
        out.put_u64_le(self.stamp.counter);
        out.extend_from_slice(message);
    }

    fn read(mut bytes: &[u8]) -> Result<(Self, usize)> {
        let len = bytes.get_u32_le() as usize;
        let kinds = [Kind::Request, Kind::Cancel, Kind::Item, Kind::Last, Kind::Failed];
        let kind =
            *kinds.get(usize::from(bytes.get_u8())).ok_or_else(|| Error::refused("a malformed frame arrived"))?;
        let (call, map_index, to) = (bytes.get_u32_le(), bytes.get_u64_le(), NodeId(bytes.get_u64_le()));
        let stamp = Stamp { map_index: bytes.get_u64_le(), counter: bytes.get_u64_le() };
        let header = Self { kind, call, map_index, to, stamp };
        if len > FRAME_BYTES_MAX { Err(too_large()) } else { Ok((header, len)) }
    }
}

impl FrameReader {
    pub fn new(stream: RecvStream) -> Self {
        Self { stream, unread: Bytes::new(), partial: AlignedVec::new(), current: None }
    }

    /// The next frame's header and length. Follow it with [`Self::message`] or [`Self::skip`].
    pub async fn header(&mut self) -> Result<(Header, usize), Broken> {
        if let Some((header, left)) = self.current {
            return Ok((header, self.partial.len() + left));
        }
        while self.partial.len() < HEADER_BYTES {
            self.take(HEADER_BYTES - self.partial.len()).await?;
        }
        let frame = Header::read(&self.partial).map_err(Broken::Malformed)?;
        self.partial.clear();
        self.current = Some(frame);
        Ok(frame)
    }

    /// Hands the current frame's message to `then`.
    pub async fn message<R>(&mut self, then: impl FnOnce(&[u8]) -> R) -> Result<R, Broken> {
        if let Some((_, left)) = self.current {
            self.partial.reserve(left);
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
        self.unread.advance(taken);
        if self.unread.is_empty() {
            // An empty view would keep the whole packet alive on an idle stream.
            self.unread = Bytes::new();
        }
        Ok(taken)
    }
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
