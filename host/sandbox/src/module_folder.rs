//! Modules on disk, with their compiled code.
//!
//! Compiled code runs with the node's own rights, so each file is signed with a key that only this node has. A file
//! is `MAGIC`, an HMAC-SHA-256, the module's length as 8 bytes, the module, and the code.

use std::fs::{self, File, OpenOptions};
use std::io::{self, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use ring::hmac;
use ring::rand::{SecureRandom, SystemRandom};
use wasmgrid_model::NodeId;

use crate::Hash;

/// Names the format and its version.
const MAGIC: &[u8] = b"wasmgrid module 2\n";
const EXTENSION: &str = "module";
const SECRET_BYTES: usize = 32;
const TAG_BYTES: usize = 32;

/// A folder of modules, from which the least recently loaded go when it is full.
pub(crate) struct ModuleFolder {
    folder: PathBuf,
    key: hmac::Key,
    bytes_max: u64,
}

/// A module that this node stored.
pub(crate) struct Stored {
    pub source: Vec<u8>,
    pub code: Vec<u8>,
}

impl ModuleFolder {
    pub fn open(folder: &Path, node: NodeId, bytes_max: u64) -> io::Result<Self> {
        fs::create_dir_all(folder)?;
        // With the node's id in the key, a folder copied from another node is not trusted either.
        let key = [secret(&folder.join("key"))?, node.0.to_le_bytes().into()].concat();
        Ok(Self { folder: folder.into(), key: hmac::Key::new(hmac::HMAC_SHA256, &key), bytes_max })
    }

    /// The module, unless its file is missing, damaged or not this node's work.
    pub fn load(&self, hash: &Hash) -> Option<Stored> {
        let path = self.path(hash);
        let file = fs::read(&path).ok()?;
        let (tag, body) = file.strip_prefix(MAGIC)?.split_at_checked(TAG_BYTES)?;
        hmac::verify(&self.key, &[hash, body].concat(), tag).ok()?;
        let (length, rest) = body.split_first_chunk()?;
        let (source, code) = rest.split_at_checked(u64::from_le_bytes(*length) as usize)?;
        File::open(&path).and_then(|file| file.set_modified(SystemTime::now())).ok();
        Some(Stored { source: source.into(), code: code.into() })
    }

    /// Stores a module. A file that a crash leaves half written fails its signature, so nothing is synced.
    pub fn save(&self, hash: &Hash, source: &[u8], code: &[u8]) -> io::Result<()> {
        let signed = [hash, &(source.len() as u64).to_le_bytes()[..], source, code].concat();
        let file = [MAGIC, hmac::sign(&self.key, &signed).as_ref(), &signed[hash.len()..]].concat();
        self.evict(self.bytes_max.saturating_sub(file.len() as u64))?;
        fs::write(self.path(hash), file)
    }

    /// Removes the oldest modules until the rest take at most `bytes_max`.
    fn evict(&self, bytes_max: u64) -> io::Result<()> {
        let mut files = Vec::new();
        for entry in fs::read_dir(&self.folder)? {
            let path = entry?.path();
            if path.extension().is_some_and(|extension| extension == EXTENSION) {
                let metadata = path.metadata()?;
                files.push((metadata.modified()?, metadata.len(), path));
            }
        }
        files.sort_unstable();
        let mut bytes = 0;
        for (_, length, path) in files.iter().rev() {
            bytes += length;
            if bytes > bytes_max {
                fs::remove_file(path)?;
            }
        }
        Ok(())
    }

    fn path(&self, hash: &Hash) -> PathBuf {
        let name: String = hash.iter().map(|byte| format!("{byte:02x}")).collect();
        self.folder.join(name).with_extension(EXTENSION)
    }
}

/// The secret in this file, which is made if need be.
fn secret(path: &Path) -> io::Result<Vec<u8>> {
    if let Some(secret) = fs::read(path).ok().filter(|secret| secret.len() == SECRET_BYTES) {
        return Ok(secret);
    }
    let mut secret = vec![0; SECRET_BYTES];
    SystemRandom::new().fill(&mut secret).map_err(|_| io::Error::other("the system gave no random bytes"))?;
    OpenOptions::new().write(true).create(true).truncate(true).mode(0o600).open(path)?.write_all(&secret)?;
    Ok(secret)
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    fn only_this_nodes_own_unchanged_file_is_loaded() {
        let folder = tempfile::tempdir().unwrap();
        let open = |node| ModuleFolder::open(folder.path(), NodeId(node), 1 << 20).unwrap();
        let (hash, other) = ([1; 32], [2; 32]);
        open(1).save(&hash, b"source", b"code").unwrap();
        let modules = open(1);
        let stored = modules.load(&hash).unwrap();
        assert_eq!((&stored.source[..], &stored.code[..]), (&b"source"[..], &b"code"[..]));
        assert!(open(2).load(&hash).is_none());

        let file = fs::read(modules.path(&hash)).unwrap();
        fs::write(modules.path(&other), &file).unwrap();
        assert!(modules.load(&other).is_none());
        for at in 0..file.len() {
            let mut changed = file.clone();
            changed[at] ^= 1;
            for damaged in [&changed[..], &file[..at]] {
                fs::write(modules.path(&hash), damaged).unwrap();
                assert!(modules.load(&hash).is_none(), "damaged at {at}");
            }
        }
    }

    #[test]
    fn the_least_recently_loaded_module_makes_room() {
        let folder = tempfile::tempdir().unwrap();
        let modules = ModuleFolder::open(folder.path(), NodeId(1), 2500).unwrap();
        for n in [1, 2] {
            modules.save(&[n; 32], &[0; 1000], b"").unwrap();
            let long_ago = SystemTime::UNIX_EPOCH + Duration::from_secs(n.into());
            File::open(modules.path(&[n; 32])).unwrap().set_modified(long_ago).unwrap();
        }
        modules.load(&[1; 32]).unwrap();
        modules.save(&[3; 32], &[0; 1000], b"").unwrap();
        assert_eq!([1, 2, 3].map(|n| modules.load(&[n; 32]).is_some()), [true, false, true]);
    }
}
