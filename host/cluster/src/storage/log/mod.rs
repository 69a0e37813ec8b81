//! The log that all of a node's copies share. It is only ever appended to, in files `log-N` that go, oldest first,
//! once checkpoints cover them. The small file `log`, its head, lists them, and is replaced atomically.

mod file;
mod format_1;
mod read;
mod step;

use std::collections::BTreeMap;
use std::io;
use std::sync::Arc;

use wasmgrid_model::{Entry, PartitionId};

pub(super) use self::file::EmptyFile;
use self::file::{FileWriter, START, file_name, parse_name};
pub(super) use self::read::{Contents, Entries, Fault, Logged};
use self::step::Step;
use super::checkpoint::{Stored, discard};
use super::format::{FOLDER_VERSION, FrameWriter, to_bytes};
use super::volume::Appender;
use super::{LOG_FILE, Ticket, Volume};

const DRAFT_FILE: &str = "log.new";

/// The log, open for writing. Every method may block.
pub(super) struct Log {
    head: Head,
    file: FileWriter,
    /// As the steps written so far leave them.
    checkpoints: BTreeMap<PartitionId, Stored>,
}

/// Something to make durable, whole or not at all.
pub(super) enum Write {
    Append {
        at: PartitionId,
        entry: Arc<Entry>,
        committed: u64,
    },
    Truncate {
        at: PartitionId,
        after: u64,
    },
    /// Makes this the copy's checkpoint, or leaves it with none. With `later`, those become all its entries.
    Rebase {
        at: PartitionId,
        checkpoint: Option<Stored>,
        later: Option<Vec<Arc<Entry>>>,
    },
    Losses(Losses),
}

/// What was found damaged, and the cluster may not know of yet.
#[derive(Clone, Default, PartialEq, serde::Serialize, serde::Deserialize)]
pub(super) struct Losses {
    pub damaged: Vec<PartitionId>,
    pub log_lost: bool,
}

#[derive(Default, serde::Serialize, serde::Deserialize)]
struct Head {
    /// Oldest first.
    closed: Vec<Closed>,
    /// The number of the file that is being written.
    open: u64,
    /// The last ticket before that file, and the checkpoints as they were then.
    last: Ticket,
    checkpoints: Vec<Stored>,
    losses: Losses,
}

/// A file that takes no more frames.
#[derive(Clone, Copy, serde::Serialize, serde::Deserialize)]
struct Closed {
    number: u64,
    /// Where its last frame ends, and that frame's ticket.
    bytes: u64,
    last: Ticket,
}

impl Log {
    /// Makes `contents` the log, and goes on in a new file, so that a torn tail is never written over.
    pub fn start(volume: &dyn Volume, contents: &Contents) -> io::Result<Self> {
        let numbers: Vec<u64> = volume.list()?.iter().filter_map(|name| parse_name(name)).collect();
        let file =
            FileWriter::new(EmptyFile::create(volume, numbers.iter().max().map_or(1, |last| last + 1))?, contents.last);
        let checkpoints = contents.copies.iter().filter_map(|(&at, logged)| Some((at, logged.checkpoint?))).collect();
        let head = Head { closed: contents.files.clone(), losses: contents.losses.clone(), ..Head::default() };
        let mut log = Self { head, file, checkpoints };
        log.note_new_file();
        log.save_head(volume)?;
        let is_listed = |number: &u64| log.head.closed.iter().any(|closed| closed.number == *number);
        numbers.into_iter().filter(|number| !is_listed(number)).for_each(|number| discard(volume, &file_name(number)));
        Ok(log)
    }

    /// Makes the writes durable, in order, with one sync. Files are to have about `file_bytes`.
    pub fn commit(&mut self, volume: &dyn Volume, writes: Vec<(Ticket, Write)>, file_bytes: u64) -> io::Result<()> {
        for (ticket, write) in writes {
            match write {
                Write::Append { at, entry, committed } => {
                    self.file.push(ticket, |out| Step::encode_append(at, &entry, committed, out))?;
                }
                Write::Truncate { at, after } => {
                    self.file.push(ticket, |out| Step::Truncate { at, after }.encode(out))?;
                }
                Write::Rebase { at, checkpoint, later } => {
                    self.file.push(ticket, |out| encode_rebase(at, checkpoint, later, out))?;
                    match checkpoint {
                        Some(checkpoint) => self.checkpoints.insert(at, checkpoint),
                        None => self.checkpoints.remove(&at),
                    };
                }
                Write::Losses(losses) if losses != self.head.losses => {
                    self.file.sync(file_bytes)?;
                    self.head.losses = losses;
                    self.save_head(volume)?;
                }
                Write::Losses(_) => {}
            }
        }
        self.file.sync(file_bytes)
    }

    /// The number of the next file, if this one is full.
    pub fn next_file(&self, file_bytes: u64) -> Option<u64> {
        (self.file.end - START > file_bytes).then_some(self.file.number + 1)
    }

    /// Whether it has a file from before the ticket `oldest`.
    pub fn has_unneeded(&self, oldest: Ticket) -> bool {
        self.head.closed.first().is_some_and(|first| first.last < oldest)
    }

    /// Goes on in the `next` file, if there is one, and lets go of those from before the ticket `oldest`. Returns their
    /// names, for the caller to remove.
    pub fn trim(&mut self, volume: &dyn Volume, oldest: Ticket, next: Option<EmptyFile>) -> io::Result<Vec<String>> {
        if let Some(next) = next {
            let FileWriter { number, end, last, .. } = self.file;
            self.file = FileWriter::new(next, last);
            self.head.closed.push(Closed { number, bytes: end, last });
            self.note_new_file();
        }
        let unneeded = self.head.closed.partition_point(|closed| closed.last < oldest);
        let names = self.head.closed.drain(..unneeded).map(|closed| file_name(closed.number)).collect();
        self.save_head(volume)?;
        Ok(names)
    }

    fn note_new_file(&mut self) {
        (self.head.open, self.head.last) = (self.file.number, self.file.last);
        self.head.checkpoints = self.checkpoints.values().copied().collect();
    }

    fn save_head(&self, volume: &dyn Volume) -> io::Result<()> {
        let mut frames = FrameWriter::new(io::BufWriter::new(Appender::create(volume, DRAFT_FILE)?), FOLDER_VERSION)?;
        frames.write(&to_bytes(&self.head)?)?;
        frames.finish()?.into_inner()?.file.sync()?;
        volume.rename(DRAFT_FILE, LOG_FILE)?;
        volume.sync()
    }
}

fn encode_rebase(
    at: PartitionId,
    checkpoint: Option<Stored>,
    later: Option<Vec<Arc<Entry>>>,
    out: &mut Vec<u8>,
) -> io::Result<()> {
    Step::Checkpoint(at, checkpoint).encode(out)?;
    let Some(later) = later else { return Ok(()) };
    Step::Truncate { at, after: 0 }.encode(out)?;
    later.iter().try_for_each(|entry| Step::encode_append(at, entry, 0, out))
}
