//! Keeps a client's copy of the map new, by asking for it only when there is a reason to.

use std::sync::Arc;
use std::time::Duration;

use futures::StreamExt;
use futures::stream::FuturesUnordered;
use parking_lot::Mutex;
use tokio::sync::watch;
use tokio::time::{Instant, timeout, timeout_at};
use wasmgrid_model::{ClusterMap, Error, ErrorKind, MapUpdate, NodeId, Result};
use wasmgrid_net::message::{AdminRequest, AdminResponse, Response, unexpected};
use wasmgrid_net::{Pool, Target};

use crate::list_causes;
use crate::write_ids::WriteIds;

/// How long a node may take to send its map, once it is connected.
const ANSWER_WAIT: Duration = Duration::from_secs(3);
/// Above the limits on a name lookup, connecting and an answer together, whose errors say more.
const ASKING_TIME_MAX: Duration = Duration::from_secs(20);
/// How long a node's map that may be old is held back, in the hope of one from a node with a lease.
const LEASED_WAIT: Duration = Duration::from_millis(300);
/// Members asked by a poll. One of two may be dead.
const POLLED_MAX: usize = 2;
/// Members asked by a refresh, beside the seeds.
const REFRESHED_MAX: usize = 3;
/// After so long without an answer to a poll, the seeds are polled too: the members may have moved.
const SEEDS_AFTER: Duration = Duration::from_secs(1);

pub(crate) struct Follower {
    pool: Pool,
    seeds: Vec<String>,
    maps: watch::Sender<Arc<ClusterMap>>,
    ids: Arc<WriteIds>,
    polls: Mutex<Polls>,
}

#[derive(Default)]
struct Polls {
    last: Option<Instant>,
    unanswered_since: Option<Instant>,
    /// Set while only nodes of another cluster answer.
    foreign: Option<Error>,
}

/// One node's answer.
struct MapAnswer {
    cluster: u64,
    map: Option<MapUpdate>,
    leased: bool,
    time: u64,
}

impl MapAnswer {
    fn of(response: Response) -> Result<Self> {
        let Response::Admin(response) = response else { return Err(unexpected()) };
        let AdminResponse::Map { cluster, map, leased, time } = *response else { return Err(unexpected()) };
        Ok(Self { cluster, map, leased, time })
    }
}

impl Follower {
    pub(crate) fn new(
        pool: Pool,
        seeds: Vec<String>,
        ids: Arc<WriteIds>,
    ) -> (Arc<Self>, watch::Receiver<Arc<ClusterMap>>) {
        let (maps, receiver) = watch::channel(Arc::default());
        (Arc::new(Self { pool, seeds, maps, ids, polls: Mutex::default() }), receiver)
    }

    /// Asks several nodes at once, and returns when one with a lease has answered, or none will.
    pub(crate) async fn refresh(&self) -> Result<()> {
        let mut addresses = self.members(REFRESHED_MAX, NodeId::ANY);
        addresses.extend_from_slice(&self.seeds);
        addresses.sort_unstable();
        addresses.dedup();
        self.ask_all(&addresses).await
    }

    /// Asks for a newer map in the background, unless some caller did within `gap`. `suspect` is not asked.
    pub(crate) fn poll(self: &Arc<Self>, gap: Duration, suspect: NodeId) {
        let now = Instant::now();
        let mut polls = self.polls.lock();
        if polls.last.is_some_and(|last| now < last + gap) {
            return;
        }
        polls.last = Some(now);
        let unanswered = now - *polls.unanswered_since.get_or_insert(now);
        drop(polls);

        let mut addresses = self.members(POLLED_MAX, suspect);
        if addresses.is_empty() || unanswered >= SEEDS_AFTER {
            addresses.extend(fastrand::choice(&self.seeds).cloned());
        }
        let this = self.clone();
        // A failed poll needs no report: the requests that wait for it have errors of their own.
        tokio::spawn(async move { this.ask_all(&addresses).await.ok() });
    }

    /// The error to give up with, if the nodes that answer belong to another cluster.
    pub(crate) fn foreign(&self) -> Option<Error> {
        self.polls.lock().foreign.clone()
    }

    /// The addresses of some members, by lot, those that are up first.
    fn members(&self, count: usize, except: NodeId) -> Vec<String> {
        let map = self.maps.borrow();
        let mut members: Vec<_> = map.members.values().filter(|member| member.id != except).collect();
        fastrand::shuffle(&mut members);
        members.sort_by_key(|member| !member.up);
        members.iter().take(count).map(|member| member.address.clone()).collect()
    }

    async fn ask_all(&self, addresses: &[String]) -> Result<()> {
        let mut answers: FuturesUnordered<_> = addresses.iter().map(|address| self.ask(address)).collect();
        let mut deadline = Instant::now() + ASKING_TIME_MAX;
        let (mut answered, mut foreign, mut errors) = (false, None, Vec::new());
        while let Ok(Some((address, answer))) = timeout_at(deadline, answers.next()).await {
            match answer.map(|view| self.accept(address, view)) {
                Ok(Ok(true)) => return Ok(()),
                Ok(Ok(false)) => (answered, deadline) = (true, deadline.min(Instant::now() + LEASED_WAIT)),
                Ok(Err(error)) => foreign = Some(error),
                Err(error) => errors.push(error),
            }
        }
        match foreign {
            _ if answered => Ok(()),
            Some(error) => Err(self.polls.lock().foreign.insert(error).clone()),
            None => Err(no_answer(errors)),
        }
    }

    async fn ask<'a>(&self, address: &'a str) -> (&'a str, Result<MapAnswer>) {
        if let Err(error) = self.pool.connect(Target::seed(address)).await {
            return (address, Err(error));
        }
        let known = self.maps.borrow().index;
        let view = match timeout(ANSWER_WAIT, self.pool.call(Target::seed(address), AdminRequest::Map { known })).await
        {
            Ok(answer) => answer.and_then(MapAnswer::of),
            Err(_) => {
                self.pool.reset(address);
                Err(Error::transient(format!("the node at {address} did not answer; check that it is running")))
            }
        };
        (address, view)
    }

    /// Takes in a node's answer, unless it is of another cluster. Returns whether the node has a lease.
    fn accept(&self, address: &str, view: MapAnswer) -> Result<bool> {
        let mut polls = self.polls.lock();
        let old = self.maps.borrow().clone();
        if old.cluster != 0 && old.cluster != view.cluster {
            return Err(Error::refused(format!(
                "the node at {address} belongs to another cluster than the one this client connected to; check the \
                 addresses, and connect again"
            )));
        }
        (polls.unanswered_since, polls.foreign) = (None, None);
        self.ids.set_time(view.time);
        if let Some(new) = view.map.and_then(|update| update.apply(&old)) {
            // Nothing else tells a connection that its other end has died.
            for was in old.members.values().filter(|was| was.up) {
                if new.members.get(&was.id).is_none_or(|now| !now.up || now.incarnation != was.incarnation) {
                    self.pool.reset(&was.address);
                }
            }
            self.maps.send_replace(Arc::new(new));
        }
        Ok(view.leased)
    }
}

/// Why no node gave its map. A refusal says more than any number of silences.
fn no_answer(errors: Vec<Error>) -> Error {
    if let Some(refusal) = errors.iter().find(|error| error.kind() == ErrorKind::Refused) {
        return refusal.clone();
    }
    Error::unavailable(list_causes(errors.iter()))
}
