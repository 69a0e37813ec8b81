//! Modules, jobs and their calls.

use std::path::PathBuf;

use futures::{TryFutureExt, TryStreamExt};
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyList};
use serde_json::value::RawValue;
use wasmgrid_client::{self as client, LogLine, Part, Scope};

use crate::driver::{Answer, Held, Later, Mode, raise, refuse, seconds};
use crate::table::Table;
use crate::{source, values};

#[pyclass(frozen, module = "wasmgrid")]
pub struct Module(pub client::Module);

#[pyclass(frozen, module = "wasmgrid")]
pub struct Job(client::Job);

#[pyclass(frozen, module = "wasmgrid")]
pub struct Compute(Held<client::Compute>);

#[pyclass(frozen, module = "wasmgrid")]
pub struct Call {
    compute: Held<client::Compute>,
    scope: Scope,
    job: client::Job,
    args: Box<RawValue>,
}

/// The keywords of `compute`.
pub struct Terms {
    pub timeout: Option<f64>,
    pub memory: Option<u64>,
    pub request_id: Option<String>,
    pub on_log: Option<Py<PyAny>>,
}

type Any<'py> = Bound<'py, PyAny>;

impl Terms {
    pub fn apply(self, mode: Mode, compute: client::Compute) -> PyResult<Compute> {
        let compute = compute
            .timeout(self.timeout.map_or(Ok(client::Compute::TIMEOUT_DEFAULT), seconds)?)
            .memory(self.memory.unwrap_or(client::Compute::MEMORY_BYTES_DEFAULT));
        let compute = self.request_id.into_iter().fold(compute, client::Compute::request_id);
        let Some(on_log) = self.on_log else { return Ok(Compute(mode.hold(compute))) };
        let on_log = move |LogLine { node, text }| {
            Python::try_attach(|py| on_log.call1(py, (node, text)).map_err(|error| error.write_unraisable(py, None)));
        };
        Ok(Compute(mode.hold(compute.on_log(on_log))))
    }
}

#[pymethods]
impl Module {
    #[new]
    fn new(py: Python<'_>, file: PathBuf) -> PyResult<Self> {
        if file.extension().is_none_or(|extension| extension != "py") {
            return py.detach(|| client::Module::from_file(file)).map(Self).map_err(raise);
        }
        let builder = py.import("wasmgrid.guest._build")?;
        let failure = builder.getattr("BuildError")?;
        let built = builder.call_method1("build", (file,));
        let built =
            built.map_err(|it| if it.is_instance(py, &failure) { refuse(it.value(py).to_string()) } else { it })?;
        client::Module::from_bytes(built.cast::<PyBytes>()?.as_bytes()).map(Self).map_err(raise)
    }

    #[pyo3(signature = (name = None))]
    fn job(&self, name: Option<&str>) -> Job {
        Job(name.map_or_else(|| self.0.only_job(), |name| self.0.job(name)))
    }
}

impl Compute {
    fn prepare(&self, scope: Scope, job: &Any<'_>, args: Option<Any<'_>>) -> PyResult<Call> {
        let job = match (job.cast::<Job>(), job.extract::<&str>()) {
            (Ok(job), _) => job.get().0.clone(),
            (_, Ok(name)) => client::Job::named(name),
            _ => return Err(refuse("give a deployed job as \"name:function\", or `Module(file).job(function)`")),
        };
        let compute = self.0.mode.hold(client::Compute::clone(&self.0));
        Ok(Call { compute, scope, job, args: values::to_json(args.as_ref())? })
    }
}

#[pymethods]
impl Compute {
    #[pyo3(signature = (job, args = None, *, keys = None, partition = None, each_partition = false))]
    fn call(
        &self,
        job: Any<'_>,
        args: Option<Any<'_>>,
        keys: Option<Any<'_>>,
        partition: Option<u32>,
        each_partition: bool,
    ) -> PyResult<Call> {
        let scope = match (keys, partition, each_partition) {
            (None, None, false) => Scope::Broadcast,
            (Some(keys), None, false) => Scope::AffinityKeys(values::list(&keys)?),
            (None, Some(number), false) => Scope::Partition(number),
            (None, None, true) => Scope::EachPartition,
            _ => return Err(refuse("a call takes one of keys, partition and each_partition")),
        };
        self.prepare(scope, &job, args)
    }

    #[pyo3(signature = (job, args = None))]
    fn broadcast(&self, job: Any<'_>, args: Option<Any<'_>>) -> Answer {
        self.prepare(Scope::Broadcast, &job, args)?.reduce(job.py())
    }

    #[pyo3(signature = (job, args = None))]
    fn each_partition(&self, job: Any<'_>, args: Option<Any<'_>>) -> Answer {
        self.prepare(Scope::EachPartition, &job, args)?.reduce(job.py())
    }

    #[pyo3(signature = (key, job, args = None))]
    fn affinity_call(&self, key: Any<'_>, job: Any<'_>, args: Option<Any<'_>>) -> Answer {
        self.prepare(Scope::AffinityKey(values::from_python(&key, None).map_err(raise)?), &job, args)?.reduce(job.py())
    }
}

impl Call {
    fn start(&self) -> client::Call {
        self.compute.call(self.scope.clone(), &self.job, &self.args)
    }
}

#[pymethods]
impl Call {
    fn reduce(&self, py: Python<'_>) -> Answer {
        self.compute.mode.run(py, self.start().reduce::<Box<RawValue>>().map_ok(values::from_json))
    }

    fn parts(&self, py: Python<'_>) -> Answer {
        source::items(self.compute.mode, self.start().parts().map_ok(part)).make(py)
    }

    fn rows(&self, py: Python<'_>) -> Answer {
        source::rows(self.compute.mode, self.start().rows().map_ok(Table::of)).make(py)
    }

    #[pyo3(name = "into_cache")]
    fn load_into(&self, py: Python<'_>, cache: String) -> Answer {
        let parts = self.start().into_cache(cache).parts::<Box<RawValue>>();
        self.compute.mode.run(py, parts.try_fold(0, async |rows, part| Ok(rows + part.rows_emitted)).map_ok(Later::of))
    }
}

/// A list of one.
fn part(part: Part<Box<RawValue>>) -> Later {
    let Part { result, nodes, partitions, rows_read, .. } = part;
    let rest =
        values::from_json(serde_json::json!({ "nodes": nodes, "partitions": partitions, "rows_read": rows_read }));
    Later::new(move |py| {
        let (dict, result) = (rest.make(py)?, values::from_json(result).make(py)?);
        dict.bind(py).set_item("result", py.import("wasmgrid.guest._json")?.call_method1("shown", (result,))?)?;
        Ok(PyList::new(py, [dict])?.into_any().unbind())
    })
}
