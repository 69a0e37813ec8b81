//! Runs in which a seed picks the faults.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use crate::dealings::Dealings;
use crate::journal;
use crate::leases::Leases;
use crate::network::{Host, Weather, links_between, links_from};
use crate::process::Outcome;
use crate::seeds::Summary;
use crate::sim::{CLIENTS, Sim, name};
use crate::traffic::Traffic;
use crate::triggers::Triggered;
use crate::watchers::Watchers;

/// How long faults keep coming, in simulated time.
const STORM: Duration = Duration::from_secs(14);
/// Only one seed in this many runs jobs, since compiling them costs more than all the rest.
const JOBS_EVERY: u64 = 8;
const NODES_MAX: usize = 5;

/// What ends a fault.
type Cure = Box<dyn FnOnce(&mut Sim)>;

struct Storm {
    sim: Sim,
    /// By when they are due, then by their number.
    cures: BTreeMap<(Duration, usize), Cure>,
    faults: usize,
    removal: Option<(Host, Outcome<()>)>,
    /// Whether a file was destroyed, which may have held the only copy in sync.
    vandalised: bool,
}

/// Panics if a promise is broken.
pub fn run(seed: u64) -> Summary {
    let mut sim = Sim::with_clocks(seed, [3, 3, 3, 4, 5][seed as usize % 5], seed.is_multiple_of(3));
    let mut dealings = Dealings::start(&mut sim, seed % (2 * JOBS_EVERY) == JOBS_EVERY / 2);
    let mut traffic = Traffic::start(&mut sim, seed.is_multiple_of(JOBS_EVERY));
    let mut watchers = Watchers::start(&mut sim);
    let triggered = seed.is_multiple_of(JOBS_EVERY).then(|| Triggered::start(&mut sim));
    let leases = (seed % 4 == 3 || seed % 12 == 6).then(|| Leases::start(&mut sim, seed % 16 == 7));
    let mut storm = Storm { sim, cures: BTreeMap::new(), faults: 0, removal: None, vandalised: false };
    storm.rage();
    let Storm { mut sim, removal, vandalised, .. } = storm;
    // The clients go on while the cluster recovers.
    sim.pass(Duration::from_secs(2));
    traffic.stop(&mut sim);
    dealings.stop(&mut sim);
    let had_trigger = triggered.map(|triggered| triggered.stop(&mut sim)).is_some();
    watchers.stop_writing(&mut sim);
    let lives = leases.map(|leases| leases.stop(&mut sim));
    check(&traffic, &dealings);

    let lost = recover_lost(&mut sim, vandalised);
    if let Some((node, left)) = removal {
        sim.wait(left);
        sim.kill(node);
    }
    sim.settle();
    traffic.check_at_rest(&mut sim, &lost);
    dealings.check_at_rest(&mut sim, &lost);
    check(&traffic, &dealings);
    watchers.check_at_rest(&mut sim, &lost);
    if had_trigger && !lost.iter().any(|group| group == "holders") {
        Triggered::check_at_rest(&mut sim);
    }
    if let Some(lives) = lives {
        sim.note(format_args!("{lives} rows were seen to expire"));
        // Its copies are not at rest while it has rows to remove.
        sim.run(|grid| async move { grid.drop_cache("leases").await }).unwrap();
    }
    check_copies_agree(&mut sim);
    assert!(vandalised || !journal::text().contains("copied again"), "a crash passed for damage");
    Summary { answers: (traffic.history.answers() + dealings.lists.answers()) as u64, digest: sim.digest() }
}

fn check(traffic: &Traffic, dealings: &Dealings) {
    if let Some(violation) = traffic.history.violation().or_else(|| dealings.lists.violation()) {
        panic!("{violation}");
    }
}

fn check_copies_agree(sim: &mut Sim) {
    // Backups hear of the last commit a moment later.
    sim.pass(Duration::from_millis(300));
    let copies = sim.run(|grid| async move { grid.copies(None).await }).unwrap();
    let (map, mut seen) = (sim.grid(CLIENTS[0]).map(), BTreeMap::new());
    for (node, copy) in copies.iter().flat_map(|(node, copies)| copies.iter().map(move |copy| (node, copy))) {
        if map.assignment(copy.at).is_ok_and(|owners| owners.in_sync.contains(node)) {
            let held = (copy.last, &copy.rows);
            assert_eq!(*seen.entry(copy.at).or_insert(held), held, "the copies of {} differ", map.describe(copy.at));
        }
    }
}

/// Once all nodes are back, recovers the groups that have lost a partition, and returns their names.
fn recover_lost(sim: &mut Sim, vandalised: bool) -> Vec<String> {
    let mut waiting = sim.nodes();
    let deadline = sim.now + Duration::from_secs(30);
    while !waiting.is_empty() {
        assert!(sim.now < deadline, "nodes {waiting:?} do not come up");
        // One that was stopping may have ended since.
        sim.nodes().into_iter().for_each(|node| sim.start(node));
        let status = sim.run(|grid| async move { grid.status().await }).unwrap_or_default();
        waiting = sim.nodes();
        waiting.retain(|&node| !status.iter().any(|up| up.member.name == name(node) && up.state() == "up"));
        // A node that is no member yet and knows no living address can only be started again with a new list.
        let is_stranger = |node| !status.is_empty() && status.iter().all(|known| known.member.name != name(node));
        if let Some(&node) = waiting.iter().find(|&&node| is_stranger(node) && sim.has_only_dead_seeds(node)) {
            sim.kill(node);
        }
        sim.pass(Duration::from_millis(100));
    }
    let map = sim.run(|grid| async move { grid.refresh().await }).unwrap();
    let lost = map.assignments().filter(|(_, owners)| owners.in_sync.is_empty()).map(|(at, _)| at.group);
    let lost = lost.collect::<BTreeSet<_>>().into_iter().map(|group| &map.groups[&group]);
    let recover = |group: &std::sync::Arc<wasmgrid_model::Group>| {
        assert!(group.memory_only || vandalised, "`{}` lost a partition, though no disk lost anything", group.name);
        let name = group.name.clone();
        sim.run(|grid| async move { grid.recover_cache(&name).await }).unwrap();
        group.name.clone()
    };
    lost.map(recover).collect()
}

impl Storm {
    /// Brings on faults, which may overlap, then ends them all.
    fn rage(&mut self) {
        let (end, mut next) = (self.sim.now + STORM, self.sim.now);
        let gap_ms_max = [1200, 3000, 5000][self.sim.random.usize(..3)];
        while self.sim.now < end {
            if self.sim.now >= next {
                self.strike();
                next += Duration::from_millis(self.sim.random.u64(..gap_ms_max));
            }
            while let Some(due) = self.cures.first_entry().filter(|first| first.key().0 <= self.sim.now) {
                due.remove()(&mut self.sim);
            }
            self.sim.pass(Duration::from_millis(5));
        }
        while let Some((_, cure)) = self.cures.pop_first() {
            cure(&mut self.sim);
        }
    }

    fn strike(&mut self) {
        let mut nodes = self.sim.others(&CLIENTS);
        self.sim.random.shuffle(&mut nodes);
        let node = nodes[0];
        let cure: Cure = match self.sim.random.u8(..24) {
            0..=5 => self.end_process(node),
            6 => self.crash_all(nodes),
            7..=8 => {
                self.sim.set_paused(node, true);
                Box::new(move |sim| sim.set_paused(node, false))
            }
            9..=14 => self.split(&nodes),
            15..=16 => self.spoil_weather(),
            17 => self.slow_disk(node),
            18 => self.vandalise(node),
            19 => self.slow_every_disk(nodes),
            20..=21 => self.change_addresses(nodes),
            _ => return self.change_members(),
        };
        // Shorter than a lease, about as long, longer, and long enough for the node to be replaced.
        let lengths = [0..500, 1500..2600, 1500..2600, 2600..6000, 2600..6000, 2600..6000, 10_000..14_000];
        let length = self.sim.random.choice(lengths).map(|range| self.sim.random.u64(range)).unwrap();
        self.faults += 1;
        self.cures.insert((self.sim.now + Duration::from_millis(length), self.faults), cure);
    }

    fn end_process(&mut self, node: Host) -> Cure {
        match self.sim.random.u8(..6) {
            0 => self.sim.kill(node),
            1 => self.sim.stop(node),
            2 | 3 => self.sim.crash(node),
            _ => self.crash_in_a_write(node),
        }
        restart(vec![node])
    }

    fn crash_in_a_write(&mut self, node: Host) {
        self.sim.note(format_args!("n{node} is to crash in a write"));
        self.sim.disk(node).fail_after(self.sim.random.u32(1..30));
    }

    fn crash_all(&mut self, nodes: Vec<Host>) -> Cure {
        nodes.iter().for_each(|&node| self.sim.crash(node));
        restart(nodes)
    }

    fn split(&mut self, nodes: &[Host]) -> Cure {
        let random = &mut self.sim.random;
        let mut side = nodes[..random.usize(1..=nodes.len() / 2)].to_vec();
        let (kind, client) = (random.u8(..6), CLIENTS[random.usize(..CLIENTS.len())]);
        side.extend((random.u8(..4) > 0).then_some(client));
        let rest = self.sim.others(&side);
        let (how, links) = match kind {
            0 => (format!("{side:?} cannot send"), links_from(&side, &rest)),
            1 => (format!("{side:?} cannot hear"), links_from(&rest, &side)),
            2 => (format!("{:?} cannot reach each other", &nodes[..2]), links_between(&nodes[..1], &nodes[1..2])),
            3 => (format!("{client} cannot hear n{}", nodes[0]), links_from(&nodes[..1], &[client])),
            _ => (format!("{side:?} are cut off"), links_between(&side, &rest)),
        };
        self.sim.note(&how);
        self.sim.network.cut(&links);
        Box::new(move |sim| {
            sim.note(format_args!("no longer: {how}"));
            sim.network.mend(&links);
        })
    }

    fn spoil_weather(&mut self) -> Cure {
        let random = &mut self.sim.random;
        let delay_max = Duration::from_millis([30, 300, 3000][random.usize(..3)]);
        let weather = Weather { lost: random.f64() * 0.3, late: random.f64() * 0.5, delay_max };
        self.sim.note(format_args!("{weather:?}"));
        self.sim.network.set_weather(weather);
        Box::new(|sim| {
            sim.note("the weather clears");
            sim.network.set_weather(Weather::default());
        })
    }

    fn slow_disk(&mut self, node: Host) -> Cure {
        let delay = Duration::from_millis([50, 300, 1500][self.sim.random.usize(..3)]);
        self.sim.note(format_args!("the disk of n{node} takes up to {delay:?}"));
        self.sim.disk(node).set_delay(delay);
        Box::new(move |sim| sim.disk(node).set_delay(Duration::from_millis(2)))
    }

    fn slow_every_disk(&mut self, nodes: Vec<Host>) -> Cure {
        let delay = Duration::from_millis([300, 1000][self.sim.random.usize(..2)]);
        self.sim.note(format_args!("every disk takes {delay:?}"));
        nodes.iter().for_each(|&node| self.sim.disk(node).set_delays(delay..=delay));
        Box::new(move |sim| nodes.iter().for_each(|&node| sim.disk(node).set_delay(Duration::from_millis(2))))
    }

    /// Ends some nodes or all, which come back at other addresses.
    fn change_addresses(&mut self, mut nodes: Vec<Host>) -> Cure {
        nodes.truncate(self.sim.random.usize(1..=nodes.len()));
        for &node in &nodes {
            self.sim.kill(node);
            self.sim.change_address(node);
        }
        restart(nodes)
    }

    /// Destroys the log or a checkpoint, once in a run.
    fn vandalise(&mut self, node: Host) -> Cure {
        self.sim.crash(node);
        let disk = self.sim.disk(node);
        let mut files = disk.files();
        files.retain(|name, _| name.starts_with("log") || name.starts_with("checkpoint"));
        if let Some(file) = self.sim.random.choice(files.into_keys()).filter(|_| !self.vandalised) {
            self.sim.note(format_args!("destroy {file} of n{node}"));
            self.vandalised = true;
            if self.sim.random.bool() { disk.delete(&file) } else { disk.damage(&file, |bytes| bytes.truncate(20)) }
        }
        restart(vec![node])
    }

    fn change_members(&mut self) {
        let map = self.sim.grid(CLIENTS[0]).map();
        let mut members = self.sim.nodes();
        let count = members.len();
        members.retain(|&node| map.member_named(&name(node)).is_ok());
        if members.len() > 3 && self.removal.is_none() && self.sim.random.u8(..3) > 0 {
            let node = self.sim.random.choice(members).unwrap();
            self.removal = Some((node, self.sim.dismiss(node)));
        } else if count < NODES_MAX {
            self.sim.add_node();
        }
    }
}

/// Starts these nodes again, also if they have yet to end.
fn restart(nodes: Vec<Host>) -> Cure {
    Box::new(move |sim| {
        for node in nodes {
            sim.kill(node);
            sim.start(node);
        }
    })
}
