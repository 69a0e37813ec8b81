use super::*;

pub(super) const TERM: u64 = 3;

pub(super) fn member(node: u64, starts: u64) -> Member {
    let incarnation = (0..starts).fold(0, |last, _| next_incarnation(last, 7));
    Member {
        id: NodeId(node),
        name: format!("n{node}"),
        address: format!("host:{node}"),
        incarnation,
        ..Member::default()
    }
}

pub(super) fn spec(name: &str) -> CacheSpec {
    let columns = ColumnDef::parse_list("id int").unwrap();
    CacheSpec {
        name: name.into(),
        columns,
        key: vec!["id".into()],
        partitions: Some(6),
        backups: Some(1),
        ..CacheSpec::default()
    }
}

fn apply(map: &mut ClusterMap, command: Command) {
    command.apply(map, TERM).unwrap();
}

pub(super) fn restart(node: u64, starts: u64) -> Command {
    Command::Restart { member: member(node, starts), lost: Some(Vec::new()) }
}

pub(super) fn cluster_with(spec: CacheSpec) -> ClusterMap {
    let mut map = ClusterMap::default();
    for node in 1..=3 {
        apply(&mut map, Command::Join(member(node, 1)));
        apply(&mut map, restart(node, 1));
    }
    apply(&mut map, Command::CreateCache { spec: spec.into(), last_id: 0 });
    map
}

fn led_by(map: &ClusterMap, node: u64) -> usize {
    map.assignments().filter(|(_, owners)| owners.primary() == Some(NodeId(node))).count()
}

#[test]
fn down_counts_only_in_the_term_that_saw_the_silence() {
    let mut map = cluster_with(spec("a"));
    apply(&mut map, Command::Down { node: NodeId(1), term: TERM - 1 });
    assert_eq!(led_by(&map, 1), 2);
    apply(&mut map, Command::Down { node: NodeId(1), term: TERM });
    assert_eq!(led_by(&map, 1), 0);
    assert!(map.assignments().all(|(_, owners)| owners.in_sync.len() == 2), "only primaries shrink sets");
}

#[test]
fn a_restart_drops_memory_only_copies_once_and_an_emptied_set_stays_lost() {
    let mut map = cluster_with(CacheSpec { memory_only: true, backups: Some(0), ..spec("a") });
    let before = map.clone();
    apply(&mut map, restart(1, 1));
    assert_eq!(map, before);
    apply(&mut map, restart(1, 2));
    let lost: Vec<_> =
        map.assignments().filter(|(at, _)| map.primary(*at).is_err()).map(|(at, owners)| (at, owners.epoch)).collect();
    assert_eq!(lost.len(), 2);
    let again = Member { incarnation: next_incarnation(member(1, 1).incarnation, 8), ..member(1, 1) };
    for old in [restart(1, 1), Command::Restart { member: again, lost: None }] {
        assert!(old.apply(&mut map, TERM).unwrap_err().message().contains("old copy"));
    }
    apply(
        &mut map,
        Command::Recover(lost.into_iter().map(|(at, epoch)| Owners { at, epoch, in_sync: vec![NodeId(2)] }).collect()),
    );
    assert_eq!(led_by(&map, 2), 4);
}

#[test]
fn owners_change_only_from_the_epoch_that_was_seen() {
    let mut map = cluster_with(spec("a"));
    let (at, owners) = map.assignments().next().map(|(at, owners)| (at, owners.clone())).unwrap();
    let shrink = |node: NodeId| Command::SetOwners(vec![Owners { at, epoch: owners.epoch, in_sync: vec![node] }]);
    apply(&mut map, shrink(owners.in_sync[0]));
    apply(&mut map, shrink(owners.in_sync[1]));
    assert_eq!(map.assignment(at).unwrap().in_sync, owners.in_sync[..1]);
}

#[test]
fn a_repeated_create_knows_its_own_work_and_ids_are_not_reused() {
    let mut map = cluster_with(spec("a"));
    apply(&mut map, Command::CreateCache { spec: spec("a").into(), last_id: 0 });
    for (spec, last_id) in [(spec("A"), 1), (CacheSpec { backups: Some(2), ..spec("a") }, 0)] {
        assert_eq!(
            Command::CreateCache { spec: spec.into(), last_id }.apply(&mut map, TERM).unwrap_err().kind(),
            ErrorKind::AlreadyExists
        );
    }
    apply(&mut map, Command::DropCache(CacheId(1)));
    apply(&mut map, Command::CreateCache { spec: spec("a").into(), last_id: 1 });
    assert_eq!(map.cache_named("a").unwrap().id, CacheId(2));
}

#[test]
fn a_node_is_removed_only_once_nothing_names_it_and_cannot_return() {
    let mut map = cluster_with(spec("a"));
    apply(&mut map, Command::Leave(NodeId(3)));
    apply(&mut map, Command::Remove(NodeId(3)));
    assert_eq!(map.members.len(), 3);
    let moves = map
        .assignments()
        .map(|(at, owners)| Owners { at, epoch: owners.epoch, in_sync: owners.wanted.clone() })
        .collect();
    apply(&mut map, Command::SetOwners(moves));
    apply(&mut map, Command::Remove(NodeId(3)));
    for command in [Command::Join(member(3, 2)), restart(3, 2), Command::Up(NodeId(3))] {
        assert_eq!(command.apply(&mut map, TERM), Err(was_removed()));
    }
    let namesake = Member { id: NodeId(9), ..member(1, 1) };
    assert_eq!(Command::Join(namesake).apply(&mut map, TERM).unwrap_err().kind(), ErrorKind::AlreadyExists);
}
