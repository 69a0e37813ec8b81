//! A checkpoint: one partition's committed rows, remembered answers and kept changes, in a file that is never changed.

use std::io::{self, BufReader, BufWriter};
use std::sync::Arc;

use wasmgrid_model::{GroupId, PartitionId};

use super::Image;
use super::format::{corrupt, to_bytes};
use super::volume::{Appender, Scanner};
use super::{RowsReader, RowsWriter, StoredRows, Volume};

/// A checkpoint that is on disk but not yet in use. Its file goes if it is dropped.
pub(crate) struct Checkpoint {
    volume: Arc<dyn Volume>,
    stored: Stored,
    in_use: bool,
}

/// Which file a checkpoint is, and what it holds.
#[derive(Clone, Copy, Debug, PartialEq, serde::Serialize, serde::Deserialize)]
pub(super) struct Stored {
    pub at: PartitionId,
    /// Rises with each checkpoint of the node.
    pub number: u64,
    /// The epoch and number of its last entry.
    pub last: (u64, u64),
    pub bytes: u64,
}

/// What a checkpoint's file starts with: its partition, its last entry, and its answers. Its transactions follow.
type Description = (PartitionId, (u64, u64), Vec<u8>);

impl Checkpoint {
    /// Writes it and syncs its contents, unless that would leave the disk less than `spare_bytes`.
    pub(super) fn write(
        volume: Arc<dyn Volume>,
        at: PartitionId,
        number: u64,
        image: Image,
        spare_bytes: u64,
    ) -> io::Result<Self> {
        let stored = Stored { at, number, last: image.last, bytes: 0 };
        let mut checkpoint = Self { volume: volume.clone(), stored, in_use: false };
        let out = BufWriter::new(Appender::create(&*volume, &stored.name())?);
        let mut rows =
            RowsWriter::new(out, &[to_bytes(&(at, image.last, image.answers))?, image.transactions].concat())?;
        let check_room = |bytes: u64| match volume.space()?.free_bytes {
            free if free < spare_bytes + bytes => Err(io::Error::from(io::ErrorKind::StorageFull)),
            _ => Ok(()),
        };
        for (cache, segment) in image.snapshot.all_segments() {
            check_room(segment.bytes() as u64)?;
            rows.write(cache, &segment)?;
        }
        image.kept.bytes().map(check_room).transpose()?;
        image.kept.frames().try_for_each(|frame| rows.write_kept_changes(&frame))?;
        let out = rows.finish()?.into_inner()?;
        out.file.sync()?;
        checkpoint.stored.bytes = out.offset;
        Ok(checkpoint)
    }

    /// Its partition.
    pub fn at(&self) -> PartitionId {
        self.stored.at
    }

    /// Hands the file over to the log.
    pub(super) fn keep(mut self) -> Stored {
        self.in_use = true;
        self.stored
    }
}

impl Drop for Checkpoint {
    fn drop(&mut self) {
        if !self.in_use {
            discard(&*self.volume, &self.stored.name());
        }
    }
}

impl Stored {
    pub fn name(&self) -> String {
        file_name(self.at, self.number)
    }

    /// Reads a whole file, handing its rows to `take`. Gives what it is, its answers and its transactions.
    pub fn read(
        volume: &dyn Volume,
        at: PartitionId,
        number: u64,
        mut take: impl FnMut(StoredRows) -> io::Result<()>,
    ) -> io::Result<(Self, Vec<u8>, Vec<u8>)> {
        let file = Scanner::open(volume, &file_name(at, number))?;
        let bytes = file.size;
        let (mut rows, description) = RowsReader::new(BufReader::new(file))?;
        let ((found, last, answers), transactions): (Description, _) =
            postcard::take_from_bytes(&description).map_err(corrupt)?;
        if found != at {
            return Err(corrupt("it holds another partition"));
        }
        while let Some(stored) = rows.read()? {
            take(stored)?;
        }
        Ok((Self { at, number, last, bytes }, answers, transactions.to_vec()))
    }
}

pub(super) fn file_name(at: PartitionId, number: u64) -> String {
    format!("checkpoint-{}-{}-{number}", at.group, at.number)
}

/// The partition and number of the checkpoint with this name, if it is one.
pub(super) fn parse_name(name: &str) -> Option<(PartitionId, u64)> {
    let (group, rest) = name.strip_prefix("checkpoint-")?.split_once('-')?;
    let (partition, number) = rest.split_once('-')?;
    Some((PartitionId::new(GroupId(group.parse().ok()?), partition.parse().ok()?), number.parse().ok()?))
}

/// Removes a file that nothing needs. If that fails, the next start tries again.
pub(super) fn discard(volume: &dyn Volume, name: &str) {
    if let Err(error) = volume.remove(name)
        && error.kind() != io::ErrorKind::NotFound
    {
        tracing::warn!("cannot remove {}: {error}", volume.path(name).display());
    }
}
