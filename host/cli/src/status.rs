//! `wasmgrid status`: a row for each node, and in words what is wrong and what to do.

use anyhow::Result;
use bytesize::ByteSize;
use serde_json::json;
use wasmgrid_client::{NodeReport, NodeStatus};

use crate::output::{Format, note};
use crate::session::Session;

pub async fn run(session: &Session) -> Result<()> {
    let grid = session.connect().await?;
    let nodes = grid.status().await?;
    print(&nodes, grid.map().version, session)?;
    let health = grid.health(&nodes, &session.cluster()?.1)?;
    health.problems.iter().for_each(note);
    if health.problems.is_empty() && session.format == Format::Table {
        note(health.summary);
    }
    Ok(())
}

fn print(nodes: &[NodeStatus], cluster_version: u32, session: &Session) -> Result<()> {
    let names = ["name", "address", "state", "primary_partitions", "backup_partitions", "pending_copies"];
    let for_people = session.format == Format::Table;
    let more: &[&str] = match for_people {
        true => &["memory", "labels", "zone"],
        false => &[
            "modules_received",
            "memory_bytes",
            "memory_bytes_max",
            "disk_room_bytes",
            "raft_leader",
            "clock_ahead_micros",
            "version",
            "cluster_version",
            "labels",
            "zone",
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
                json!(member.version),
                json!(cluster_version),
                json!(member.labels),
            ]);
        }
        row.push(if for_people { json!(member.zone.as_deref().unwrap_or_default()) } else { json!(member.zone) });
        output.row(&row)?;
    }
    Ok(output.finish()?)
}

fn memory(report: &NodeReport) -> String {
    format!("{} of {}", ByteSize(report.memory_bytes), ByteSize(report.memory_bytes_max))
}
