//! The `sys` views: the catalog and the cluster, as tables.

use std::collections::HashMap;

use wasmgrid_client::Grid;
use wasmgrid_model::{Assignment, ClusterMap, ColumnDef, NodeId, Result, unknown_name};
use wasmgrid_record::{AsValue, Batch};

/// Each view's name and columns.
const VIEWS: [(&str, Kind, &str); 9] = [
    (
        "cache_groups",
        Kind::Groups,
        "cache_group_id int, cache_group_name text, cache_mode text, partitions_count int, backups int, \
         memory_only bool, on_nodes text",
    ),
    (
        "caches",
        Kind::Caches,
        "cache_id int, cache_name text, cache_group_id int, cache_group_name text, parent_name text, \
         key_columns text, affinity_column text, columns text",
    ),
    ("calls", Kind::Calls, "call_id text, kind text, what text, nodes text, elapsed_ms int"),
    ("indexes", Kind::Indexes, "cache_name text, column_name text"),
    (
        "jobs",
        Kind::Jobs,
        "job_name text, function_name text, writes bool, reduces bool, module_hash text, module_bytes int",
    ),
    ("nodes", Kind::Nodes, "node_id text, node_name text, address text, state text, labels text, zone text"),
    (
        "partition_states",
        Kind::Copies,
        "cache_group_id int, partition_id int, node_id text, node_name text, state text, is_primary bool, \
         row_count int, bytes int, reads int, writes int",
    ),
    ("transactions", Kind::Transactions, "call_id text, what text, nodes text, age_ms int, waits_for text"),
    (
        "triggers",
        Kind::Triggers,
        "trigger_name text, cache_name text, job text, writes text, state text, pending_keys int, failing_keys int, \
         error text",
    ),
];

#[derive(Clone, Copy, Debug)]
enum Kind {
    Groups,
    Caches,
    Calls,
    Indexes,
    Jobs,
    Nodes,
    Copies,
    Transactions,
    Triggers,
}

pub struct View {
    kind: Kind,
    pub columns: Vec<ColumnDef>,
}

impl View {
    pub fn named(name: &str) -> Result<Self> {
        let found = VIEWS.iter().find(|(known, ..)| *known == name);
        let (_, kind, columns) =
            found.ok_or_else(|| unknown_name("view in `sys` called", name, VIEWS.map(|(known, ..)| known)))?;
        Ok(Self { kind: *kind, columns: ColumnDef::parse_list(columns)? })
    }

    pub async fn rows(&self, grid: &Grid) -> Result<Batch> {
        let (mut rows, map) = (Rows(Batch::new(self.columns.iter().map(|column| column.ty))), grid.map());
        match self.kind {
            Kind::Groups => rows.groups(&map)?,
            Kind::Caches => rows.caches(&map)?,
            Kind::Calls => rows.calls(grid).await?,
            Kind::Indexes => rows.indexes(&map)?,
            Kind::Jobs => rows.jobs(&map)?,
            Kind::Nodes => rows.nodes(&map)?,
            Kind::Copies => rows.copies(grid).await?,
            Kind::Transactions => rows.transactions(grid).await?,
            Kind::Triggers => rows.triggers(grid).await?,
        }
        Ok(rows.0)
    }
}

struct Rows(Batch);

impl Rows {
    fn push(&mut self, cells: &[&dyn AsValue]) -> Result<()> {
        Ok(self.0.columns.iter_mut().zip(cells).try_for_each(|(column, cell)| column.push(cell.as_value()))?)
    }

    fn groups(&mut self, map: &ClusterMap) -> Result<()> {
        map.groups.values().try_for_each(|group| {
            let (mode, backups) =
                if group.replicated { ("REPLICATED", None) } else { ("PARTITIONED", Some(group.backups)) };
            self.push(&[
                &group.id.0,
                &group.name,
                &mode,
                &group.partition_count(),
                &backups,
                &group.memory_only,
                &group.label,
            ])
        })
    }

    fn caches(&mut self, map: &ClusterMap) -> Result<()> {
        map.whole_caches().try_for_each(|cache| {
            let (spec, group) = (cache.spec(map)?, &map.group(cache.group)?.name);
            let columns = cache.schema.shown().map(|(_, column)| column.to_string()).collect::<Vec<_>>().join(", ");
            let key = spec.key.join(",");
            self.push(&[
                &cache.id.0,
                &cache.name,
                &cache.group.0,
                group,
                &spec.colocate_with,
                &key,
                &spec.affinity,
                &columns,
            ])
        })
    }

    fn indexes(&mut self, map: &ClusterMap) -> Result<()> {
        map.whole_caches().try_for_each(|cache| {
            cache.schema.indexes.iter().try_for_each(|&at| self.push(&[&cache.name, &cache.schema.column(at).name]))
        })
    }

    fn jobs(&mut self, map: &ClusterMap) -> Result<()> {
        map.deployments.values().try_for_each(|it| {
            let hash = it.hash();
            it.jobs
                .iter()
                .try_for_each(|job| self.push(&[&it.name, &job.name, &job.writes, &job.reduces, &hash, &it.bytes]))
        })
    }

    fn nodes(&mut self, map: &ClusterMap) -> Result<()> {
        map.members.values().try_for_each(|node| {
            self.push(&[
                &node.id.to_string(),
                &node.name,
                &node.address,
                &node.state(),
                &node.labels.join(","),
                &node.zone,
            ])
        })
    }

    async fn calls(&mut self, grid: &Grid) -> Result<()> {
        grid.running_calls().await?.iter().try_for_each(|call| {
            let elapsed = call.elapsed.as_millis() as u64;
            self.push(&[&call.id.to_string(), &call.kind.to_string(), &call.what, &call.nodes.join(","), &elapsed])
        })
    }

    /// One row for each transaction that it waits for, or one with none.
    async fn transactions(&mut self, grid: &Grid) -> Result<()> {
        for call in grid.running_calls().await?.iter().filter(|call| call.is_transaction) {
            let (id, nodes, age) = (call.id.to_string(), call.nodes.join(","), call.elapsed.as_millis() as u64);
            let awaited = call.waits_for.iter().map(|id| Some(id.to_string()));
            for awaited in awaited.chain(call.waits_for.is_empty().then_some(None)) {
                self.push(&[&id, &call.what, &nodes, &age, &awaited])?;
            }
        }
        Ok(())
    }

    async fn triggers(&mut self, grid: &Grid) -> Result<()> {
        grid.triggers().await?.iter().try_for_each(|it| {
            let (writes, state) = (it.writes.join(","), it.state.to_owned());
            self.push(&[&it.name, &it.cache, &it.job, &writes, &state, &it.pending_keys, &it.failing_keys, &it.error])
        })
    }

    async fn copies(&mut self, grid: &Grid) -> Result<()> {
        let (reports, map) = (grid.copies(None).await?, grid.map());
        let reports: HashMap<_, _> =
            reports.iter().flat_map(|(node, copies)| copies.iter().map(move |copy| ((*node, copy.at), copy))).collect();
        for (at, owners) in map.assignments() {
            for &node in owners.in_sync.iter().chain(owners.wanted.iter().filter(|node| !owners.in_sync.contains(node)))
            {
                let copy = reports.get(&(node, at));
                let rows = copy.map(|copy| copy.rows.iter().map(|(_, rows)| rows).sum::<u64>());
                let [bytes, reads, writes] =
                    [copy.map(|it| it.bytes), copy.map(|it| it.reads), copy.map(|it| it.writes)];
                let (id, name, state) = (node.to_string(), map.name_of(node), state(&map, owners, node));
                let leads = owners.primary() == Some(node);
                self.push(&[&at.group.0, &at.number, &id, &name, &state, &leads, &rows, &bytes, &reads, &writes])?;
            }
        }
        Ok(())
    }
}

/// The state of a node's copy of a partition, in Ignite's words where it has one.
fn state(map: &ClusterMap, owners: &Assignment, node: NodeId) -> &'static str {
    match (owners.in_sync.contains(&node), owners.wanted.contains(&node)) {
        _ if owners.in_sync.is_empty() => "LOST",
        _ if !map.is_up(node) => "OFFLINE",
        (true, true) => "OWNING",
        (true, false) => "RENTING",
        (false, _) => "MOVING",
    }
}
