//! `wasmgrid status`: a row for each node, and in words what is wrong and what to do.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use anyhow::Result;
use bytesize::ByteSize;
use serde_json::json;
use wasmgrid_client::{NodeReport, NodeStatus, TriggerStatus};
use wasmgrid_model::{ClusterMap, Group, Memory, list_numbers};
use wasmgrid_net::message::CLOCK_SPREAD_MICROS_MAX;

use crate::output::{Format, count, note};
use crate::session::Session;

const SECONDS_PER_DAY: i64 = 86_400;
const EXPIRY_WARNING_DAYS: i64 = 30;
/// A node is nearly full when writes have less than this share of their memory left.
const MEMORY_LEFT_WARNING_PERCENT: u64 = 10;
const DISK_ROOM_WARNING_BYTES: u64 = 1 << 30;

pub async fn run(session: &Session) -> Result<()> {
    let grid = session.connect().await?;
    let nodes = grid.status().await?;
    print(&nodes, session)?;

    let (map, now) = (grid.map(), SystemTime::now().duration_since(UNIX_EPOCH)?.as_secs() as i64);
    let mut problems: Vec<String> = nodes.iter().flat_map(|node| node_problems(node, now)).collect();
    let serving: Vec<_> = nodes.iter().filter(|node| node.state() != "down").map(|node| node.member.id).collect();
    problems.extend(map.groups.values().filter_map(|group| group_problem(group, &map, &serving)));
    problems.extend(map.caches.values().filter_map(|cache| Some(format!("{}.", map.check_whole(cache).err()?))));
    problems.extend(nodes.iter().filter_map(|node| lacking_jobs(node, &map)));
    problems.extend(TriggerStatus::all(&map, &nodes)?.iter().filter_map(trigger_problem));
    let pending: usize = nodes.iter().filter(|node| node.state() != "down").map(|node| node.pending_copies).sum();
    if pending > 0 {
        problems
            .push(format!("Copies are being made or moved ({pending} to go). Wait for that before stopping a node."));
    }
    problems.extend(expiry("The certificate of this client", session.cluster()?.1.expires(), now));

    problems.iter().for_each(note);
    if problems.is_empty() && session.format == Format::Table {
        let advice = if nodes.len() < 3 { " It takes three nodes to survive the loss of one." } else { "" };
        note(format_args!("All is well: {} up, and every copy is in sync.{advice}", count(nodes.len(), "node")));
    }
    Ok(())
}

fn print(nodes: &[NodeStatus], session: &Session) -> Result<()> {
    let names = ["name", "address", "state", "primary_partitions", "backup_partitions", "pending_copies"];
    let for_people = session.format == Format::Table;
    let more: &[&str] = match for_people {
        true => &["memory", "labels"],
        false => &[
            "modules_received",
            "memory_bytes",
            "memory_bytes_max",
            "disk_room_bytes",
            "raft_leader",
            "clock_ahead_micros",
            "labels",
        ],
    };
    let mut output = session.output(names.iter().chain(more));
    for node in nodes {
        let (member, report) = (&node.member, node.report.as_ref());
        let mut row = vec![json!(member.name), json!(member.address), json!(node.state())];
        row.extend([node.primary_partitions, node.backup_partitions, node.pending_copies].map(|count| json!(count)));
        if for_people {
            row.extend([json!(report.map(memory).unwrap_or_default()), json!(member.labels.join(", "))]);
        } else {
            row.extend([
                json!(report.map(|report| report.modules_received)),
                json!(report.map(|report| report.memory_bytes)),
                json!(report.map(|report| report.memory_bytes_max)),
                json!(report.map(|report| report.disk_room_bytes)),
                json!(report.map(|report| report.leader)),
                json!(report.and_then(|report| report.clock_ahead_micros)),
                json!(member.labels),
            ]);
        }
        output.row(&row)?;
    }
    Ok(output.finish()?)
}

fn memory(report: &NodeReport) -> String {
    format!("{} of {}", ByteSize(report.memory_bytes), ByteSize(report.memory_bytes_max))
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
            "Node {name} uses {}, and refuses writes at {}. Delete rows, add a node, or raise its --max-memory.",
            memory(report),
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
