//! The node's folder, behind a trait so that fault tests can lose what was not synced.

use std::fs::{self, File, TryLockError};
use std::io;
use std::os::unix::fs::{DirBuilderExt, FileExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use futures::future::BoxFuture;
use wasmgrid_model::{Error, Result};

/// A flat folder of files. Every method but [`Volume::run`] may block.
pub trait Volume: Send + Sync {
    /// Where a file is, for messages.
    fn path(&self, name: &str) -> PathBuf;
    /// The names of its files.
    fn list(&self) -> io::Result<Vec<String>>;
    /// Opens a file that exists.
    fn open(&self, name: &str) -> io::Result<Arc<dyn VolumeFile>>;
    /// Makes an empty file, in place of any that has the name.
    fn create(&self, name: &str) -> io::Result<Arc<dyn VolumeFile>>;
    /// Renames a file, atomically, in place of any that has the new name.
    fn rename(&self, from: &str, to: &str) -> io::Result<()>;
    /// Removes a file.
    fn remove(&self, name: &str) -> io::Result<()>;
    /// Makes the names of its files durable.
    fn sync(&self) -> io::Result<()>;
    /// How much the disk holds.
    fn space(&self) -> io::Result<Space>;
    /// Does work that blocks, away from the I/O thread.
    fn run(&self, urgency: Urgency, work: Box<dyn FnOnce() + Send>) -> BoxFuture<'static, ()>;
}

/// An open file of a [`Volume`].
pub trait VolumeFile: Send + Sync {
    /// Its length in bytes.
    fn size(&self) -> io::Result<u64>;
    /// Fills `out`, or fails with [`io::ErrorKind::UnexpectedEof`].
    fn read_at(&self, offset: u64, out: &mut [u8]) -> io::Result<()>;
    /// Writes all of `data`, growing the file if need be.
    fn write_at(&self, offset: u64, data: &[u8]) -> io::Result<()>;
    /// Cuts it, or pads it with zeros.
    fn resize(&self, bytes: u64) -> io::Result<()>;
    /// Makes its contents durable.
    fn sync(&self) -> io::Result<()>;
}

/// The size of a disk.
#[derive(Clone, Copy, Debug)]
pub struct Space {
    /// What this process may still write.
    pub free_bytes: u64,
    /// All of it.
    pub total_bytes: u64,
}

/// Whether anything waits for a piece of blocking work.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Urgency {
    /// Requests do.
    Now,
    /// None does, so it gives way to them.
    Background,
}

/// A folder on a real disk, locked against other processes until it and its open files are dropped.
pub struct Folder {
    path: PathBuf,
    locked: Arc<File>,
}

struct FolderFile {
    file: File,
    _locked: Arc<File>,
}

impl Folder {
    /// Makes the folder if it is missing, and locks it.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref().to_owned();
        let unusable = |error| Error::refused(format!("cannot use {} as the data folder: {error}", path.display()));
        let locked = make_durably(&path).map_err(unusable)?;
        match locked.try_lock() {
            Ok(()) => Ok(Self { path, locked: Arc::new(locked) }),
            Err(TryLockError::Error(error)) => Err(unusable(error)),
            Err(TryLockError::WouldBlock) => Err(Error::refused(format!(
                "the data folder {} is in use: another process has locked it; stop that process, or give this node its own --data",
                path.display()
            ))),
        }
    }

    fn file(&self, name: &str, create: bool) -> io::Result<Arc<dyn VolumeFile>> {
        let file = File::options().read(true).write(true).create(create).truncate(create).open(self.path(name))?;
        Ok(Arc::new(FolderFile { file, _locked: self.locked.clone() }))
    }
}

/// Opens a folder, first making it, readable by its owner alone, so that it outlasts a power cut.
fn make_durably(path: &Path) -> io::Result<File> {
    let path = std::path::absolute(path)?;
    let missing = path.ancestors().take_while(|folder| !folder.exists()).count();
    fs::DirBuilder::new().recursive(true).mode(0o700).create(&path)?;
    path.ancestors().skip(1).take(missing).try_for_each(|parent| File::open(parent)?.sync_all())?;
    File::open(path)
}

impl Volume for Folder {
    fn path(&self, name: &str) -> PathBuf {
        self.path.join(name)
    }

    fn list(&self) -> io::Result<Vec<String>> {
        fs::read_dir(&self.path)?.map(|entry| Ok(entry?.file_name().to_string_lossy().into_owned())).collect()
    }

    fn open(&self, name: &str) -> io::Result<Arc<dyn VolumeFile>> {
        self.file(name, false)
    }

    fn create(&self, name: &str) -> io::Result<Arc<dyn VolumeFile>> {
        self.file(name, true)
    }

    fn rename(&self, from: &str, to: &str) -> io::Result<()> {
        fs::rename(self.path(from), self.path(to))
    }

    fn remove(&self, name: &str) -> io::Result<()> {
        fs::remove_file(self.path(name))
    }

    fn sync(&self) -> io::Result<()> {
        self.locked.sync_all()
    }

    fn space(&self) -> io::Result<Space> {
        let disk = rustix::fs::fstatvfs(&*self.locked)?;
        let bytes = |blocks: u64| blocks.saturating_mul(disk.f_frsize);
        Ok(Space { free_bytes: bytes(disk.f_bavail), total_bytes: bytes(disk.f_blocks) })
    }

    fn run(&self, urgency: Urgency, work: Box<dyn FnOnce() + Send>) -> BoxFuture<'static, ()> {
        Box::pin(async move {
            match urgency {
                Urgency::Now => drop(tokio::task::spawn_blocking(work).await),
                Urgency::Background => crate::background(work).await,
            }
        })
    }
}

impl VolumeFile for FolderFile {
    fn size(&self) -> io::Result<u64> {
        Ok(self.file.metadata()?.len())
    }

    fn read_at(&self, offset: u64, out: &mut [u8]) -> io::Result<()> {
        self.file.read_exact_at(out, offset)
    }

    fn write_at(&self, offset: u64, data: &[u8]) -> io::Result<()> {
        self.file.write_all_at(data, offset)
    }

    fn resize(&self, bytes: u64) -> io::Result<()> {
        self.file.set_len(bytes)
    }

    fn sync(&self) -> io::Result<()> {
        self.file.sync_data()
    }
}

/// The result of `work`, done where the volume does what blocks.
pub(crate) async fn blocking<T: Send + 'static>(
    volume: &dyn Volume,
    urgency: Urgency,
    work: impl FnOnce() -> io::Result<T> + Send + 'static,
) -> io::Result<T> {
    let (sender, mut receiver) = tokio::sync::oneshot::channel();
    volume.run(urgency, Box::new(move || drop(sender.send(work())))).await;
    receiver.try_recv().unwrap_or_else(|_| Err(io::Error::other("the work was interrupted")))
}

/// Writes a file from its start.
pub(super) struct Appender {
    pub file: Arc<dyn VolumeFile>,
    pub offset: u64,
}

impl Appender {
    pub fn create(volume: &dyn Volume, name: &str) -> io::Result<Self> {
        Ok(Self { file: volume.create(name)?, offset: 0 })
    }
}

impl io::Write for Appender {
    fn write(&mut self, data: &[u8]) -> io::Result<usize> {
        self.file.write_at(self.offset, data)?;
        self.offset += data.len() as u64;
        Ok(data.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Reads a file from its start.
pub(super) struct Scanner {
    file: Arc<dyn VolumeFile>,
    offset: u64,
    pub size: u64,
}

impl Scanner {
    pub fn open(volume: &dyn Volume, name: &str) -> io::Result<Self> {
        let file = volume.open(name)?;
        Ok(Self { size: file.size()?, file, offset: 0 })
    }
}

impl io::Read for Scanner {
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        let bytes = (self.size - self.offset).min(out.len() as u64);
        self.file.read_at(self.offset, &mut out[..bytes as usize])?;
        self.offset += bytes;
        Ok(bytes as usize)
    }
}
