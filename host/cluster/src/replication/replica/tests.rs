//! Replicas driven by hand: the test owns the clock, the packets and the disks.

use wasmgrid_model::{ClusterMap, GroupId, Member, Memory, WriteId};

use super::*;

const A: usize = 0;
const B: usize = 1;
const C: usize = 2;

struct Net {
    replicas: Vec<Replica>,
    map: ClusterMap,
    owners: Assignment,
    now: Duration,
    /// Nodes whose packets are lost.
    cut: Vec<usize>,
    syncs: bool,
}

fn id(node: usize) -> NodeId {
    NodeId(node as u64)
}

fn ids(nodes: &[usize]) -> Vec<NodeId> {
    nodes.iter().copied().map(id).collect()
}

fn empty_state() -> State {
    State::new(&Memory::unlimited(), &[])
}

impl Net {
    fn new(in_sync: &[usize], wanted: &[usize]) -> Self {
        let at = PartitionId::new(GroupId(1), 0);
        let replicas = (0..3).map(|node| Replica::new(at, id(node), true, empty_state(), Vec::new())).collect();
        let members = (0..3).map(|node| (id(node), Member { id: id(node), up: true, ..Member::default() })).collect();
        let (map, owners) = (
            ClusterMap { members, ..ClusterMap::default() },
            Assignment { wanted: ids(wanted), ..Assignment::default() },
        );
        let mut net = Self { replicas, map, owners, now: Duration::ZERO, cut: Vec::new(), syncs: true };
        net.new_epoch(in_sync);
        net
    }

    fn new_epoch(&mut self, in_sync: &[usize]) {
        (self.owners.epoch, self.owners.in_sync) = (self.owners.epoch + 1, ids(in_sync));
        for node in (0..3).filter(|node| !self.cut.contains(node)) {
            self.replicas[node].set_owners(self.now, &self.owners);
        }
        self.deliver();
    }

    fn write(&mut self, node: usize) {
        let id = WriteId::Auto { caller: self.owners.epoch, stamp: 1 };
        self.replicas[node].number(self.now, 1, id, Vec::new(), Vec::new());
        self.deliver();
    }

    fn pass(&mut self, time: Duration) {
        self.now += time;
        self.replicas.iter_mut().for_each(|replica| replica.tick(self.now));
        self.deliver();
    }

    fn deliver(&mut self) {
        while let Some((from, action)) = (0..3).find_map(|node| Some((node, self.replicas[node].poll_action()?))) {
            match action {
                Action::Send(to, append) => {
                    let (epoch, lost) = (append.epoch, self.cut.contains(&from) || self.cut.contains(&(to.0 as usize)));
                    let held = if lost { None } else { self.replicas[to.0 as usize].handle_append(append) };
                    self.replicas[from].handle_held(self.now, to, epoch, held);
                }
                Action::Sync { reign, seq } if self.syncs => self.replicas[from].handle_stored(reign, seq),
                _ => {}
            }
        }
    }

    fn steer(&mut self, node: usize) -> Option<Vec<NodeId>> {
        self.replicas[node].steer(self.now, &self.map).map(|owners| owners.in_sync)
    }

    fn committed(&self) -> Vec<u64> {
        self.replicas.iter().map(Replica::committed).collect()
    }
}

const MOMENT: Duration = Duration::from_millis(100);

#[test]
fn a_record_commits_only_once_every_copy_holds_it() {
    let mut net = Net::new(&[A, B, C], &[A, B, C]);
    net.cut = vec![C];
    net.write(A);
    assert_eq!(net.committed(), [0, 0, 0]);
    net.cut.clear();
    net.pass(MOMENT);
    assert_eq!(net.committed(), [1, 0, 0]);
    net.pass(MOMENT);
    assert_eq!(net.committed(), [1, 1, 1]);
    assert!(net.replicas.iter().all(Replica::is_at_rest));
}

#[test]
fn a_record_waits_for_the_primarys_own_disk() {
    let mut net = Net::new(&[A, B], &[A, B]);
    net.syncs = false;
    net.write(A);
    assert_eq!(net.committed()[A], 0);
}

#[test]
fn a_stalled_backup_is_done_without_only_in_the_next_epoch() {
    let mut net = Net::new(&[A, B, C], &[A, B, C]);
    net.cut = vec![C];
    net.write(A);
    assert_eq!(net.steer(A), None);
    net.pass(Duration::from_secs(6));
    assert_eq!((net.steer(A), net.committed()[A]), (Some(ids(&[A, B])), 0));
    net.new_epoch(&[A, B]);
    assert_eq!(net.committed()[A], 1);
}

#[test]
fn a_partition_that_wants_three_copies_commits_nothing_on_one() {
    let mut net = Net::new(&[A, B], &[A, B, C]);
    net.cut = vec![B];
    net.write(A);
    net.new_epoch(&[A]);
    assert_eq!(net.committed()[A], 0);
    assert!(net.replicas[A].is_serving() && !net.replicas[A].has_quorum());
}

#[test]
fn a_new_primary_makes_the_logs_equal_its_own_before_serving() {
    for (successor, other, kept) in [(B, C, 1), (C, B, 0)] {
        let mut net = Net::new(&[A, B, C], &[A, B, C]);
        net.cut = vec![C];
        net.write(A);
        net.cut = vec![A];
        net.new_epoch(&[successor, other, A]);
        assert!(!net.replicas[successor].is_serving());
        net.new_epoch(&[successor, other]);
        assert!(net.replicas[successor].is_serving());
        assert_eq!((net.committed()[successor], net.replicas[other].last().1), (kept, kept));
    }
}

#[test]
fn a_deposed_primary_cannot_commit() {
    let mut net = Net::new(&[A, B], &[A, B]);
    net.cut = vec![A];
    net.new_epoch(&[B]);
    net.cut.clear();
    net.write(A);
    net.pass(MOMENT);
    assert_eq!((net.committed()[A], net.replicas[B].last().1), (0, 0));
}

#[test]
fn a_joiner_is_required_from_its_snapshot_on_and_added_before_another_is_removed() {
    let mut net = Net::new(&[A, B], &[A, C]);
    net.write(A);
    let image = net.replicas[A].handle_fetch(id(C), 1).unwrap();
    net.write(A);
    assert_eq!(net.steer(A), None);
    assert!(net.replicas[C].install(1, State { last: image.last, ..empty_state() }));
    net.replicas[A].handle_follow(net.now, id(C), 1, image.last.1);
    assert!(net.replicas[A].handle_fetch(id(C), 1).is_none());
    net.deliver();
    assert_eq!(net.steer(A), Some(ids(&[A, B, C])));

    net.cut = vec![C];
    net.write(A);
    assert_eq!(net.committed()[A], 2);
    net.cut.clear();
    net.new_epoch(&[A, B, C]);
    assert_eq!((net.committed()[A], net.steer(A)), (3, Some(ids(&[A, C]))));
}

#[test]
fn a_primary_stops_serving_and_drains_its_log_before_it_proposes_a_successor() {
    let mut net = Net::new(&[A, B], &[B, A]);
    net.cut = vec![B];
    net.write(A);
    assert_eq!(net.steer(A), None);
    assert!(!net.replicas[A].is_serving());
    net.cut.clear();
    net.pass(MOMENT);
    assert_eq!(net.steer(A), Some(ids(&[B, A])));
}
