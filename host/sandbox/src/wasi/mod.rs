//! The part of WASI 0.2 that a job gets: clocks, random bytes, and output that goes to its log.
//!
//! Its environment and its standard input are empty, and it has no folder, so no file is ever found. Every other
//! function of WASI links, and ends the call if it is called.

mod io;

use std::sync::LazyLock;
use std::time::{Duration, Instant, SystemTime};

use ring::rand::{SecureRandom, SystemRandom};
use wasmgrid_model::{Error, Result};
use wasmtime::component::types::ComponentItem;
use wasmtime::component::{
    Component, ComponentNamedList, ComponentType, Lift, Linker, LinkerInstance, Lower, ResourceType,
};

pub(crate) use self::io::Io;
use self::io::{Handle, Held, Owned};
use crate::in_place;
use crate::instance::State;
use crate::limits::{RANDOM_BYTES_MAX, WASI_RANDOM_BYTES_MAX};

/// What a guest is told that it may write at once.
const WRITE_BYTES: u64 = 64 << 10;

/// The zero of the monotonic clock.
static ORIGIN: LazyLock<Instant> = LazyLock::new(Instant::now);

#[derive(ComponentType, Lower)]
#[component(record)]
struct Datetime {
    seconds: u64,
    nanoseconds: u32,
}

#[derive(ComponentType, Lower)]
#[component(variant)]
enum StreamError {
    #[component(name = "last-operation-failed")]
    #[allow(dead_code, reason = "the type must be WASI's")]
    Failed(Owned),
    #[component(name = "closed")]
    Closed,
}

/// A function that a component imports, and that is yet to be defined.
struct Import<'a, 'b> {
    instance: &'a mut LinkerInstance<'b, State>,
    /// Its interface, as the component spells it.
    interface: &'a str,
    name: &'a str,
}

/// Defines all that a component imports from WASI, in whichever versions it names.
pub(crate) fn link(linker: &mut Linker<State>, component: &Component) -> wasmtime::Result<()> {
    let (engine, ty) = (component.engine(), component.component_type());
    for (interface, import) in ty.imports(engine).filter(|(name, _)| name.starts_with("wasi:")) {
        let ComponentItem::ComponentInstance(items) = import.ty else { continue };
        let mut instance = linker.instance(interface)?;
        for (name, item) in items.exports(engine) {
            match item.ty {
                ComponentItem::Resource(_) => {
                    instance.resource(name, ResourceType::host::<Handle>(), |mut store, handle| {
                        store.data_mut().io.close(handle);
                        Ok(())
                    })?;
                }
                ComponentItem::ComponentFunc(_) => Import { instance: &mut instance, interface, name }.define()?,
                _ => {}
            }
        }
    }
    Ok(())
}

/// Bytes from the system's secure generator.
pub(crate) fn random(count: u64, count_max: u32) -> Result<Vec<u8>> {
    if count > count_max.into() {
        return Err(Error::job_failed(format!(
            "it asked for {count} random bytes at once, past the limit of {count_max}"
        )));
    }
    if count > RANDOM_BYTES_MAX.into() {
        in_place::need_worker()?;
    }
    let mut bytes = vec![0; count as usize];
    fill(&mut bytes).map(|()| bytes)
}

impl Import<'_, '_> {
    fn define(self) -> wasmtime::Result<()> {
        let interface = self.interface["wasi:".len()..].split_once("@0.2.").map_or("", |(interface, _)| interface);
        match (interface, self.name) {
            ("clocks/monotonic-clock", "now") => self.gives(|_, ()| Ok(nanoseconds())),
            ("clocks/monotonic-clock", "resolution") => self.gives(|_, ()| Ok(1u64)),
            ("clocks/monotonic-clock", "subscribe-instant") => {
                self.gives(|state, (when,): (u64,)| state.io.open(Held::Timer(when)))
            }
            ("clocks/monotonic-clock", "subscribe-duration") => {
                self.gives(|state, (time,): (u64,)| state.io.open(Held::Timer(nanoseconds().saturating_add(time))))
            }
            ("clocks/wall-clock", "now") => {
                self.gives(|_, ()| Ok(datetime(SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default())))
            }
            ("clocks/wall-clock", "resolution") => self.gives(|_, ()| Ok(datetime(Duration::from_nanos(1)))),
            ("random/random", "get-random-bytes") | ("random/insecure", "get-insecure-random-bytes") => {
                self.gives(|_, (count,): (u64,)| random(count, WASI_RANDOM_BYTES_MAX))
            }
            ("random/random", "get-random-u64") | ("random/insecure", "get-insecure-random-u64") => {
                self.gives(|_, ()| Ok(random_pair()?.0))
            }
            ("random/insecure-seed", "insecure-seed") => self.gives(|_, ()| random_pair()),
            ("cli/environment", "get-environment") => self.gives(|_, ()| Ok(Vec::<(String, String)>::new())),
            ("cli/environment", "get-arguments") => self.gives(|_, ()| Ok(Vec::<String>::new())),
            ("cli/environment", "initial-cwd") => self.gives(|_, ()| Ok(None::<String>)),
            ("filesystem/preopens", "get-directories") => self.gives(|_, ()| Ok(Vec::<(Owned, String)>::new())),
            ("cli/stdin", "get-stdin") => self.gives(|state, ()| state.io.open(Held::Input)),
            ("cli/stdout", "get-stdout") => self.gives(|state, ()| state.io.open(Held::Output(0))),
            ("cli/stderr", "get-stderr") => self.gives(|state, ()| state.io.open(Held::Output(1))),
            ("cli/terminal-stdin", "get-terminal-stdin")
            | ("cli/terminal-stdout", "get-terminal-stdout")
            | ("cli/terminal-stderr", "get-terminal-stderr") => self.gives(|_, ()| Ok(None::<Owned>)),
            ("cli/exit", _) => self.fails("a job ends by returning a result or an error"),
            ("io/poll", "[method]pollable.ready") => {
                self.gives(|state, (pollable,): (Owned,)| Ok(state.io.due(&pollable) <= nanoseconds()))
            }
            ("io/poll", "[method]pollable.block") => {
                self.instance.func_wrap(self.name, |store, (one,): (Owned,)| Ok(store.data().poll(&[one]).map(drop)?))
            }
            ("io/poll", "poll") => self.gives(|state, (pollables,): (Vec<Owned>,)| state.poll(&pollables)),
            ("io/streams", _) => self.define_stream(),
            _ => self.refuse(),
        }
    }

    /// A line is sent when it ends, so a flush has nothing to do.
    fn define_stream(self) -> wasmtime::Result<()> {
        const DONE: Result<(), StreamError> = Ok(());
        match self.name.strip_prefix("[method]").unwrap_or_default() {
            "input-stream.subscribe" | "output-stream.subscribe" => {
                self.gives(|state, _: (Owned,)| state.io.open(Held::Timer(0)))
            }
            "input-stream.read" | "input-stream.blocking-read" => {
                self.gives(|_, _: (Owned, u64)| Ok(Err::<Vec<u8>, _>(StreamError::Closed)))
            }
            "input-stream.skip" | "input-stream.blocking-skip" => {
                self.gives(|_, _: (Owned, u64)| Ok(Err::<u64, _>(StreamError::Closed)))
            }
            "output-stream.check-write" => self.gives(|_, _: (Owned,)| Ok(Ok::<_, StreamError>(WRITE_BYTES))),
            "output-stream.write" | "output-stream.blocking-write-and-flush" => {
                self.gives(|state, (stream, bytes): (Owned, Vec<u8>)| state.print(&stream, &bytes).map(|()| DONE))
            }
            "output-stream.flush" | "output-stream.blocking-flush" => self.gives(|_, _: (Owned,)| Ok(DONE)),
            _ => self.refuse(),
        }
    }

    fn gives<P, R>(self, body: impl Fn(&mut State, P) -> Result<R> + Send + Sync + 'static) -> wasmtime::Result<()>
    where
        P: ComponentNamedList + Lift + 'static,
        R: Lower + 'static,
    {
        self.instance.func_wrap(self.name, move |mut store, parameters: P| {
            store.data_mut().count_host_call()?;
            Ok((body(store.data_mut(), parameters)?,))
        })
    }

    fn refuse(self) -> wasmtime::Result<()> {
        self.fails("of WASI a job has only the clocks, random bytes and output of 0.2: no files or network")
    }

    fn fails(self, cause: &str) -> wasmtime::Result<()> {
        let error = Error::job_failed(format!("it called `{}` of `{}`, but {cause}", self.name, self.interface));
        self.instance.func_new(self.name, move |_, _, _, _| Err(error.clone().into()))
    }
}

/// The monotonic clock.
fn nanoseconds() -> u64 {
    ORIGIN.elapsed().as_nanos() as u64
}

fn datetime(time: Duration) -> Datetime {
    Datetime { seconds: time.as_secs(), nanoseconds: time.subsec_nanos() }
}

fn random_pair() -> Result<(u64, u64)> {
    let mut bytes = [[0; 8]; 2];
    fill(bytes.as_flattened_mut())?;
    Ok(bytes.map(u64::from_le_bytes).into())
}

fn fill(bytes: &mut [u8]) -> Result<()> {
    SystemRandom::new().fill(bytes).map_err(|_| Error::unavailable("the system gave no random bytes"))
}
