//! Replicas driven by hand: the test owns the clock, the packets and the disks.

use wasmgrid_model::{ClusterMap, EntryKind, GroupId, LogicalClock, Member, Stamp, WriteId};
use wasmgrid_net::message::{Hold, Room, Way};

use super::*;

const A: usize = 0;
const B: usize = 1;
const C: usize = 2;
const BUDGET: u64 = 1 << 20;

struct Net {
    replicas: Vec<Replica>,
    map: ClusterMap,
    owners: Assignment,
    now: Duration,
    /// Nodes whose packets are lost.
    cut: Vec<usize>,
    syncs: bool,
    /// What writers were told.
    told: Vec<Action>,
    memories: [Memory; 3],
    /// One for all, as the packets would make it.
    clock: LogicalClock,
    holds: [Holds; 3],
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
        let memories = [A, B, C].map(|_| Memory::new(BUDGET));
        let clock = LogicalClock::default();
        let holds = [A, B, C].map(|_| Holds::new(&clock));
        let empty = || Recovered { at, state: empty_state(), pending: Vec::new() };
        let replicas =
            (0..3).map(|node| Replica::new(empty(), id(node), true, &memories[node], &holds[node])).collect();
        let members = (0..3).map(|node| (id(node), Member { id: id(node), up: true, ..Member::default() })).collect();
        let (map, owners) = (
            ClusterMap { members, ..ClusterMap::default() },
            Assignment { wanted: ids(wanted), ..Assignment::default() },
        );
        let mut net = Self {
            replicas,
            map,
            owners,
            now: Duration::ZERO,
            cut: Vec::new(),
            syncs: true,
            told: Vec::new(),
            memories,
            clock,
            holds,
        };
        net.new_epoch(in_sync);
        net
    }

    fn new_epoch(&mut self, in_sync: &[usize]) {
        (self.owners.epoch, self.owners.in_sync) = (self.owners.epoch + 1, ids(in_sync));
        self.clock.reach_map(self.owners.epoch);
        for node in (0..3).filter(|node| !self.cut.contains(node)) {
            self.replicas[node].set_owners(self.now, &self.owners);
        }
        self.deliver();
    }

    fn claim(&mut self, node: usize, keys: &[u64]) -> (TurnId, bool) {
        self.replicas[node].claim(Keys::of(keys.iter().copied()), "a test".into()).unwrap()
    }

    fn write_in(&mut self, node: usize, turn: TurnId, growth_bytes: u64, room: Option<Room>) -> Result<(), Refusal> {
        let id = WriteId::Auto { caller: self.owners.epoch, stamp: 1 };
        let write =
            Write { kind: EntryKind::Write { id, answer: Vec::new(), changes: Vec::new() }, growth_bytes, time: 1 };
        self.replicas[node].write(self.now, turn, write, None, |other| room.filter(|_| other == self::id(B)))?;
        self.deliver();
        Ok(())
    }

    /// Writes a key of its own.
    fn write(&mut self, node: usize) {
        let (turn, _) = self.claim(node, &[100 + self.replicas[node].last().1]);
        self.write_in(node, turn, 1, None).unwrap();
    }

    /// Has a copy that is outside compare itself with the primary, and follow if the log is enough.
    fn rejoin(&mut self, node: usize, primary: usize) -> Way {
        let (epoch, positions) = (self.owners.epoch, self.replicas[node].positions());
        let way = self.replicas[primary].handle_compare(id(node), epoch, &positions, BUDGET).unwrap();
        if let Way::Log { from } = way {
            assert!(self.replicas[node].resume(epoch, from));
            self.replicas[primary].handle_follow(self.now, id(node), epoch, from.1);
            self.deliver();
        }
        way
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
                    let (end, lost) = (append.end(), self.cut.contains(&from) || self.cut.contains(&(to.0 as usize)));
                    let held = if lost { None } else { self.replicas[to.0 as usize].handle_append(append) };
                    self.replicas[from].handle_held(self.now, to, end, held);
                }
                Action::Sync { epoch, seq } if self.syncs => self.replicas[from].handle_stored(epoch, seq),
                Action::Proceed(_) | Action::Abandon(_) => self.told.push(action),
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
fn an_entry_commits_only_once_every_copy_holds_it() {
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
fn an_entry_waits_for_the_primarys_own_disk() {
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

#[test]
fn a_write_of_several_keys_holds_up_only_those_keys_until_it_commits() {
    let mut net = Net::new(&[A, B], &[A, B]);
    net.cut = vec![B];
    let (first, _) = net.claim(A, &[1, 2]);
    net.write_in(A, first, 1, None).unwrap();
    let ((_, other), (second, same)) = (net.claim(A, &[3, 4]), net.claim(A, &[2, 5]));
    assert_eq!((other, same, net.write_in(A, second, 1, None)), (true, false, Err(Refusal::NotPrimary)));
    net.pass(Duration::from_secs(9));
    assert_eq!(std::mem::take(&mut net.told), [Action::Abandon(first)]);
    net.cut.clear();
    net.pass(MOMENT);
    assert_eq!(net.told, [Action::Proceed(second)]);
}

#[test]
fn a_write_goes_at_once_only_on_free_keys_and_holds_them_until_it_commits() {
    let mut net = Net::new(&[A, B], &[A, B]);
    let write = || Write { kind: EntryKind::Rows(Vec::new()), growth_bytes: 1, time: 1 };
    let (keys, full) = (Keys::of([1, 2].into_iter()), Room { memory_bytes: 0, disk_bytes: 0, delete_bytes: 0 });
    let free = |net: &Net| [1, 2, 3].map(|key| net.replicas[A].is_free(key));
    assert_eq!(net.replicas[A].write_at_once(net.now, keys.clone(), write(), |_| Some(full)), Err(write().kind));
    assert_eq!((free(&net), net.replicas[B].is_free(1)), ([true; 3], false));
    let turn = net.replicas[A].write_at_once(net.now, keys, write(), |_| None).unwrap();
    assert_eq!(free(&net), [false, false, true]);
    net.deliver();
    assert_eq!((free(&net), net.told), ([true; 3], vec![Action::Proceed(turn)]));
}

#[test]
fn a_turn_outlasts_a_new_epoch_but_not_a_break_in_the_lead() {
    let mut net = Net::new(&[A, B], &[A, B]);
    let (turn, _) = net.claim(A, &[1]);
    net.new_epoch(&[A, B]);
    assert_eq!(net.replicas[A].check_turn(turn), Ok(()));
    net.new_epoch(&[B, A]);
    net.new_epoch(&[A, B]);
    assert_eq!((net.replicas[A].check_turn(turn), net.told), (Err(Refusal::NotPrimary), vec![Action::Abandon(turn)]));
}

#[test]
fn a_write_needs_room_on_every_copy_and_a_delete_only_its_own_share_of_the_disk() {
    let mut net = Net::new(&[A, B], &[A, B]);
    let (turn, _) = net.claim(A, &[1]);
    let room = |memory_bytes, disk_bytes, delete_bytes| Some(Room { memory_bytes, disk_bytes, delete_bytes });
    assert_eq!(net.write_in(A, turn, 5000, room(5000, 500, 500)), Err(Refusal::Memory(id(B))));
    assert_eq!(net.write_in(A, turn, 5000, room(6000, 0, 500)), Err(Refusal::Disk(id(B))));
    assert_eq!(net.write_in(A, turn, 0, room(0, 0, 0)), Err(Refusal::DiskForDeletes(id(B))));
    assert_eq!((net.write_in(A, turn, 0, room(0, 0, 500)), net.committed()[A]), (Ok(()), 1));
}

#[test]
fn a_backup_holds_an_entry_that_widens_rows_only_once_it_has_reserved_its_growth() {
    let mut net = Net::new(&[A, B], &[A, B]);
    let mut taken = net.memories[B].reservation();
    taken.set(2 * BUDGET);
    net.cut = vec![B];
    net.write(A);
    let (turn, _) = net.claim(A, &[1]);
    net.write_in(A, turn, BUDGET / 2, None).unwrap();
    net.cut.clear();
    net.pass(MOMENT);
    assert_eq!((net.committed()[A], net.replicas[B].last().1), (1, 1));
    drop(taken);
    net.pass(MOMENT);
    net.replicas[B].count_memory();
    assert!(net.committed()[A] == 2 && net.memories[B].used() > BUDGET / 2);
}

#[test]
fn stamps_rise_with_a_snapshot_or_a_change_of_primary() {
    let mut net = Net::new(&[A, B, C], &[A, B, C]);
    net.new_epoch(&[A, B]);
    (0..2).for_each(|_| net.write(A));
    net.replicas[A].promise(net.clock.now());
    net.write(A);
    net.new_epoch(&[B, A]);
    net.write(B);
    let stamps: Vec<_> = net.replicas[B].committed_after((0, 0)).unwrap().iter().map(|entry| entry.stamp).collect();
    assert_eq!(stamps, [(2, 0), (2, 0), (2, 1), (3, 0)].map(|(map_index, counter)| Stamp { map_index, counter }));
}

#[test]
fn an_old_primary_drops_what_never_committed_and_catches_up_from_the_log() {
    let mut net = Net::new(&[A, B, C], &[A, B, C]);
    net.write(A);
    net.cut = vec![A];
    net.write(A);
    net.new_epoch(&[B, C]);
    (0..3).for_each(|_| net.write(B));
    net.cut.clear();
    net.new_epoch(&[C, B]);
    assert_eq!((net.replicas[A].last(), net.rejoin(A, C)), ((1, 2), Way::Log { from: (1, 1) }));
    assert_eq!((net.replicas[A].state.last, net.steer(C)), ((2, 4), Some(ids(&[C, B, A]))));
}

#[test]
fn a_copy_needs_a_snapshot_if_the_entries_are_gone_or_it_has_committed_others() {
    let mut net = Net::new(&[A, B, C], &[A, B, C]);
    net.new_epoch(&[A, B]);
    (0..1000).for_each(|_| net.write(A));
    assert!(matches!(net.rejoin(C, A), Way::Snapshot { .. }));

    // As after `cache recover` from a copy that was behind.
    let mut net = Net::new(&[A], &[A, B]);
    net.write(A);
    net.new_epoch(&[B]);
    (0..2).for_each(|_| net.write(B));
    assert!(matches!(net.rejoin(A, B), Way::Snapshot { .. }));
}

#[test]
fn a_snapshot_waits_for_its_entries_and_is_the_same_on_a_successor_that_was_held() {
    let mut net = Net::new(&[A, B, C], &[A, B, C]);
    let held = [A, B].map(|node| net.holds[node].take(Hold::FromNow));
    let stamp = held[A].stamp();
    let seen = |net: &Net, node: usize| net.replicas[node].view_at(stamp).map(|view| view.last.1);
    net.cut = vec![C];
    net.write(A);
    net.replicas[A].promise(stamp);
    net.write(A);
    assert!(!net.replicas[A].has_committed(stamp));
    net.cut.clear();
    net.pass(MOMENT);
    assert_eq!((net.committed()[A], net.replicas[A].has_committed(stamp), seen(&net, A)), (2, true, Some(1)));

    net.cut = vec![A];
    net.new_epoch(&[B, C]);
    net.write(B);
    assert_eq!([B, C].map(|node| seen(&net, node)), [Some(1), None]);
    drop(held);
    assert_eq!(seen(&net, B), None);
}

#[test]
fn a_move_waits_for_a_lasting_snapshot_that_the_new_copy_lacks_but_not_for_long() {
    for given_up in [false, true] {
        let mut net = Net::new(&[A], &[B]);
        let held = net.holds[A].take(Hold::Lasting(net.clock.now()));
        net.replicas[A].promise(held.stamp());
        net.write(A);
        let image = net.replicas[A].handle_fetch(id(B), 1).unwrap();
        assert!(net.replicas[B].install(1, State { last: image.last, ..empty_state() }));
        net.replicas[A].handle_follow(net.now, id(B), 1, image.last.1);
        net.new_epoch(&[A, B]);
        assert!(net.replicas[B].view_at(held.stamp()).is_none());
        assert_eq!((net.steer(A), net.replicas[A].is_at_rest()), (None, false));
        if given_up {
            drop(held)
        } else {
            net.pass(Duration::from_secs(61))
        }
        assert_eq!(net.steer(A), Some(ids(&[B, A])));
    }
}
