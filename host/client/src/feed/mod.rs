//! A cache's change feed, and the near cache that is built on it.

mod keeper;
mod near;
mod position;
mod reader;

use std::fmt;
use std::sync::Arc;

use futures::future::BoxFuture;
use futures::stream::{self, BoxStream};
use futures::{FutureExt, StreamExt, TryStreamExt};
use wasmgrid_model::{CacheDef, Effect, Result};
use wasmgrid_record::Batch;

pub use self::near::{Near, NearCache};
pub use self::position::Position;
use self::reader::Reader;
use crate::{Cache, CacheRow, UntypedCache};

/// What to watch of a [`Cache`] or an [`UntypedCache`], and from where. It does nothing until `start`.
///
/// The stream has every committed change exactly once, in order within an affinity key, through failover and
/// rebalancing. It never has a gap: if it cannot go on, its last item is an error, which follows a position
/// if the fault is the cluster's and the initial rows are done. The cache must
/// keep its changes, as [`CacheConfig::keep_changes`](crate::CacheConfig::keep_changes) has it do.
#[must_use = "nothing is watched until `start`"]
pub struct Watch<C> {
    cache: C,
    options: Options,
}

/// An item of a [`Cache`]'s feed.
#[derive(Clone, Debug, PartialEq)]
pub enum Event<T> {
    /// A change, with the whole row: the new one for a put, and otherwise the last that there was.
    Change(Effect, T),
    /// The place after all items so far. One follows the initial rows, and then at least one each second.
    Position(Position),
}

/// An item of an [`UntypedCache`]'s feed.
#[derive(Clone, Debug)]
pub enum UntypedEvent {
    /// At least one change.
    Changes(ChangedRows),
    /// See [`Event::Position`].
    Position(Position),
}

/// Some changes in order, as columns.
#[derive(Clone, Debug)]
pub struct ChangedRows {
    /// What happened to each row.
    pub effects: Vec<Effect>,
    /// The rows, as in [`Event::Change`].
    pub rows: Batch,
    /// The position of each of their columns in the cache's schema.
    pub columns: Arc<[u16]>,
    /// The cache, as it was defined when they were read.
    pub cache: Arc<CacheDef>,
}

#[derive(Default)]
struct Options {
    start: Start,
    columns: Option<Vec<u16>>,
    filter: Option<String>,
    frequent_positions: bool,
    until: Option<BoxFuture<'static, ()>>,
}

#[derive(Default)]
enum Start {
    #[default]
    Now,
    Initial,
    After(Position),
}

impl<T: CacheRow> Cache<T> {
    /// Its changes from now on, unless the [`Watch`] is told otherwise.
    pub fn watch(&self) -> Watch<Self> {
        Watch { cache: self.clone(), options: Options { columns: Some(self.columns().to_vec()), ..Options::default() } }
    }
}

impl UntypedCache {
    /// Its changes from now on, unless the [`Watch`] is told otherwise.
    pub fn watch(&self) -> Watch<Self> {
        Watch { cache: self.clone(), options: Options::default() }
    }
}

impl<C> Watch<C> {
    /// First gives the rows of one snapshot as puts, and then the changes that are not in it.
    pub fn initial(mut self) -> Self {
        self.options.start = Start::Initial;
        self
    }

    /// Goes on exactly after a position. It does not hold the filter, so give the same one again.
    pub fn from(mut self, position: Position) -> Self {
        self.options.start = Start::After(position);
        self
    }

    /// Only rows for which this condition in SQL is true, as the nodes find. One that stops matching is a delete.
    pub fn filter(mut self, condition: impl Into<String>) -> Self {
        self.options.filter = Some(condition.into());
        self
    }

    /// Gives a position after each group of commits that arrives, for a reader that stores them with its own work.
    pub fn frequent_positions(mut self) -> Self {
        self.options.frequent_positions = true;
        self
    }

    /// Ends the stream with a position once `stop` is ready. During the initial rows it ends without one.
    pub fn until(mut self, stop: impl Future<Output = ()> + Send + 'static) -> Self {
        self.options.until = Some(stop.boxed());
        self
    }
}

impl Watch<UntypedCache> {
    /// Only these columns. Otherwise changes have all that the cache has when they are read, with any hidden key.
    pub fn columns(mut self, columns: &[u16]) -> Self {
        self.options.columns = Some(columns.to_vec());
        self
    }

    /// Starts the feed. Without a position, it has every write that begins after this returns.
    pub async fn start(self) -> Result<BoxStream<'static, Result<UntypedEvent>>> {
        let reader = Box::new(Box::pin(Reader::start(self.cache, self.options)).await?);
        Ok(stream::unfold(reader, |mut reader| async move { reader.next().await.map(|event| (event, reader)) })
            .fuse()
            .boxed())
    }
}

impl<T: CacheRow + Send + 'static> Watch<Cache<T>> {
    /// Starts the feed. Without a position, it has every write that begins after this returns.
    pub async fn start(self) -> Result<BoxStream<'static, Result<Event<T>>>> {
        let Self { cache, options } = self;
        let events =
            Watch { cache: cache.untyped().clone(), options }.start().await?.map_ok(move |event| match event {
                UntypedEvent::Position(position) => stream::iter([Ok(Event::Position(position))]).left_stream(),
                UntypedEvent::Changes(ChangedRows { effects, rows, .. }) => {
                    let cache = cache.clone();
                    let read = move |(row, effect)| cache.read(&rows, row).map(|row| Event::Change(effect, row));
                    stream::iter(effects.into_iter().enumerate().map(read)).right_stream()
                }
            });
        Ok(crate::scan::until_error(events.try_flatten()))
    }
}

impl<C: fmt::Debug> fmt::Debug for Watch<C> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Watch").field("cache", &self.cache).field("filter", &self.options.filter).finish()
    }
}
