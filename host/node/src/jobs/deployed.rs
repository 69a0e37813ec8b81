//! The modules of deployed jobs. Every node keeps each of them on its disk and compiled in its memory, and gets one that
//! it lacks from the others.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::{Instant, timeout};
use wasmgrid_cluster::storage::ModuleFiles;
use wasmgrid_model::{ClusterMap, Error, Result};
use wasmgrid_net::message::{JobRequest, JobResponse, ModuleHash, Origin};
use wasmgrid_net::{Reply, Role};
use wasmgrid_routing::fetch_module;
use wasmgrid_sandbox::{Hash, Module};

use super::{Jobs, Shared};

/// How long a module stays on disk without a name: for the deployment that is about to give it one, for the calls that
/// began while it had one, and after a start for the map to catch up.
const GRACE: Duration = Duration::from_secs(600);
const LOOK_EVERY: Duration = Duration::from_secs(60);
const RETRY_DELAY_MIN: Duration = Duration::from_millis(250);

pub(super) struct Deployed {
    files: ModuleFiles,
    /// Held while the files are changed.
    changing: tokio::sync::Mutex<()>,
    /// Those that have been compiled and stored since the start, each with when it was last needed.
    stored: Mutex<BTreeMap<Hash, Instant>>,
    /// The one that is about to get a name.
    coming: Mutex<Option<Hash>>,
}

impl Deployed {
    pub fn new(files: ModuleFiles) -> Self {
        Self { files, changing: Default::default(), stored: Mutex::default(), coming: Mutex::default() }
    }
}

impl Jobs {
    /// Keeps the node's modules in step with the map.
    pub async fn keep_deployed(self) {
        let (shared, started, mut delay) = (&*self.0, Instant::now(), RETRY_DELAY_MIN);
        let mut maps = shared.services.cluster.watch_map();
        loop {
            let map = maps.borrow_and_update().clone();
            let is_whole = shared.hold_all(&map, delay > RETRY_DELAY_MIN).await;
            if is_whole && started.elapsed() > GRACE && shared.services.cluster.membership().is_leased() {
                shared.tidy().await;
            }
            let changed = async { maps.wait_for(|new| new.deployments != map.deployments).await.is_ok() };
            if timeout(if is_whole { LOOK_EVERY } else { delay }, changed).await == Ok(false) {
                return;
            }
            delay = if is_whole { RETRY_DELAY_MIN } else { LOOK_EVERY.min(2 * delay) };
        }
    }

    /// The ids of the deployments whose modules this node has yet to compile and store.
    pub fn deployments_lacking(&self) -> Vec<u32> {
        let (map, stored) = (self.0.services.cluster.map(), self.0.deployed.stored.lock());
        map.deployments.values().filter(|it| !stored.contains_key(&it.module)).map(|it| it.id).collect()
    }
}

impl Shared {
    /// Gives a call by name the module that has the name now.
    pub(super) fn look_up(&self, request: &mut JobRequest) -> Result<()> {
        let Some(call) = request.call_mut() else { return Ok(()) };
        let (Origin::Named(id), cluster) = (call.origin, &self.services.cluster) else { return Ok(()) };
        // Only with a lease is its map sure to have every deployment that has ended.
        if !cluster.membership().is_leased() {
            return Err(Error::transient(format!("node `{}` cannot reach a majority of the cluster", cluster.name())));
        }
        (call.module, call.origin) = (ModuleHash(cluster.map().deployment(id)?.module), Origin::Kept);
        Ok(())
    }

    /// A module that is deployed, or lately was.
    pub(super) async fn kept(&self, hash: Hash) -> Result<Arc<Module>> {
        // Boxed, to keep the task of every call small.
        self.sandbox.module(hash, async { Box::pin(self.fetch(hash)).await }).await
    }

    /// Compiles and stores a module that the caller is about to give a name.
    pub(super) async fn take_in(&self, hash: ModuleHash, reply: &Reply) -> Result<Arc<Module>> {
        *self.deployed.coming.lock() = Some(hash.0);
        self.pin(&self.services.cluster.map());
        let module = self.sandbox.module(hash.0, reply.send(JobResponse::SendModule)).await?;
        self.store(hash.0, &module).await.map(|()| module)
    }

    /// The bytes of a deployed module. Another node also gets those of one that a long call still uses.
    pub(super) async fn source(&self, hash: ModuleHash, role: Role) -> Result<Vec<u8>> {
        match self.sandbox.ready(&hash.0).filter(|_| role == Role::Node) {
            Some(module) => Ok(module.source().to_vec()),
            None => self.deployed.files.read(hash).await,
        }
    }

    async fn fetch(&self, hash: Hash) -> Result<()> {
        let source = match self.deployed.files.read(ModuleHash(hash)).await {
            Ok(source) => source,
            Err(_) => fetch_module(self.services.grid.router(), ModuleHash(hash)).await?,
        };
        self.sandbox.receive(hash, source);
        Ok(())
    }

    /// Says whether the node has all the modules of this map.
    async fn hold_all(&self, map: &ClusterMap, warns: bool) -> bool {
        self.pin(map);
        let mut is_whole = true;
        for deployment in map.deployments.values() {
            let held = async { self.store(deployment.module, &*self.kept(deployment.module).await?).await };
            if let Err(error) = held.await {
                is_whole = false;
                if warns {
                    tracing::warn!(job = deployment.name, %error, "cannot take in a deployed job, and will try again");
                }
            }
        }
        is_whole
    }

    fn pin(&self, map: &ClusterMap) {
        let mut hashes: Vec<Hash> = map.deployments.values().map(|deployment| deployment.module).collect();
        let mut coming = self.deployed.coming.lock();
        coming.take_if(|hash| hashes.contains(hash));
        hashes.extend(*coming);
        self.sandbox.keep(hashes);
    }

    async fn store(&self, hash: Hash, module: &Module) -> Result<()> {
        let Deployed { files, changing, stored, .. } = &self.deployed;
        let _changing = changing.lock().await;
        let is_new = !stored.lock().contains_key(&hash);
        if is_new {
            files.store(ModuleHash(hash), module.source().clone()).await?;
        }
        stored.lock().insert(hash, Instant::now());
        Ok(())
    }

    async fn tidy(&self) {
        let Deployed { files, changing, stored, .. } = &self.deployed;
        let (_changing, map) = (changing.lock().await, self.services.cluster.map());
        let mut needed: Vec<Hash> = map.deployments.values().map(|deployment| deployment.module).collect();
        stored.lock().retain(|hash, last| last.elapsed() < GRACE || needed.contains(hash));
        needed.extend(stored.lock().keys());
        if let Err(error) = files.retain(needed.into_iter().map(ModuleHash).collect()).await {
            tracing::warn!(%error, "cannot remove the modules that are no longer deployed");
        }
    }
}
