//! The deployed jobs of a backup.

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};
use wasmgrid_client::{ClusterMap, Deployment, Grid, Module};

use super::folder::{Backup, NewBackup};

/// What a manifest says of jobs. Their modules are files beside it.
#[derive(Default, Serialize, Deserialize)]
pub struct Jobs {
    deployments: Vec<Deployment>,
}

/// The jobs that a restore will bring back.
pub struct ChosenJobs {
    modules: Vec<(String, Module)>,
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
        Ok(Self { deployments })
    }
}

impl ChosenJobs {
    /// Reads them all, or none unless the restore is `whole`. Refuses a name that stands for something else in `map`.
    pub fn read(backup: &Backup, whole: bool, map: &ClusterMap) -> Result<Self> {
        let mut modules = Vec::new();
        for deployment in backup.jobs().deployments.iter().filter(|_| whole) {
            let Deployment { name, module, .. } = deployment;
            ensure!(
                map.find_deployment(name).is_none_or(|there| there.module == *module),
                "the cluster has another version of the job `{name}`, and a restore never overwrites one; drop it, or \
                 name the caches with --cache"
            );
            modules.push((name.clone(), backup.read_module(deployment)?));
        }
        Ok(Self { modules })
    }

    /// Deploys them.
    pub async fn restore(self, grid: &Grid) -> Result<()> {
        for (name, module) in &self.modules {
            grid.deploy(name, module).await.with_context(|| format!("cannot deploy the job `{name}`"))?;
        }
        Ok(())
    }
}
