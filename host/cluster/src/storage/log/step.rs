//! What the log's frames hold.

use std::io;

use wasmgrid_model::{Entry, PartitionId};

use crate::storage::checkpoint::Stored;
use crate::storage::format::corrupt;

/// One change to a copy, in postcard.
#[derive(serde::Serialize, serde::Deserialize)]
pub(super) enum Step {
    /// Adds an entry, in place of any from its number on. The entry follows, after its length, so that it can be
    /// passed over.
    Append { at: PartitionId, seq: u64, committed: u64 },
    /// Drops the entries after this one.
    Truncate { at: PartitionId, after: u64 },
    /// Makes this the copy's checkpoint, or leaves it with none.
    Checkpoint(PartitionId, Option<Stored>),
}

impl Step {
    /// Appends a step that has no entry.
    pub fn encode(&self, out: &mut Vec<u8>) -> io::Result<()> {
        extend(self, out)
    }

    pub fn encode_append(at: PartitionId, entry: &Entry, committed: u64, out: &mut Vec<u8>) -> io::Result<()> {
        out.reserve(entry.bytes());
        extend(&Self::Append { at, seq: entry.seq, committed }, out)?;
        out.extend_from_slice(&[0; 4]);
        let start = out.len();
        extend(entry, out)?;
        let length = u32::try_from(out.len() - start).map_err(io::Error::other)?;
        out[start - 4..start].copy_from_slice(&length.to_le_bytes());
        Ok(())
    }

    /// Takes the first step off `bytes`, with its entry's bytes if it has one.
    pub fn take<'a>(bytes: &mut &'a [u8]) -> io::Result<(Self, &'a [u8])> {
        let (step, rest) = postcard::take_from_bytes(bytes).map_err(corrupt)?;
        let split = match step {
            Self::Append { .. } => rest
                .split_first_chunk()
                .and_then(|(length, rest)| rest.split_at_checked(u32::from_le_bytes(*length) as usize)),
            _ => Some((&rest[..0], rest)),
        };
        let (entry, rest) = split.ok_or_else(|| corrupt("an entry ends early"))?;
        *bytes = rest;
        Ok((step, entry))
    }
}

fn extend(value: &impl serde::Serialize, out: &mut Vec<u8>) -> io::Result<()> {
    *out = postcard::to_extend(value, std::mem::take(out)).map_err(io::Error::other)?;
    Ok(())
}
