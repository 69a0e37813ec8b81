//! Leases, elections and forming, on slow disks and at new addresses.

use std::time::Duration;

use crate::journal;
use crate::sim::{CLIENTS, Sim};
use crate::tables::{Table, spec};

const SECOND: Duration = Duration::from_secs(1);

/// A cache whose row 1 holds 10.
fn cluster(seed: u64, nodes: u8) -> (Sim, Table) {
    let mut sim = Sim::new(seed, nodes);
    let table = sim.create(spec("numbers"));
    sim.put(&table, 1, 10).unwrap();
    (sim, table)
}

fn slow_down(sim: &mut Sim, nodes: &[u8]) {
    nodes.iter().for_each(|&node| sim.disk(node).set_delays(SECOND..=SECOND));
}

#[test]
fn leases_hold_while_slow_disks_take_a_change() {
    for slow in [&[1, 2, 3][..], &[1], &[2], &[2, 3]] {
        let (mut sim, table) = cluster(1, 3);
        let (leader, before) = (sim.leader(), sim.now);
        slow_down(&mut sim, slow);
        let mut created = sim.spawn(CLIENTS[1], |grid| async move {
            for name in ["a", "b", "c"] {
                grid.create_untyped(&spec(name)).await?;
            }
            Ok::<_, wasmgrid_model::Error>(())
        });
        let outcome = loop {
            let status = sim.run(|grid| async move { grid.status().await }).unwrap();
            let leased = status.iter().flat_map(|node| &node.report).filter(|report| report.leased).count();
            assert_eq!(leased, 3, "with slow disks on {slow:?}, after {:?}", sim.now - before);
            assert_eq!(sim.get(&table, 1), Ok(Some(10)));
            if let Ok(outcome) = created.try_recv() {
                break outcome;
            }
        };
        assert_eq!((outcome, sim.leader()), (Ok(()), leader));
        assert_eq!(sim.put(&table, 1, 11), Ok(1));
    }
}

#[test]
fn slow_disks_elect_a_leader() {
    for (seed, slow) in (0..).zip([&[1, 2, 3][..], &[1, 2, 3], &[2], &[3]]) {
        let (mut sim, table) = cluster(seed, 3);
        let leader = sim.leader();
        slow_down(&mut sim, slow);
        sim.crash(leader);
        sim.pass(10 * SECOND);
        assert_eq!(sim.get(&table, 1), Ok(Some(10)));
    }
}

#[test]
fn a_cluster_starts_on_slow_disks() {
    for seed in 1..=4 {
        let (mut sim, table) = cluster(seed, 3);
        slow_down(&mut sim, &[1, 2, 3]);
        sim.nodes().into_iter().for_each(|node| sim.crash(node));
        sim.nodes().into_iter().for_each(|node| sim.start(node));
        sim.pass(25 * SECOND);
        assert_eq!(sim.get(&table, 1), Ok(Some(10)));
    }
}

#[test]
fn a_cluster_forms_again_when_nodes_come_back_at_new_addresses() {
    // In the last, the nodes that moved are not in any `--join` list.
    for (added, moving) in [(0, &[1, 2, 3][..]), (0, &[2, 3]), (2, &[1, 2, 3, 4, 5]), (2, &[3, 4, 5])] {
        let (mut sim, table) = cluster(1, 3);
        (0..added).for_each(|_| _ = sim.add_node());
        sim.settle();
        for &node in moving {
            sim.crash(node);
            sim.change_address(node);
        }
        moving.iter().for_each(|&node| sim.start(node));
        assert_eq!(sim.get(&table, 1), Ok(Some(10)));
        sim.settle();
        assert_eq!(sim.put(&table, 1, 11), Ok(1));
        assert!(!journal::text().contains("copied again"));
    }
}
