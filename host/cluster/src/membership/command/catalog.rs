//! What the commands about caches and views do to the map.

use std::sync::Arc;

use wasmgrid_model::{
    Alteration, Assignment, CacheId, CacheSpec, ClusterMap, Definition, Error, Group, GroupId, NodeId, Result,
    SqlState, candidates, place,
};

/// A request is repeated within seconds, and the catalog changes a few hundred times a second at most.
const REMEMBERED_MAX: usize = 1024;

/// Takes all the steps or none, unless the request with this id has taken them already.
pub(super) fn define(map: &mut ClusterMap, id: u64, steps: Vec<Definition>) -> Result<()> {
    if map.definitions.contains(&id) {
        return Ok(());
    }
    let mut next = map.clone();
    for step in steps {
        match step {
            Definition::CreateCache(spec) => create_cache(&mut next, &spec, u32::MAX)?,
            Definition::DropCache(cache) => drop_cache(&mut next, cache)?,
            Definition::AlterCache(cache, alteration) => alter_cache(&mut next, cache, alteration)?,
            Definition::SetView { view, replace } => next.set_view(view, replace)?,
            Definition::DropView(name) => next.drop_view(&name)?,
            Definition::Deploy(deployment) => next.deploy(deployment)?,
            Definition::DropDeployment(name) => next.drop_deployment(&name)?,
            Definition::CreateTrigger(trigger) => next.create_trigger(trigger)?,
            Definition::DropTrigger(name) => next.drop_trigger(&name)?,
            Definition::TriggerWrites(id, caches) => {
                let trigger = next.trigger_writing(id, &caches)?;
                next.triggers.insert(id, Arc::new(trigger));
            }
        }
    }
    next.definitions.drain(..next.definitions.len().saturating_sub(REMEMBERED_MAX - 1));
    next.definitions.push(id);
    *map = next;
    Ok(())
}

/// Hands out the identities from `first`, unless somebody has been handed that one. So a repeat fails, and leaves a gap.
pub(super) fn take_identities(map: &mut ClusterMap, cache: CacheId, column: u16, first: i64, count: u64) -> Result<()> {
    let (next, last) = map.next_identities(cache, column, count)?;
    if next != first {
        return Err(Error::conflict("another writer has taken those identities"));
    }
    map.identities.entry(cache).or_default().insert(column, last);
    Ok(())
}

pub(super) fn alter_cache(map: &mut ClusterMap, id: CacheId, alteration: Alteration) -> Result<()> {
    let cache = map.cache(id)?.altered(alteration, map)?;
    let group = cache.group;
    map.caches.insert(Arc::new(cache));
    follow_caches(map, group);
    Ok(())
}

pub(super) fn create_cache(map: &mut ClusterMap, spec: &CacheSpec, last_id: u32) -> Result<()> {
    if let Some(made) = map.find_cache(&spec.name).filter(|cache| cache.id.0 > last_id).map(|cache| cache.id) {
        // It is this request's own work if doing it again, in its place, would give the same cache.
        let mut trial = map.clone();
        let redone = drop_cache(&mut trial, made).and_then(|()| create_cache(&mut trial, spec, last_id));
        if redone.is_ok() && trial.cache_named(&spec.name)?.spec(&trial) == map.cache(made)?.spec(map) {
            return Ok(());
        }
    }
    let cache = spec.define(map)?;
    if cache.parent.is_none() {
        map.groups.insert(cache.group, Arc::new(new_group(map, cache.group, spec)?));
    }
    map.last_id = cache.id.0;
    map.caches.insert(Arc::new(cache));
    Ok(())
}

fn new_group(map: &ClusterMap, id: GroupId, spec: &CacheSpec) -> Result<Group> {
    let mut group = Group {
        id,
        name: spec.name.clone(),
        replicated: spec.replicated,
        backups: spec.backups.unwrap_or(CacheSpec::BACKUPS_DEFAULT),
        memory_only: spec.memory_only,
        label: spec.on_nodes.clone(),
        partitions: vec![Assignment::default(); spec.partition_count() as usize],
    };
    let stand_in = candidates(&group, &map.members).into_iter().find(|member| member.up).map(|member| member.id);
    for (wanted, owners) in place(&group, &map.members).into_iter().zip(&mut group.partitions) {
        let mut in_sync: Vec<NodeId> = wanted.iter().copied().filter(|&node| map.is_up(node)).collect();
        if in_sync.is_empty() {
            in_sync.extend(stand_in);
        }
        if in_sync.is_empty() || wanted.is_empty() {
            return Err(Error::unavailable(format!("no node that could hold `{}` is up; start one", spec.name)));
        }
        *owners = Assignment { epoch: 1, in_sync, wanted, emptied: 0 };
    }
    Ok(group)
}

pub(super) fn drop_cache(map: &mut ClusterMap, id: CacheId) -> Result<()> {
    let Some(cache) = map.caches.get(&id).cloned() else { return Ok(()) };
    let children: Vec<String> =
        map.caches.values().filter(|other| other.parent == Some(id)).map(|child| format!("`{}`", child.name)).collect();
    if !children.is_empty() {
        return Err(Error::refused(format!(
            "`{}` has caches colocated with it; drop {} first",
            cache.name,
            children.join(", ")
        ))
        .with_state(SqlState::DEPENDENT_OBJECTS_STILL_EXIST));
    }
    map.check_unused(&cache.name, None)?;
    map.caches.remove(id);
    map.restoring.remove(&id);
    map.identities.remove(&id);
    map.triggers.retain(|_, trigger| trigger.cache != id);
    follow_caches(map, cache.group);
    Ok(())
}

/// A group has its first cache's name, and goes with its last.
fn follow_caches(map: &mut ClusterMap, id: GroupId) {
    let first = map.caches_of(id).next().map(|cache| cache.name.clone());
    match (first, map.groups.get_mut(&id)) {
        (Some(name), Some(group)) if group.name != name => Arc::make_mut(group).name = name,
        (Some(_), _) => {}
        (None, _) => drop(map.groups.remove(&id)),
    }
}
