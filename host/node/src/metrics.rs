//! The figures that a node gives Prometheus.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::atomic::Ordering::Relaxed;

use prometheus_client::encoding::text::encode;
use prometheus_client::metrics::counter::{ConstCounter, Counter};
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::{ConstGauge, Gauge};
use prometheus_client::registry::Registry;
use wasmgrid_cluster::Cluster;
use wasmgrid_model::{Assignment, Memory};
use wasmgrid_net::Endpoint;
use wasmgrid_net::message::{CallInfo, CallKind, NodeReport};

use crate::Services;
use crate::serve::Dispatcher;

/// Every figure, in the OpenMetrics text format.
pub(crate) fn page(dispatcher: &Dispatcher, endpoint: &Endpoint) -> String {
    let (services, requests, report) = (&dispatcher.services, &dispatcher.requests, &dispatcher.report());
    let mut registry = Registry::with_prefix("wasmgrid");
    registry.register("request_seconds", "The time from a request to its last answer", requests.clone());
    registry.register("request_failures", "Requests that ended in an error", requests.failures());
    registry.register("io_requests", "Requests that arrived on each I/O thread", by_thread(endpoint));
    let (expired, evicted) = services.cluster.rows_removed();
    for (name, help, value) in [
        ("failovers", "Partitions taken over from a primary that went down", services.cluster.failovers()),
        ("expired_rows", "Rows that this node has swept away as a primary", expired),
        ("evicted_rows", "Rows that it has evicted", evicted),
        ("modules_received", "Job modules sent to this node", report.modules_received),
        ("changes_sent", "Changes sent to watchers", services.watchers.sent.load(Relaxed)),
        ("peer_received_bytes", "Bytes from other nodes, as QUIC counted them", report.peer_bytes_received),
    ] {
        registry.register(name, help, ConstCounter::new(value));
    }
    for (name, help, value) in gauges(services, report) {
        registry.register(name, help, ConstGauge::new(i64::try_from(value).unwrap_or(i64::MAX)));
    }
    if let Some(port) = dispatcher.postgres.get() {
        let (open, failed) = (ConstGauge::new(port.connections() as i64), ConstCounter::new(port.failed_logins()));
        registry.register("postgres_connections", "Connections to the PostgreSQL port that have logged in", open);
        registry.register("postgres_failed_logins", "Logins there with a wrong name or password", failed);
    }
    let ahead = ConstGauge::new(report.clock_ahead_micros.unwrap_or(0) as f64 / 1e6);
    registry.register("clock_ahead_seconds", "How far this node's clock is ahead of the cluster's time", ahead);
    registry.register("rows", "Rows in this node's copies, backups included", rows(&services.cluster));
    let mut text = String::new();
    encode(&mut text, &registry).expect("a string takes any text");
    text
}

fn gauges(services: &Services, report: &NodeReport) -> [(&'static str, &'static str, u64); 20] {
    let (map, me, calls) = (services.cluster.map(), services.cluster.id(), services.running());
    let partitions =
        |is: &dyn Fn(&Assignment) -> bool| map.assignments().filter(|(_, owners)| is(owners)).count() as u64;
    let nodes = |up| map.members.values().filter(|member| member.up == up).count() as u64;
    let running = |kind| calls.iter().filter(|call| call.kind == kind).count() as u64;
    let transactions = || calls.iter().filter(|call| call.kind == CallKind::Transaction);
    let distinct = |is: &dyn Fn(&CallInfo) -> bool| {
        transactions().filter(|call| is(call)).map(|call| call.id).collect::<BTreeSet<_>>().len() as u64
    };
    let oldest = transactions().map(|call| call.elapsed_micros / 1_000_000).max().unwrap_or(0);
    let is_unavailable = |owners: &Assignment| owners.primary().is_none_or(|node| !map.is_up(node));
    [
        ("leased", "1 if this node holds a lease, without which it serves nothing", report.leased.into()),
        ("raft_leader", "1 if this node leads Raft", report.leader.into()),
        ("nodes_up", "Nodes of the cluster that are up", nodes(true)),
        ("nodes_down", "Nodes of the cluster that are down", nodes(false)),
        ("unavailable_partitions", "Partitions of the cluster with no primary that is up", partitions(&is_unavailable)),
        ("primary_partitions", "Partitions that this node leads", partitions(&|owners| owners.primary() == Some(me))),
        ("backup_partitions", "Its other in-sync copies", partitions(&|owners| owners.backups().contains(&me))),
        ("pending_copies", "Copies still to come or go here", partitions(&|owners| owners.is_pending_on(me))),
        ("memory_used_bytes", "The memory that counts against --max-memory", report.memory_bytes),
        ("memory_writable_bytes", "The use at which writes are refused", Memory::writable(report.memory_bytes_max)),
        ("memory_max_bytes", "The --max-memory", report.memory_bytes_max),
        ("disk_room_bytes", "What writes may still add to the disk", report.disk_room_bytes),
        ("running_jobs", "Jobs that are running or queued here", running(CallKind::Job)),
        ("running_queries", "Queries that are running or queued here", running(CallKind::Query)),
        ("open_transactions", "Transactions that hold or await locks here", distinct(&|_| true)),
        ("waiting_transactions", "Those that wait for another", distinct(&|call| !call.waits_for.is_empty())),
        ("oldest_transaction_seconds", "How long the oldest of them has been here", oldest),
        ("watchers", "Watchers and near caches that follow partitions here", services.watchers.following.load(Relaxed)),
        (
            "kept_change_bytes",
            "The memory of the changes kept for them",
            services.cluster.memory().for_changes().tally(),
        ),
        ("certificate_expiry_seconds", "When its certificate expires, since 1970", report.certificate_expires as u64),
    ]
}

fn by_thread(endpoint: &Endpoint) -> Family<[(&'static str, usize); 1], Counter> {
    let family = Family::<_, Counter>::default();
    for (thread, requests) in endpoint.requests_by_thread().into_iter().enumerate() {
        family.get_or_create(&[("thread", thread)]).inc_by(requests);
    }
    family
}

/// Cache names need no escaping.
fn rows(cluster: &Cluster) -> Family<[(&'static str, String); 1], Gauge> {
    let mut counts = BTreeMap::<_, u64>::new();
    for (cache, rows) in cluster.copies(None).into_iter().flat_map(|copy| copy.rows) {
        *counts.entry(cache).or_default() += rows;
    }
    let family = Family::<_, Gauge>::default();
    for cache in cluster.map().caches.values() {
        family.get_or_create(&[("cache", cache.name.clone())]).set(counts.remove(&cache.id).unwrap_or(0) as i64);
    }
    family
}
