//! The handle to a cluster.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use wasmgrid_model::{ClusterMap, Error, Result, Retry};
use wasmgrid_net::message::AdminRequest;
use wasmgrid_net::{Credentials, Endpoint, Pool, Target};
use wasmgrid_routing::Router;

use crate::homes::Homes;

/// A connection to a cluster. Clones are cheap and share it, so make one for the whole process.
///
/// It keeps a copy of the cluster's map and sends each request straight to the node that owns the rows. When that
/// node fails, it finds the new owner and repeats the request; a repeated write applies once. It sends no request
/// while idle. Dropping a future or stream cancels its request, though a write may already have been applied.
#[derive(Clone)]
pub struct Grid {
    pub(crate) router: Router,
    pub(crate) homes: Arc<Homes>,
    /// Only an endpoint that this client made is its to close.
    endpoint: Option<Arc<Endpoint>>,
}

impl Grid {
    /// How long a request is tried, unless [`Grid::with_timeout`] says otherwise. It outlasts a failover.
    pub const TIMEOUT_DEFAULT: Duration = Router::TIMEOUT_DEFAULT;
    /// The longest time-out, which keeps deadlines within the clock's range.
    pub const TIMEOUT_MAX: Duration = Router::TIMEOUT_MAX;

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
    pub async fn over(endpoint: &Endpoint, addresses: impl IntoIterator<Item = impl AsRef<str>>) -> Result<Self> {
        Self::open(Pool::new(endpoint), seeds(addresses)?, None).await
    }

    /// As [`Grid::init`], from the caller's own endpoint.
    pub async fn init_over(endpoint: &Endpoint, addresses: impl IntoIterator<Item = impl AsRef<str>>) -> Result<Self> {
        Self::form(Pool::new(endpoint), seeds(addresses)?, None).await
    }

    /// A client that sends its requests through `router`, as a node does for the calls that it coordinates.
    pub fn from_router(router: Router) -> Self {
        Self { router, homes: Arc::default(), endpoint: None }
    }

    /// The same connection, with another limit on how long each request is tried. Caches opened from it inherit that.
    ///
    /// The time that a job or query may run comes on top. A stream's limit is on each silence, not on the whole.
    pub fn with_timeout(&self, timeout: Duration) -> Self {
        self.through(self.router.with_timeout(timeout))
    }

    /// How long each request is tried.
    pub fn timeout(&self) -> Duration {
        self.router.timeout()
    }

    /// The cluster's nodes, caches and owners as last heard. It makes no round trip.
    pub fn map(&self) -> Arc<ClusterMap> {
        self.router.map()
    }

    /// Asks the cluster for its newest map. Requests do so by themselves when they need to.
    pub async fn refresh(&self) -> Result<Arc<ClusterMap>> {
        self.router.refresh().await
    }

    /// The bytes received from all nodes so far, as QUIC counted them.
    pub fn bytes_received(&self) -> u64 {
        self.router.pool().bytes_received()
    }

    /// What routes its requests, for sending others than this crate has.
    pub fn router(&self) -> &Router {
        &self.router
    }

    /// Closes the connection, for all clones. Nodes then stop its jobs at once, rather than when they miss it.
    pub async fn close(&self) {
        if let Some(endpoint) = &self.endpoint {
            endpoint.close().await;
        }
    }

    pub(crate) fn through(&self, router: Router) -> Self {
        Self { router, homes: self.homes.clone(), endpoint: self.endpoint.clone() }
    }

    async fn open(pool: Pool, seeds: Vec<String>, endpoint: Option<Endpoint>) -> Result<Self> {
        Ok(Self { endpoint: endpoint.map(Arc::new), ..Self::from_router(Router::connect(pool, seeds).await?) })
    }

    async fn form(pool: Pool, seeds: Vec<String>, endpoint: Option<Endpoint>) -> Result<Self> {
        send_init(&pool, &seeds).await?;
        Self::open(pool, seeds, endpoint).await
    }
}

impl fmt::Debug for Grid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Grid").field("cluster", &self.map().cluster).field("timeout", &self.timeout()).finish()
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
