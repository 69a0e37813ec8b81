//! A map of the cluster, and the connections to its nodes.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::watch;
use tokio::time::Instant;
use wasmgrid_model::{ClusterMap, ErrorKind, Identities, Result};
use wasmgrid_net::Pool;

use crate::follower::Follower;
use crate::moment::Moment;
use crate::subscription::Subscriptions;
use crate::write_ids::WriteIds;

/// Sends requests by its copy of the map. Clones are cheap, and share the map and the connections.
#[derive(Clone)]
pub struct Router {
    pub(crate) shared: Arc<Shared>,
    timeout: Duration,
    /// When a request last succeeded, of those that share their progress.
    progress: Option<Arc<Mutex<Instant>>>,
    /// None for one whose reads each see the latest rows.
    pub(crate) moment: Option<Arc<Moment>>,
    /// Whether a write that went unanswered may be sent again.
    pub(crate) repeats_writes: bool,
    /// Whether a fan-out over many nodes gives a few of them the others' partitions too.
    pub(crate) relays: bool,
}

pub(crate) struct Shared {
    pub(crate) pool: Pool,
    pub(crate) maps: watch::Receiver<Arc<ClusterMap>>,
    /// A node has none: Raft brings it its maps.
    pub(crate) follower: Option<Arc<Follower>>,
    pub(crate) ids: Arc<WriteIds>,
    /// When readers may guess their stamps again.
    pub(crate) guess_from: Mutex<Option<Instant>>,
    pub(crate) subscriptions: Subscriptions,
    /// A node knows the cluster's time, which such a guess needs.
    pub(crate) time: Option<Box<dyn Fn() -> Option<i64> + Send + Sync>>,
    pub(crate) identities: tokio::sync::Mutex<Identities>,
}

impl Router {
    /// How long a request is tried, unless [`Router::with_timeout`] says otherwise. It outlasts a failover.
    pub const TIMEOUT_DEFAULT: Duration = Duration::from_secs(10);
    /// The longest time-out, which keeps deadlines within the clock's range.
    pub const TIMEOUT_MAX: Duration = Duration::from_secs(365 * 24 * 3600);

    /// A client's router. It gets its first map from one of `seeds`, and asks for a newer one when it has a reason to.
    pub async fn connect(pool: Pool, seeds: Vec<String>) -> Result<Self> {
        let ids = Arc::<WriteIds>::default();
        let (follower, maps) = Follower::new(pool.clone(), seeds, ids.clone());
        follower.refresh().await?;
        Ok(Self::new(Shared {
            pool,
            maps,
            follower: Some(follower),
            time: None,
            ids,
            guess_from: Mutex::default(),
            subscriptions: Subscriptions::default(),
            identities: Default::default(),
        }))
    }

    /// A node's router, which is given every new map, and can ask for the cluster's time.
    pub fn for_node(
        pool: Pool,
        maps: watch::Receiver<Arc<ClusterMap>>,
        time: impl Fn() -> Option<i64> + Send + Sync + 'static,
    ) -> Self {
        Self::new(Shared {
            pool,
            maps,
            follower: None,
            time: Some(Box::new(time)),
            ids: Arc::default(),
            guess_from: Mutex::default(),
            subscriptions: Subscriptions::default(),
            identities: Default::default(),
        })
    }

    /// The same router, with another limit on how long each request is tried.
    pub fn with_timeout(&self, timeout: Duration) -> Self {
        Self { timeout: timeout.min(Self::TIMEOUT_MAX), ..self.clone() }
    }

    /// The same router, for requests that may queue behind each other. Whenever one [`retry`](Self::retry) through it
    /// or its clones succeeds, the time-outs of the others start again.
    pub fn sharing_progress(&self) -> Self {
        Self { progress: Some(Arc::new(Mutex::new(Instant::now()))), ..self.clone() }
    }

    /// The same router, for a write that has no id by which a repeat could be known.
    pub(crate) fn at_most_once(&self) -> Self {
        Self { repeats_writes: false, ..self.clone() }
    }

    /// The same router, for a read whose results any node can merge.
    pub(crate) fn relaying(&self) -> Self {
        Self { relays: true, ..self.clone() }
    }

    /// How long each request is tried.
    pub fn timeout(&self) -> Duration {
        self.timeout
    }

    /// The map as last heard. It makes no round trip.
    pub fn map(&self) -> Arc<ClusterMap> {
        self.shared.maps.borrow().clone()
    }

    /// Asks the cluster for its newest map, unless this is a node.
    pub async fn refresh(&self) -> Result<Arc<ClusterMap>> {
        if let Some(follower) = &self.shared.follower {
            follower.refresh().await?;
        }
        Ok(self.map())
    }

    /// Looks something up in the map. What is not there, or not ready, may be so by now, so the newest gets a look too.
    pub async fn resolve<T>(&self, find: impl Fn(&ClusterMap) -> Result<T>) -> Result<T> {
        match find(&self.map()) {
            Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::Unavailable) => {}
            found => return found,
        }
        // Boxed, to keep the future of every call small.
        find(&*Box::pin(self.refresh()).await?)
    }

    /// Whether another router shares this one's map and connections.
    pub fn is_same_connection(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.shared, &other.shared)
    }

    /// The connections, for requests that need no routing.
    pub fn pool(&self) -> &Pool {
        &self.shared.pool
    }

    pub(crate) fn note_progress(&self) {
        if let Some(progress) = &self.progress {
            *progress.lock() = Instant::now();
        }
    }

    pub(crate) fn last_progress(&self) -> Option<Instant> {
        self.progress.as_ref().map(|progress| *progress.lock())
    }

    fn new(shared: Shared) -> Self {
        Self {
            shared: Arc::new(shared),
            timeout: Self::TIMEOUT_DEFAULT,
            progress: None,
            moment: None,
            repeats_writes: true,
            relays: false,
        }
    }
}
