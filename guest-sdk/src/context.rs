//! A job's view of the grid.

use std::cell::{Cell, RefCell};
use std::fmt::Display;
use std::ops::Deref;

use wasmgrid_record::{FieldDef, cells};

use crate::emit::Emitter;
#[cfg(target_family = "wasm")]
use crate::host::Host;
use crate::host::HostRef;
use crate::row::Names;
use crate::{Cache, CacheMut, Error, Field, Query, Result, Row, Shape, Timestamp, ValueRef};

/// What a job reads through: one snapshot of its scope, and of the replicated caches.
pub struct Context {
    pub(crate) host: HostRef,
    /// Keys and rows are packed here, so that a get or put per row allocates less.
    pub(crate) scratch: Cell<Vec<u8>>,
    pub(crate) emitter: RefCell<Option<Box<Emitter>>>,
}

/// What a job writes through. It has all of [`Context`]'s methods, and they see its own writes.
///
/// The writes are committed as one if the job returns `Ok`. Otherwise none is kept.
pub struct Transaction(Context);

/// [`Context`] or [`Transaction`].
#[diagnostic::on_unimplemented(message = "a job's first parameter is `&Context` or `&Transaction`, not `&{Self}`")]
pub trait Access {
    #[doc(hidden)]
    const WRITES: bool;

    #[doc(hidden)]
    fn over(cx: Context) -> Self;

    #[doc(hidden)]
    fn context(&self) -> &Context;
}

impl Context {
    #[cfg_attr(not(target_family = "wasm"), allow(dead_code, reason = "natively only `testing` makes one"))]
    pub(crate) fn new(host: HostRef) -> Self {
        Self { host, scratch: Cell::default(), emitter: RefCell::default() }
    }

    /// Opens a cache of the call's group, or a replicated one. Only the columns that `T` names are read;
    /// a [`Row`] has them all.
    ///
    /// It fails, naming the field, if `T` disagrees with the cache.
    pub fn cache<T: Shape>(&self, name: &str) -> Result<Cache<'_, T>> {
        let handle = self.host.open(name, T::FIELDS)?;
        let names = match T::FIELDS {
            [] => Names::Listed(self.host.describe(handle)?.into_iter().map(|column| column.name).collect()),
            fields => Names::Fields(fields),
        };
        Ok(Cache::new(self, handle, names))
    }

    /// Opens some of a cache's columns by name, for code that has no type for them.
    pub fn columns(&self, cache: &str, columns: &[impl AsRef<str>]) -> Result<Cache<'_, Row>> {
        if columns.is_empty() {
            return Err(Error::refused(format!("name one or more columns of `{cache}` to open")));
        }
        let fields: Vec<_> = columns.iter().map(|name| FieldDef::named(name.as_ref())).collect();
        let names = Names::Listed(fields.iter().map(|field| field.name.to_owned()).collect());
        Ok(Cache::new(self, self.host.open(cache, &fields)?, names))
    }

    /// Begins a statement over the scope and the replicated caches. It sees what scans see, and in a job that writes it
    /// may insert, update or delete.
    pub fn sql<'a>(&'a self, query: &'a str) -> Query<'a> {
        Query::new(self, query)
    }

    /// The affinity key that the job was called with. It fails if there are several, or the scope is whole partitions.
    pub fn affinity_key<T: Field>(&self) -> Result<T> {
        let mut keys = self.affinity_keys()?;
        match keys.len() {
            1 => Ok(keys.remove(0)),
            count => Err(Error::refused(format!("this job takes one affinity key, but was called with {count}"))),
        }
    }

    /// The affinity keys that the job was called with, each once, in the caller's order. It fails if the scope is
    /// whole partitions.
    pub fn affinity_keys<T: Field>(&self) -> Result<Vec<T>> {
        let packed = self.host.affinity_keys();
        if packed.is_empty() {
            return Err(Error::refused("this job needs an affinity key, but was called on whole partitions"));
        }
        let misfit = |value: ValueRef<'_>| {
            let wanted = std::any::type_name::<T>();
            Error::refused(format!("the affinity key {} does not fit `{wanted}`", value.quoted()))
        };
        let read = |value| T::from_value(value).ok_or_else(|| misfit(value));
        cells::Reader::new(&packed).map(|value| read(value?)).collect()
    }

    /// The partitions that the scope lies in, in rising order.
    pub fn partitions(&self) -> Vec<u32> {
        self.host.partitions()
    }

    /// The name of the node that runs the job.
    pub fn node(&self) -> String {
        self.host.node()
    }

    /// The node's clock.
    pub fn now(&self) -> Timestamp {
        Timestamp::from_micros(self.host.now()).expect("the node's clock is in the years 1 to 9999")
    }

    /// Fills `bytes` from the node's secure random generator.
    pub fn random(&self, bytes: &mut [u8]) {
        const CALL_BYTES_MAX: usize = 65_536;
        for chunk in bytes.chunks_mut(CALL_BYTES_MAX) {
            chunk.copy_from_slice(&self.host.random(chunk.len() as u32));
        }
    }

    /// Sends a line to the caller. `println!` does too, but costs the next call a new instance.
    pub fn log(&self, line: impl Display) {
        self.host.log(&line.to_string());
    }

    /// Ends the job where there is no `Result` to carry the error.
    #[cold]
    pub(crate) fn fail(&self, error: impl Display) -> ! {
        self.host.abort(&error.to_string())
    }
}

impl Transaction {
    /// As [`Context::cache`], for reading and writing.
    pub fn cache<T: Shape>(&self, name: &str) -> Result<CacheMut<'_, T>> {
        self.0.cache(name).map(CacheMut)
    }

    /// As [`Context::columns`], for reading and writing.
    pub fn columns(&self, cache: &str, columns: &[impl AsRef<str>]) -> Result<CacheMut<'_, Row>> {
        self.0.columns(cache, columns).map(CacheMut)
    }
}

impl Deref for Transaction {
    type Target = Context;

    fn deref(&self) -> &Context {
        &self.0
    }
}

impl Access for Context {
    const WRITES: bool = false;

    fn over(cx: Context) -> Self {
        cx
    }

    fn context(&self) -> &Context {
        self
    }
}

impl Access for Transaction {
    const WRITES: bool = true;

    fn over(cx: Context) -> Self {
        Self(cx)
    }

    fn context(&self) -> &Context {
        &self.0
    }
}
