//! Keeps rows between the check and the write, so that what is written is exactly what was checked.

use std::borrow::Cow;
use std::fs::File;
use std::io::Write;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use anyhow::{Context, Result};
use rkyv::rancor;
use rkyv::util::AlignedVec;

use crate::chunk::Rows;

/// Rows past this many bytes go to a temporary file.
const MEMORY_BYTES_MAX: usize = 8 << 20;

/// Rows in the order of their input.
#[derive(Default)]
pub struct Spool {
    held: Vec<Rows>,
    scratch: Scratch,
    spilled: Vec<Range<u64>>,
    buffer: AlignedVec,
    /// The size of all the cells.
    pub bytes: u64,
    pub rows: u64,
}

/// A temporary file with no name, made when it is first written.
#[derive(Default)]
pub struct Scratch {
    file: Option<File>,
    len: u64,
}

impl Spool {
    pub fn push(&mut self, rows: Rows) -> Result<()> {
        if rows.batch.is_empty() {
            return Ok(());
        }
        self.bytes += rows.batch.bytes() as u64;
        self.rows += rows.batch.len() as u64;
        if self.bytes <= MEMORY_BYTES_MAX as u64 {
            self.held.push(rows);
            return Ok(());
        }
        self.buffer.clear();
        self.buffer = rkyv::api::high::to_bytes_in::<_, rancor::Error>(&rows, std::mem::take(&mut self.buffer))?;
        self.spilled.push(self.scratch.append(&self.buffer)?);
        Ok(())
    }

    pub fn iter(&self) -> impl Iterator<Item = Result<Cow<'_, Rows>>> + Send {
        let mut buffer = AlignedVec::<16>::new();
        let spilled = self.spilled.iter().map(move |span| {
            buffer.resize((span.end - span.start) as usize, 0);
            self.scratch.read(span.start, &mut buffer)?;
            Ok(Cow::Owned(rkyv::from_bytes::<Rows, rancor::Error>(&buffer)?))
        });
        self.held.iter().map(|rows| Ok(Cow::Borrowed(rows))).chain(spilled)
    }
}

impl Scratch {
    /// Adds bytes at the end, and says where they lie.
    pub fn append(&mut self, bytes: &[u8]) -> Result<Range<u64>> {
        let file = match &mut self.file {
            Some(file) => file,
            None => self.file.insert(tempfile::tempfile().with_context(no_room)?),
        };
        file.write_all(bytes).with_context(no_room)?;
        self.len += bytes.len() as u64;
        Ok(self.len - bytes.len() as u64..self.len)
    }

    /// Fills `into` with bytes that were appended.
    pub fn read(&self, start: u64, into: &mut [u8]) -> Result<()> {
        let read = self.file.as_ref().map_or(Ok(()), |file| file.read_exact_at(into, start));
        read.context("cannot read a temporary file")
    }
}

/// Why a temporary file could not be written, and the fix.
pub fn no_room() -> String {
    format!("cannot write a temporary file in {}; set TMPDIR to a folder with room", std::env::temp_dir().display())
}
