//! What Raft logs and clients are sent gives the map that the commands gave.

use wasmgrid_model::{MapUpdate, Role, User};

use super::tests::{TERM, cluster_with, member, restart, spec};
use super::*;
use crate::membership::recent::Recent;

fn any_command(random: &mut fastrand::Rng, map: &ClusterMap) -> Command {
    let (number, name) = (random.u64(1..=6), format!("c{}", random.u8(..8)));
    let (node, cache) = (NodeId(number), random.choice(map.caches.keys()).copied().unwrap_or_default());
    let define = |step| Command::Define(map.index, vec![step]);
    match random.u8(..14) {
        0 => Command::Join(Member { zone: Some(format!("z{}", number % 3)), ..member(number, 1) }),
        1 => restart(number, map.index),
        2 => Command::Down { node, term: TERM },
        3 => Command::Absent(node),
        4 => Command::Leave(node),
        5 => Command::Remove(node),
        6 => {
            let moved = map.assignments().filter(|_| random.bool());
            Command::SetOwners(
                moved.map(|(at, it)| Owners { at, epoch: it.epoch, in_sync: it.wanted.clone() }).collect(),
            )
        }
        7 => Command::CreateCache { spec: spec(&name).into(), last_id: map.last_id },
        8 => define(Definition::DropCache(cache)),
        9 => define(Definition::AlterCache(cache, Alteration::Rename(name))),
        10 => Command::Restore(1, RestoreStep::Create(vec![spec(&name)])),
        11 => Command::Restore(1, RestoreStep::Abandon),
        12 => Command::AddUser(User { name, role: Role::Reader, verifier: "secret".into() }),
        _ => Command::DropUser(name),
    }
}

#[test]
fn a_follower_and_a_client_come_to_the_leaders_map() {
    for seed in 0..40 {
        let (mut random, recent) = (fastrand::Rng::with_seed(seed), Recent::default());
        // The ids of requests are about to be as many as are remembered.
        let mut leader = ClusterMap { index: 1, definitions: (5000..6020).collect(), ..cluster_with(spec("a")) };
        let (mut follower, mut client, mut named) = (leader.clone(), leader.clone(), 1);
        for _ in 0..150 {
            let commands: Vec<_> = (0..random.u8(1..4)).map(|_| any_command(&mut random, &leader)).collect();
            let (decision, outcomes) = Decision::of(&commands, &leader, TERM);
            leader.index += 1;
            assert_eq!(Vec::from_iter(commands.into_iter().map(|it| it.apply(&mut leader, TERM))), outcomes);

            let logged: Decision = serde_json::from_str(&serde_json::to_string(&decision).unwrap()).unwrap();
            for other in [(TERM + 1, leader.index), (TERM, leader.index + 1)] {
                assert!(logged.read(other).unwrap().is_none());
            }
            let (change, bytes) = logged.read((TERM, leader.index)).unwrap().unwrap();
            change.apply(&mut follower);
            assert_eq!(follower, leader, "seed {seed}");
            assert!(leader.caches.values().all(|it| follower.find_cache(&it.name) == Some(it)), "seed {seed}");

            // The client may have moved on since it asked, and may have missed more than is kept.
            recent.push(change, 20 * bytes);
            if random.u8(..8) == 0 {
                let asked = std::mem::replace(&mut named, if random.bool() { client.index } else { leader.index });
                client = recent.update(asked, &leader).and_then(|update| update.apply(&client)).unwrap();
                assert_eq!(client, leader, "seed {seed}");
            }
        }
    }
}

#[test]
fn a_change_is_no_larger_for_a_larger_map() {
    let (mut map, recent) = (cluster_with(spec("a")), Recent::default());
    let mut create = |number: u32| {
        let command = Command::CreateCache { spec: spec(&format!("c{number}")).into(), last_id: map.last_id };
        let (change, bytes) = Decision::of(&[command], &map, TERM).0.read((TERM, map.index + 1)).unwrap().unwrap();
        change.apply(&mut map);
        recent.push(change, bytes);
        bytes
    };
    let bytes: Vec<usize> = (100..600).map(&mut create).collect();
    assert!(bytes[499] <= bytes[0] + 32, "{bytes:?}");
    assert!(matches!(recent.update(map.index - 2, &map), Some(MapUpdate::Changes(_, changes)) if changes.len() == 2));
    assert!(matches!(recent.update(1, &map), Some(MapUpdate::Whole(_))));
    assert!(recent.update(map.index, &map).is_none());
}

#[test]
fn the_version_rises_once_every_node_is_up_with_it_and_then_none_goes_back() {
    let mut map = cluster_with(spec("a"));
    let mut starts = 1;
    let mut start = |map: &mut ClusterMap, node, version| {
        starts += 1;
        let member = Member { version, ..member(node, starts) };
        Command::Restart { member, lost: None }.apply(map, TERM).map(|()| map.version)
    };
    for (node, version, cluster) in [(1, 2, 0), (2, 2, 0), (3, 2, 2), (1, 3, 2), (1, 2, 2), (1, 3, 2), (2, 3, 2)] {
        assert_eq!(start(&mut map, node, version), Ok(cluster));
    }
    Command::Down { node: NodeId(1), term: TERM }.apply(&mut map, TERM).unwrap();
    assert_eq!((start(&mut map, 3, 3), start(&mut map, 1, 3)), (Ok(2), Ok(3)));
    let refusal = check_version(2, 3).unwrap_err();
    assert_eq!(start(&mut map, 1, 2), Err(refusal.clone()));
    assert_eq!(Command::Join(Member { version: 2, ..member(4, 1) }).apply(&mut map, TERM), Err(refusal));

    let later = ClusterMap { version: wasmgrid_model::VERSION + 1, ..map };
    assert!(Decision::of(&[], &later, TERM).0.read((TERM, later.index + 1)).is_err());
}
