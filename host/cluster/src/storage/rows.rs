//! A file of rows, as checkpoints and backups hold them: a description, then one Arrow IPC stream for each batch,
//! each in a checksummed frame.

use std::io::{self, Read, Write};

use arrow_array::RecordBatch;
use arrow_ipc::reader::StreamReader;
use arrow_ipc::writer::{IpcWriteOptions, StreamWriter};
use wasmgrid_model::{CacheId, Change, ChangeKind};
use wasmgrid_record::{Column, Type};
use wasmgrid_store::arrow::{from_record_batch, to_array};

use super::format::{FrameReader, FrameWriter, VERSION, corrupt, to_bytes};

/// What precedes a batch's Arrow stream: its cache, and each column's position and type.
type Layout = (CacheId, Vec<u16>, Vec<Type>);

/// Writes a file of rows.
pub struct RowsWriter<W> {
    frames: FrameWriter<W>,
}

/// Reads a file of rows. A corrupt file gives [`io::ErrorKind::InvalidData`], one that ends early
/// [`io::ErrorKind::UnexpectedEof`], and one of a newer format [`io::ErrorKind::Unsupported`].
pub struct RowsReader<R> {
    frames: FrameReader<R>,
}

impl<W: Write> RowsWriter<W> {
    /// Starts a file with whatever its reader needs to know first.
    pub fn new(out: W, description: &[u8]) -> io::Result<Self> {
        let mut frames = FrameWriter::new(out, VERSION)?;
        frames.write(description)?;
        Ok(Self { frames })
    }

    /// Adds the rows of a change, as rows to put.
    pub fn write(&mut self, change: &Change) -> io::Result<()> {
        let columns = &change.rows.columns;
        let mut frame = to_bytes(&(change.cache, &change.columns, columns.iter().map(Column::ty).collect::<Vec<_>>()))?;
        frame.reserve(change.rows.bytes());
        let arrays = change.columns.iter().zip(columns).map(|(at, cells)| (at.to_string(), to_array(cells.clone())));
        let write = || {
            let batch = RecordBatch::try_from_iter(arrays)?;
            let options = IpcWriteOptions::try_new(8, false, arrow_ipc::MetadataVersion::V5)?;
            let mut stream = StreamWriter::try_new_with_options(frame, &batch.schema(), options)?;
            stream.write(&batch)?;
            stream.into_inner()
        };
        self.frames.write(&write().map_err(io::Error::other)?)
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

    /// The next rows, or none at the end. They must still be checked against their cache.
    pub fn read(&mut self) -> io::Result<Option<Change>> {
        let Some(frame) = self.frames.read()? else { return Ok(None) };
        let ((cache, positions, types), stream): (Layout, _) = postcard::take_from_bytes(&frame).map_err(corrupt)?;
        let batch = StreamReader::try_new(stream, None).map_err(corrupt)?.next();
        let batch = batch.ok_or_else(|| corrupt("a batch is missing"))?.map_err(corrupt)?;
        let rows = from_record_batch(&batch, types).map_err(corrupt)?;
        Ok(Some(Change { cache, kind: ChangeKind::Put, columns: positions, rows }))
    }
}
