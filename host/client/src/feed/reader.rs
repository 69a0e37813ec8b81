//! Reads a feed from its primaries. It works only while it is read, and holds a node's changes back until their
//! commits are whole, so that it can always ask again from its position.

use std::collections::VecDeque;
use std::future::{pending, ready};
use std::pin::Pin;
use std::sync::Arc;
use std::time::Duration;

use futures::future::BoxFuture;
use futures::stream::{self, BoxStream};
use futures::{FutureExt, StreamExt, TryStreamExt};
use tokio::time::{Instant, Sleep, sleep_until};
use wasmgrid_model::{CacheDef, Effect, Result};
use wasmgrid_net::StreamChoice;
use wasmgrid_net::message::{AsOf, FeedRequest, FeedResponse, Response, Watched, unexpected};
use wasmgrid_record::Batch;
use wasmgrid_routing::{Attempt, Piece, Policy, Router, Subscription};

use super::{ChangedRows, Options, Position, Start, UntypedEvent};
use crate::UntypedCache;
use crate::scan::decode_segment;

/// Short enough that a late timer still gives a position each second.
const POSITION_EVERY: Duration = Duration::from_millis(800);
/// A consumer that takes this long over one item has kept the reader from trying the nodes.
const AWAY_TIME_MIN: Duration = Duration::from_secs(1);

type Initial = BoxStream<'static, Result<ChangedRows>>;

pub(super) struct Reader {
    router: Router,
    watched: Watched,
    initial: Option<Initial>,
    subscription: Subscription<Delivery>,
    /// The place after `parts`.
    position: Position,
    parts: VecDeque<Part>,
    /// For each partition, the count of deliveries when it last had one. Those that have waited longest go first.
    served: Vec<u64>,
    deliveries: u64,
    frequent_positions: bool,
    owes_position: bool,
    next_position: Pin<Box<Sleep>>,
    last_item: Instant,
    until: BoxFuture<'static, ()>,
    /// Once it is over: the error that is still to be given, if any.
    end: Option<Result<()>>,
}

/// What the primaries say of all partitions.
pub(super) struct Places {
    /// An entry of each.
    pub entries: Vec<u64>,
    /// See [`FeedResponse::Places`].
    pub expiry: Option<(u16, i64)>,
}

/// Some whole commits, and the places after them.
#[derive(Default)]
struct Delivery {
    parts: Vec<Part>,
    through: Vec<(u32, u64)>,
}

enum Part {
    Rows(ChangedRows),
    Segment(Shape, Vec<u8>),
}

/// A cache, and those of its columns that changes have.
#[derive(Clone)]
struct Shape(Arc<CacheDef>, Arc<[u16]>);

/// What one call has brought of commits that are not whole yet.
struct Held {
    columns: Option<Vec<u16>>,
    shape: Option<Shape>,
    parts: Vec<Part>,
    partitions: u32,
}

impl Reader {
    pub async fn start(cache: UntypedCache, options: Options) -> Result<Self> {
        let Options { start, columns, filter, frequent_positions, until } = options;
        let router = cache.grid.router.clone();
        let subscription = router.subscribe(cache.definition().group, cache.partition_count())?;
        let map = router.refresh().await?;
        let definition = map.cache(cache.definition().id)?;
        definition.check_feed(definition.feed_generation)?;
        let watched = Watched { cache: definition.id, generation: definition.feed_generation, columns, filter };
        let (position, initial) = match start {
            Start::After(position) => {
                position.check(&map, definition)?;
                check_kept(&cache, &watched, &position).await?;
                (position, None)
            }
            Start::Now | Start::Initial => {
                let with_rows = matches!(start, Start::Initial);
                router.at_one_moment(|router| begin(&cache, &watched, router, with_rows)).await?
            }
        };
        Ok(Self {
            watched,
            initial,
            subscription,
            served: vec![0; position.entries.len()],
            position,
            parts: VecDeque::new(),
            deliveries: 0,
            frequent_positions,
            owes_position: true,
            next_position: Box::pin(sleep_until(router.next_beat(POSITION_EVERY))),
            last_item: Instant::now(),
            until: until.unwrap_or_else(|| pending().boxed()),
            end: None,
            router,
        })
    }

    pub async fn next(&mut self) -> Option<Result<UntypedEvent>> {
        if self.last_item.elapsed() >= AWAY_TIME_MIN {
            self.subscription.forgive();
        }
        let item = self.step().await;
        if !matches!(item, Ok(Some(_))) {
            (self.initial, self.owes_position, self.end) = (None, false, Some(Ok(())));
            self.parts.clear();
        }
        self.last_item = Instant::now();
        item.transpose()
    }

    async fn step(&mut self) -> Result<Option<UntypedEvent>> {
        if let Some(initial) = &mut self.initial {
            tokio::select! {
                biased;
                () = &mut self.until => return Ok(None),
                rows = initial.try_next() => if let Some(rows) = rows? {
                    return Ok(Some(UntypedEvent::Changes(rows)));
                }
            }
            self.initial = None;
        }
        loop {
            if let Some(part) = self.parts.pop_front() {
                return part.decode().await.map(|rows| Some(UntypedEvent::Changes(rows)));
            }
            if self.end.is_none() && Instant::now() >= self.next_position.deadline() {
                self.next_position.as_mut().reset(self.router.next_beat(POSITION_EVERY));
                self.owes_position = true;
            }
            if std::mem::take(&mut self.owes_position) {
                return Ok(Some(UntypedEvent::Position(self.position.clone())));
            }
            if let Some(end) = self.end.take() {
                return end.map(|()| None);
            }
            self.receive().await;
        }
    }

    /// Waits for a delivery, the time for a position, or the end.
    async fn receive(&mut self) {
        let Self { watched, position, served, subscription, .. } = self;
        let open = |attempt: Attempt, partitions: &[u32]| {
            let mut after: Vec<_> = partitions.iter().map(|&at| (at, position.entries[at as usize])).collect();
            after.sort_by_key(|&(at, _)| served[at as usize]);
            let request = FeedRequest::Follow { watched: watched.clone(), after, snapshot: position.snapshot };
            let (columns, partitions) = (watched.columns.clone(), served.len() as u32);
            let mut held = Held { columns, shape: None, parts: Vec::new(), partitions };
            // The shared stream is always read, so a watcher that stalls cannot fill the connection's window.
            attempt.responses(request.into(), StreamChoice::Shared).map(move |response| held.take(response?)).boxed()
        };
        let outcome = tokio::select! {
            biased;
            () = &mut self.until => Ok(None),
            () = &mut self.next_position => return,
            delivery = subscription.next(open) => delivery.map(Some),
        };
        match outcome {
            Ok(Some(Delivery { parts, through })) => {
                self.owes_position = self.frequent_positions && !through.is_empty();
                self.deliveries += 1;
                self.parts.extend(parts);
                for (at, entry) in through {
                    (self.position.entries[at as usize], self.served[at as usize]) = (entry, self.deliveries);
                }
            }
            end => (self.end, self.owes_position) = (Some(end.map(drop)), true),
        }
    }
}

/// The position of the snapshot that `router` reads, and perhaps its rows, of which the first have arrived.
async fn begin(
    cache: &UntypedCache,
    watched: &Watched,
    router: Router,
    with_rows: bool,
) -> Result<(Position, Option<Initial>)> {
    let (AsOf::At(snapshot, _) | AsOf::Latest(snapshot, _)) = router.as_of() else { return Err(unexpected()) };
    let (map, asked) = (router.map(), watched.clone());
    let definition = map.cache(watched.cache)?;
    let request = move |partitions| FeedRequest::Start { watched: asked.clone(), partitions, snapshot };
    let position = Position::new(&map, definition, snapshot, ask_places(&router, cache, request).await?.entries);
    if !with_rows {
        return Ok((position, None));
    }
    let shape = Shape::new(definition.clone(), watched.columns.as_deref());
    let (wanted, all) = (vec![(definition.clone(), shape.1.to_vec())], 0..cache.partition_count());
    let scan = cache.grid.through(router).scan_matching(wanted, all, watched.filter.clone());
    let mut rows = scan.map_ok(move |(_, rows)| shape.puts(rows));
    let first = rows.try_next().await?;
    Ok((position, Some(stream::iter(first.map(Ok)).chain(rows).boxed())))
}

/// Asks each primary what `request` makes for its partitions.
pub(super) async fn ask_places(
    router: &Router,
    cache: &UntypedCache,
    request: impl Fn(Vec<u32>) -> FeedRequest + Send + 'static,
) -> Result<Places> {
    let ask = move |attempt: Attempt, partitions: Vec<u32>| {
        let request = request(partitions);
        stream::once(async move {
            let Response::Feed(response) = attempt.call(request).await? else { return Err(unexpected()) };
            let FeedResponse::Places { places, expiry } = *response else { return Err(unexpected()) };
            Ok(Piece::Whole(places.iter().map(|&(at, _)| at).collect(), (places, expiry)))
        })
    };
    let mut answers = router.fan_out(cache.definition().group, 0..cache.partition_count(), Policy::READ, ask);
    let mut all = Places { entries: vec![0; cache.partition_count() as usize], expiry: None };
    while let Some((places, expiry)) = answers.try_next().await? {
        // The fan-out has checked that each partition was asked about.
        places.into_iter().for_each(|(at, entry)| all.entries[at as usize] = entry);
        all.expiry = all.expiry.max(expiry);
    }
    Ok(all)
}

/// Refuses a position that some partition cannot go on from, before any change of another is given.
async fn check_kept(cache: &UntypedCache, watched: &Watched, position: &Position) -> Result<()> {
    let (watched, entries) = (watched.clone(), position.entries.clone());
    let ask = move |attempt: Attempt, partitions: Vec<u32>| {
        let after = partitions.iter().map(|&at| (at, entries[at as usize])).collect();
        let request = FeedRequest::Check { watched: watched.clone(), after };
        stream::once(async move { attempt.call(request).await.map(|_| Piece::Whole(partitions, ())) })
    };
    let checks = cache.grid.router.fan_out(cache.definition().group, 0..cache.partition_count(), Policy::READ, ask);
    checks.try_for_each(|()| ready(Ok(()))).await
}

impl Held {
    fn take(&mut self, response: Response) -> Result<Delivery> {
        let response = match response {
            Response::Done => return Ok(Delivery::default()),
            Response::Feed(response) => *response,
            _ => return Err(unexpected()),
        };
        match (response, &self.shape) {
            (FeedResponse::Begun(cache), None) => self.shape = Some(Shape::new(cache.into(), self.columns.as_deref())),
            (FeedResponse::Segment(bytes), Some(shape)) => self.parts.push(Part::Segment(shape.clone(), bytes)),
            (FeedResponse::Changes { effects, rows, through }, Some(Shape(cache, columns))) => {
                cache.schema.check_batch(columns, &rows)?;
                if effects.len() != rows.len() || through.iter().any(|&(at, _)| at >= self.partitions) {
                    return Err(unexpected());
                }
                if !effects.is_empty() {
                    self.parts.push(Part::Rows(ChangedRows {
                        effects,
                        rows,
                        columns: columns.clone(),
                        cache: cache.clone(),
                    }));
                }
                if !through.is_empty() {
                    return Ok(Delivery { parts: std::mem::take(&mut self.parts), through });
                }
            }
            _ => return Err(unexpected()),
        }
        Ok(Delivery::default())
    }
}

impl Part {
    async fn decode(self) -> Result<ChangedRows> {
        match self {
            Self::Rows(rows) => Ok(rows),
            Self::Segment(shape, bytes) => {
                Ok(shape.puts(decode_segment(shape.0.clone(), shape.1.to_vec(), bytes).await?))
            }
        }
    }
}

impl Shape {
    fn new(cache: Arc<CacheDef>, columns: Option<&[u16]>) -> Self {
        let columns = columns.map_or_else(|| cache.schema.stored().into(), Arc::from);
        Self(cache, columns)
    }

    fn puts(&self, rows: Batch) -> ChangedRows {
        ChangedRows { effects: vec![Effect::Put; rows.len()], rows, columns: self.1.clone(), cache: self.0.clone() }
    }
}
