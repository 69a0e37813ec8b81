//! Triggers, and the rule that they form no circle.

use std::collections::BTreeSet;
use std::sync::Arc;

use crate::limits::{CACHE_TRIGGERS_MAX, TRIGGERS_MAX};
use crate::names::check_name;
use crate::{CacheDef, CacheId, ClusterMap, Deployment, Error, ErrorKind, JobInfo, Result, SqlState, unknown_name};

/// A deployed writer that runs for each affinity key whose rows in a cache have changed.
#[derive(
    Clone, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize, rkyv::Archive, rkyv::Serialize, rkyv::Deserialize,
)]
pub struct Trigger {
    /// One that is dropped and made again has another. The catalog gives it.
    pub id: u32,
    /// Its name, as first written.
    pub name: String,
    /// The cache whose changes set it off.
    pub cache: CacheId,
    /// The id of its job's deployment.
    pub deployment: u32,
    /// The job's name in that module.
    pub function: String,
    /// The caches that this version of the job has been seen to write. It commits to no other before that is here.
    pub writes: Vec<CacheId>,
}

impl Trigger {
    /// Refuses a module that does not have its job, as a writer.
    pub(crate) fn check_job(&self, deployment: &Deployment) -> Result<()> {
        if deployment.jobs[JobInfo::find(&deployment.jobs, Some(&self.function))?].writes {
            return Ok(());
        }
        Err(Error::refused(format!("job `{}` only reads, and a trigger's job takes a `&Transaction`", self.function)))
    }
}

impl ClusterMap {
    /// The trigger with this name, if any.
    pub fn find_trigger(&self, name: &str) -> Option<&Arc<Trigger>> {
        self.triggers.values().find(|trigger| trigger.name.eq_ignore_ascii_case(name))
    }

    /// The trigger with this id, unless it was dropped.
    pub fn trigger(&self, id: u32) -> Result<&Arc<Trigger>> {
        self.triggers.get(&id).ok_or_else(|| Error::not_found("the trigger was dropped"))
    }

    /// A trigger's job, as `NAME:FUNCTION`.
    pub fn job_of(&self, trigger: &Trigger) -> Result<String> {
        Ok(format!("{}:{}", self.deployment(trigger.deployment)?.name, trigger.function))
    }

    /// Refuses a trigger that cannot be added.
    pub fn check_trigger(&self, trigger: &Trigger) -> Result<()> {
        check_name("trigger", &trigger.name, "")?;
        if let Some(other) = self.find_trigger(&trigger.name) {
            let message = format!("there is a trigger `{}` already; drop it, or pick another name", other.name);
            return Err(Error::new(ErrorKind::AlreadyExists, message));
        }
        let cache = self.cache(trigger.cache)?;
        self.check_whole(cache)?;
        if self.group(cache.group)?.replicated {
            let message =
                format!("`{}` is replicated, so a job there can write nothing; use a partitioned cache", cache.name);
            return Err(Error::refused(message));
        }
        if self.triggers.len() >= TRIGGERS_MAX || cache.triggers.len() >= CACHE_TRIGGERS_MAX {
            return Err(Error::refused(format!(
                "a cache has at most {CACHE_TRIGGERS_MAX} triggers, and a cluster {TRIGGERS_MAX}; drop one first"
            )));
        }
        trigger.check_job(self.deployment(trigger.deployment)?)?;
        self.check_no_circle(trigger)
    }

    /// Adds a trigger.
    pub fn create_trigger(&mut self, trigger: Trigger) -> Result<()> {
        let (trigger, index) = (Trigger { id: self.last_id + 1, ..trigger }, self.index);
        self.check_trigger(&trigger)?;
        self.change_cache(trigger.cache, |cache| cache.triggers.push((trigger.id, index)))?;
        self.last_id = trigger.id;
        self.triggers.insert(trigger.id, Arc::new(trigger));
        Ok(())
    }

    /// Removes a trigger.
    pub fn drop_trigger(&mut self, name: &str) -> Result<()> {
        let unknown = || unknown_name("trigger", name, self.triggers.values().map(|trigger| &*trigger.name));
        let trigger = self.find_trigger(name).ok_or_else(unknown)?.clone();
        self.triggers.remove(&trigger.id);
        self.change_cache(trigger.cache, |cache| cache.triggers.retain(|&(id, _)| id != trigger.id))
    }

    /// A trigger that also writes these caches, unless that closes a circle.
    pub fn trigger_writing(&self, id: u32, caches: &[CacheId]) -> Result<Trigger> {
        let mut trigger = Trigger::clone(self.trigger(id)?);
        trigger.writes = trigger.writes.iter().chain(caches).copied().collect::<BTreeSet<_>>().into_iter().collect();
        self.check_no_circle(&trigger).map(|()| trigger)
    }

    /// Lets the triggers of a name run its next version, or with none refuses to drop the name from under them.
    pub(crate) fn carry_triggers(&mut self, old: &Deployment, new: Option<&Deployment>) -> Result<()> {
        for trigger in self.triggers.values_mut().filter(|trigger| trigger.deployment == old.id) {
            let needs =
                format!("trigger `{}` runs `{}:{}`, so drop it first", trigger.name, old.name, trigger.function);
            let Some(new) = new else {
                return Err(Error::refused(needs).with_state(SqlState::DEPENDENT_OBJECTS_STILL_EXIST));
            };
            trigger.check_job(new).map_err(|error| error.with_kind(ErrorKind::Refused).context(needs))?;
            if new.module != old.module {
                Arc::make_mut(trigger).writes.clear();
            }
        }
        Ok(())
    }

    fn check_no_circle(&self, trigger: &Trigger) -> Result<()> {
        let (mut paths, mut seen) = (vec![vec![trigger]], BTreeSet::from([trigger.id]));
        while let Some(path) = paths.pop() {
            let last = path[path.len() - 1];
            if path.len() > 1 && last.writes.contains(&trigger.cache) {
                let names: Vec<String> = path.iter().map(|it| format!("`{}`", it.name)).collect();
                return Err(Error::refused(format!(
                    "the triggers {} would set each other off in a circle, as `{}` writes `{}`; have one job do their work",
                    names.join(", "),
                    last.name,
                    self.cache(trigger.cache)?.name
                )));
            }
            for next in self.triggers.values().filter(|next| last.writes.contains(&next.cache) && seen.insert(next.id))
            {
                paths.push([&path[..], &[&**next]].concat());
            }
        }
        Ok(())
    }

    fn change_cache(&mut self, id: CacheId, change: impl FnOnce(&mut CacheDef)) -> Result<()> {
        let mut cache = CacheDef::clone(self.cache(id)?);
        change(&mut cache);
        self.caches.insert(Arc::new(cache));
        Ok(())
    }
}
