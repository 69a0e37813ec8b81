//! What is wrong with a cluster, and what to do, in words.

use std::time::{Duration, SystemTime};

use bytesize::ByteSize;
use wasmgrid_model::{ClusterMap, Group, Memory, Result, count, list_numbers};
use wasmgrid_net::Credentials;
use wasmgrid_net::message::CLOCK_SPREAD_MICROS_MAX;

use crate::{Grid, NodeStatus, TriggerStatus};

const SECONDS_PER_DAY: i64 = 86_400;
const EXPIRY_WARNING_DAYS: i64 = 30;
/// A node is nearly full when writes have less than this share of their memory left.
const MEMORY_LEFT_WARNING_PERCENT: u64 = 10;
const DISK_ROOM_WARNING_BYTES: u64 = 1 << 30;

/// A cluster's state, for people.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Health {
    /// Each thing that is wrong, with what to do.
    pub problems: Vec<String>,
    /// The first of those, or that all is well.
    pub summary: String,
}

impl Grid {
    /// Judges what [`Grid::status`] gave, and the caller's own credentials.
    pub fn health(&self, nodes: &[NodeStatus], credentials: &Credentials) -> Result<Health> {
        let (map, now) = (self.map(), SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs() as i64);
        let mut problems: Vec<String> = nodes.iter().flat_map(|node| node_problems(node, now)).collect();
        let serving: Vec<_> = nodes.iter().filter(|node| node.state() != "down").map(|node| node.member.id).collect();
        problems.extend(map.groups.values().filter_map(|group| group_problem(group, &map, &serving)));
        problems.extend(map.caches.values().filter_map(|cache| Some(format!("{}.", map.check_whole(cache).err()?))));
        problems.extend(nodes.iter().filter_map(|node| lacking_jobs(node, &map)));
        problems.extend(TriggerStatus::all(&map, nodes)?.iter().filter_map(trigger_problem));
        let pending: usize = nodes.iter().filter(|node| node.state() != "down").map(|node| node.pending_copies).sum();
        if pending > 0 {
            problems.push(format!(
                "Copies are being made or moved ({pending} to go). Wait for that before stopping a node."
            ));
        }
        problems.extend(upgrade_problem(nodes, map.version));
        problems.extend(expiry("The certificate of this client", credentials.expires(), now));
        let summary = problems.first().cloned().unwrap_or_else(|| {
            let advice = if nodes.len() < 3 { " It takes three nodes to survive the loss of one." } else { "" };
            format!("All is well: {} up, and every copy is in sync.{advice}", count(nodes.len(), "node"))
        });
        Ok(Health { problems, summary })
    }
}

fn node_problems(node: &NodeStatus, now: i64) -> Vec<String> {
    let (name, address) = (&node.member.name, &node.member.address);
    let Some(report) = &node.report else {
        let what = if node.member.up { "does not answer" } else { "is down" };
        return vec![format!(
            "Node {name} at {address} {what}. Start it again, or if it is gone for good, run `wasmgrid remove-node {name}`."
        )];
    };
    let mut problems =
        Vec::from_iter(expiry(&format!("The certificate of node {name}"), report.certificate_expires, now));
    if !report.leased {
        problems.push(format!(
            "Node {name} runs, but serves nothing while it cannot reach a majority. Start the nodes that are down, or \
             mend the network between them."
        ));
    }
    problems.extend(report.clock_ahead_micros.and_then(|ahead| clock_problem(name, ahead)));
    if node.member.leaving {
        problems.push(format!("Node {name} is being removed. Keep it running until it is no longer listed."));
    }
    let for_writes = Memory::new(report.memory_bytes_max).room_for_writes();
    let left = for_writes.saturating_sub(report.memory_bytes);
    if left < for_writes / 100 * MEMORY_LEFT_WARNING_PERCENT {
        problems.push(format!(
            "Node {name} uses {} of {}, and refuses writes at {}. Delete rows, add a node, or raise its --max-memory.",
            ByteSize(report.memory_bytes),
            ByteSize(report.memory_bytes_max),
            ByteSize(for_writes)
        ));
    }
    if report.disk_room_bytes < DISK_ROOM_WARNING_BYTES {
        problems.push(format!(
            "Node {name} has {} of disk left, and refuses writes when that is gone. Free some space there.",
            ByteSize(report.disk_room_bytes)
        ));
    }
    problems
}

fn upgrade_problem(nodes: &[NodeStatus], version: u32) -> Option<String> {
    // Version 1 was not noted in the map.
    let version = version.max(1);
    let newest = nodes.iter().map(|node| node.member.version).max().filter(|&newest| newest > version)?;
    let behind: Vec<&str> = nodes.iter().filter(|it| it.member.version < newest).map(|it| &*it.member.name).collect();
    (!behind.is_empty()).then(|| {
        format!(
            "An upgrade to version {newest} is under way, and has yet to reach {}. The cluster keeps to version \
             {version} until it has.",
            behind.join(", ")
        )
    })
}

fn lacking_jobs(node: &NodeStatus, map: &ClusterMap) -> Option<String> {
    let lacking = node.report.as_ref()?.deployments_lacking.iter().filter_map(|id| map.deployments.get(id));
    let (name, jobs) = (&node.member.name, lacking.map(|it| format!("`{}`", it.name)).collect::<Vec<_>>().join(", "));
    (!jobs.is_empty()).then(|| {
        format!(
            "Node {name} has yet to take in deployed jobs ({jobs}). If that lasts, see its log, and deploy them again."
        )
    })
}

fn trigger_problem(trigger: &TriggerStatus) -> Option<String> {
    let (name, keys, error) = (&trigger.name, count(trigger.failing_keys, "key"), trigger.error.as_ref()?);
    Some(format!(
        "Trigger `{name}` is failing for {keys}, and keeps trying. Mend the rows, or deploy a mended job. For {error}"
    ))
}

fn clock_problem(name: &str, ahead_micros: i64) -> Option<String> {
    let far = humantime::format_duration(Duration::from_secs(ahead_micros.unsigned_abs() / 1_000_000));
    let way = if ahead_micros > 0 { "ahead of" } else { "behind" };
    (ahead_micros.abs() > CLOCK_SPREAD_MICROS_MAX).then(|| {
        format!("The clock of node {name} is {far} {way} the cluster's time. Rows expire by the others' clocks; set its own.")
    })
}

/// The gravest thing that is wrong with a group, when only the nodes `serving` do.
fn group_problem(group: &Group, map: &ClusterMap, serving: &[wasmgrid_model::NodeId]) -> Option<String> {
    let name = &group.name;
    let recover = format!("`wasmgrid cache recover {name} --accept-data-loss`");
    let partitions = || (0..).zip(&group.partitions);
    let lost = list_numbers(partitions().filter(|(_, owners)| owners.in_sync.is_empty()).map(|(at, _)| at));
    if !lost.is_empty() {
        return Some(format!(
            "Partitions {lost} of `{name}` have lost every copy. To go on without them, run {recover}."
        ));
    }
    let stranded = || partitions().filter(|(_, owners)| !owners.in_sync.iter().any(|node| serving.contains(node)));
    let mut holders: Vec<&str> =
        stranded().flat_map(|(_, owners)| &owners.in_sync).map(|&id| map.name_of(id)).collect();
    holders.sort_unstable();
    holders.dedup();
    if !holders.is_empty() {
        let last_resort =
            if serving.is_empty() { String::new() } else { format!(", or as a last resort run {recover}") };
        return Some(format!(
            "Partitions {} of `{name}` are unavailable. Bring back the nodes that hold them ({}){last_resort}.",
            list_numbers(stranded().map(|(at, _)| at)),
            holders.join(", ")
        ));
    }
    let short = partitions().filter(|(_, owners)| owners.in_sync.len() < owners.wanted.len()).count();
    (short > 0)
        .then(|| format!("`{name}` is short of a copy in {}, so it would survive less.", count(short, "partition")))
}

fn expiry(whose: &str, expires: i64, now: i64) -> Option<String> {
    let when = match (expires - now).div_euclid(SECONDS_PER_DAY) {
        EXPIRY_WARNING_DAYS.. => return None,
        ..0 => "has expired".to_owned(),
        0 => "expires within a day".to_owned(),
        days => format!("expires in {}", count(days, "day")),
    };
    Some(format!(
        "{whose} {when}. Run `wasmgrid certs` on the folder that has authority.pem, and hand out the new files."
    ))
}

#[cfg(test)]
mod tests {
    use wasmgrid_model::{Assignment, GroupId, Member, NodeId};

    use super::*;

    #[test]
    fn a_certificate_is_remarked_on_a_month_ahead() {
        let remark = |days: i64| expiry("It", days * SECONDS_PER_DAY + 5, 0).unwrap_or_default();
        assert_eq!(remark(30), "");
        assert!(remark(29).starts_with("It expires in 29 days. Run `wasmgrid certs`"));
        assert!(remark(-1).starts_with("It has expired."));
    }

    #[test]
    fn a_clock_that_is_far_off_is_named() {
        assert_eq!(clock_problem("n1", -900_000), None);
        assert!(clock_problem("n1", -3_600_000_123).unwrap().starts_with("The clock of node n1 is 1h behind"));
    }

    #[test]
    fn a_group_is_judged_by_its_worst_partition() {
        let (a, b) = (NodeId(1), NodeId(2));
        let mut map = ClusterMap::default();
        map.members.insert(b, Member { id: b, name: "n2".into(), ..Member::default() });
        let problem = |in_sync: &[NodeId]| {
            let owners =
                |in_sync: &[NodeId]| Assignment { epoch: 1, in_sync: in_sync.to_vec(), wanted: vec![a, b], emptied: 0 };
            let partitions = vec![owners(&[a, b]), owners(in_sync)];
            let (id, name) = (GroupId(1), "g".to_owned());
            let group = Group { id, name, replicated: false, backups: 1, memory_only: false, label: None, partitions };
            group_problem(&group, &map, &[a]).unwrap_or_default()
        };
        assert_eq!(problem(&[a, b]), "");
        assert!(problem(&[a]).contains("short of a copy in 1 partition"));
        assert!(
            problem(&[b]).contains("Partitions 1 of `g` are unavailable. Bring back the nodes that hold them (n2)")
        );
        assert!(problem(&[]).contains("cache recover g --accept-data-loss"));
    }
}
