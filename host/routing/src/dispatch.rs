//! Sending a call to its nodes, for clients and for the node that coordinates one.

use std::borrow::Cow;
use std::sync::Arc;
use std::time::Duration;

use futures::stream::{self, BoxStream};
use futures::{Stream, StreamExt, TryStreamExt};
use wasmgrid_model::{Emitted, Error, ErrorKind, NodeId, PartitionId, Result, Retry, Script, WriteId};
use wasmgrid_net::message::{
    JobCall, JobInfo, JobPart, JobRequest, JobResponse, LogLine, ModuleHash, Response, RowsTo, unexpected,
};
use wasmgrid_net::{Responses, StreamChoice};

use crate::fan_out::CUT_OFF;
use crate::{Attempt, Piece, Policy, Route, Router};

/// How long a node may take to fetch and compile a module. It gives up sooner by itself.
const MODULE_PATIENCE: Duration = Duration::from_secs(210);
/// How long it may take to send one.
const FETCH_PATIENCE: Duration = Duration::from_secs(20);

/// Takes a job's log lines.
pub type OnLog = Arc<dyn Fn(LogLine) + Send + Sync>;

/// A call that is ready to be sent.
#[derive(Clone)]
pub struct Dispatch {
    /// The cluster.
    pub router: Router,
    /// What to run.
    pub call: JobCall,
    /// The module, for a node that asks.
    pub source: Arc<[u8]>,
    /// Whether the job writes.
    pub writes: bool,
    /// The write's id, unless the retry loop is to make one.
    pub chosen_id: Option<WriteId>,
    /// Takes the job's log lines.
    pub on_log: Option<OnLog>,
}

/// What a call gives, piece by piece.
pub enum Yield {
    /// Rows that the job emitted. They are sound.
    Rows(Emitted),
    /// A result, after the rows of its runs.
    Part(JobPart),
}

/// One request to one node. It answers the node's asking for the module, and passes log lines on.
struct Exchange {
    attempt: Attempt,
    answers: Responses,
    source: Arc<[u8]>,
    on_log: Option<OnLog>,
}

/// The jobs of a module, as a node finds them. The node gets `source` if it asks for it.
pub async fn describe_module(
    router: &Router,
    route: Route,
    hash: ModuleHash,
    source: &Arc<[u8]>,
) -> Result<Vec<JobInfo>> {
    ask_for_jobs(router, route, &|| JobRequest::Describe(hash), source).await
}

/// As [`describe_module`], and the node stores the module for a deployment.
pub async fn keep_module(router: &Router, node: NodeId, hash: ModuleHash, source: &Arc<[u8]>) -> Result<Vec<JobInfo>> {
    ask_for_jobs(router, Route::Node(node), &|| JobRequest::Keep(hash), source).await
}

/// The bytes of a deployed module, from the first node that has them.
pub async fn fetch_module(router: &Router, hash: ModuleHash) -> Result<Vec<u8>> {
    let ask = |attempt| async move {
        let exchange =
            Exchange::open(attempt, JobRequest::Source(hash), StreamChoice::Own, &Arc::default(), &None).await?;
        if let JobResponse::Source(bytes) = exchange.answer().await? { Ok(bytes) } else { Err(unexpected()) }
    };
    let map = router.map();
    for &node in map.members.keys() {
        match router.retry(Route::Node(node), Policy::READ.running(FETCH_PATIENCE), ask).await {
            Ok(bytes) => return Ok(bytes),
            Err(error) if error.kind() == ErrorKind::Refused => return Err(error),
            Err(_) => {}
        }
    }
    Err(Error::unavailable("no node that answers has the job's module; start those that are down, or deploy it again"))
}

async fn ask_for_jobs(
    router: &Router,
    route: Route,
    request: &(dyn Fn() -> JobRequest + Sync),
    source: &Arc<[u8]>,
) -> Result<Vec<JobInfo>> {
    let ask = |attempt| async move {
        match Exchange::open(attempt, request(), StreamChoice::Shared, source, &None).await?.answer().await? {
            JobResponse::Jobs(jobs) => Ok(jobs),
            _ => Err(unexpected()),
        }
    };
    router.retry(route, Policy::READ.running(MODULE_PATIENCE), ask).await
}

impl Dispatch {
    /// Whether it may change rows.
    pub fn changes(&self) -> bool {
        self.writes || self.call.loads()
    }

    /// Runs the job over these partitions of its group, and yields rows and results as they come.
    pub fn cover(self, partitions: Vec<u32>, each: bool, reduce: bool) -> BoxStream<'static, Result<Yield>> {
        // Unreduced results can be many, so a slow reader must be able to hold the node back.
        let stream = if each && !reduce { StreamChoice::Own } else { self.stream() };
        let relays = reduce && !self.changes();
        let router = if relays { self.router.relaying() } else { self.router.clone() };
        let (group, policy, only_loads) = (self.call.group, self.policy(), self.only_loads());
        let attempt = move |attempt: Attempt, partitions: Vec<u32>| {
            let (write, call) =
                (self.write_id(attempt.write_id()), JobCall { as_of: attempt.as_of(), ..self.call.clone() });
            let leads =
                |&at: &u32| attempt.map.primary(PartitionId::new(group, at)).is_ok_and(|it| it.id == attempt.node);
            let request = match relays && !partitions.iter().all(leads) {
                true => JobRequest::Relay { call, partitions, each },
                false => JobRequest::Cover { call, partitions, each, write, reduce },
            };
            let (source, on_log) = (self.source.clone(), self.on_log.clone());
            stream::once(async move { Exchange::open(attempt, request, stream, &source, &on_log).await })
                .map_ok(Exchange::pieces)
                .try_flatten()
        };
        if !only_loads {
            return router.fan_out_at_once(group, partitions, policy, attempt);
        }
        let start = async move {
            Ok::<_, Error>(router.at_snapshot().await?.at_most_once().fan_out(group, partitions, policy, attempt))
        };
        stream::once(start).try_flatten().boxed()
    }

    /// As [`Dispatch::send`], with the rows that come before the result. Once one has come, it is not sent again.
    pub fn send_for_rows(
        self,
        route: Route,
        request: impl Fn(JobCall, Option<WriteId>) -> JobRequest + Send + Sync + 'static,
    ) -> BoxStream<'static, Result<Yield>> {
        if self.call.rows != RowsTo::Caller {
            return stream::once(async move { self.send(route, request).await.map(Yield::Part) }).boxed();
        }
        let start = async move {
            let open = |attempt: Attempt| {
                let request = request(self.call.clone(), self.write_id(attempt.write_id()));
                let (source, on_log) = (self.source.clone(), self.on_log.clone());
                async move {
                    let mut exchange = Exchange::open(attempt, request, StreamChoice::Own, &source, &on_log).await?;
                    Ok((exchange.next_yield().await?, exchange))
                }
            };
            let (first, exchange) = self.router.retry(route, self.policy(), open).await?;
            Ok::<_, Error>(exchange.yields_from(first, self.policy()))
        };
        stream::once(start).try_flatten().boxed()
    }

    /// Sends a request that has one result, made anew for each attempt.
    pub async fn send(
        &self,
        route: Route,
        request: impl Fn(JobCall, Option<WriteId>) -> JobRequest,
    ) -> Result<JobPart> {
        let request = |id| request(self.call.clone(), self.write_id(id)).into();
        let read = |attempt, answers| {
            let exchange = Exchange { attempt, answers, source: self.source.clone(), on_log: self.on_log.clone() };
            async { exchange.answer().await.map(Response::from) }
        };
        let router =
            if self.only_loads() { Cow::Owned(self.router.at_most_once()) } else { Cow::Borrowed(&self.router) };
        let Response::Job(response) = router.exchange(route, self.policy(), request, read).await? else {
            return Err(unexpected());
        };
        match *response {
            JobResponse::Part(part) => Ok(part),
            _ => Err(unexpected()),
        }
    }

    /// Whether it is a reader that puts its rows into a cache. No partition remembers that, and another run might emit
    /// other keys, so it is not repeated if it may have begun.
    fn only_loads(&self) -> bool {
        !self.writes && self.call.loads()
    }

    /// Rows or large arguments would hold up the small requests behind them.
    fn stream(&self) -> StreamChoice {
        const SHARED_ARGS_BYTES_MAX: usize = 32 << 10;
        let is_large = self.call.rows == RowsTo::Caller || self.call.args.len() > SHARED_ARGS_BYTES_MAX;
        if is_large { StreamChoice::Own } else { StreamChoice::Shared }
    }

    fn policy(&self) -> Policy {
        // The time limit starts anew for a retry after a failover, and for the node's and the coordinator's `reduce`.
        Policy { writes: self.changes(), running: 4 * self.call.timeout() + MODULE_PATIENCE }
    }

    fn write_id(&self, automatic: WriteId) -> Option<WriteId> {
        self.writes.then(|| self.chosen_id.clone().unwrap_or(automatic))
    }
}

impl Exchange {
    async fn open(
        attempt: Attempt,
        request: JobRequest,
        stream: StreamChoice,
        source: &Arc<[u8]>,
        on_log: &Option<OnLog>,
    ) -> Result<Self> {
        let answers = attempt.open(request, stream).await?;
        Ok(Self { attempt, answers, source: source.clone(), on_log: on_log.clone() })
    }

    /// The one answer that the request has.
    async fn answer(mut self) -> Result<JobResponse> {
        self.next().await?.ok_or_else(unexpected)
    }

    fn pieces(self) -> impl Stream<Item = Result<Piece<Yield>>> {
        stream::try_unfold(self, |mut exchange| async move {
            let piece = match exchange.next().await? {
                Some(JobResponse::Rows(partitions, rows)) => Piece::Parts(partitions, Yield::Rows(rows)),
                Some(JobResponse::Part(part)) if part.changed => {
                    Piece::Whole(part.partitions.clone(), Yield::Part(part))
                }
                Some(JobResponse::Part(part)) => Piece::Unchanged(part.partitions.clone(), Yield::Part(part)),
                Some(JobResponse::Failed(partitions, error)) => Piece::Failed(partitions, error),
                Some(_) => return Err(unexpected()),
                None => return Ok(None),
            };
            Ok(Some((piece, exchange)))
        })
    }

    /// `first`, and what follows it up to the one result.
    fn yields_from(self, first: Yield, policy: Policy) -> BoxStream<'static, Result<Yield>> {
        let more = matches!(first, Yield::Rows(_)).then_some(self);
        let rest = stream::try_unfold(more, move |more| async move {
            let Some(mut exchange) = more else { return Ok::<_, Error>(None) };
            let attempt = exchange.attempt.clone();
            let next = attempt.watch(policy.running, exchange.next_yield()).await;
            let next = next.map_err(|error| cut_off(error, policy.writes))?;
            let more = matches!(next, Yield::Rows(_)).then_some(exchange);
            Ok(Some((next, more)))
        });
        stream::iter([Ok(first)]).chain(rest).boxed()
    }

    async fn next_yield(&mut self) -> Result<Yield> {
        match self.next().await? {
            Some(JobResponse::Rows(_, rows)) => Ok(Yield::Rows(rows)),
            Some(JobResponse::Part(part)) => Ok(Yield::Part(part)),
            _ => Err(unexpected()),
        }
    }

    async fn next(&mut self) -> Result<Option<JobResponse>> {
        loop {
            let response = match self.answers.next().await? {
                Some(Response::Job(response)) => *response,
                Some(Response::Done) | None => return Ok(None),
                Some(_) => return Err(unexpected()),
            };
            match response {
                JobResponse::SendModule => Box::pin(send_module(&self.attempt, &self.source)).await?,
                JobResponse::Log(line) => {
                    if let Some(on_log) = &self.on_log {
                        on_log(line);
                    }
                }
                JobResponse::Rows(partitions, rows) => {
                    return rows.check().map(|()| Some(JobResponse::Rows(partitions, rows)));
                }
                response => return Ok(Some(response)),
            }
        }
    }
}

/// Sends a module, or only its script if the node has the rest.
async fn send_module(attempt: &Attempt, source: &[u8]) -> Result<()> {
    if let (_, Some(script)) = Script::split(source)
        && let Response::Done = attempt.call(JobRequest::Script(script.section.to_vec())).await?
    {
        return Ok(());
    }
    attempt.call(JobRequest::Module(source.to_vec())).await.map(drop)
}

/// A failure after some rows, of which a writer's show that it has committed.
fn cut_off(error: Error, writes: bool) -> Error {
    match (error.retry(), writes) {
        (Retry::No, _) => error,
        (_, true) => Error::new(ErrorKind::Partial, format!("the job wrote, but was cut off after some rows: {error}")),
        (_, false) => Error::unavailable(format!("{CUT_OFF}: {error}")),
    }
}
