//! What the steps of a restore do to the map.

use std::collections::BTreeSet;

use wasmgrid_model::{CacheId, ClusterMap, Error, RestoreStep, Result};

use super::{create_cache, drop_cache};

/// Applies a step of the restore with the id `restore`. An error leaves the map as it was.
pub(super) fn apply(map: &mut ClusterMap, restore: u64, step: RestoreStep) -> Result<()> {
    let mut own: BTreeSet<CacheId> =
        map.restoring.iter().filter(|(_, by)| **by == restore).map(|(&id, _)| id).collect();
    match step {
        RestoreStep::Create(specs) => {
            // To itself, the restore's caches can be parents.
            let mut next = map.clone();
            next.restoring.retain(|_, by| *by != restore);
            for spec in &specs {
                if !map.find_cache(&spec.name).is_some_and(|cache| own.contains(&cache.id)) {
                    create_cache(&mut next, spec, u32::MAX)
                        .map_err(|error| error.context(format_args!("cannot restore `{}`", spec.name)))?;
                    own.insert(CacheId(next.last_id));
                }
            }
            next.restoring.extend(own.into_iter().map(|id| (id, restore)));
            *map = next;
            Ok(())
        }
        RestoreStep::Finish(caches) => {
            if caches.iter().any(|&id| map.cache(id).is_err()) {
                return Err(Error::not_found("one of its caches was dropped meanwhile, perhaps by another restore"));
            }
            map.restoring.retain(|_, by| *by != restore);
            Ok(())
        }
        // Only its own caches can be their children, and those have the higher ids.
        RestoreStep::Abandon => own.into_iter().rev().try_for_each(|id| drop_cache(map, id)),
    }
}

#[cfg(test)]
mod tests {
    use wasmgrid_model::{CacheSpec, ColumnDef, ErrorKind, Member, NodeId};

    use super::*;

    fn create(name: &str, parent: Option<&str>) -> RestoreStep {
        RestoreStep::Create(vec![spec(name, parent)])
    }

    fn spec(name: &str, parent: Option<&str>) -> CacheSpec {
        CacheSpec {
            name: name.into(),
            columns: ColumnDef::parse_list("id int").unwrap(),
            key: vec!["id".into()],
            affinity: Some("id".into()),
            colocate_with: parent.map(String::from),
            ..CacheSpec::default()
        }
    }

    /// Restore 7 has created a parent and a child, and each of its steps came twice.
    fn begun() -> ClusterMap {
        let member = Member { id: NodeId(1), up: true, ..Member::default() };
        let mut map = ClusterMap { members: [(member.id, member)].into(), ..ClusterMap::default() };
        for step in [create("parent", None), create("child", Some("parent"))] {
            apply(&mut map, 7, step.clone()).and_then(|()| apply(&mut map, 7, step)).unwrap();
        }
        map
    }

    #[test]
    fn its_caches_open_together_and_only_at_the_end() {
        let mut map = begun();
        assert_eq!(map.cache_named("child").unwrap_err().kind(), ErrorKind::Unavailable);
        assert_eq!(apply(&mut map, 8, create("parent", None)).unwrap_err().kind(), ErrorKind::AlreadyExists);
        assert_eq!(apply(&mut map, 8, create("other", Some("parent"))).unwrap_err().kind(), ErrorKind::Unavailable);
        assert_eq!((map.whole_caches().count(), &map), (0, &begun()));
        let finish = RestoreStep::Finish(vec![CacheId(1), CacheId(2)]);
        for step in [finish.clone(), finish, RestoreStep::Abandon] {
            apply(&mut map, 7, step).unwrap();
            assert_eq!(map.whole_caches().count(), 2);
        }
    }

    #[test]
    fn a_step_creates_all_its_caches_or_none() {
        let mut map = begun();
        let refusal = apply(&mut map, 7, RestoreStep::Create(vec![spec("a", None), spec("b", Some("none"))]));
        assert!(refusal.unwrap_err().message().contains("cannot restore `b`") && map == begun());
        apply(&mut map, 7, RestoreStep::Create(vec![spec("a", None), spec("b", Some("a"))])).unwrap();
        assert_eq!((map.caches.len(), map.whole_caches().count()), (4, 0));
    }

    #[test]
    fn one_that_has_lost_a_cache_cannot_finish_and_leaves_nothing() {
        let mut map = begun();
        drop_cache(&mut map, CacheId(2)).unwrap();
        apply(&mut map, 7, RestoreStep::Finish(vec![CacheId(1), CacheId(2)])).unwrap_err();
        assert_eq!(map.whole_caches().count(), 0);
        for mut map in [map, begun()] {
            apply(&mut map, 7, RestoreStep::Abandon).unwrap();
            assert_eq!((map.caches.len(), map.groups.len(), map.restoring.len()), (0, 0, 0));
        }
    }
}
