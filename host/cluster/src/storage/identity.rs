//! Who a node is, kept in its folder.

use std::io;

use wasmgrid_model::{Error, NodeId, Result};

use super::format::{FOLDER_VERSION, FrameReader, FrameWriter, corrupt, describe, is_damage};
use super::volume::{Appender, Scanner};
use super::{LOG_FILE, RAFT_FILE, Volume};

const FILE: &str = "identity";
const DRAFT_FILE: &str = "identity.new";

/// Who a node is. It is the first file that a folder gets.
#[derive(Clone, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct Identity {
    /// Its id.
    pub node: NodeId,
    /// Its name.
    pub name: String,
    /// The cluster that it is bound to.
    pub cluster: Option<u64>,
    /// How many times it has started.
    pub incarnation: u64,
    /// The cluster's version, as far as it has heard.
    #[serde(default)]
    pub version: u32,
}

impl Identity {
    /// Reads it, or gives none for a folder that no node has used.
    pub fn load(volume: &dyn Volume) -> Result<Option<Self>> {
        let read = || {
            if !volume.list()?.iter().any(|name| [FILE, RAFT_FILE, LOG_FILE].contains(&name.as_str())) {
                return Ok(None);
            }
            let mut frames = FrameReader::new(Scanner::open(volume, FILE)?, FOLDER_VERSION)?;
            let identity = serde_json::from_slice(&frames.expect()?).map_err(corrupt)?;
            frames.read()?;
            Ok(Some(identity))
        };
        read().map_err(|error| cannot_start(volume, FILE, &error))
    }

    /// Writes it, durably and atomically.
    pub fn save(&self, volume: &dyn Volume) -> Result<()> {
        let write = || {
            let mut frames = FrameWriter::new(Appender::create(volume, DRAFT_FILE)?, FOLDER_VERSION)?;
            frames.write(&serde_json::to_vec(self)?)?;
            frames.finish()?.file.sync()?;
            volume.rename(DRAFT_FILE, FILE)?;
            volume.sync()
        };
        write().map_err(|error| Error::unavailable(describe(&volume.path(FILE), &error)))
    }
}

/// Why a node cannot start without this file, and what to do.
pub(crate) fn cannot_start(volume: &dyn Volume, name: &str, error: &io::Error) -> Error {
    let cause = describe(&volume.path(name), error);
    if !is_damage(error) {
        return Error::refused(cause);
    }
    Error::refused(format!(
        "{cause}; this node cannot rejoin as itself, so run `wasmgrid remove-node` for it, start it with an empty \
         --data folder, and it will copy its partitions from the other nodes"
    ))
}
