//! A disk in memory, for fault tests: a power cut loses or tears whatever was not synced.

use std::collections::BTreeMap;
use std::io;
use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use futures::future::BoxFuture;
use parking_lot::{Mutex, MutexGuard};

use super::{Space, Urgency, Volume, VolumeFile};

/// A write of this much reaches the disk whole or not at all.
const SECTOR_BYTES: usize = 512;

/// A disk that outlives the processes that mount it. Clones share it.
#[derive(Clone)]
pub struct SimulatedDisk(Arc<Mutex<Machine>>);

type Names = BTreeMap<String, Arc<Mutex<Contents>>>;

struct Machine {
    random: fastrand::Rng,
    /// The names as last synced, then after each change since.
    names: Vec<Names>,
    /// Only the newest mount works.
    mounts: u64,
    /// How many more changes it takes before it fails.
    fuse: Option<u32>,
    capacity_bytes: u64,
    claimed_bytes: Option<u64>,
    delays_ms: RangeInclusive<u64>,
}

#[derive(Default)]
struct Contents {
    current: Vec<u8>,
    durable: Vec<u8>,
    unsynced: Vec<Edit>,
}

enum Edit {
    Write(usize, Vec<u8>),
    Resize(usize),
}

#[derive(Clone)]
struct Mount {
    disk: SimulatedDisk,
    number: u64,
}

struct OpenFile {
    mount: Mount,
    contents: Arc<Mutex<Contents>>,
}

impl SimulatedDisk {
    /// An empty disk of 1 GiB.
    pub fn new(seed: u64) -> Self {
        Self(Arc::new(Mutex::new(Machine {
            random: fastrand::Rng::with_seed(seed),
            names: vec![Names::new()],
            mounts: 0,
            fuse: None,
            capacity_bytes: 1 << 30,
            claimed_bytes: None,
            delays_ms: 0..=2,
        })))
    }

    /// The disk for a new process.
    pub fn mount(&self) -> Arc<dyn Volume> {
        self.unmount();
        Arc::new(Mount { disk: self.clone(), number: self.0.lock().mounts })
    }

    /// Cuts the process off, as `kill -9` does. What it wrote stays, synced or not.
    pub fn unmount(&self) {
        let mut machine = self.0.lock();
        machine.mounts += 1;
        machine.fuse = None;
    }

    /// Cuts the process off, and keeps a random part of what was not synced.
    pub fn cut_power(&self) {
        self.unmount();
        let Machine { random, names, .. } = &mut *self.0.lock();
        *names = vec![names.swap_remove(random.usize(..names.len()))];
        for contents in names[0].values() {
            contents.lock().lose_unsynced(random);
        }
    }

    /// Makes every call fail after this many more changes, so that a crash can come in the middle of a commit.
    pub fn fail_after(&self, changes: u32) {
        self.0.lock().fuse = Some(changes);
    }

    /// Whether it has begun to fail.
    pub fn is_failing(&self) -> bool {
        self.0.lock().fuse == Some(0)
    }

    /// Sets how much it holds.
    pub fn set_capacity(&self, bytes: u64) {
        self.0.lock().capacity_bytes = bytes;
    }

    /// Makes it give this as its size, whatever it holds. A small disk gets a short log, and so many checkpoints.
    pub fn claim_size(&self, bytes: u64) {
        self.0.lock().claimed_bytes = Some(bytes);
    }

    /// Sets how long a piece of work may wait for it, by tokio's clock.
    pub fn set_delay(&self, most: Duration) {
        self.set_delays(Duration::ZERO..=most);
    }

    /// The same, for a disk that is never quick.
    pub fn set_delays(&self, delays: RangeInclusive<Duration>) {
        self.0.lock().delays_ms = delays.start().as_millis() as u64..=delays.end().as_millis() as u64;
    }

    /// Its files, with their sizes.
    pub fn files(&self) -> BTreeMap<String, u64> {
        self.0.lock().sizes().map(|(name, bytes)| (name.clone(), bytes)).collect()
    }

    /// Changes a file behind its owner's back, durably.
    pub fn damage(&self, name: &str, change: impl FnOnce(&mut Vec<u8>)) {
        let file = self.0.lock().names()[name].clone();
        let mut contents = file.lock();
        change(&mut contents.current);
        contents.durable = contents.current.clone();
        contents.unsynced.clear();
    }

    /// Removes a file behind its owner's back, durably.
    pub fn delete(&self, name: &str) {
        self.0.lock().names.iter_mut().for_each(|names| drop(names.remove(name)));
    }
}

impl Machine {
    fn names(&self) -> &Names {
        self.names.last().expect("the synced names stay")
    }

    fn change_names(&mut self, change: impl FnOnce(&mut Names) -> Option<()>) -> io::Result<()> {
        let mut names = self.names().clone();
        change(&mut names).ok_or(io::ErrorKind::NotFound)?;
        self.names.push(names);
        Ok(())
    }

    fn sizes(&self) -> impl Iterator<Item = (&String, u64)> {
        self.names().iter().map(|(name, contents)| (name, contents.lock().current.len() as u64))
    }

    fn free_bytes(&self) -> u64 {
        self.capacity_bytes.saturating_sub(self.sizes().map(|(_, bytes)| bytes).sum())
    }
}

impl Contents {
    fn lose_unsynced(&mut self, random: &mut fastrand::Rng) {
        let kept = [0.0, 0.5, 0.9, 1.0][random.usize(..4)];
        for edit in self.unsynced.drain(..) {
            edit.sectors().into_iter().filter(|_| random.f64() < kept).for_each(|part| part.apply(&mut self.durable));
        }
        self.current = self.durable.clone();
    }
}

impl Edit {
    fn end(&self) -> usize {
        match self {
            Self::Write(offset, data) => offset + data.len(),
            Self::Resize(bytes) => *bytes,
        }
    }

    fn apply(&self, file: &mut Vec<u8>) {
        // Not `Vec::resize`, which is slow in a build without optimisation.
        file.extend_from_slice(&vec![0; self.end().saturating_sub(file.len())]);
        match self {
            Self::Write(offset, data) => file[*offset..self.end()].copy_from_slice(data),
            Self::Resize(bytes) => file.truncate(*bytes),
        }
    }

    fn sectors(self) -> Vec<Self> {
        let Self::Write(offset, data) = &self else { return vec![self] };
        let part = |sector: usize| {
            let (start, end) = ((sector * SECTOR_BYTES).max(*offset), ((sector + 1) * SECTOR_BYTES).min(self.end()));
            Self::Write(start, data[start - offset..end - offset].to_vec())
        };
        (offset / SECTOR_BYTES..self.end().div_ceil(SECTOR_BYTES)).map(part).collect()
    }
}

impl Mount {
    fn machine(&self) -> io::Result<MutexGuard<'_, Machine>> {
        let machine = self.disk.0.lock();
        let works = machine.mounts == self.number && machine.fuse != Some(0);
        works.then_some(machine).ok_or_else(|| io::Error::other("the simulated disk has failed"))
    }

    fn machine_to_change(&self) -> io::Result<MutexGuard<'_, Machine>> {
        let mut machine = self.machine()?;
        machine.fuse = machine.fuse.map(|changes| changes - 1);
        Ok(machine)
    }
}

impl Volume for Mount {
    fn path(&self, name: &str) -> PathBuf {
        PathBuf::from("simulated").join(name)
    }

    fn list(&self) -> io::Result<Vec<String>> {
        Ok(self.machine()?.names().keys().cloned().collect())
    }

    fn open(&self, name: &str) -> io::Result<Arc<dyn VolumeFile>> {
        let contents = self.machine()?.names().get(name).ok_or(io::ErrorKind::NotFound)?.clone();
        Ok(Arc::new(OpenFile { mount: self.clone(), contents }))
    }

    fn create(&self, name: &str) -> io::Result<Arc<dyn VolumeFile>> {
        self.machine_to_change()?.change_names(|names| {
            names.insert(name.to_owned(), Arc::default());
            Some(())
        })?;
        self.open(name)
    }

    fn rename(&self, from: &str, to: &str) -> io::Result<()> {
        self.machine_to_change()?.change_names(|names| {
            let contents = names.remove(from)?;
            names.insert(to.to_owned(), contents);
            Some(())
        })
    }

    fn remove(&self, name: &str) -> io::Result<()> {
        self.machine_to_change()?.change_names(|names| names.remove(name).map(drop))
    }

    fn sync(&self) -> io::Result<()> {
        let names = &mut self.machine_to_change()?.names;
        names.drain(..names.len() - 1);
        Ok(())
    }

    fn space(&self) -> io::Result<Space> {
        let machine = self.machine()?;
        let total_bytes = machine.claimed_bytes.unwrap_or(machine.capacity_bytes);
        Ok(Space { free_bytes: machine.free_bytes(), total_bytes })
    }

    fn run(&self, urgency: Urgency, work: Box<dyn FnOnce() + Send>) -> BoxFuture<'static, ()> {
        let Machine { random, delays_ms, .. } = &mut *self.disk.0.lock();
        let slowness = if urgency == Urgency::Background { 10 } else { 1 };
        let delay = Duration::from_millis(random.u64(*delays_ms.start()..=delays_ms.end() * slowness));
        Box::pin(async move {
            tokio::time::sleep(delay).await;
            work();
        })
    }
}

impl OpenFile {
    fn edit(&self, edit: Edit) -> io::Result<()> {
        let machine = self.mount.machine_to_change()?;
        let growth = edit.end().saturating_sub(self.contents.lock().current.len()) as u64;
        if growth > 0 && growth > machine.free_bytes() {
            return Err(io::ErrorKind::StorageFull.into());
        }
        let mut contents = self.contents.lock();
        edit.apply(&mut contents.current);
        contents.unsynced.push(edit);
        Ok(())
    }
}

impl VolumeFile for OpenFile {
    fn size(&self) -> io::Result<u64> {
        let _machine = self.mount.machine()?;
        Ok(self.contents.lock().current.len() as u64)
    }

    fn read_at(&self, offset: u64, out: &mut [u8]) -> io::Result<()> {
        let (_machine, contents) = (self.mount.machine()?, self.contents.lock());
        let bytes = contents.current.get(offset as usize..).and_then(|rest| rest.get(..out.len()));
        out.copy_from_slice(bytes.ok_or(io::ErrorKind::UnexpectedEof)?);
        Ok(())
    }

    fn write_at(&self, offset: u64, data: &[u8]) -> io::Result<()> {
        self.edit(Edit::Write(offset as usize, data.to_vec()))
    }

    fn resize(&self, bytes: u64) -> io::Result<()> {
        self.edit(Edit::Resize(bytes as usize))
    }

    fn sync(&self) -> io::Result<()> {
        let _machine = self.mount.machine_to_change()?;
        let Contents { durable, unsynced, .. } = &mut *self.contents.lock();
        unsynced.drain(..).for_each(|edit| edit.apply(durable));
        Ok(())
    }
}
