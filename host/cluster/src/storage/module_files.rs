//! The modules of deployed jobs. Each file is a component as it was deployed, and its name has its hash.

use std::io;
use std::sync::Arc;

use wasmgrid_model::{Error, Result};
use wasmgrid_net::message::{MODULE_BYTES_MAX, ModuleHash};

use super::checkpoint::discard;
use super::format::{corrupt, describe};
use super::{Urgency, Volume};
use crate::Env;

const PREFIX: &str = "job-";
const DRAFT_FILE: &str = "job.new";

/// The deployed modules in a node's folder. Only one caller at a time may change them.
pub struct ModuleFiles(Env);

impl ModuleFiles {
    /// Those in this node's folder.
    pub fn new(env: Env) -> Self {
        Self(env)
    }

    /// A module's bytes, unless its file is missing or damaged.
    pub async fn read(&self, hash: ModuleHash) -> Result<Vec<u8>> {
        self.on_file(hash, move |volume| read(volume, hash)).await
    }

    /// Stores a module, durably and atomically.
    pub async fn store(&self, hash: ModuleHash, source: Arc<[u8]>) -> Result<()> {
        let write = move |volume: &dyn Volume| {
            if read(volume, hash).is_err() {
                let draft = volume.create(DRAFT_FILE)?;
                let written = draft.write_at(0, &source).and_then(|()| draft.sync());
                written.inspect_err(|_| discard(volume, DRAFT_FILE))?;
                volume.rename(DRAFT_FILE, &file_name(hash))?;
            }
            volume.sync()
        };
        self.on_file(hash, write).await
    }

    /// Removes all modules but these.
    pub async fn retain(&self, hashes: Vec<ModuleHash>) -> Result<()> {
        let (volume, kept): (_, Vec<_>) = (self.0.volume.clone(), hashes.into_iter().map(file_name).collect());
        let remove = move || {
            let names = volume.list().map_err(|error| Error::unavailable(describe(&volume.path(""), &error)))?;
            let unwanted = names.iter().filter(|name| name.starts_with(PREFIX) && !kept.contains(name));
            unwanted.for_each(|name| discard(&*volume, name));
            Ok(())
        };
        self.0.run(Urgency::Background, remove).await
    }

    async fn on_file<T: Send + 'static>(
        &self,
        hash: ModuleHash,
        work: impl FnOnce(&dyn Volume) -> io::Result<T> + Send + 'static,
    ) -> Result<T> {
        let (volume, path) = (self.0.volume.clone(), self.0.volume.path(&file_name(hash)));
        self.0
            .run(Urgency::Now, move || work(&*volume).map_err(|error| Error::unavailable(describe(&path, &error))))
            .await
    }
}

fn read(volume: &dyn Volume, hash: ModuleHash) -> io::Result<Vec<u8>> {
    let file = volume.open(&file_name(hash))?;
    let mut source = vec![0; file.size()?.min(MODULE_BYTES_MAX as u64 + 1) as usize];
    file.read_at(0, &mut source)?;
    if ModuleHash::of(&source) == Ok(hash) { Ok(source) } else { Err(corrupt("its hash is not the one in its name")) }
}

fn file_name(hash: ModuleHash) -> String {
    format!("{PREFIX}{hash}")
}
