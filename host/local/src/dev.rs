//! The files by which other programs find the cluster of `wasmgrid dev`.

use std::ffi::OsString;
use std::fs::{self, File, TryLockError};
use std::io;
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};

use wasmgrid_client::{Error, Result, Role};

use crate::{LocalNode, credentials_file};

/// Lists the nodes and their addresses, in the cluster's folder.
pub const NODES_FILE: &str = "nodes.json";
/// Locked while the cluster runs, in its folder.
pub const LOCK_FILE: &str = "dev.lock";
/// Holds the path of the folder that was started last, in [`home`].
pub const POINTER_FILE: &str = "dev-folder";

/// The addresses and the admin's credentials of the cluster that was started last, if it is running.
pub fn find() -> Option<(Vec<String>, PathBuf)> {
    let folder = PathBuf::from(OsString::from_vec(fs::read(home().ok()?.join(POINTER_FILE)).ok()?));
    let Err(TryLockError::WouldBlock) = File::open(folder.join(LOCK_FILE)).ok()?.try_lock_shared() else { return None };
    let addresses = read_nodes(&folder).ok()?.into_iter().map(|node| node.address).collect();
    Some((addresses, credentials_file(&folder, Role::Admin)))
}

/// Where the command keeps this user's files.
pub fn home() -> Result<PathBuf> {
    let chosen = std::env::var_os("XDG_DATA_HOME").map(PathBuf::from).filter(|path| path.is_absolute());
    let data = chosen.or_else(|| Some(std::env::home_dir()?.join(".local/share")));
    Ok(data.ok_or_else(|| Error::not_found("there is no home folder; set HOME"))?.join("wasmgrid"))
}

/// The nodes that a folder has.
pub fn read_nodes(folder: &Path) -> Result<Vec<LocalNode>> {
    let path = folder.join(NODES_FILE);
    let nodes = match fs::read(&path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(Vec::new()),
        text => text.and_then(|text| Ok(serde_json::from_slice(&text)?)),
    };
    nodes.map_err(|error| {
        Error::refused(format!("cannot read {}; mend it, or give --data another folder: {error}", path.display()))
    })
}
