//! Giving modules names.

use std::collections::BTreeSet;
use std::sync::Arc;

use futures::future::try_join_all;
use wasmgrid_model::{Definition, Deployment, Error, JobInfo, NodeId, Result};
use wasmgrid_net::message::{ModuleHash, unexpected};
use wasmgrid_routing::{fetch_module, keep_module};

use super::Module;
use crate::Grid;

/// Nodes that come up during a deployment are given the module too, this many times over. Later ones fetch it.
const ROUNDS_MAX: usize = 3;

impl Grid {
    /// Points `name` to a module, in place of any that had the name. It needs an admin's credentials.
    ///
    /// Every node that is up compiles and stores the module first, so no call waits for that. Calls of
    /// [`Job::named`](super::Job::named) that begin after this returns run the new version.
    pub async fn deploy(&self, name: &str, module: &Module) -> Result<()> {
        Deployment::check_name(name)?;
        let (mut asked, mut jobs) = (BTreeSet::new(), None);
        for _ in 0..ROUNDS_MAX {
            let (map, mut asking) = (self.refresh().await?, Vec::new());
            for member in map.members.values() {
                if member.up && asked.insert((member.id, member.incarnation)) {
                    asking.push(self.have_kept(member.id, module));
                }
            }
            if asking.is_empty() {
                break;
            }
            jobs = try_join_all(asking).await?.into_iter().flatten().next().or(jobs);
        }
        let jobs = jobs.ok_or_else(|| Error::unavailable("no node is up to take the module; see `wasmgrid status`"))?;
        let (name, bytes) = (name.to_owned(), module.bytes().len() as u64);
        self.define(vec![Definition::Deploy(Deployment { id: 0, name, module: module.hash().0, bytes, jobs })]).await
    }

    /// The deployed jobs, by name.
    pub async fn deployments(&self) -> Result<Vec<Arc<Deployment>>> {
        let mut all: Vec<_> = self.refresh().await?.deployments.values().cloned().collect();
        all.sort_by_key(|deployment| deployment.name.to_ascii_lowercase());
        Ok(all)
    }

    /// Frees the name of a deployed job. Calls that are under way go on. It is refused while a trigger runs the job.
    pub async fn drop_deployment(&self, name: &str) -> Result<()> {
        self.define(vec![Definition::DropDeployment(name.to_owned())]).await
    }

    /// Downloads the module of a deployment.
    pub async fn deployed_module(&self, deployment: &Deployment) -> Result<Module> {
        let module = Module::from_bytes(fetch_module(&self.router, ModuleHash(deployment.module)).await?)?;
        if module.hash().0 == deployment.module { Ok(module) } else { Err(unexpected()) }
    }

    /// The module's jobs, or none if the node has gone down.
    async fn have_kept(&self, node: NodeId, module: &Module) -> Result<Option<Vec<JobInfo>>> {
        match keep_module(&self.router, node, module.hash(), module.bytes()).await {
            Err(_) if !self.map().is_up(node) => Ok(None),
            outcome => outcome.map(Some),
        }
    }
}
