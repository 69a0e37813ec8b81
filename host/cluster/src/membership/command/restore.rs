//! What the steps of a restore do to the map.

use wasmgrid_model::{CacheId, ClusterMap, Error, RestoreStep, Result};

use super::{create_cache, drop_cache};

/// Applies a step of the restore with the id `restore`. An error leaves the map as it was.
pub(super) fn apply(map: &mut ClusterMap, restore: u64, step: RestoreStep) -> Result<()> {
    let mut own: Vec<CacheId> = map.restoring.iter().filter(|(_, by)| **by == restore).map(|(&id, _)| id).collect();
    match step {
        RestoreStep::Create(spec) if map.find_cache(&spec.name).is_some_and(|cache| own.contains(&cache.id)) => Ok(()),
        RestoreStep::Create(spec) => {
            // To itself, the restore's caches can be parents.
            map.restoring.retain(|_, by| *by != restore);
            let created = create_cache(map, &spec, map.last_id).map(|()| own.push(CacheId(map.last_id)));
            map.restoring.extend(own.into_iter().map(|id| (id, restore)));
            created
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

    use super::super::Command;
    use super::*;

    fn create(name: &str, parent: Option<&str>) -> RestoreStep {
        RestoreStep::Create(Box::new(CacheSpec {
            name: name.into(),
            columns: ColumnDef::parse_list("id int").unwrap(),
            key: vec!["id".into()],
            affinity: Some("id".into()),
            colocate_with: parent.map(String::from),
            ..CacheSpec::default()
        }))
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

    /// These are in Raft's log and snapshots, so they must always read.
    #[test]
    fn its_stored_forms_still_read() {
        let create = r#"{"Restore":[7,{"Create":{"name":"a","columns":[{"name":"id","ty":"Int","nullable":true}],
            "key":["id"],"affinity":null,"indexes":[],"colocate_with":null,"allow_orphans":false,"replicated":false,
            "partitions":1,"backups":null,"memory_only":false,"on_nodes":null}}]}"#;
        let mut map = begun();
        let mut replay = |entry| {
            serde_json::from_str::<Command>(entry).unwrap().apply(&mut map, 1).unwrap();
            (map.caches.len(), serde_json::to_value(&map).unwrap()["restoring"].to_string())
        };
        assert_eq!(replay(r#"{"Restore":[7,"Abandon"]}"#), (0, "{}".into()));
        assert_eq!(replay(create), (1, r#"{"3":7}"#.into()));
        assert_eq!(replay(r#"{"Restore":[7,{"Finish":[3]}]}"#), (1, "{}".into()));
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
