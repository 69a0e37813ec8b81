//! Sending a call to its nodes, for clients and for the node that coordinates one.

use std::sync::Arc;
use std::time::Duration;

use futures::stream::{self, BoxStream};
use futures::{Stream, TryStreamExt};
use wasmgrid_model::{Error, ErrorKind, NodeId, Result, WriteId};
use wasmgrid_net::message::{
    JobCall, JobInfo, JobPart, JobRequest, JobResponse, LogLine, ModuleHash, Response, unexpected,
};
use wasmgrid_net::{Responses, StreamChoice};

use crate::{Attempt, Piece, Policy, Route, Router};

/// How long a node may take to fetch and compile a module. It gives up sooner by itself.
const MODULE_PATIENCE: Duration = Duration::from_secs(90);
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
    /// Runs the job over every partition of a group that has `partitions`, and yields results as they come.
    pub fn cover(self, partitions: u32, each: bool, reduce: bool) -> BoxStream<'static, Result<JobPart>> {
        // Unreduced results can be many, so a slow reader must be able to hold the node back.
        let stream = if each && !reduce { StreamChoice::Own } else { self.stream() };
        let (router, group, policy) = (self.router.clone(), self.call.group, self.policy());
        router.fan_out_at_once(group, 0..partitions, policy, move |attempt, partitions| {
            let (write, call) =
                (self.write_id(attempt.write_id()), JobCall { as_of: attempt.as_of(), ..self.call.clone() });
            let request = JobRequest::Cover { call, partitions, each, write, reduce };
            let (source, on_log) = (self.source.clone(), self.on_log.clone());
            stream::once(async move { Exchange::open(attempt, request, stream, &source, &on_log).await })
                .map_ok(Exchange::pieces)
                .try_flatten()
        })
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
        let Response::Job(response) = self.router.exchange(route, self.policy(), request, read).await? else {
            return Err(unexpected());
        };
        match *response {
            JobResponse::Part(part) => Ok(part),
            _ => Err(unexpected()),
        }
    }

    /// Large arguments would hold up the small requests behind them.
    fn stream(&self) -> StreamChoice {
        const SHARED_ARGS_BYTES_MAX: usize = 32 << 10;
        if self.call.args.len() > SHARED_ARGS_BYTES_MAX { StreamChoice::Own } else { StreamChoice::Shared }
    }

    fn policy(&self) -> Policy {
        // The time limit starts anew for a retry after a failover, and for the node's and the coordinator's `reduce`.
        Policy { writes: self.writes, running: 4 * self.call.timeout() + MODULE_PATIENCE }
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

    fn pieces(self) -> impl Stream<Item = Result<Piece<JobPart>>> {
        stream::try_unfold(self, |mut exchange| async move {
            let piece = match exchange.next().await? {
                Some(JobResponse::Part(part)) => Piece::Whole(part.partitions.clone(), part),
                Some(JobResponse::Failed(partitions, error)) => Piece::Failed(partitions, error),
                Some(_) => return Err(unexpected()),
                None => return Ok(None),
            };
            Ok(Some((piece, exchange)))
        })
    }

    async fn next(&mut self) -> Result<Option<JobResponse>> {
        loop {
            let response = match self.answers.next().await? {
                Some(Response::Job(response)) => *response,
                Some(Response::Done) | None => return Ok(None),
                Some(_) => return Err(unexpected()),
            };
            match response {
                JobResponse::SendModule => {
                    Box::pin(self.attempt.call(JobRequest::Module(self.source.to_vec()))).await?;
                }
                JobResponse::Log(line) => {
                    if let Some(on_log) = &self.on_log {
                        on_log(line);
                    }
                }
                response => return Ok(Some(response)),
            }
        }
    }
}
