//! Modules that have names.

use std::sync::Arc;

use wasmgrid_record::Type;

use crate::limits::DEPLOYMENTS_MAX;
use crate::names::check_name;
use crate::{ClusterMap, Error, Result, SqlState, unknown_name};

/// A name, and the module that it points to.
#[derive(
    Clone, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize, rkyv::Archive, rkyv::Serialize, rkyv::Deserialize,
)]
pub struct Deployment {
    /// It stays when the name is deployed again. The catalog gives it.
    pub id: u32,
    /// The name, as last written.
    pub name: String,
    /// The SHA-256 of the module.
    pub module: [u8; 32],
    /// The size of the module.
    pub bytes: u64,
    /// What the module exports.
    pub jobs: Vec<JobInfo>,
}

/// One job of a module.
#[derive(
    Clone, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize, rkyv::Archive, rkyv::Serialize, rkyv::Deserialize,
)]
pub struct JobInfo {
    /// Its name.
    pub name: String,
    /// Whether it takes a transaction.
    pub writes: bool,
    /// Whether it has a `reduce`.
    pub reduces: bool,
    /// The columns of the rows that it emits, if it declares them.
    pub emits: Vec<(String, Type)>,
    /// Whether it declares them, or any job of its module calls `emit`.
    pub may_emit: bool,
}

impl Deployment {
    /// Refuses a name that is not plain.
    pub fn check_name(name: &str) -> Result<()> {
        check_name("deployed job", name, "")
    }

    /// The module's hash, in hexadecimal.
    pub fn hash(&self) -> String {
        self.module.iter().map(|byte| format!("{byte:02x}")).collect()
    }
}

impl JobInfo {
    /// The place among a module's `jobs` of the one with this name, or with none of its only one.
    pub fn find(jobs: &[Self], name: Option<&str>) -> Result<usize> {
        let names = || jobs.iter().map(|job| &*job.name);
        match name {
            Some(name) => names()
                .position(|known| known == name)
                .ok_or_else(|| unknown_name("job", name, names()).with_state(SqlState::UNDEFINED_FUNCTION)),
            None if jobs.len() == 1 => Ok(0),
            None => Err(Error::refused(format!(
                "the module has {} jobs, so name the one to run: {}",
                jobs.len(),
                names().collect::<Vec<_>>().join(", ")
            ))),
        }
    }
}

impl ClusterMap {
    /// What is deployed under this name, if anything.
    pub fn find_deployment(&self, name: &str) -> Option<&Arc<Deployment>> {
        self.deployments.values().find(|deployment| deployment.name.eq_ignore_ascii_case(name))
    }

    /// The same, or an error with the nearest names.
    pub fn deployment_named(&self, name: &str) -> Result<&Arc<Deployment>> {
        let names = self.deployments.values().map(|deployment| &*deployment.name);
        let unknown = || unknown_name("deployed job", name, names).with_state(SqlState::UNDEFINED_FUNCTION);
        self.find_deployment(name).ok_or_else(unknown)
    }

    /// The deployment with this id, unless it was dropped.
    pub fn deployment(&self, id: u32) -> Result<&Arc<Deployment>> {
        let dropped = || Error::not_found("the job was dropped; `wasmgrid job deploy` brings it back");
        self.deployments.get(&id).ok_or_else(|| dropped().with_state(SqlState::UNDEFINED_FUNCTION))
    }

    /// Points a name, new or not, to a module.
    pub fn deploy(&mut self, deployment: Deployment) -> Result<()> {
        Deployment::check_name(&deployment.name)?;
        let id = match self.find_deployment(&deployment.name).cloned() {
            Some(old) => self.carry_triggers(&old, Some(&deployment)).map(|()| old.id)?,
            None if self.deployments.len() < DEPLOYMENTS_MAX => self.last_id + 1,
            None => {
                let message = format!("a cluster has at most {DEPLOYMENTS_MAX} deployed jobs; drop one first");
                return Err(Error::refused(message));
            }
        };
        self.last_id = self.last_id.max(id);
        self.deployments.insert(id, Arc::new(Deployment { id, ..deployment }));
        Ok(())
    }

    /// Frees a name.
    pub fn drop_deployment(&mut self, name: &str) -> Result<()> {
        let old = self.deployment_named(name)?.clone();
        self.carry_triggers(&old, None)?;
        self.deployments.remove(&old.id);
        Ok(())
    }
}
