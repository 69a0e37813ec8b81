//! A file of rows, as checkpoints and backups hold them: a description, then sealed segments as they are in memory,
//! each in a checksummed frame. In the first format a frame has an Arrow IPC stream instead. A checkpoint also has
//! frames of kept changes.

use std::io::{self, Read, Write};

use arrow_ipc::reader::StreamReader;
use wasmgrid_model::{CacheId, Change, ChangeKind};
use wasmgrid_record::Type;
use wasmgrid_store::Segment;
use wasmgrid_store::arrow::from_record_batch;

use super::format::{FrameReader, FrameWriter, corrupt, to_bytes};

/// Raised whenever a release writes a file of rows that the one before cannot read.
const VERSION: u32 = 2;
/// Starts a frame of kept changes. No cache has this id.
const KEPT_CHANGES: CacheId = CacheId(u32::MAX);

/// Writes a file of rows.
pub struct RowsWriter<W> {
    frames: FrameWriter<W>,
}

/// Reads a file of rows. A corrupt file gives [`io::ErrorKind::InvalidData`], one that ends early
/// [`io::ErrorKind::UnexpectedEof`], and one of a newer format [`io::ErrorKind::Unsupported`].
pub struct RowsReader<R> {
    frames: FrameReader<R>,
}

/// Some rows of a file. They must still be checked against their cache.
pub enum StoredRows {
    /// A segment of this cache.
    Sealed(CacheId, Segment),
    /// Rows to put, from a file of the first format.
    Plain(Change),
    /// Changes that are kept for watchers. Only a checkpoint has any.
    KeptChanges(Vec<u8>),
}

impl<W: Write> RowsWriter<W> {
    /// Starts a file with whatever its reader needs to know first.
    pub fn new(out: W, description: &[u8]) -> io::Result<Self> {
        let mut frames = FrameWriter::new(out, VERSION)?;
        frames.write(description)?;
        Ok(Self { frames })
    }

    /// Adds a segment of a cache.
    pub fn write(&mut self, cache: CacheId, segment: &Segment) -> io::Result<()> {
        let mut frame = to_bytes(&cache)?;
        segment.write(&mut frame);
        self.frames.write(&frame)
    }

    pub(super) fn write_kept_changes(&mut self, frame: &[u8]) -> io::Result<()> {
        self.frames.write(&[&to_bytes(&KEPT_CHANGES)?, frame].concat())
    }

    /// Marks the end, without which the file cannot be read. It flushes, but does not sync.
    pub fn finish(self) -> io::Result<W> {
        self.frames.finish()
    }
}

impl<R: Read> RowsReader<R> {
    /// Opens a file, and gives its description.
    pub fn new(input: R) -> io::Result<(Self, Vec<u8>)> {
        let mut frames = FrameReader::new(input, VERSION)?;
        let description = frames.expect()?;
        Ok((Self { frames }, description))
    }

    /// The next rows, or none at the end.
    pub fn read(&mut self) -> io::Result<Option<StoredRows>> {
        let Some(frame) = self.frames.read()? else { return Ok(None) };
        let (cache, rest) = postcard::take_from_bytes(&frame).map_err(corrupt)?;
        Ok(Some(match self.frames.version() {
            VERSION if cache == KEPT_CHANGES => StoredRows::KeptChanges(rest.to_vec()),
            VERSION => StoredRows::Sealed(cache, Segment::read(rest).map_err(corrupt)?),
            _ => StoredRows::Plain(read_first_format(cache, rest)?),
        }))
    }
}

/// Each column's position, each one's type, and then an Arrow stream of one batch.
fn read_first_format(cache: CacheId, bytes: &[u8]) -> io::Result<Change> {
    let ((columns, types), stream): ((Vec<u16>, Vec<Type>), _) = postcard::take_from_bytes(bytes).map_err(corrupt)?;
    let batch = StreamReader::try_new(stream, None).map_err(corrupt)?.next();
    let batch = batch.ok_or_else(|| corrupt("a batch is missing"))?.map_err(corrupt)?;
    let rows = from_record_batch(&batch, types).map_err(corrupt)?;
    Ok(Change { cache, kind: ChangeKind::Put, columns, rows })
}
