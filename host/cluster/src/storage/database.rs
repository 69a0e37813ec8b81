//! A redb database behind a header of ours.
//!
//! redb takes a last commit that fails its checksums for one that a crash tore, and quietly goes back to the one
//! before. So the header also holds a mark: the number of the last commit that was known to be durable. A database
//! that is behind its mark has lost something that was acknowledged.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::{fmt, io};

use redb::{BackendError, ReadTransaction, ReadableDatabase, WriteTransaction};

use super::format::{HEADER_BYTES, VERSION, check_header, corrupt, header, seal, unseal};
use super::{Volume, VolumeFile};

/// Where redb's part of the file starts. A whole page, so that its pages stay aligned.
const PREFIX_BYTES: u64 = 4096;
const MARK_BYTES: usize = 12;
/// It is read once, at the start, so the cache need only hold the pages that a commit changes.
const CACHE_BYTES: usize = 2 << 20;

/// A database whose commits are numbered by its user.
pub(crate) struct Database {
    redb: redb::Database,
    file: Arc<dyn VolumeFile>,
}

/// A database just opened.
pub(crate) struct Opened<T> {
    pub database: Database,
    /// What was read from it.
    pub contents: T,
    /// No commit up to this number may be missing.
    pub mark: u64,
}

impl Database {
    /// Makes the file, which appears with its first commit in it or not at all.
    pub fn create(
        volume: &dyn Volume,
        name: &str,
        fill: impl FnOnce(&WriteTransaction) -> Result<(), redb::Error>,
    ) -> io::Result<()> {
        let draft = format!("{name}.new");
        let file = volume.create(&draft)?;
        file.write_at(0, &header(VERSION))?;
        file.resize(PREFIX_BYTES)?;
        Self::over(file.clone()).map_err(to_io)?.commit(0, fill)?;
        file.sync()?;
        volume.rename(&draft, name)?;
        volume.sync()
    }

    /// Checks every page's checksum, drops a torn last commit, and reads what is left.
    pub fn open<T>(
        volume: &dyn Volume,
        name: &str,
        read: impl FnOnce(&ReadTransaction) -> Result<T, redb::Error>,
    ) -> io::Result<Opened<T>> {
        let file = volume.open(name)?;
        let (mut header, mut mark) = ([0; HEADER_BYTES], [0; MARK_BYTES]);
        file.read_at(0, &mut header)?;
        check_header(&header)?;
        file.read_at(HEADER_BYTES as u64, &mut mark)?;
        let mark = unseal(&mark).and_then(|mark| mark.try_into().ok()).map(u64::from_le_bytes);
        let mark = mark.ok_or_else(|| corrupt("its header's checksum does not match"))?;
        // redb would take an empty file for a new database.
        if file.size()? <= PREFIX_BYTES {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        let open = || {
            let database = Self::over(file)?;
            let contents = read(&database.redb.begin_read()?)?;
            Ok(Opened { database, contents, mark })
        };
        // redb asserts on some fields before it has checked them.
        catch_unwind(AssertUnwindSafe(open)).map_err(|_| corrupt("its pages make no sense"))?.map_err(to_io)
    }

    /// Makes the changes of `write` durable, as one. `number` never falls, and `write` stores it.
    pub fn commit<T>(
        &self,
        number: u64,
        write: impl FnOnce(&WriteTransaction) -> Result<T, redb::Error>,
    ) -> io::Result<T> {
        let commit = || {
            let transaction = self.redb.begin_write()?;
            let result = write(&transaction)?;
            transaction.commit()?;
            Ok(result)
        };
        let result = commit().map_err(to_io)?;
        // The next commit syncs it. Until then a power cut can only leave it too low.
        self.file.write_at(HEADER_BYTES as u64, &seal(&number.to_le_bytes()))?;
        Ok(result)
    }

    fn over(file: Arc<dyn VolumeFile>) -> Result<Self, redb::Error> {
        let mut builder = redb::Builder::new();
        builder.set_cache_size(CACHE_BYTES).set_check_integrity_on_open(true);
        Ok(Self { redb: builder.create_with_backend(Backend(file.clone()))?, file })
    }
}

/// Says that a database is behind its mark.
pub(crate) fn rolled_back() -> io::Error {
    corrupt("its last commit, which was acknowledged, cannot be read")
}

fn to_io(error: redb::Error) -> io::Error {
    match error {
        redb::Error::Io(error) => error,
        redb::Error::PreviousIo => io::Error::other(error.to_string()),
        _ => corrupt(error),
    }
}

struct Backend(Arc<dyn VolumeFile>);

impl fmt::Debug for Backend {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Backend")
    }
}

impl redb::StorageBackend for Backend {
    fn len(&self) -> Result<u64, BackendError> {
        // What follows the last whole page is a torn tail.
        Ok(self.0.size()?.saturating_sub(PREFIX_BYTES) / PREFIX_BYTES * PREFIX_BYTES)
    }

    fn read(&self, offset: u64, out: &mut [u8]) -> Result<(), BackendError> {
        Ok(self.0.read_at(offset.saturating_add(PREFIX_BYTES), out)?)
    }

    fn set_len(&self, len: u64) -> Result<(), BackendError> {
        Ok(self.0.resize(len.saturating_add(PREFIX_BYTES))?)
    }

    fn sync_data(&self) -> Result<(), BackendError> {
        Ok(self.0.sync()?)
    }

    fn write(&self, offset: u64, data: &[u8]) -> Result<(), BackendError> {
        Ok(self.0.write_at(offset.saturating_add(PREFIX_BYTES), data)?)
    }
}
