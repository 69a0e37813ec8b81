//! A compiled module.

use std::sync::Arc;

use parking_lot::Mutex;
use wasmgrid_model::limits::NAME_BYTES_MAX;
use wasmgrid_model::{Error, GroupId, Reservation, Result, unknown_name};
use wasmtime::component::Component;

use crate::engine::Engine;
use crate::host::bindings::ModulePre;
use crate::host::bindings::exports::wasmgrid::job::jobs::Job;
use crate::instance::{self, State};
use crate::limits::JOBS_MAX;
use crate::workers::Pace;

/// A component that is ready to run.
pub struct Module {
    pub(crate) engine: Arc<Engine>,
    pub(crate) linked: ModulePre<State>,
    source: Arc<[u8]>,
    exports: Vec<Export>,
    memory: Reservation,
}

/// One job of a module.
#[derive(Debug)]
pub struct Export {
    /// Its name.
    pub name: String,
    /// Whether it takes a transaction.
    pub writes: bool,
    /// Whether it has a `reduce`.
    pub reduces: bool,
    /// Whether it has a `finish`.
    pub finishes: bool,
    /// The replicated groups that it has read here before, which the node can have ready for its next call.
    pub replicated_read: Mutex<Vec<GroupId>>,
    /// Of its calls for one affinity key.
    pub(crate) pace: Pace,
}

impl Module {
    pub(crate) fn new(engine: Arc<Engine>, component: &Component, source: Vec<u8>) -> Result<Self> {
        let linked = engine.link(component)?;
        let exports = exports(instance::list_jobs(&engine, &linked)?)?;
        let code = component.image_range();
        let mut memory = engine.node_memory.reservation();
        memory.grow((source.len() + code.end.addr() - code.start.addr()) as u64)?;
        Ok(Self { engine, linked, source: source.into(), exports, memory })
    }

    /// The bytes that it was compiled from.
    pub fn source(&self) -> &Arc<[u8]> {
        &self.source
    }

    /// Its jobs.
    pub fn exports(&self) -> &[Export] {
        &self.exports
    }

    /// The place of the job with this name, or an error with the nearest names.
    pub fn find(&self, name: &str) -> Result<usize> {
        let names = || self.exports.iter().map(|export| &*export.name);
        names().position(|known| known == name).ok_or_else(|| unknown_name("job", name, names()))
    }

    pub(crate) fn memory_bytes(&self) -> u64 {
        self.memory.bytes()
    }
}

fn exports(jobs: Vec<Job>) -> Result<Vec<Export>> {
    let refuse = |fault: String| Err(Error::refused(format!("the component {fault}")));
    if !(1..=JOBS_MAX).contains(&jobs.len()) {
        return refuse(format!("lists {} jobs; `export!` must name 1 to {JOBS_MAX}", jobs.len()));
    }
    let mut exports = Vec::<Export>::new();
    for Job { name, marks } in jobs {
        let [writes, reduces, finishes] = [1, 2, 4].map(|bit| marks & bit != 0);
        if !(1..=NAME_BYTES_MAX).contains(&name.len()) {
            return refuse(format!("has a job whose name is not 1 to {NAME_BYTES_MAX} bytes long"));
        }
        if exports.iter().any(|other| other.name == name) {
            return refuse(format!("has two jobs named `{name}`"));
        }
        if marks > 7 || finishes && !reduces {
            return refuse(format!("gives `{name}` the marks {marks}, which this release does not know"));
        }
        exports.push(Export {
            name,
            writes,
            reduces,
            finishes,
            replicated_read: Mutex::default(),
            pace: Pace::default(),
        });
    }
    Ok(exports)
}
