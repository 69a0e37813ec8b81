//! The nodes now, and over the last minutes.

use std::collections::{BTreeMap, VecDeque};
use std::convert::Infallible;
use std::time::Duration;

use axum::Json;
use futures::future::join_all;
use parking_lot::Mutex;
use serde::Serialize;
use serde_json::json;
use tokio::time::{Instant, sleep};
use wasmgrid_client::{Grid, NodeStatus};

use crate::{Answer, State};

const SAMPLE_EVERY: Duration = Duration::from_secs(2);
const SPAN: Duration = Duration::from_secs(300);

/// Samples of each node, which are taken only while a page has lately been open.
#[derive(Default)]
pub struct History {
    nodes: Mutex<BTreeMap<String, Series>>,
    last_look: Mutex<Option<Instant>>,
}

#[derive(Default)]
struct Series {
    counted: Option<(Instant, Vec<(u64, u64)>)>,
    samples: VecDeque<(Instant, Sample)>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
struct Sample {
    /// Requests a second.
    rate: f64,
    /// Times in microseconds within which half of them, and 99 in 100, were answered.
    median: Option<u64>,
    slow: Option<u64>,
}

impl History {
    pub async fn keep(&self, grid: &Grid) -> Infallible {
        loop {
            let is_wanted = self.last_look.lock().is_some_and(|look| look.elapsed() < SPAN);
            if is_wanted {
                let map = grid.map();
                join_all(map.members.values().filter(|member| member.up).map(async |member| {
                    let counts = grid.traffic(member).await;
                    self.nodes.lock().entry(member.name.clone()).or_default().add(Instant::now(), counts);
                }))
                .await;
            }
            sleep(SAMPLE_EVERY).await;
        }
    }
}

impl Series {
    fn add(&mut self, now: Instant, counts: Option<Vec<(u64, u64)>>) {
        if let (Some((then, before)), Some(counts)) = (self.counted.take(), &counts) {
            self.samples.extend(Sample::between(&before, counts, now - then).map(|sample| (now, sample)));
        }
        self.counted = counts.map(|counts| (now, counts));
        self.samples.retain(|(at, _)| now - *at < SPAN);
    }
}

impl Sample {
    /// None if the node has restarted in between, or the console has not looked for long.
    fn between(before: &[(u64, u64)], after: &[(u64, u64)], time: Duration) -> Option<Self> {
        let added = before.iter().zip(after).map(|(old, &(bound, new))| Some((bound, new.checked_sub(old.1)?)));
        let added = added.collect::<Option<Vec<_>>>().filter(|_| time < 5 * SAMPLE_EVERY)?;
        let total: u64 = added.iter().map(|(_, count)| count).sum();
        let within = |percent: u64| {
            let mut seen = 0;
            let mut reached = added.iter().filter(|(_, count)| {
                seen += count;
                total > 0 && seen * 100 >= total * percent
            });
            reached.next().map(|(bound, _)| *bound)
        };
        Some(Self { rate: total as f64 / time.as_secs_f64(), median: within(50), slow: within(99) })
    }
}

pub async fn nodes(shared: State) -> Answer {
    *shared.history.last_look.lock() = Some(Instant::now());
    let nodes = shared.watched.status().await?;
    let (health, history) = (shared.watched.health(&nodes, &shared.credentials)?, shared.history.nodes.lock());
    let describe = |node: &NodeStatus| {
        let (member, report) = (&node.member, node.report.as_ref());
        let samples = history.get(&member.name).into_iter().flat_map(|series| &series.samples);
        json!({
            "name": member.name,
            "address": member.address,
            "zone": member.zone,
            "state": node.state(),
            "leader": report.is_some_and(|report| report.leader),
            "primaries": node.primary_partitions,
            "backups": node.backup_partitions,
            "pending": node.pending_copies,
            "memory": report.map(|report| [report.memory_bytes, report.memory_bytes_max]),
            "diskRoom": report.map(|report| report.disk_room_bytes),
            "history": Vec::from_iter(samples.map(|(at, sample)| (at.elapsed().as_secs_f32(), sample))),
        })
    };
    let nodes = Vec::from_iter(nodes.iter().map(describe));
    Ok(Json(json!({ "summary": health.summary, "problems": health.problems, "nodes": nodes, "span": SPAN.as_secs() })))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_sample_is_of_the_requests_since_the_last() {
        let (before, time) = ([(25, 1000), (50, 0), (100, 0)], Duration::from_secs(2));
        let sample = Sample::between(&before, &[(25, 1040), (50, 58), (100, 2)], time);
        assert_eq!(sample, Some(Sample { rate: 50.0, median: Some(50), slow: Some(100) }));
        assert_eq!(Sample::between(&before, &before, time), Some(Sample { rate: 0.0, median: None, slow: None }));
        assert_eq!(Sample::between(&before, &[(25, 3), (50, 0), (100, 0)], time), None);
    }
}
