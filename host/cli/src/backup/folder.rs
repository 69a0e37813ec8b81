//! The files of a backup: `manifest.json`; `0.rows`, `1.rows` and so on for the caches that it lists; and `HASH.wasm`
//! for its jobs.

use std::fs::{self, File};
use std::io::{self, BufReader, BufWriter, Read, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail, ensure};
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use wasmgrid_client::{CacheDef, CacheSpec, Deployment, Module, Parcel, Segment};
use wasmgrid_cluster::storage::{RowsReader, RowsWriter, StoredRows};
use wasmgrid_model::{CacheId, GroupId, Schema, ViewDef};
use wasmgrid_net::message::ModuleHash;
use wasmgrid_replace::Access;

use super::jobs::Jobs;

const MANIFEST: &str = "manifest.json";
/// Raised whenever a release writes a backup that the one before cannot read.
const VERSION: u32 = 2;
/// Far above what the largest catalog in practice needs; it keeps a stray file from filling memory.
const MANIFEST_BYTES_MAX: u64 = 256 << 20;

#[derive(Serialize, Deserialize)]
struct Manifest<'a> {
    version: u32,
    /// The CRC-32 of the text of `contents`.
    checksum: u32,
    #[serde(borrow)]
    contents: &'a RawValue,
}

#[derive(Serialize, Deserialize)]
struct Contents {
    /// Random, and in every file, so that files of two backups cannot be mixed.
    id: u32,
    /// Parents come before their children.
    caches: Vec<Entry>,
    #[serde(default)]
    jobs: Jobs,
    /// Each comes after those that it uses.
    #[serde(default)]
    views: Vec<ViewDef>,
}

/// One cache of a backup.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Entry {
    pub cache: CacheSpec,
    pub rows: u64,
}

/// A backup being written. Unless it is finished, dropping it removes its files.
pub struct NewBackup {
    dir: PathBuf,
    id: u32,
    made_dir: bool,
    files: Vec<PathBuf>,
    /// For the manifest.
    pub jobs: Jobs,
}

/// The file of one cache, being written.
pub struct CacheWriter {
    out: RowsWriter<BufWriter<File>>,
    path: PathBuf,
    rows: u64,
}

/// A backup whose manifest is sound.
pub struct Backup {
    dir: PathBuf,
    contents: Contents,
}

/// The file of one cache, being read.
pub struct CacheReader {
    input: RowsReader<BufReader<File>>,
    path: PathBuf,
    cache: CacheDef,
    rows_left: u64,
}

impl NewBackup {
    pub fn create(dir: &Path) -> Result<Self> {
        let made_dir = !dir.exists();
        let made = wasmgrid_replace::create_folder(dir, Access::Private);
        let mut found = made.and_then(|()| dir.read_dir()).with_context(|| cannot_write(dir))?;
        ensure!(found.next().is_none(), "{} is not empty; name a new folder for the backup", dir.display());
        Ok(Self { dir: dir.to_owned(), id: fastrand::u32(..), made_dir, files: Vec::new(), jobs: Jobs::default() })
    }

    /// Starts the file of the cache at this place in the manifest, or starts it again.
    pub fn start_cache(&mut self, number: usize) -> Result<CacheWriter> {
        let path = rows_path(&self.dir, number);
        let out = self.new_file(&path).and_then(|file| RowsWriter::new(BufWriter::new(file), &label(self.id, number)));
        Ok(CacheWriter { out: out.with_context(|| cannot_write(&path))?, path, rows: 0 })
    }

    /// Writes the module with this hash.
    pub fn write_module(&mut self, hash: &str, source: &[u8]) -> Result<()> {
        let path = module_path(&self.dir, hash);
        let written = self.new_file(&path).and_then(|mut file| file.write_all(source).and_then(|()| file.sync_all()));
        written.with_context(|| cannot_write(&path))
    }

    /// Writes the manifest, without which the folder is no backup.
    pub fn finish(mut self, caches: Vec<Entry>, views: Vec<ViewDef>) -> Result<()> {
        let contents = Contents { id: self.id, caches, views, jobs: std::mem::take(&mut self.jobs) };
        let contents = RawValue::from_string(serde_json::to_string_pretty(&contents)?)?;
        let checksum = crc32fast::hash(contents.get().as_bytes());
        let text = serde_json::to_string(&Manifest { version: VERSION, checksum, contents: &contents })?;
        let path = self.dir.join(MANIFEST);
        let written = self.new_file(&path).and_then(|mut file| {
            writeln!(file, "{text}")?;
            file.sync_all()?;
            wasmgrid_replace::sync_folder(&self.dir)
        });
        written.with_context(|| cannot_write(&path))?;
        (self.files, self.made_dir) = (Vec::new(), false);
        Ok(())
    }

    /// Never opens a file that someone else made, such as another backup into the same folder.
    fn new_file(&mut self, path: &Path) -> io::Result<File> {
        if self.files.iter().any(|own| own == path) {
            return File::create(path);
        }
        let file = File::options().write(true).create_new(true).mode(0o600).open(path)?;
        self.files.push(path.to_owned());
        Ok(file)
    }
}

impl Drop for NewBackup {
    fn drop(&mut self) {
        // What cannot be removed has no manifest, so it will not pass for a backup.
        for file in &self.files {
            let _ = fs::remove_file(file);
        }
        if self.made_dir {
            let _ = fs::remove_dir(&self.dir);
        }
    }
}

impl CacheWriter {
    /// Adds whole rows.
    pub fn write(&mut self, schema: &Schema, rows: Parcel) -> Result<()> {
        self.rows += rows.len() as u64;
        let segments = match rows {
            Parcel::Sealed(segment) => vec![segment],
            Parcel::Plain(rows) => Segment::seal(schema, &schema.stored(), &rows),
        };
        let written = segments.iter().try_for_each(|segment| self.out.write(CacheId::default(), segment));
        written.with_context(|| cannot_write(&self.path))
    }

    pub fn rows(&self) -> u64 {
        self.rows
    }

    /// Ends and syncs the file, and returns how many rows it has.
    pub fn finish(self) -> Result<u64> {
        let synced = self.out.finish().and_then(|out| out.get_ref().sync_all());
        synced.with_context(|| cannot_write(&self.path)).map(|()| self.rows)
    }
}

impl Backup {
    pub fn open(dir: &Path) -> Result<Self> {
        let (path, mut text) = (dir.join(MANIFEST), Vec::new());
        File::open(&path).and_then(|file| file.take(MANIFEST_BYTES_MAX).read_to_end(&mut text)).map_err(|error| {
            if error.kind() == io::ErrorKind::NotFound {
                return anyhow!(
                    "{} is not a backup, or is one that was not finished: it has no {MANIFEST}",
                    dir.display()
                );
            }
            unreadable(&path, &error)
        })?;
        Ok(Self { dir: dir.to_owned(), contents: parse_manifest(&text, &path)? })
    }

    pub fn entries(&self) -> &[Entry] {
        &self.contents.caches
    }

    pub fn views(&self) -> &[ViewDef] {
        &self.contents.views
    }

    pub fn jobs(&self) -> &Jobs {
        &self.contents.jobs
    }

    pub fn read_module(&self, deployment: &Deployment) -> Result<Module> {
        let path = module_path(&self.dir, &deployment.hash());
        let module = Module::from_file(&path).map_err(|error| damaged(&path, error))?;
        if ModuleHash::of(module.bytes())?.0 != deployment.module {
            return Err(damaged(&path, "its hash does not match"));
        }
        Ok(module)
    }

    /// Opens the rows of the cache at this place in the manifest.
    pub fn read_cache(&self, number: usize) -> Result<CacheReader> {
        let (path, Entry { cache, rows }) = (rows_path(&self.dir, number), &self.contents.caches[number]);
        let opened = File::open(&path).and_then(|file| RowsReader::new(BufReader::new(file)));
        let (input, found) = opened.map_err(|error| unreadable(&path, &error))?;
        if found != label(self.contents.id, number) {
            return Err(damaged(&path, "it belongs to another backup or cache"));
        }
        let cache = CacheDef::new(CacheId::default(), GroupId::default(), &cache.name, cache.schema()?);
        Ok(CacheReader { input, path, cache, rows_left: *rows })
    }

    /// Reads every row of the caches at these places in the manifest, and refuses any that is not whole and sound.
    pub fn check(&self, numbers: &[usize]) -> Result<()> {
        for &number in numbers {
            let mut reader = self.read_cache(number)?;
            while reader.next()?.is_some() {}
        }
        Ok(())
    }
}

impl CacheReader {
    /// The next whole rows, which are fit for their cache, or none at the end.
    pub fn next(&mut self) -> Result<Option<Parcel>> {
        let miscounted = || damaged(&self.path, "it has not as many rows as the manifest says");
        let checked = match self.input.read().map_err(|error| unreadable(&self.path, &error))? {
            None => return if self.rows_left == 0 { Ok(None) } else { Err(miscounted()) },
            Some(StoredRows::Sealed(_, segment)) => segment.check(&self.cache).map(|()| Parcel::Sealed(segment)),
            Some(StoredRows::KeptChanges(_)) => return Err(damaged(&self.path, "it holds more than rows")),
            Some(StoredRows::Plain(change)) if change.columns != self.cache.schema.all() => {
                return Err(damaged(&self.path, "it has other columns than the manifest says"));
            }
            Some(StoredRows::Plain(change)) => change.check(&self.cache).map(|()| Parcel::Plain(change.rows)),
        };
        let rows = checked.map_err(|error| damaged(&self.path, error))?;
        self.rows_left = self.rows_left.checked_sub(rows.len() as u64).ok_or_else(miscounted)?;
        Ok(Some(rows))
    }
}

fn parse_manifest(text: &[u8], path: &Path) -> Result<Contents> {
    #[derive(Deserialize)]
    struct Versioned {
        version: u32,
    }
    // By itself, since a later version may change everything else.
    let Versioned { version } = serde_json::from_slice(text).map_err(|error| damaged(path, error))?;
    if !(1..=VERSION).contains(&version) {
        bail!(
            "{} has format {version}, and this release reads up to {VERSION}; run the release that wrote it",
            path.display()
        );
    }
    let Manifest { checksum, contents, .. } = serde_json::from_slice(text).map_err(|error| damaged(path, error))?;
    if crc32fast::hash(contents.get().as_bytes()) != checksum {
        return Err(damaged(path, "its checksum does not match"));
    }
    serde_json::from_str(contents.get()).map_err(|error| damaged(path, error))
}

fn rows_path(dir: &Path, number: usize) -> PathBuf {
    dir.join(format!("{number}.rows"))
}

fn module_path(dir: &Path, hash: &str) -> PathBuf {
    dir.join(format!("{hash}.wasm"))
}

fn label(id: u32, number: usize) -> Vec<u8> {
    format!("backup {id}, cache {number}").into_bytes()
}

fn cannot_write(path: &Path) -> String {
    format!("cannot write {}", path.display())
}

fn unreadable(path: &Path, error: &io::Error) -> anyhow::Error {
    match error.kind() {
        io::ErrorKind::NotFound => damaged(path, "it is missing"),
        io::ErrorKind::UnexpectedEof => damaged(path, "it ends early"),
        io::ErrorKind::InvalidData => damaged(path, error),
        _ => anyhow!("cannot read {}: {error}", path.display()),
    }
}

fn damaged(path: &Path, cause: impl std::fmt::Display) -> anyhow::Error {
    anyhow!("the backup is damaged at {}: {cause}; copy it again, or use another", path.display())
}

#[cfg(test)]
mod tests {
    use wasmgrid_client::{Batch, ColumnDef, Value};

    use super::*;

    fn rows() -> (Entry, Batch) {
        let columns = ColumnDef::parse_list("id int, note text, total decimal(12,2)").unwrap();
        let cache = CacheSpec { name: "notes".into(), columns, key: vec!["id".into()], ..CacheSpec::default() };
        let mut rows = cache.schema().unwrap().batch(&[0, 1, 2]).unwrap();
        for id in 0..5 {
            let note = if id == 3 { Value::Null } else { Value::Text("é".repeat(id as usize)) };
            let cells = [Value::Int(id), note, Value::Int(id * 7)];
            rows.columns.iter_mut().zip(&cells).for_each(|(column, cell)| column.push(cell.as_ref()).unwrap());
        }
        (Entry { cache, rows: 10 }, rows)
    }

    fn write(dir: &Path) {
        let ((entry, rows), mut backup) = (rows(), NewBackup::create(dir).unwrap());
        let mut writer = backup.start_cache(0).unwrap();
        let schema = entry.cache.schema().unwrap();
        writer.write(&schema, Parcel::Sealed(Segment::seal(&schema, &schema.all(), &rows).remove(0))).unwrap();
        writer.write(&schema, Parcel::Plain(rows)).unwrap();
        assert_eq!(writer.finish().unwrap(), entry.rows);
        backup.finish(vec![entry], Vec::new()).unwrap();
    }

    fn read(dir: &Path) -> Result<(Vec<Entry>, Vec<Batch>)> {
        let backup = Backup::open(dir)?;
        backup.check(&[0])?;
        let mut reader = backup.read_cache(0)?;
        let schema = backup.entries()[0].cache.schema()?;
        let decode = |parcel| match parcel {
            Parcel::Sealed(segment) => segment.rows(&schema, &schema.all()).unwrap(),
            Parcel::Plain(rows) => rows,
        };
        Ok((backup.entries().to_vec(), std::iter::from_fn(|| reader.next().unwrap()).map(decode).collect()))
    }

    #[test]
    fn a_mutated_backup_is_refused_or_reads_the_same() {
        let seed = fastrand::u64(..);
        println!("seed {seed}");
        let (mut random, dir) = (fastrand::Rng::with_seed(seed), tempfile::tempdir().unwrap());
        write(dir.path());
        let (entry, batch) = rows();
        let sound = (vec![entry], vec![batch.clone(), batch]);
        assert_eq!(read(dir.path()).unwrap(), sound);

        for path in [dir.path().join(MANIFEST), rows_path(dir.path(), 0)] {
            let (original, mut refused) = (fs::read(&path).unwrap(), 0);
            for _ in 0..400 {
                let (mut bytes, at) = (original.clone(), random.usize(..original.len()));
                let span = at..random.usize(at..original.len()) + 1;
                match random.u8(..5) {
                    0 => bytes[at] ^= 1 << random.u8(..8),
                    1 => bytes.truncate(at),
                    2 => drop(bytes.drain(span)),
                    3 => drop(bytes.splice(at..at, original[span].iter().copied())),
                    _ => bytes[span].iter_mut().take(8).for_each(|byte| *byte = random.u8(..)),
                }
                fs::write(&path, bytes).unwrap();
                match read(dir.path()) {
                    Ok(found) => assert_eq!(found, sound),
                    Err(_) => refused += 1,
                }
            }
            assert!(refused > 350, "only {refused} mutations of {} were refused", path.display());
            fs::write(&path, original).unwrap();
        }
    }

    #[test]
    fn a_partial_mixed_or_newer_backup_is_refused_by_name() {
        let (own, other) = (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
        let (dir, file) = (own.path(), rows_path(own.path(), 0));
        let refusal = || read(dir).unwrap_err().to_string();
        write(dir);
        write(other.path());
        fs::copy(rows_path(other.path(), 0), &file).unwrap();
        assert!(refusal().contains("another backup"), "{}", refusal());
        fs::remove_file(&file).unwrap();
        assert!(refusal().contains("0.rows: it is missing"), "{}", refusal());
        fs::write(dir.join(MANIFEST), r#"{"version": 3}"#).unwrap();
        assert!(refusal().contains("format 3"), "{}", refusal());
        fs::remove_file(dir.join(MANIFEST)).unwrap();
        assert!(refusal().contains("not finished"), "{}", refusal());
    }

    #[test]
    fn an_unfinished_backup_leaves_nothing_and_a_used_folder_is_refused() {
        let parent = tempfile::tempdir().unwrap();
        let dir = parent.path().join("backup");
        NewBackup::create(&dir).unwrap().start_cache(0).unwrap().finish().unwrap();
        assert!(!dir.exists());
        write(&dir);
        assert!(NewBackup::create(&dir).is_err());
        assert!(read(&dir).is_ok());
    }
}
