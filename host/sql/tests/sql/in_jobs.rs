//! A job's queries, over the snapshots that it is given.

use std::cell::Cell;
use std::sync::Arc;

use wasmgrid_model::{CacheDef, CacheId, Change, ChangeKind, Error, GroupId, Memory, Result};
use wasmgrid_record::Value;
use wasmgrid_sql::{LocalQuery, LocalTable, run_local};
use wasmgrid_store::{Draft, Partition, Snapshot};

use crate::{batch, lines, spec};

/// What a job sees: one cache, in one snapshot.
struct Job {
    cache: Arc<CacheDef>,
    snapshot: Snapshot,
    affinity: Option<Value>,
    memory: Memory,
    memory_bytes: u64,
    /// How often the query may ask whether to stop before it is told to.
    patience: Cell<u32>,
}

impl Job {
    /// Lines 0 to 9 of each of the orders 0 to 999.
    fn new(columns: &str) -> Self {
        let (spec, memory) = (spec("Lines", columns, "o,line"), Memory::unlimited());
        let (id, group, schema) = (CacheId(1), GroupId(1), spec.schema().unwrap());
        let cache = Arc::new(CacheDef::new(id, group, spec.name.clone(), schema));
        let partition = Partition::new(&memory);
        partition.set_caches(std::slice::from_ref(&cache));
        let rows = batch(&spec, (0..10_000).map(|n| format!("{},{},{n}", n / 10, n % 10)));
        partition.apply(&[Change { cache: id, kind: ChangeKind::Put, columns: cache.schema.all(), rows }]);
        let (snapshot, patience) = (partition.snapshot(), Cell::new(u32::MAX));
        Self { cache, snapshot, affinity: None, memory, memory_bytes: 64 << 20, patience }
    }

    fn sql(&self, text: &str, params: &[Value]) -> Result<Vec<String>> {
        // A node waits on its own runtime for the snapshot of a replicated cache.
        let node = tokio::runtime::Builder::new_current_thread().build().unwrap();
        let tables = &mut |name: &str| match node.block_on(async { name }) {
            "lines" => Ok(LocalTable {
                cache: self.cache.clone(),
                snapshots: vec![self.snapshot.clone()],
                affinity: self.affinity.iter().map(|key| vec![key.clone()]).collect(),
            }),
            _ => Err(Error::refused(format!("`{name}` is outside the scope"))),
        };
        let stop = &|| {
            self.patience.set(self.patience.get().checked_sub(1).ok_or(Error::job_failed("told to stop"))?);
            Ok(())
        };
        let query = LocalQuery {
            text,
            params,
            tables,
            views: None,
            writes: None,
            stop,
            memory_bytes: self.memory_bytes,
            result_bytes_max: 1 << 20,
        };
        Ok(run_local(&self.memory, query)?.1.iter().flat_map(lines).collect())
    }

    fn failure(&self, text: &str) -> String {
        self.sql(text, &[]).unwrap_err().to_string()
    }
}

const COLUMNS: &str = "o int, line int, n int";

#[test]
fn one_plan_serves_every_scope_parameter_and_draft() {
    const TEXT: &str = "select count(*), sum(a.n) from LINES a join lines b using (o, line) where a.line >= $1";
    let mut job = Job::new(COLUMNS);
    assert_eq!(job.sql(TEXT, &[Value::Int(0)]).unwrap(), ["10000 49995000"]);
    job.affinity = Some(Value::Int(7));
    assert_eq!(job.sql(TEXT, &[Value::Int(8)]).unwrap(), ["2 157"]);
    assert_eq!(job.sql("select count(*) from lines where o = 8", &[]).unwrap(), ["0"]);

    let mut draft = Draft::new(job.snapshot.clone());
    let rows = batch(&spec("", COLUMNS, "o"), ["7,9,1", "7,10,2"]);
    draft.write(&Change { cache: job.cache.id, kind: ChangeKind::Put, columns: vec![0, 1, 2], rows }).unwrap();
    job.snapshot = draft.snapshot().clone();
    assert_eq!(job.sql(TEXT, &[Value::Int(8)]).unwrap(), ["3 81"]);

    // Another cache of the same name and id does not get that plan.
    let other = Job::new("o int, line int, n decimal(9,1)");
    assert_eq!(other.sql(TEXT, &[Value::Int(0)]).unwrap(), ["10000 49995000.0"]);
}

#[test]
fn plans_with_state_or_several_streams_can_be_run_again() {
    let job = Job::new(COLUMNS);
    for _ in 0..2 {
        assert_eq!(job.sql("select n from lines order by n desc limit 1", &[]).unwrap(), ["9999"]);
        assert_eq!(
            job.sql("select count(*) from (select o from lines union select line from lines)", &[]).unwrap(),
            ["1000"]
        );
        let steps =
            "with recursive r(n) as (select 1 union all select l.n + 1 from r join lines l on l.n = r.n and l.n < 5)
            select max(n) from r";
        assert_eq!(job.sql(steps, &[]).unwrap(), ["5"]);
    }
    assert_ne!(job.sql("select now()", &[]).unwrap(), job.sql("select now()", &[]).unwrap());
}

#[test]
fn it_keeps_to_the_jobs_scope_and_limits() {
    let mut job = Job::new(COLUMNS);
    let idle = job.memory.used();
    assert!(job.failure("select * from lines, visits").contains("`visits` is outside"));
    assert!(job.failure("select * from sys.nodes").contains("`sys.nodes`"));
    assert!(job.failure("delete from lines").contains("may only read"));
    assert!(job.failure("select * from lines a, lines b").contains("at most 1048576 bytes"));
    job.patience.set(5);
    assert_eq!(job.failure("select count(*) from lines a, lines b, lines c"), "told to stop");
    (job.memory_bytes, job.patience) = (1000, Cell::new(u32::MAX));
    assert!(job.failure("select max(a.n) from lines a join lines b on a.n = b.o").contains("memory limit"));
    assert_eq!(job.memory.used(), idle);
}

#[test]
fn the_deepest_plans_fit_whatever_stack_the_caller_has() {
    let job = Job { affinity: Some(Value::Int(0)), ..Job::new(COLUMNS) };
    for text in crate::guards::deepest("lines") {
        assert_eq!(job.sql(&text, &[]).unwrap().len(), 10);
    }
}
