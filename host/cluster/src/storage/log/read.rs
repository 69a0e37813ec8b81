//! Reading the log back, in two passes, so that it is never all in memory: which entries count, and then those entries.

use std::collections::{BTreeMap, VecDeque};
use std::io;

use wasmgrid_model::{Entry, PartitionId};

use super::file::{FileReader, START, file_name};
use super::step::Step;
use super::{Closed, Head, Losses, format_1};
use crate::storage::checkpoint::Stored;
use crate::storage::format::{FOLDER_VERSION, FrameReader, corrupt, from_bytes, read_array, version_of};
use crate::storage::volume::Scanner;
use crate::storage::{LOG_FILE, Ticket, Volume};

/// What the log holds, without the entries themselves.
#[derive(Default)]
pub(in crate::storage) struct Contents {
    pub copies: BTreeMap<PartitionId, Logged>,
    pub losses: Losses,
    pub last: Ticket,
    /// Set if the last file has lost frames that were acknowledged. The rest is then the log as it once was.
    pub cut_short: Option<Fault>,
    pub(super) files: Vec<Closed>,
    appends: u64,
}

/// What the log holds of one copy.
#[derive(Default)]
pub(in crate::storage) struct Logged {
    pub checkpoint: Option<Stored>,
    /// They may start before the checkpoint ends.
    pub entries: Vec<Place>,
    /// The last entry known to be committed.
    pub committed: u64,
}

/// Where an entry is.
pub(in crate::storage) struct Place {
    pub seq: u64,
    pub ticket: Ticket,
    /// How many entries the log has before it.
    ordinal: u64,
}

/// What is wrong with which file.
pub(in crate::storage) struct Fault {
    pub name: String,
    pub error: io::Error,
}

/// The entries that follow their copies' checkpoints, in the order in which they were logged.
pub(in crate::storage) struct Entries {
    files: VecDeque<Closed>,
    reader: Option<FileReader>,
    /// The ordinals of those that are still in the files.
    wanted: VecDeque<u64>,
    appends: u64,
    decoded: VecDeque<(PartitionId, Entry)>,
}

impl Contents {
    /// Checks all of the log, after rewriting one of the first format.
    pub fn read(volume: &dyn Volume) -> Result<Self, Fault> {
        let head = read_head(volume)?;
        let mut contents = Self { losses: head.losses, last: head.last, files: head.closed.clone(), ..Self::default() };
        for checkpoint in head.checkpoints {
            contents.copies.entry(checkpoint.at).or_default().checkpoint = Some(checkpoint);
        }
        for closed in head.closed {
            contents.take_closed(volume, closed).map_err(Fault::in_file(closed.number))?;
        }
        contents.take_open(volume, head.open).map_err(Fault::in_file(head.open))?;
        contents.copies.retain(|_, logged| logged.checkpoint.is_some() || !logged.entries.is_empty());
        Ok(contents)
    }

    /// A log that has lost all but these checkpoints.
    pub fn lost(checkpoints: Vec<Stored>) -> Self {
        let mut contents = Self::default();
        contents.losses.log_lost = true;
        checkpoints
            .into_iter()
            .for_each(|stored| contents.copies.entry(stored.at).or_default().checkpoint = Some(stored));
        contents
    }

    /// Starts the second pass.
    pub fn entries(&self) -> Entries {
        let mut wanted: Vec<u64> = self.copies.values().flat_map(Logged::later).map(|place| place.ordinal).collect();
        wanted.sort_unstable();
        Entries {
            files: self.files.clone().into(),
            reader: None,
            wanted: wanted.into(),
            appends: 0,
            decoded: VecDeque::new(),
        }
    }

    fn take_closed(&mut self, volume: &dyn Volume, closed: Closed) -> io::Result<()> {
        let mut reader = FileReader::open(volume, closed.number, closed.bytes)?;
        while let Some((ticket, steps)) = reader.read()? {
            self.take_steps(ticket, &steps, false)?;
        }
        if reader.end < closed.bytes { Err(lost_frames()) } else { Ok(()) }
    }

    fn take_open(&mut self, volume: &dyn Volume, number: u64) -> io::Result<()> {
        let mut reader = FileReader::open(volume, number, u64::MAX)?;
        while let Some((ticket, steps)) = reader.read()? {
            self.take_steps(ticket, &steps, true)?;
            self.last = ticket;
        }
        self.cut_short = (reader.end < reader.mark).then(|| Fault::in_file(number)(lost_frames()));
        self.files.extend((reader.end > START).then_some(Closed { number, bytes: reader.end, last: self.last }));
        let file = volume.open(&file_name(number))?;
        if self.cut_short.is_none() {
            // The zeros that were written ahead would add up over many starts.
            file.resize(reader.end)?;
        }
        // A process that was killed may have left frames that are not durable yet, and this node will count on them.
        file.sync()
    }

    /// The head already shows the checkpoints of all but the `open` file.
    fn take_steps(&mut self, ticket: Ticket, mut steps: &[u8], open: bool) -> io::Result<()> {
        while !steps.is_empty() {
            match Step::take(&mut steps)?.0 {
                Step::Append { at, seq, committed } => {
                    let logged = self.copies.entry(at).or_default();
                    logged.truncate(seq.saturating_sub(1));
                    logged.committed = logged.committed.max(committed.min(seq));
                    logged.entries.push(Place { seq, ticket, ordinal: self.appends });
                    self.appends += 1;
                }
                Step::Truncate { at, after } => self.copies.entry(at).or_default().truncate(after),
                Step::Checkpoint(at, checkpoint) if open => self.copies.entry(at).or_default().checkpoint = checkpoint,
                Step::Checkpoint(..) => {}
            }
        }
        Ok(())
    }
}

impl Logged {
    /// The entries after the checkpoint.
    fn later(&self) -> impl Iterator<Item = &Place> {
        let base = self.checkpoint.map_or(0, |checkpoint| checkpoint.last.1);
        self.entries.iter().filter(move |place| place.seq > base)
    }

    fn truncate(&mut self, after: u64) {
        while self.entries.pop_if(|place| place.seq > after).is_some() {}
        self.committed = self.committed.min(after);
    }
}

impl Entries {
    pub fn next(&mut self, volume: &dyn Volume) -> Result<Option<(PartitionId, Entry)>, Fault> {
        while self.decoded.is_empty()
            && !self.wanted.is_empty()
            && let Some(&file) = self.files.front()
        {
            self.decode_frame(volume, file).map_err(Fault::in_file(file.number))?;
        }
        Ok(self.decoded.pop_front())
    }

    fn decode_frame(&mut self, volume: &dyn Volume, file: Closed) -> io::Result<()> {
        let reader = match &mut self.reader {
            Some(reader) => reader,
            none => none.insert(FileReader::open(volume, file.number, file.bytes)?),
        };
        let (_, frame) = reader.read()?.ok_or_else(lost_frames)?;
        if reader.end == file.bytes {
            self.reader = None;
            self.files.pop_front();
        }
        let mut steps = &frame[..];
        while !steps.is_empty() {
            if let (Step::Append { at, .. }, entry) = Step::take(&mut steps)? {
                if self.wanted.pop_front_if(|ordinal| *ordinal == self.appends).is_some() {
                    self.decoded.push_back((at, from_bytes(entry)?));
                }
                self.appends += 1;
            }
        }
        Ok(())
    }
}

impl Fault {
    fn in_file(number: u64) -> impl FnOnce(io::Error) -> Self {
        move |error| Self { name: file_name(number), error }
    }
}

impl From<io::Error> for Fault {
    fn from(error: io::Error) -> Self {
        Self { name: LOG_FILE.into(), error }
    }
}

fn read_head(volume: &dyn Volume) -> io::Result<Head> {
    if version_of(&read_array(&mut Scanner::open(volume, LOG_FILE)?)?, FOLDER_VERSION)? < FOLDER_VERSION {
        format_1::migrate(volume)?;
    }
    let mut frames = FrameReader::new(Scanner::open(volume, LOG_FILE)?, FOLDER_VERSION)?;
    let head = from_bytes(&frames.expect()?)?;
    frames.read()?;
    Ok(head)
}

fn lost_frames() -> io::Error {
    corrupt("a commit that was acknowledged cannot be read")
}
