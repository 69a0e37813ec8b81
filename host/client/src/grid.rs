//! The handle to a cluster.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::watch;
use wasmgrid_model::{ClusterMap, Error, ErrorKind, Result, Retry};
use wasmgrid_net::message::AdminRequest;
use wasmgrid_net::{Credentials, Endpoint, Pool, Target};

use crate::follower::Follower;
use crate::routing::WriteIds;

/// A connection to a cluster. Clones are cheap and share it, so make one for the whole process.
///
/// It keeps a copy of the cluster's map and sends each request straight to the node that owns the rows. When that
/// node fails, it finds the new owner and repeats the request; a repeated write applies once. It sends no request
/// while idle. Dropping a future or stream cancels its request, though a write may already have been applied.
#[derive(Clone)]
pub struct Grid {
    pub(crate) shared: Arc<Shared>,
    timeout: Duration,
}

pub(crate) struct Shared {
    pub(crate) pool: Pool,
    pub(crate) maps: watch::Receiver<Arc<ClusterMap>>,
    /// A node has none: Raft brings it its maps.
    pub(crate) follower: Option<Arc<Follower>>,
    pub(crate) ids: Arc<WriteIds>,
    /// Only an endpoint that this client made is its to close.
    endpoint: Option<Endpoint>,
}

impl Grid {
    /// How long a request is tried, unless [`Grid::with_timeout`] says otherwise. It outlasts a failover.
    pub const TIMEOUT_DEFAULT: Duration = Duration::from_secs(10);
    /// The longest time-out, which keeps deadlines within the clock's range.
    pub const TIMEOUT_MAX: Duration = Duration::from_secs(365 * 24 * 3600);

    /// Connects to the cluster through any of `addresses`, each a `host:port`. One that answers is enough.
    pub async fn connect(
        addresses: impl IntoIterator<Item = impl AsRef<str>>,
        credentials: Credentials,
    ) -> Result<Self> {
        let endpoint = Endpoint::client(&credentials)?;
        Self::open(Pool::new(&endpoint), seeds(addresses)?, Some(endpoint)).await
    }

    /// Forms a cluster of the node at one of `addresses` and those that it was told to join, then connects to it.
    ///
    /// It needs an admin's credentials, and does no harm to a cluster that is formed already.
    pub async fn init(addresses: impl IntoIterator<Item = impl AsRef<str>>, credentials: Credentials) -> Result<Self> {
        let endpoint = Endpoint::client(&credentials)?;
        Self::form(Pool::new(&endpoint), seeds(addresses)?, Some(endpoint)).await
    }

    /// As [`Grid::connect`], from the caller's own endpoint.
    #[doc(hidden)]
    pub async fn over(endpoint: &Endpoint, addresses: impl IntoIterator<Item = impl AsRef<str>>) -> Result<Self> {
        Self::open(Pool::new(endpoint), seeds(addresses)?, None).await
    }

    /// As [`Grid::init`], from the caller's own endpoint.
    #[doc(hidden)]
    pub async fn init_over(endpoint: &Endpoint, addresses: impl IntoIterator<Item = impl AsRef<str>>) -> Result<Self> {
        Self::form(Pool::new(endpoint), seeds(addresses)?, None).await
    }

    /// The client inside a node, for the calls that the node coordinates.
    #[doc(hidden)]
    pub fn for_node(pool: Pool, maps: watch::Receiver<Arc<ClusterMap>>) -> Self {
        let shared = Shared { pool, maps, follower: None, ids: Arc::default(), endpoint: None };
        Self { shared: Arc::new(shared), timeout: Self::TIMEOUT_DEFAULT }
    }

    /// The same connection, with another limit on how long each request is tried. Caches opened from it inherit that.
    ///
    /// The time that a job or query may run comes on top. A stream's limit is on each silence, not on the whole.
    pub fn with_timeout(&self, timeout: Duration) -> Self {
        Self { shared: self.shared.clone(), timeout: timeout.min(Self::TIMEOUT_MAX) }
    }

    /// How long each request is tried.
    pub fn timeout(&self) -> Duration {
        self.timeout
    }

    /// The cluster's nodes, caches and owners as last heard. It makes no round trip.
    pub fn map(&self) -> Arc<ClusterMap> {
        self.shared.maps.borrow().clone()
    }

    /// Asks the cluster for its newest map. Requests do so by themselves when they need to.
    pub async fn refresh(&self) -> Result<Arc<ClusterMap>> {
        if let Some(follower) = &self.shared.follower {
            follower.refresh().await?;
        }
        Ok(self.map())
    }

    /// Looks something up in the map. A name that is not there may be new, so the newest map gets a look too.
    #[doc(hidden)]
    pub async fn resolve<T>(&self, find: impl Fn(&ClusterMap) -> Result<T>) -> Result<T> {
        match find(&self.map()) {
            Err(error) if error.kind() == ErrorKind::NotFound => {}
            found => return found,
        }
        find(&*self.refresh().await?)
    }

    /// The bytes received from all nodes so far, as QUIC counted them.
    pub fn bytes_received(&self) -> u64 {
        self.shared.pool.bytes_received()
    }

    /// The connections, for requests that need no routing.
    #[doc(hidden)]
    pub fn pool(&self) -> &Pool {
        &self.shared.pool
    }

    /// Closes the connection, for all clones. Nodes then stop its jobs at once, rather than when they miss it.
    pub async fn close(&self) {
        if let Some(endpoint) = &self.shared.endpoint {
            endpoint.close().await;
        }
    }

    async fn open(pool: Pool, seeds: Vec<String>, endpoint: Option<Endpoint>) -> Result<Self> {
        let ids = Arc::<WriteIds>::default();
        let (follower, maps) = Follower::new(pool.clone(), seeds, ids.clone());
        follower.refresh().await?;
        let shared = Shared { pool, maps, follower: Some(follower), ids, endpoint };
        Ok(Self { shared: Arc::new(shared), timeout: Self::TIMEOUT_DEFAULT })
    }

    async fn form(pool: Pool, seeds: Vec<String>, endpoint: Option<Endpoint>) -> Result<Self> {
        send_init(&pool, &seeds).await?;
        Self::open(pool, seeds, endpoint).await
    }
}

impl fmt::Debug for Grid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Grid").field("cluster", &self.map().cluster).field("timeout", &self.timeout).finish()
    }
}

fn seeds(addresses: impl IntoIterator<Item = impl AsRef<str>>) -> Result<Vec<String>> {
    let seeds: Vec<String> = addresses.into_iter().map(|address| address.as_ref().trim().to_owned()).collect();
    if seeds.is_empty() {
        return Err(Error::refused("give the address of at least one node, as host:port"));
    }
    Ok(seeds)
}

/// Asks one seed after another to form the cluster, until one does or refuses.
async fn send_init(pool: &Pool, seeds: &[String]) -> Result<()> {
    let mut first_error = None;
    for seed in seeds {
        let call = tokio::time::timeout(Grid::TIMEOUT_DEFAULT, pool.call(Target::seed(seed), AdminRequest::Init));
        let silent =
            || Error::unanswered(format!("{seed} did not form the cluster in time; run `wasmgrid init` again"));
        match call.await.unwrap_or_else(|_| Err(silent())) {
            Ok(_) => return Ok(()),
            Err(error) if error.retry() == Retry::No => return Err(error),
            Err(error) => first_error = first_error.or(Some(error)),
        }
    }
    first_error.map_or(Ok(()), Err)
}
