//! One call of a job, and its results.

use std::future::ready;
use std::sync::{Arc, OnceLock};

use futures::stream::{self, BoxStream};
use futures::{StreamExt, TryStreamExt};
use ring::digest::{SHA256, digest};
use serde::Serialize;
use serde::de::DeserializeOwned;
use wasmgrid_model::limits::{JOB_KEYS_MAX, REQUEST_ID_BYTES_MAX};
use wasmgrid_model::{ClusterMap, Error, ErrorKind, Group, PartitionId, Result, WriteId};
use wasmgrid_net::message::{AsOf, CallId, JobCall, JobInfo, JobPart, JobRequest, Origin, RowsTo};
use wasmgrid_record::{Column, Value};
use wasmgrid_routing::{Dispatch, Route, Yield};

use super::module::{Deployed, Version};
use super::rows::outputs;
use super::{Compute, Job, Output, Scope};

/// A call that has not started. Ask for its one result with [`Call::reduce`], for each with [`Call::parts`], or for the
/// rows that it emits with [`Call::rows`].
#[derive(Debug)]
#[must_use = "a call runs only when its result is asked for"]
pub struct Call {
    compute: Compute,
    scope: Scope,
    job: Job,
    args: Result<Vec<u8>>,
    described: OnceLock<JobInfo>,
    pub(super) rows: RowsTo,
}

/// A job's result, with where it came from.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Part<T> {
    /// What the job returned.
    pub result: T,
    /// The names of the nodes that it ran on.
    pub nodes: Vec<String>,
    /// The partitions that the result covers.
    pub partitions: Vec<u32>,
    /// The rows that the job read.
    pub rows_read: u64,
    /// The size of the columns that it read of them.
    pub bytes_read: u64,
    /// The rows that it emitted.
    pub rows_emitted: u64,
}

/// What the map says of a call: where in its group it goes, and what a name stands for.
struct Place {
    group: Arc<Group>,
    /// The partition, unless the call covers them all.
    partition: Option<u32>,
    key: Option<Column>,
    deployed: Option<Deployed>,
}

impl Call {
    pub(super) fn new(compute: Compute, scope: Scope, job: Job, args: &(impl Serialize + ?Sized)) -> Self {
        let args = serde_json::to_vec(args)
            .map_err(|error| Error::refused(format!("the arguments cannot be written as JSON: {error}")));
        Self { compute, scope, job, args, described: OnceLock::new(), rows: RowsTo::Nobody }
    }

    /// Whether the job writes, and whether it has a `reduce`. This does not run it.
    pub async fn describe(&self) -> Result<&JobInfo> {
        let place = self.compute.grid.router.resolve(|map| self.place(map)).await?;
        let version = self.job.version(place.deployed.as_ref(), &self.compute.grid, place.route()).await?;
        Ok(self.described.get_or_init(|| version.info.clone()))
    }

    /// Runs the job, and returns one value: its results, merged in the cluster by its `reduce` and `finish`.
    ///
    /// A job with no `reduce` is refused unless it runs for one key or partition.
    pub async fn reduce<T: DeserializeOwned>(self) -> Result<T> {
        let (part, ..) = self.run_to_one(false).await?;
        parse(&part.result, part.changed)
    }

    /// As [`Call::reduce`], with the nodes and partitions that the value covers and how much the job read.
    pub async fn reduce_in_detail<T: DeserializeOwned>(self) -> Result<Part<T>> {
        let (mut part, dispatch, place) = self.run_to_one(true).await?;
        if place.partition.is_none() {
            part.partitions = (0..place.group.partition_count()).collect();
        }
        Part::new(part, &dispatch)
    }

    /// Runs the job without its `reduce`, and yields a result for each node, partition or key as it finishes.
    ///
    /// The results cover each partition once, so after a failure one node may give two. An error is the last item.
    pub fn parts<T: DeserializeOwned + Send + 'static>(self) -> BoxStream<'static, Result<Part<T>>> {
        let result = |output: Output<T>| ready(Ok(if let Output::Result(part) = output { Some(part) } else { None }));
        self.stream(false).try_filter_map(result).boxed()
    }

    /// All that the call gives, as it comes.
    pub(super) fn stream<T: DeserializeOwned + Send + 'static>(
        self,
        reduce: bool,
    ) -> BoxStream<'static, Result<Output<T>>> {
        let start = async move {
            loop {
                let (dispatch, place) = self.prepare(reduce).await?;
                let mut yields = self.start(dispatch.clone(), &place, reduce);
                match yields.try_next().await {
                    Err(error) if self.was_remade(&error, &place).await => {}
                    first => {
                        let yields = stream::iter(first.transpose()).chain(yields).boxed();
                        return Ok::<_, Error>(outputs(yields, dispatch));
                    }
                }
            }
        };
        stream::once(start).try_flatten().boxed()
    }

    fn start(&self, dispatch: Dispatch, place: &Place, reduce: bool) -> BoxStream<'static, Result<Yield>> {
        let (each, count, key) = (self.each(), place.group.partition_count(), place.key.clone());
        match place.partition {
            Some(at) => dispatch.send_for_rows(place.route(), move |call, write| run(call, write, at, &key, reduce)),
            None if !reduce => dispatch.cover((0..count).collect(), each, false),
            None => {
                let coordinate = move |call, write| JobRequest::Coordinate { call, each, write, list_nodes: true };
                let cover_all = move |yielded| match yielded {
                    Yield::Part(part) => Yield::Part(JobPart { partitions: (0..count).collect(), ..part }),
                    rows => rows,
                };
                dispatch.send_for_rows(Route::Any, coordinate).map_ok(cover_all).boxed()
            }
        }
    }

    async fn run_to_one(&self, list_nodes: bool) -> Result<(JobPart, Dispatch, Place)> {
        loop {
            let (dispatch, place) = self.prepare(true).await?;
            let coordinate = |call, write| JobRequest::Coordinate { call, each: self.each(), write, list_nodes };
            let outcome = match place.partition {
                Some(at) => dispatch.send(place.route(), |call, write| run(call, write, at, &place.key, true)).await,
                None => dispatch.send(Route::Any, coordinate).await,
            };
            match outcome {
                Err(error) if Box::pin(self.was_remade(&error, &place)).await => {}
                outcome => return Ok((outcome?, dispatch, place)),
            }
        }
    }

    /// Whether the call failed because its caches' names now belong to another group, or its job's to another module.
    async fn was_remade(&self, error: &Error, place: &Place) -> bool {
        let differs = |now: Place| now.group.id != place.group.id || now.deployed != place.deployed;
        let moved = |map: Arc<ClusterMap>| self.place(&map).is_ok_and(differs);
        // In another version, a job may have begun or ceased to write.
        let is_misfit = error.kind() == ErrorKind::Refused && place.deployed.is_some();
        (error.kind() == ErrorKind::NotFound || is_misfit) && self.compute.grid.refresh().await.is_ok_and(moved)
    }

    fn each(&self) -> bool {
        self.scope == Scope::EachPartition
    }

    async fn prepare(&self, reduce: bool) -> Result<(Dispatch, Place)> {
        let Compute { grid, timeout, memory_bytes, request_id, on_log, .. } = &self.compute;
        let mut place = grid.router.resolve(|map| self.place(map)).await?;
        // A node looks a name up for a call that it does whole. For any other, all its parts must get one answer.
        let is_in_parts = |it: &Deployed| place.partition.is_none() && (!reduce || it.deployment.jobs[it.at].writes);
        let is_fixed = place.deployed.as_ref().is_some_and(is_in_parts);
        if is_fixed {
            place = self.place(&*Box::pin(grid.refresh()).await?)?;
        }
        let Version { info, hash, origin, source } =
            self.job.version(place.deployed.as_ref(), grid, place.route()).await?;
        let call = JobCall {
            id: CallId::random(),
            module: hash,
            origin: if is_fixed { Origin::Kept } else { origin },
            job: info.name.clone(),
            group: place.group.id,
            args: self.args.clone()?,
            timeout_micros: timeout.as_micros().try_into().unwrap_or(u64::MAX),
            memory_bytes: *memory_bytes,
            as_of: grid.router.as_of(),
            rows: self.rows.clone(),
        };
        call.check()?;
        if let Some(refusal) = self.compute.write_refusal.as_ref().filter(|_| info.writes) {
            return Err(refusal.clone());
        }
        if info.writes && call.as_of != AsOf::Now {
            return Err(Error::refused(format!("job `{}` writes, and a snapshot is only for reading", info.name)));
        }
        if !info.writes && place.key.as_ref().is_some_and(|keys| keys.len() > 1) {
            return Err(Error::refused(format!(
                "job `{}` only reads, and several affinity keys are for a job that writes; call it once for each key",
                info.name
            )));
        }
        let chosen_id = match request_id {
            _ if !info.writes => None,
            Some(id) => Some(chosen_id(id, &call, place.key.as_ref())?),
            // Another coordinator may have to repeat the call later than an automatic id is remembered.
            None if reduce && place.partition.is_none() => Some(chosen_id(&random_id(), &call, None)?),
            None => None,
        };
        let (router, writes, on_log) = (grid.router.clone(), info.writes, on_log.clone());
        Ok((Dispatch { router, call, source, writes, chosen_id, on_log }, place))
    }

    fn place(&self, map: &ClusterMap) -> Result<Place> {
        let group = map.common_group(&self.compute.caches)?.clone();
        let (partition, key) = match &self.scope {
            Scope::Broadcast | Scope::EachPartition => (None, None),
            Scope::Partition(number) => (Some(group.assignment(*number).map(|_| *number)?), None),
            Scope::AffinityKey(key) => self.place_keys(map, &group, std::slice::from_ref(key))?,
            Scope::AffinityKeys(keys) => self.place_keys(map, &group, keys)?,
        };
        Ok(Place { group, partition, key, deployed: self.job.find(map)? })
    }

    /// The keys, each once, and the partition that gets the call.
    fn place_keys(&self, map: &ClusterMap, group: &Group, values: &[Value]) -> Result<(Option<u32>, Option<Column>)> {
        if !(1..=JOB_KEYS_MAX).contains(&values.len()) {
            return Err(Error::refused(format!(
                "a call takes 1 to {JOB_KEYS_MAX} affinity keys, not {}",
                values.len()
            )));
        }
        let column = map.cache_named(&self.compute.caches[0])?.schema.affinity_column();
        let mut keys = Column::with_capacity(column.ty, values.len());
        for value in values {
            if *value == Value::Null {
                return Err(Error::refused("an affinity key cannot be null"));
            }
            let row = keys.len();
            keys.push(value.as_ref())
                .map_err(|error| Error::from(error).context(format_args!("the affinity key `{}`", column.name)))?;
            if (0..row).any(|earlier| keys.get(earlier) == keys.get(row)) {
                keys.truncate(row);
            }
        }
        Ok((group.locate_home(&keys).map(|home| home.number), Some(keys)))
    }
}

impl Place {
    fn route(&self) -> Route {
        self.partition.map_or(Route::Any, |number| Route::Primary(PartitionId::new(self.group.id, number)))
    }
}

impl<T: DeserializeOwned> Part<T> {
    pub(super) fn new(part: JobPart, dispatch: &Dispatch) -> Result<Self> {
        let JobPart { result, partitions, nodes, rows_read, bytes_read, rows_emitted, changed } = part;
        let map = dispatch.router.map();
        let mut nodes: Vec<String> = nodes.into_iter().map(|node| map.name_of(node).to_owned()).collect();
        nodes.sort_unstable();
        Ok(Self { result: parse(&result, changed)?, nodes, partitions, rows_read, bytes_read, rows_emitted })
    }
}

/// The request for one run, over a partition or some affinity keys.
fn run(call: JobCall, write: Option<WriteId>, partition: u32, keys: &Option<Column>, finish: bool) -> JobRequest {
    match (keys.clone(), write) {
        (Some(keys), Some(write)) if keys.len() > 1 => JobRequest::RunOver { call, keys, write, finish },
        (key, write) => JobRequest::Run { call, partition, key, write, finish },
    }
}

fn parse<T: DeserializeOwned>(result: &str, written: bool) -> Result<T> {
    serde_json::from_str(result).map_err(|error| {
        let cause = format!("its result is not a {}: {error}", std::any::type_name::<T>());
        if written {
            return Error::new(ErrorKind::Partial, format!("the job's writes were applied, but {cause}"));
        }
        Error::refused(format!("the job ran, but {cause}"))
    })
}

/// The id under which a partition remembers this call.
fn chosen_id(id: &str, call: &JobCall, key: Option<&Column>) -> Result<WriteId> {
    if !(1..=REQUEST_ID_BYTES_MAX).contains(&id.len()) {
        return Err(Error::refused(format!("a request id has 1 to {REQUEST_ID_BYTES_MAX} bytes, not {}", id.len())));
    }
    // One id may serve many keys, whether or not they share a partition.
    let sum = |keys: &Column| (0..keys.len()).map(|row| hash(&keys.get(row).to_string())).fold(0, u64::wrapping_add);
    let id = key.map_or_else(|| id.to_owned(), |keys| format!("{id} {:016x}", sum(keys)));
    // The module is left out, so that a call which a bug stopped half way can be finished by the corrected code.
    Ok(WriteId::Chosen { id, fingerprint: hash(&format!("{} {}", call.job, String::from_utf8_lossy(&call.args))) })
}

fn hash(text: &str) -> u64 {
    u64::from_le_bytes(*digest(&SHA256, text.as_bytes()).as_ref().first_chunk().expect("SHA-256 has 32 bytes"))
}

fn random_id() -> String {
    format!("{:032x}", u128::from_le_bytes(crate::random_bytes()))
}
