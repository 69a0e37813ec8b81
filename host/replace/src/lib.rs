//! Puts a file in place whole, and for good.
//!
//! A reader, or a machine that lost power, finds the old file or all of the new one. Once a call has returned, it finds
//! the new one.

use std::fs::{DirBuilder, File, Permissions};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::{DirBuilderExt, PermissionsExt};
use std::path::{Path, PathBuf};

use tempfile::NamedTempFile;

/// A file that is written beside its place, under a hidden name. Dropping it removes it.
#[derive(Debug)]
pub struct Replacement {
    draft: NamedTempFile,
    path: PathBuf,
}

/// Who may use a file or a folder.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Access {
    /// Only its owner.
    Private,
    /// Whoever could use the one that it replaces, or else as the umask says.
    Usual,
}

impl Replacement {
    /// Starts an empty file that is to be `path`.
    pub fn start(path: &Path, access: Access) -> io::Result<Self> {
        let kept = path.metadata().ok().filter(|_| access == Access::Usual).map(|old| old.permissions());
        let mode = if access == Access::Private || kept.is_some() { 0o600 } else { 0o666 };
        let mut builder = tempfile::Builder::new();
        let draft = builder.prefix(".wasmgrid-").permissions(Permissions::from_mode(mode)).tempfile_in(parent(path))?;
        if let Some(permissions) = kept {
            // Some file systems have no permissions to set, and the file is then no more open than the old one.
            let _ = draft.as_file().set_permissions(permissions);
        }
        Ok(Self { draft, path: path.to_owned() })
    }

    /// The file to write.
    pub fn file(&self) -> &File {
        self.draft.as_file()
    }

    /// Where it will be.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Syncs the file, renames it into place, and syncs its folder.
    pub fn finish(self) -> io::Result<()> {
        self.file().sync_all()?;
        self.draft.persist(&self.path)?;
        sync_folder(parent(&self.path))
    }
}

/// Makes or replaces the file at `path`.
pub fn write(path: &Path, bytes: &[u8], access: Access) -> io::Result<()> {
    let replacement = Replacement::start(path, access)?;
    replacement.file().write_all(bytes)?;
    replacement.finish()
}

/// Makes a folder, and those above it that are missing, so that a loss of power keeps them.
pub fn create_folder(path: &Path, access: Access) -> io::Result<()> {
    let missing: Vec<&Path> = path.ancestors().take_while(|at| !at.as_os_str().is_empty() && !at.exists()).collect();
    DirBuilder::new().recursive(true).mode(if access == Access::Private { 0o700 } else { 0o777 }).create(path)?;
    missing.into_iter().try_for_each(|made| sync_folder(parent(made)))
}

/// Syncs the names that a folder holds.
pub fn sync_folder(path: &Path) -> io::Result<()> {
    match File::open(path).and_then(|folder| folder.sync_all()) {
        // Some network file systems cannot sync a folder, and one that may only be written cannot be opened.
        Err(error) if matches!(error.kind(), ErrorKind::InvalidInput | ErrorKind::PermissionDenied) => Ok(()),
        synced => synced,
    }
}

fn parent(path: &Path) -> &Path {
    path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    fn mode(path: &Path) -> u32 {
        path.metadata().unwrap().permissions().mode() & 0o777
    }

    #[test]
    fn the_old_file_stays_until_the_new_one_is_finished() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("rows");
        write(&path, b"old", Access::Usual).unwrap();
        let [dropped, finished] = [(); 2].map(|()| Replacement::start(&path, Access::Usual).unwrap());
        finished.file().write_all(b"new").unwrap();
        drop(dropped);
        assert_eq!(fs::read(&path).unwrap(), b"old");
        finished.finish().unwrap();
        assert_eq!((fs::read(&path).unwrap(), folder.path().read_dir().unwrap().count()), (b"new".into(), 1));
    }

    #[test]
    fn permissions_are_kept_unless_the_file_is_private() {
        let top = tempfile::tempdir().unwrap();
        let (folder, path) = (top.path().join("a/b"), top.path().join("a/b/key"));
        create_folder(&folder, Access::Private).unwrap();
        write(&path, b"", Access::Usual).unwrap();
        fs::set_permissions(&path, Permissions::from_mode(0o664)).unwrap();
        write(&path, b"", Access::Usual).unwrap();
        assert_eq!((mode(&folder), mode(&path)), (0o700, 0o664));
        write(&path, b"", Access::Private).unwrap();
        assert_eq!(mode(&path), 0o600);
    }

    #[test]
    fn a_bare_name_is_in_the_current_folder() {
        assert_eq!(parent(Path::new("rows.csv")), Path::new("."));
    }
}
