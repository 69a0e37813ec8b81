//! The deployed jobs and the triggers of a backup.

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};
use wasmgrid_client::{ClusterMap, Deployment, Grid, Module};

use super::folder::{Backup, NewBackup};

/// What a manifest says of jobs. Their modules are files beside it.
#[derive(Default, Serialize, Deserialize)]
pub struct Jobs {
    deployments: Vec<Deployment>,
    triggers: Vec<SavedTrigger>,
}

#[derive(Clone, Serialize, Deserialize)]
struct SavedTrigger {
    name: String,
    cache: String,
    deployment: String,
    function: String,
}

/// The jobs that a restore will bring back.
pub struct ChosenJobs {
    modules: Vec<(String, Module)>,
    triggers: Vec<SavedTrigger>,
}

impl Jobs {
    /// Copies those of this map into a backup.
    pub async fn copy(grid: &Grid, map: &ClusterMap, backup: &mut NewBackup) -> Result<Self> {
        let deployments: Vec<_> = map.deployments.values().map(|it| Deployment::clone(it)).collect();
        for deployment in &deployments {
            let module = grid.deployed_module(deployment).await;
            let module = module.with_context(|| format!("cannot back up the job `{}`", deployment.name))?;
            backup.write_module(&deployment.hash(), module.bytes())?;
        }
        let mut triggers = Vec::new();
        for it in map.triggers.values() {
            let (cache, deployment) = (map.cache(it.cache)?.name.clone(), map.deployment(it.deployment)?.name.clone());
            triggers.push(SavedTrigger { name: it.name.clone(), cache, deployment, function: it.function.clone() });
        }
        Ok(Self { deployments, triggers })
    }
}

impl ChosenJobs {
    /// Reads the triggers of the caches with these names and the jobs that they run, or with no names all. Refuses a name
    /// that stands for something else in `map`.
    pub fn read(backup: &Backup, caches: &[String], map: &ClusterMap) -> Result<Self> {
        let (Jobs { deployments, triggers }, whole) = (backup.jobs(), caches.is_empty());
        let is_chosen = |it: &&SavedTrigger| whole || caches.iter().any(|name| name.eq_ignore_ascii_case(&it.cache));
        let (triggers, mut modules): (Vec<_>, _) = (triggers.iter().filter(is_chosen).cloned().collect(), Vec::new());
        for SavedTrigger { name, .. } in &triggers {
            ensure!(map.find_trigger(name).is_none(), "the cluster already has a trigger `{name}`; drop it first");
        }
        for deployment in deployments.iter().filter(|job| whole || triggers.iter().any(|it| it.deployment == job.name))
        {
            let Deployment { name, module, .. } = deployment;
            ensure!(
                map.find_deployment(name).is_none_or(|there| there.module == *module),
                "the cluster has another version of the job `{name}`, and a restore never overwrites one; drop it, or \
                 name the caches with --cache"
            );
            modules.push((name.clone(), backup.read_module(deployment)?));
        }
        Ok(Self { modules, triggers })
    }

    /// Deploys the jobs, and creates the triggers, which then run for every key.
    pub async fn restore(self, grid: &Grid) -> Result<()> {
        for (name, module) in &self.modules {
            grid.deploy(name, module).await.with_context(|| format!("cannot deploy the job `{name}`"))?;
        }
        for SavedTrigger { name, cache, deployment, function } in &self.triggers {
            let created = grid.create_trigger(name, cache, &format!("{deployment}:{function}")).await;
            created.with_context(|| format!("cannot create the trigger `{name}`"))?;
        }
        Ok(())
    }
}
