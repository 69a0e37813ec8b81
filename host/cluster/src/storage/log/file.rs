//! One file of the log: a header, a mark, and checksummed frames end to end.
//!
//! A crash may tear the frames that were not yet synced, so reading stops at the first that fails its checksum. The
//! mark says how far the file was known to be durable, which tells a torn tail from damage to what was acknowledged.

use std::io::{self, BufReader, Read};
use std::sync::Arc;

use crate::storage::format::{FOLDER_VERSION, HEADER_BYTES, corrupt, header, read_array, seal, unseal, version_of};
use crate::storage::volume::Scanner;
use crate::storage::{Ticket, Volume, VolumeFile};

const MARK_BYTES: usize = 12;
/// Where the first frame is.
pub(super) const START: u64 = (HEADER_BYTES + MARK_BYTES) as u64;
/// A frame starts with its checksum, its length, and the ticket of its last step.
const PREFIX_BYTES: usize = 16;
/// Steps are written once there are this many, so that a large commit is never held twice.
const FRAME_BYTES: usize = 1 << 20;
/// Small commits go over zeros that were written ahead, since a sync that changes a file's size costs much more.
const PADDING_BYTES_MAX: u64 = 256 << 10;

/// A file with no frames yet. Until the head lists it, a restart removes it.
pub(in crate::storage) struct EmptyFile {
    file: Arc<dyn VolumeFile>,
    number: u64,
}

/// The file that is being written.
pub(super) struct FileWriter {
    file: Arc<dyn VolumeFile>,
    pub number: u64,
    /// Where the next frame goes.
    pub end: u64,
    size: u64,
    /// Room for a prefix, then the steps that are not written yet.
    frame: Vec<u8>,
    /// The ticket of the last step.
    pub last: Ticket,
}

/// Reads a file's frames.
pub(super) struct FileReader {
    input: BufReader<Scanner>,
    number: u64,
    /// Where the last good frame ends.
    pub end: u64,
    limit: u64,
    /// No frame before this may be missing.
    pub mark: u64,
}

impl EmptyFile {
    /// Makes it, durably.
    pub fn create(volume: &dyn Volume, number: u64) -> io::Result<Self> {
        let file = volume.create(&file_name(number))?;
        file.write_at(0, &[header(FOLDER_VERSION), seal(&START.to_le_bytes())].concat())?;
        file.sync()?;
        volume.sync()?;
        Ok(Self { file, number })
    }
}

impl FileWriter {
    /// Starts on the steps after the ticket `last`.
    pub fn new(EmptyFile { file, number }: EmptyFile, last: Ticket) -> Self {
        Self { file, number, end: START, size: START, frame: vec![0; PREFIX_BYTES], last }
    }

    /// Adds the steps that `encode` appends. A crash keeps all of them or none.
    pub fn push(&mut self, ticket: Ticket, encode: impl FnOnce(&mut Vec<u8>) -> io::Result<()>) -> io::Result<()> {
        encode(&mut self.frame)?;
        self.last = ticket;
        if self.frame.len() >= FRAME_BYTES { self.write_frame(0) } else { Ok(()) }
    }

    /// Makes all that was pushed durable. The file is expected to grow to about `file_bytes`.
    pub fn sync(&mut self, file_bytes: u64) -> io::Result<()> {
        let padding_bytes = file_bytes.saturating_sub(self.end).min(PADDING_BYTES_MAX) as usize;
        self.write_frame(if self.frame.len() < padding_bytes / 4 { padding_bytes } else { 0 })?;
        self.file.sync()?;
        // The next commit syncs it. Until then a power cut can only leave it too low.
        self.file.write_at(HEADER_BYTES as u64, &seal(&self.end.to_le_bytes()))
    }

    fn write_frame(&mut self, padding_bytes: usize) -> io::Result<()> {
        let bytes = self.frame.len();
        if bytes == PREFIX_BYTES {
            return Ok(());
        }
        let length =
            u32::try_from(bytes - PREFIX_BYTES).map_err(|_| io::Error::other("a frame is larger than 4 GiB"))?;
        self.frame[4..8].copy_from_slice(&length.to_le_bytes());
        self.frame[8..PREFIX_BYTES].copy_from_slice(&self.last.to_le_bytes());
        let checksum = checksum(self.number, self.end, &[&self.frame[4..]]);
        self.frame[..4].copy_from_slice(&checksum.to_le_bytes());
        if self.end + bytes as u64 > self.size {
            self.frame.extend_from_slice(&vec![0; padding_bytes]);
        }
        self.file.write_at(self.end, &self.frame)?;
        self.size = self.size.max(self.end + self.frame.len() as u64);
        self.end += bytes as u64;
        self.frame.truncate(PREFIX_BYTES);
        self.frame.shrink_to(2 * FRAME_BYTES);
        Ok(())
    }
}

impl FileReader {
    /// Opens a file, of which only the first `bytes` count.
    pub fn open(volume: &dyn Volume, number: u64, bytes: u64) -> io::Result<Self> {
        let file = Scanner::open(volume, &file_name(number))?;
        let limit = file.size.min(bytes);
        let mut input = BufReader::with_capacity(limit.min(FRAME_BYTES as u64) as usize, file);
        version_of(&read_array(&mut input)?, FOLDER_VERSION)?;
        let mark = unseal(&read_array::<MARK_BYTES>(&mut input)?).and_then(|mark| mark.try_into().ok());
        let mark = u64::from_le_bytes(mark.ok_or_else(|| corrupt("its header's checksum does not match"))?);
        Ok(Self { input, number, end: START, limit, mark })
    }

    /// The next frame's ticket and steps. After none, it must not be called again.
    pub fn read(&mut self) -> io::Result<Option<(Ticket, Vec<u8>)>> {
        let Some(left) = self.limit.checked_sub(self.end + PREFIX_BYTES as u64) else { return Ok(None) };
        let (expected, length, ticket) =
            (read_array(&mut self.input)?, read_array(&mut self.input)?, read_array(&mut self.input)?);
        let bytes = u64::from(u32::from_le_bytes(length));
        if bytes == 0 || bytes > left {
            return Ok(None);
        }
        let mut steps = vec![0; bytes as usize];
        self.input.read_exact(&mut steps)?;
        if checksum(self.number, self.end, &[&length, &ticket, &steps]) != u32::from_le_bytes(expected) {
            return Ok(None);
        }
        self.end += PREFIX_BYTES as u64 + bytes;
        Ok(Some((u64::from_le_bytes(ticket), steps)))
    }
}

pub(super) fn file_name(number: u64) -> String {
    format!("log-{number}")
}

/// The number of the log's file with this name, if it is one.
pub(super) fn parse_name(name: &str) -> Option<u64> {
    name.strip_prefix("log-")?.parse().ok()
}

/// It covers the frame's place, so that a frame from elsewhere does not pass.
fn checksum(number: u64, offset: u64, parts: &[&[u8]]) -> u32 {
    let mut hasher = crc32fast::Hasher::new();
    hasher.update(&number.to_le_bytes());
    hasher.update(&offset.to_le_bytes());
    parts.iter().for_each(|part| hasher.update(part));
    hasher.finalize()
}
