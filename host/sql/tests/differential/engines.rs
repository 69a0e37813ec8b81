//! The same tables in a cluster, in a job's snapshots and in PostgreSQL.

use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::runtime::Runtime;
use wasmgrid_client::{OpenTransaction, Query, UntypedCache, Value};
use wasmgrid_model::{CacheDef, CacheId, Change, ChangeKind, Error, GroupId, Memory, Result};
use wasmgrid_node::testing::TestCluster;
use wasmgrid_sql::{LocalQuery, LocalTable, LocalWrites, run_local};
use wasmgrid_store::{Partition, Segment, Snapshot};

use crate::answer::{Answer, Cell, Verdict};
use crate::postgres::Postgres;
use crate::tables::Table;
use crate::tree::{Node, Style};

const TIMEOUT: Duration = Duration::from_secs(20);

pub struct Engines {
    pub tables: Vec<Table>,
    caches: Vec<UntypedCache>,
    pub snapshots: Vec<Seen>,
    memory: Memory,
    pub postgres: Postgres,
    pub cluster: TestCluster,
    pub runtime: Runtime,
}

/// A table as a job sees it.
pub type Seen = (Arc<CacheDef>, Vec<Snapshot>);

#[derive(Clone)]
pub struct Case {
    pub query: Node,
    pub style: Style,
    pub site: Site,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Site {
    Job,
    Cluster,
    /// Planned as if every cache were large, so that rows are shuffled.
    LargeCluster,
}

pub struct Outcome {
    pub verdict: Verdict,
    pub ours: Answer,
    pub theirs: Answer,
}

impl Engines {
    pub fn start() -> Self {
        let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build().unwrap();
        let (postgres, cluster) = (Postgres::start(), runtime.block_on(TestCluster::start(3)));
        let memory = Memory::unlimited();
        Self { tables: Vec::new(), caches: Vec::new(), snapshots: Vec::new(), memory, postgres, cluster, runtime }
    }

    /// Replaces all the tables.
    pub fn create(&mut self, tables: &[Table]) {
        let grid = self.cluster.grid();
        for table in self.tables.iter().rev() {
            self.runtime.block_on(grid.drop_cache(&table.spec.name)).unwrap();
        }
        self.caches = tables.iter().map(|it| self.runtime.block_on(grid.create_untyped(&it.spec)).unwrap()).collect();
        self.tables = tables.iter().map(|table| Table { spec: table.spec.clone(), rows: Vec::new() }).collect();
        self.snapshots = (0..tables.len()).map(|at| self.snapshot(at)).collect();
        (0..tables.len()).for_each(|at| self.fill(at, tables[at].rows.clone()));
    }

    /// Replaces the rows of one table.
    pub fn fill(&mut self, at: usize, rows: Vec<Vec<Value>>) {
        let old = std::mem::replace(&mut self.tables[at].rows, rows);
        let (table, cache) = (&self.tables[at], &self.caches[at]);
        self.runtime.block_on(async {
            for key in old.iter().map(|row| table.key(row)) {
                if !table.rows.iter().any(|row| table.key(row) == key) {
                    cache.delete(&key).await.unwrap();
                }
            }
            cache.write(ChangeKind::Put, &cache.schema().all(), table.batch(&table.rows)).await.unwrap();
        });
        self.postgres.ask(&table.statements()).unwrap();
        self.snapshots[at] = self.snapshot(at);
    }

    pub fn run(&mut self, case: &Case) -> Outcome {
        self.postgres.send(&case.query.write(Style::Postgres).0);
        let ours = self.ask(case);
        Outcome::new(case, ours, self.postgres.receive())
    }

    /// The same, but it spares our side a query that PostgreSQL rejects.
    pub fn run_if_valid(&mut self, case: &Case) -> Option<Outcome> {
        let theirs = self.postgres.ask(&case.query.write(Style::Postgres).0).ok()?;
        Some(Outcome::new(case, self.ask(case), Ok(theirs)))
    }

    pub fn begin(&self) -> OpenTransaction {
        self.runtime.block_on(async { self.cluster.grid().begin() })
    }

    fn ask(&self, case: &Case) -> Answer {
        let (text, parameters) = case.query.write(case.style);
        let rows = match case.site {
            Site::Job => self.ask_in_job(&text, &parameters, &self.snapshots, None),
            site => {
                let query = self.cluster.grid().sql(text).timeout(TIMEOUT).assume_large(site == Site::LargeCluster);
                let rows = self.runtime.block_on(parameters.iter().fold(query, Query::bind).fetch());
                rows.map(|rows| Cell::rows(rows.batch()).collect())
            }
        };
        rows.map_err(|error| error.to_string())
    }

    pub fn ask_in_job(
        &self,
        text: &str,
        params: &[Value],
        seen: &[Seen],
        writes: Option<&dyn LocalWrites>,
    ) -> Result<Vec<Vec<Cell>>> {
        let tables = &mut |name: &str| {
            let found = seen.iter().find(|(cache, _)| cache.name == name).cloned();
            let (cache, snapshots) = found.ok_or_else(|| Error::not_found(format!("no cache `{name}`")))?;
            Ok(LocalTable { cache, snapshots, affinity: Vec::new() })
        };
        let started = Instant::now();
        let stop = &|| if started.elapsed() < TIMEOUT { Ok(()) } else { Err(Error::job_failed("out of time")) };
        let query = LocalQuery {
            text,
            params,
            tables,
            views: None,
            writes,
            stop,
            memory_bytes: 1 << 30,
            result_bytes_max: 64 << 20,
        };
        Ok(run_local(&self.memory, query)?.1.iter().flat_map(Cell::rows).collect())
    }

    /// A table as a job sees it, sealed: in one partition, or in two by the text of its affinity key.
    fn snapshot(&self, at: usize) -> Seen {
        let (table, id) = (&self.tables[at], CacheId(at as u32 + 1));
        let (name, schema) = (table.spec.name.clone(), table.spec.schema().unwrap());
        let cache = Arc::new(CacheDef::new(id, GroupId(id.0), name, schema));
        let affinity = table.spec.columns.iter().position(|it| Some(&it.name) == table.spec.affinity.as_ref()).unwrap();
        let snapshot = |number| {
            let here = |row: &&Vec<Value>| place(table, &row[affinity]) == number;
            let (partition, rows) = (Partition::new(&self.memory), table.batch(table.rows.iter().filter(here)));
            partition.set_caches(std::slice::from_ref(&cache));
            let columns = cache.schema.all();
            Segment::seal(&cache.schema, &columns, &rows).into_iter().for_each(|segment| partition.adopt(id, segment));
            // Some tables stay all sealed, and some have part of their rows written again.
            let rows = table.batch(table.rows.iter().filter(here).step_by(3).filter(|_| table.rows.len() % 2 == 1));
            partition.apply(&[Change { cache: id, kind: ChangeKind::Put, columns, rows }]);
            partition.snapshot()
        };
        (cache.clone(), (0..places(table)).map(snapshot).collect())
    }
}

/// Which of a job's snapshots has the rows of an affinity key.
pub fn place(table: &Table, affinity: &Value) -> u32 {
    affinity.to_string().bytes().map(u32::from).sum::<u32>() % places(table)
}

fn places(table: &Table) -> u32 {
    table.spec.partitions.map_or(1, |count| count.min(2))
}

impl Outcome {
    pub fn new(case: &Case, ours: Answer, theirs: Answer) -> Self {
        Self { verdict: Verdict::of(&ours, &theirs, case.query.strictness()), ours, theirs }
    }

    /// The verdict, and the message behind it without its numbers and quotations.
    pub fn symptom(&self) -> (Verdict, String) {
        let message = match self.verdict {
            Verdict::Right | Verdict::Wrong => "",
            Verdict::Broken | Verdict::Refused => self.ours.as_ref().unwrap_err(),
            Verdict::BothFail | Verdict::OnlyWeAnswer => self.theirs.as_ref().unwrap_err(),
        };
        let unquoted = message.split(['"', '`']).step_by(2).collect::<Vec<_>>().join("…");
        (self.verdict, unquoted.chars().filter(|letter| !letter.is_ascii_digit() && *letter != '\n').take(90).collect())
    }
}
