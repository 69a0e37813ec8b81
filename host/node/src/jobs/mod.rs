//! Serves jobs: on this node's partitions, or by coordinating the nodes of a whole group.

mod answer;
mod at_once;
mod calls;
mod coordinate;
mod deployed;
mod local;
mod merge;
mod outlet;
mod several;
mod surroundings;
mod triggers;

use std::sync::Arc;

pub(crate) use calls::{Calls, Registered};
use tokio::sync::{mpsc, oneshot};
use wasmgrid_cluster::storage::ModuleFiles;
use wasmgrid_model::{Emitted, Enlisted, Error, ErrorKind, GroupId, Result};
use wasmgrid_net::Reply;
use wasmgrid_net::message::{
    AsOf, CallKind, JobCall, JobInfo, JobRequest, JobResponse, LogLine, MODULE_BYTES_MAX, ModuleHash, Origin, Response,
};
use wasmgrid_sandbox::limits::SHORT_TIME;
use wasmgrid_sandbox::{Config, Export, LocalCall, Log, Module, Sandbox, Watch};

use self::deployed::Deployed;
use self::outlet::Outlet;
use crate::Services;
use crate::platform::Platform;

/// The node's side of every job.
#[derive(Clone)]
pub(crate) struct Jobs(Arc<Shared>);

struct Shared {
    services: Services,
    sandbox: Sandbox,
    deployed: Deployed,
}

/// A request whose module is ready, and which `ps` lists until it is dropped.
struct Running<'a> {
    services: &'a Services,
    sandbox: &'a Sandbox,
    call: Arc<LocalCall>,
    group: GroupId,
    as_of: AsOf,
    reply: &'a Reply,
    /// None if nobody asked for rows.
    outlet: Option<Arc<Outlet>>,
    _registered: Registered,
    _enlisted: Enlisted,
}

/// Where log lines and rows wait for the caller. A call's log is limited, and whoever sends rows waits for them to go.
type Lines = mpsc::UnboundedSender<Line>;

enum Line {
    Log(LogLine),
    /// With the partitions that they come from, and whom to tell once they have gone.
    Rows(Box<(Vec<u32>, Emitted)>, oneshot::Sender<()>),
}

impl Jobs {
    pub fn new(services: Services, platform: &Platform, files: ModuleFiles) -> Self {
        let cluster = &services.cluster;
        let sandbox = Sandbox::new(Config {
            node: cluster.id(),
            name: cluster.name().to_owned(),
            folder: platform.modules.clone(),
            memory: cluster.memory().clone(),
            cores: platform.job_cores,
            short_time: SHORT_TIME,
        });
        Self(Arc::new(Shared { services, sandbox, deployed: Deployed::new(files) }))
    }

    /// Tells how much memory the guests have.
    pub fn guest_bytes(&self) -> impl Fn() -> u64 + use<> {
        let guests = self.0.sandbox.guests_memory().clone();
        move || guests.used()
    }

    /// How many times a module's bytes have come to this node since it started.
    pub fn modules_received(&self) -> u64 {
        self.0.sandbox.modules_received()
    }

    /// Starts on a request whose role has been checked. The work stops if the caller goes away.
    pub fn serve(&self, mut request: JobRequest, reply: Reply) {
        if let Err(error) = self.0.look_up(&mut request) {
            return reply.fail(error);
        }
        if let Some(outcome) = self.0.at_once(&request) {
            wasmgrid_net::note_job_in_place();
            return reply.finish(outcome.map(JobResponse::Part));
        }
        let shared = Arc::clone(&self.0);
        tokio::spawn(async move {
            let (lines, logged) = mpsc::unbounded_channel();
            let outcome = tokio::select! {
                biased;
                (outcome, ()) = async { tokio::join!(shared.answer(request, &reply, lines), forward(logged, &reply)) } => outcome,
                () = reply.cancelled() => return,
            };
            reply.finish(outcome);
        });
    }
}

impl Shared {
    async fn answer(&self, request: JobRequest, reply: &Reply, lines: Lines) -> Result<Response> {
        // The rarer requests are boxed, to keep the task of an affinity call small.
        let response = match request {
            JobRequest::Run { call, partition, key, write, finish } => {
                let running = self.start(&call, write.is_some(), reply, lines).await?;
                JobResponse::Part(running.run(partition, key, write, finish).await?)
            }
            JobRequest::RunOver { call, keys, write, finish } => {
                let running = self.start(&call, true, reply, lines).await?;
                let part = Box::pin(running.run_over(call.id, keys, write)).await?;
                JobResponse::Part(running.finish(part, finish).await?)
            }
            JobRequest::Cover { call, partitions, each, write, reduce } => {
                let running = self.start(&call, write.is_some(), reply, lines).await?;
                return Box::pin(running.cover(partitions, each, write, reduce)).await.map(|()| Response::Done);
            }
            JobRequest::Coordinate { call, each, write, list_nodes } => {
                let running = self.start(&call, write.is_some(), reply, lines.clone()).await?;
                JobResponse::Part(Box::pin(running.coordinate(call, each, write, list_nodes, lines)).await?)
            }
            JobRequest::Relay { call, partitions, each } => {
                let running = self.start(&call, false, reply, lines.clone()).await?;
                JobResponse::Part(Box::pin(running.relay(call, partitions, each, lines)).await?)
            }
            JobRequest::Describe(hash) => {
                JobResponse::Jobs(self.module(hash, Origin::Caller, reply).await?.exports().iter().map(info).collect())
            }
            JobRequest::Keep(hash) => {
                JobResponse::Jobs(Box::pin(self.take_in(hash, reply)).await?.exports().iter().map(info).collect())
            }
            JobRequest::Source(hash) => JobResponse::Source(Box::pin(self.source(hash, reply.role())).await?),
            JobRequest::Trial(trigger) => JobResponse::Writes(Box::pin(self.try_trigger(&trigger)).await?),
            JobRequest::Module(source) => return Box::pin(self.receive(source)).await,
            JobRequest::Script(section) => {
                match Box::pin(self.sandbox.receive_script(section, MODULE_BYTES_MAX)).await? {
                    true => return Ok(Response::Done),
                    false => JobResponse::SendModule,
                }
            }
            JobRequest::List => JobResponse::Calls(self.services.running()),
            JobRequest::Cancel(id) => {
                JobResponse::Cancelled(self.services.calls.cancel(id) | self.services.cluster.transactions().cancel(id))
            }
        };
        Ok(response.into())
    }

    async fn start<'a>(
        &'a self,
        request: &JobCall,
        may_write: bool,
        reply: &'a Reply,
        lines: Lines,
    ) -> Result<Running<'a>> {
        request.check()?;
        let Self { services, sandbox, .. } = self;
        let registered = services.calls.register(request.id, CallKind::Job, &request.job)?;
        let module = registered.token().run_until_cancelled(self.module(request.module, request.origin, reply)).await;
        let module = module.ok_or_else(|| Error::job_failed("the job was cancelled before it started"))??;
        let job = module.find(&request.job)?;
        // Only a request that needs a writer's role can carry a write id, so this is what keeps readers from writing.
        if module.exports()[job].writes != may_write {
            let (does, came) = if may_write { ("only reads", "with") } else { ("writes", "without") };
            return Err(Error::refused(format!(
                "job `{}` {does}, but the request came {came} a write id",
                request.job
            )));
        }
        let (cluster, logged) = (services.cluster.clone(), lines.clone());
        let log = Log::new(move |text| drop(logged.send(Line::Log(LogLine { node: cluster.name().to_owned(), text }))));
        let watch = Watch::start(request.timeout(), registered.token().clone());
        let call = LocalCall {
            module,
            job,
            args: request.args.clone(),
            memory_bytes_max: request.memory_bytes,
            memory: services.cluster.memory().tallied(),
            watch,
            log,
        };
        let (memory, watch) = (call.memory.clone(), call.watch.clone());
        let _enlisted = call.memory.enlist(move || memory.tally(), move |error| watch.stop(error));
        let (call, group, as_of) = (Arc::new(call), request.group, request.as_of);
        let outlet = Outlet::open(services, &call, &request.rows, lines).await?;
        Ok(Running { services, sandbox, call, group, as_of, reply, outlet, _registered: registered, _enlisted })
    }

    async fn module(&self, hash: ModuleHash, origin: Origin, reply: &Reply) -> Result<Arc<Module>> {
        if origin != Origin::Caller {
            return self.kept(hash.0).await;
        }
        self.sandbox.module(hash.0, reply.send(JobResponse::SendModule)).await
    }

    async fn receive(&self, source: Vec<u8>) -> Result<Response> {
        // Hashing this much holds up the I/O thread for less than a millisecond.
        const HASHED_IN_PLACE_BYTES_MAX: usize = 256 << 10;
        let in_place = source.len() <= HASHED_IN_PLACE_BYTES_MAX;
        let hashed = move || ModuleHash::of(&source).map(|hash| (hash, source));
        let (hash, source) = if in_place { hashed() } else { wasmgrid_cluster::background(hashed).await }?;
        self.sandbox.receive(hash.0, source);
        Ok(Response::Done)
    }
}

/// Sends log lines and rows on until the call has ended everywhere on this node.
async fn forward(mut logged: mpsc::UnboundedReceiver<Line>, reply: &Reply) {
    while let Some(line) = logged.recv().await {
        let (response, waiting) = match line {
            Line::Log(line) => (JobResponse::Log(line), None),
            Line::Rows(rows, waiting) => (JobResponse::Rows(rows.0, rows.1), Some(waiting)),
        };
        if let (Ok(()), Some(waiting)) = (reply.send(response).await, waiting) {
            waiting.send(()).ok();
        }
    }
}

fn info(export: &Export) -> JobInfo {
    let Export { ref name, writes, reduces, ref emits, may_emit, .. } = *export;
    JobInfo { name: name.clone(), writes, reduces, emits: emits.clone(), may_emit }
}

/// A failure to hand on the rows or to merge the results of a job that has ended, and may have `changed` rows.
fn after_commit(error: Error, changed: bool) -> Error {
    if !changed {
        return error;
    }
    Error::new(ErrorKind::Partial, format!("the job's writes were all applied, but it has no result: {error}"))
}
