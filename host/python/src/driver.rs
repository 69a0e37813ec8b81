//! Runs the client's futures for Python: on the caller's thread without the GIL, or for an event loop.

use std::io::{Read, Write};
use std::ops::Deref;
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;
use std::panic::AssertUnwindSafe;
use std::pin::pin;
use std::sync::Arc;
use std::task::{Context, Poll, Wake, Waker};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use futures::FutureExt;
use futures::future::BoxFuture;
use parking_lot::Mutex;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::PyType;
use pyo3::{IntoPyObjectExt, intern};
use tokio::runtime::{Builder, EnterGuard, Runtime};
use tokio::task::AbortHandle;
use wasmgrid_client::{Error, ErrorKind, Result};

/// How soon a blocked call heeds Ctrl-C.
const SIGNALS_EVERY: Duration = Duration::from_millis(50);

/// A value, or a coroutine that gives it.
pub type Answer = PyResult<Py<PyAny>>;

/// A value that becomes Python's once the GIL is held.
pub struct Later(Box<dyn FnOnce(Python<'_>) -> Answer + Send>);

/// How a connection's calls wait, and the process that it belongs to.
#[derive(Clone, Copy)]
pub struct Mode {
    pub is_async: bool,
    process: u32,
    runtime: &'static Runtime,
}

/// One of the client's objects. It is dropped within the runtime, and never in a forked child, where the threads that
/// may hold its locks do not exist.
pub struct Held<T> {
    value: Option<T>,
    pub mode: Mode,
}

/// A call that its coroutine has yet to start or to finish.
#[pyclass(frozen)]
struct Pending {
    work: Held<Mutex<Option<BoxFuture<'static, Result<Later>>>>>,
    task: Mutex<Option<AbortHandle>>,
}

/// Where an event loop finds the calls that have ended. One wake-up serves all that are there.
#[pyclass(frozen)]
pub struct Inbox {
    ended: Mutex<Vec<(Py<PyAny>, Result<Later>)>>,
    bell: UnixStream,
    ear: UnixStream,
}

struct Unpark(Thread);

/// The exception that is named after the error's kind.
pub fn raise(error: Error) -> PyErr {
    Python::attach(|py| {
        let class = py.import("wasmgrid.guest.errors")?.getattr(format!("{:?}", error.kind()))?;
        Ok(PyErr::from_type(class.cast_into::<PyType>()?, error.message().to_owned()))
    })
    .unwrap_or_else(|failure: PyErr| failure)
}

pub fn refuse(message: impl Into<String>) -> PyErr {
    raise(Error::refused(message))
}

pub fn seconds(seconds: f64) -> PyResult<Duration> {
    Duration::try_from_secs_f64(seconds).map_err(|_| refuse(format!("{seconds} is not a time in seconds")))
}

impl Later {
    pub fn new(make: impl FnOnce(Python<'_>) -> Answer + Send + 'static) -> Self {
        Self(Box::new(make))
    }

    pub fn of<T: for<'py> IntoPyObject<'py> + Send + 'static>(value: T) -> Self {
        Self::new(|py| value.into_py_any(py))
    }

    pub fn none<T>(_: T) -> Self {
        Self::new(|py| Ok(py.None()))
    }

    pub fn make(self, py: Python<'_>) -> Answer {
        self.0(py)
    }
}

impl Mode {
    /// A forked child gets a runtime of its own.
    pub fn new(is_async: bool) -> PyResult<Self> {
        static CURRENT: Mutex<Option<Mode>> = Mutex::new(None);
        let (mut current, process) = (CURRENT.lock(), std::process::id());
        if let Some(mode) = current.filter(|mode| mode.process == process) {
            return Ok(Self { is_async, ..mode });
        }
        let runtime = Builder::new_multi_thread().worker_threads(1).thread_name("wasmgrid").enable_all().build()?;
        Ok(*current.insert(Self { is_async, process, runtime: Box::leak(Box::new(runtime)) }))
    }

    pub fn hold<T>(self, value: T) -> Held<T> {
        Held { value: Some(value), mode: self }
    }

    /// While the result lives, the client may start tasks and timers.
    pub fn enter(self) -> PyResult<EnterGuard<'static>> {
        if self.process != std::process::id() {
            return Err(refuse(
                "this connection was made before a fork, and is the parent's; connect again in the child",
            ));
        }
        Ok(self.runtime.enter())
    }

    pub fn run(self, py: Python<'_>, work: impl Future<Output = Result<Later>> + Send + 'static) -> Answer {
        static AWAIT: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
        let _entered = self.enter()?;
        if self.is_async {
            let pending = Pending { work: self.hold(Mutex::new(Some(work.boxed()))), task: Mutex::default() };
            return Ok(AWAIT.import(py, "wasmgrid._waiting", "finish")?.call1((pending,))?.unbind());
        }
        let mut work = pin!(work);
        loop {
            match py.detach(|| poll_for_a_while(work.as_mut())) {
                Poll::Ready(outcome) => return outcome.map_err(raise)?.make(py),
                Poll::Pending => py.check_signals()?,
            }
        }
    }
}

fn poll_for_a_while<F: Future>(mut work: std::pin::Pin<&mut F>) -> Poll<F::Output> {
    thread_local!(static WAKER: Waker = Arc::new(Unpark(thread::current())).into());
    let start = Instant::now();
    WAKER.with(|waker| {
        loop {
            let polled = work.as_mut().poll(&mut Context::from_waker(waker));
            match SIGNALS_EVERY.checked_sub(start.elapsed()) {
                Some(left) if polled.is_pending() => thread::park_timeout(left),
                _ => return polled,
            }
        }
    })
}

impl Wake for Unpark {
    fn wake(self: Arc<Self>) {
        self.0.unpark();
    }
}

impl<T: Clone + Send + 'static> Held<T> {
    /// Waits for what `work` makes of a clone.
    pub fn run<F>(&self, py: Python<'_>, work: impl FnOnce(T) -> F) -> Answer
    where
        F: Future<Output = Result<Later>> + Send + 'static,
    {
        self.mode.run(py, work(T::clone(self)))
    }
}

impl<T> Deref for Held<T> {
    type Target = T;

    fn deref(&self) -> &T {
        self.value.as_ref().expect("it is taken only on drop")
    }
}

impl<T> Drop for Held<T> {
    fn drop(&mut self) {
        if self.mode.process == std::process::id() {
            let _entered = self.mode.runtime.enter();
            self.value = None;
        } else {
            std::mem::forget(self.value.take());
        }
    }
}

#[pymethods]
impl Pending {
    /// Has `future` completed through `inbox`.
    fn start(&self, inbox: Py<Inbox>, future: Py<PyAny>) -> PyResult<()> {
        let _entered = self.work.mode.enter()?;
        let work = self.work.lock().take().ok_or_else(|| refuse("the call has been awaited already"))?;
        let task = tokio::spawn(async move {
            let panicked = |_| Err(Error::new(ErrorKind::OutcomeUnknown, "the client panicked; see standard error"));
            let outcome = AssertUnwindSafe(work).catch_unwind().await.unwrap_or_else(panicked);
            let Inbox { ended, bell, .. } = inbox.get();
            let mut ended = ended.lock();
            ended.push((future, outcome));
            let is_first = ended.len() == 1;
            drop(ended);
            // A socket that is full will wake the loop anyway.
            let _ = is_first.then(|| (&*bell).write(&[0]));
        });
        *self.task.lock() = Some(task.abort_handle());
        Ok(())
    }

    fn abort(&self) {
        self.task.lock().iter().for_each(AbortHandle::abort);
    }
}

#[pymethods]
impl Inbox {
    #[new]
    fn new() -> PyResult<Self> {
        let (bell, ear) = UnixStream::pair()?;
        bell.set_nonblocking(true).and(ear.set_nonblocking(true))?;
        Ok(Self { ended: Mutex::default(), bell, ear })
    }

    fn fileno(&self) -> i32 {
        self.ear.as_raw_fd()
    }

    fn deliver(&self, py: Python<'_>) -> PyResult<()> {
        let _ = (&self.ear).read(&mut [0; 64]);
        let ended = std::mem::take(&mut *self.ended.lock());
        let complete = |(future, outcome): (Py<PyAny>, Result<Later>)| {
            let future = future.bind(py);
            if future.call_method0(intern!(py, "done"))?.is_truthy()? {
                return Ok(());
            }
            match outcome.map_err(raise).and_then(|later| later.make(py)) {
                Ok(value) => future.call_method1(intern!(py, "set_result"), (value,)).map(drop),
                Err(error) => future.call_method1("set_exception", (error.into_value(py),)).map(drop),
            }
        };
        // One that fails must not leave the rest waiting.
        ended.into_iter().map(complete).collect::<Vec<_>>().into_iter().collect()
    }
}
