//! A compiled module, and its warm instances.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;
use wasmgrid_model::limits::NAME_BYTES_MAX;
use wasmgrid_model::{Error, GroupId, Reservation, Result, unknown_name};
use wasmgrid_record::Type;
use wasmgrid_scope::Scope;
use wasmtime::component::Component;
use wasmtime::component::types::ComponentItem;

use crate::compiler::Code;
use crate::engine::Engine;
use crate::host::bindings::exports::wasmgrid::job::jobs::Job;
use crate::in_place::{self, Limits, Pace};
use crate::instance::{Declared, Instance, Terms};
use crate::limits::{JOBS_MAX, LIST_TIME_MAX, PREPARE_TIME_MAX};
use crate::template::Template;
use crate::warm::{Image, Shelves};
use crate::{Config, Watch};

/// The memory of an instance that only lists its jobs.
const LIST_MEMORY_BYTES_MAX: u64 = 256 << 20;
/// A run in place is given up after this many times the longest that is short.
const SLICE_TIMES: u32 = 12;

/// A component that is ready to run.
pub struct Module {
    pub(crate) engine: Arc<Engine>,
    code: Arc<Code>,
    template: Template,
    /// Instances that have read whole partitions are kept apart, as they have many more pages to restore.
    shelves: [Shelves; 2],
    source: Arc<[u8]>,
    exports: Vec<Export>,
    memory: Reservation,
}

/// The kinds of a job's work, which take very different times.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Work {
    Keys,
    Partitions,
    Merge,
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
    /// The columns of the rows that it emits, if it declares them.
    pub emits: Vec<(String, Type)>,
    /// Whether it declares them, or any job of its module calls `emit`.
    pub may_emit: bool,
    /// The replicated groups that it has read here before, which the node can have ready for its next call.
    pub replicated_read: Mutex<Vec<GroupId>>,
    /// Whether it has ever read one here.
    pub reads_replicated: AtomicBool,
    /// For each kind of [`Work`].
    pub(crate) paces: [Pace; 3],
}

impl Module {
    pub(crate) fn new(config: &Config, engine: Arc<Engine>, code: Arc<Code>, source: Arc<[u8]>) -> Result<Self> {
        let mut template = Template::new(&engine, &code, &source)?;
        let (jobs, declared) = inspect(&engine, &mut template)?;
        let mut memory = engine.node_memory.reservation();
        let own_source = if Arc::ptr_eq(&source, &code.source) { 0 } else { source.len() };
        memory.grow((own_source + template.image.as_ref().map_or(0, Image::bytes)) as u64)?;
        // Workers and I/O threads both run guests.
        let shelves = [(); 2].map(|()| Shelves::new(2 * config.cores.max(1)));
        let exports = exports(jobs, declared, imports_emit(&code.component), config)?;
        Ok(Self { engine, code, template, shelves, source, exports, memory })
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

    /// Whether its instances are put back to their first state and used again. If not, each call gets a new one.
    pub fn is_kept_warm(&self) -> bool {
        self.template.image.is_some()
    }

    pub(crate) fn memory_bytes(&self) -> u64 {
        self.memory.bytes() + self.code.memory.bytes()
    }

    /// An instance in its first state.
    pub(crate) fn take_instance(&self, work: Work, terms: Terms) -> Result<Box<Instance>> {
        if let Some(mut instance) = self.shelves(work).take() {
            return instance.renew(terms).map(|()| instance);
        }
        in_place::need_worker_this_time()?;
        Instance::new(&self.engine, &self.template, terms)
    }

    /// Takes back an instance whose call has returned.
    pub(crate) fn keep_warm(&self, work: Work, instance: Box<Instance>) {
        if let Some(instance) = self.template.image.as_ref().and_then(|image| instance.reset(image)) {
            self.shelves(work).put(instance);
        }
    }

    /// See [`Shelves::sweep`].
    pub(crate) fn sweep(&self, all: bool) -> bool {
        self.shelves.each_ref().map(|shelves| shelves.sweep(all)).contains(&true)
    }

    fn shelves(&self, work: Work) -> &Shelves {
        &self.shelves[usize::from(work == Work::Partitions)]
    }
}

impl Work {
    pub fn of(scope: &Scope) -> Self {
        if scope.keys.is_empty() { Self::Partitions } else { Self::Keys }
    }
}

/// A component's jobs, and the columns that they declare. The template gets its image, or loses its resets.
fn inspect(engine: &Arc<Engine>, template: &mut Template) -> Result<(Vec<Job>, Declared)> {
    let time_max = if template.script.is_some() { PREPARE_TIME_MAX } else { LIST_TIME_MAX };
    let watch = Some(Watch::start(time_max, CancellationToken::new()));
    let _ticking = engine.ticker.keep_going();
    let terms = Terms { memory_bytes_max: LIST_MEMORY_BYTES_MAX, watch, ..Terms::default() };
    let unlisted = |error: Error| error.context("the component could not list its jobs");
    let mut instance = Instance::new(engine, template, terms).map_err(|error| match template.script {
        Some(_) => error.context("the job could not be loaded"),
        None => unlisted(error),
    })?;
    template.image = instance.image();
    if template.image.is_none() {
        template.resets.clear();
    }
    let listed = instance.call(|jobs, store| {
        store.data_mut().declared = Some(Declared::new());
        let jobs = jobs.call_list_jobs(&mut *store)?;
        Ok((jobs, store.data_mut().declared.take().unwrap_or_default()))
    });
    listed.map_err(unlisted)
}

fn imports_emit(component: &Component) -> bool {
    let (engine, ty) = (component.engine(), component.component_type());
    ty.imports(engine).any(|(name, import)| match import.ty {
        ComponentItem::ComponentInstance(functions) if name.starts_with("wasmgrid:job/output@") => {
            functions.exports(engine).any(|(name, _)| name == "emit")
        }
        _ => false,
    })
}

fn paces(config: &Config) -> [Pace; 3] {
    let limits = Limits { short: config.short_time, slice: config.short_time * SLICE_TIMES };
    [(); 3].map(|()| Pace::new((config.cores > 0).then_some(limits)))
}

fn exports(jobs: Vec<Job>, mut declared: Declared, imports_emit: bool, config: &Config) -> Result<Vec<Export>> {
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
        let emits = declared.remove(&(exports.len() as u32)).unwrap_or_default();
        exports.push(Export {
            name,
            writes,
            reduces,
            finishes,
            may_emit: imports_emit || !emits.is_empty(),
            emits,
            replicated_read: Mutex::default(),
            reads_replicated: AtomicBool::default(),
            paces: paces(config),
        });
    }
    Ok(exports)
}
