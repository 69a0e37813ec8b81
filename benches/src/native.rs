//! The workload in this process, with no network and no sandbox: the floor for what a cluster can do.

use std::ops::{Range, RangeInclusive};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use star_report::Line;
use top_customers::{Revenue, Top};
use wasmgrid_client::Batch;
use wasmgrid_model::{CacheDef, CacheId, CacheSpec, Change, ChangeKind, GroupId, Memory, partition_of};
use wasmgrid_sdk::Context;
use wasmgrid_sdk::testing::{self, Scope};
use wasmgrid_store::Partition;
use wasmgrid_workload::{self as workload, COUNTRIES, GENRES, PARTITIONS};

/// The customers and invoices, in all their partitions.
pub struct Store {
    /// The partitions.
    pub partitions: Vec<Partition>,
    /// What they take.
    pub memory: Memory,
    /// The cache of customers.
    pub customers: Arc<CacheDef>,
    /// The cache of invoices.
    pub invoices: Arc<CacheDef>,
}

impl Store {
    /// An empty store, with indexes on these columns of the invoices.
    pub fn new(indexes: &[u16]) -> Self {
        let customers = definition(1, &workload::customers_spec(), None);
        let mut invoices = definition(2, &workload::invoices_spec(), Some(customers.id));
        invoices.schema.indexes = indexes.to_vec();
        let (caches, memory) = ([customers, invoices].map(Arc::new), Memory::unlimited());
        let partitions: Vec<_> = (0..PARTITIONS).map(|_| Partition::new(&memory)).collect();
        partitions.iter().for_each(|partition| partition.set_caches(&caches));
        let [customers, invoices] = caches;
        Self { partitions, memory, customers, invoices }
    }

    /// Adds these customers and their invoices.
    pub fn load(&self, ids: RangeInclusive<i64>) {
        let customers = split(&self.customers, workload::runs(ids.clone()).map(workload::customers));
        let invoices = split(&self.invoices, workload::runs(ids).map(workload::invoices));
        customers.chain(invoices).for_each(|(number, change)| self.partitions[number].apply(&[change]));
        self.settle();
    }

    /// Does what a node does once writes pause.
    pub fn settle(&self) {
        self.partitions.iter().for_each(Partition::settle);
    }

    /// Runs `job` once for each of `scopes` shares of the partitions, on a thread for each core.
    pub fn on_all_cores<T: Send>(&self, scopes: usize, job: impl Fn(&[Partition]) -> T + Sync) -> Vec<T> {
        on_all_cores(scopes, |share| job(&self.partitions[share]))
    }
}

/// The example jobs' own functions, compiled natively, over the SDK's in-process grid, which holds the nodes' store.
pub struct Jobs(testing::Grid);

impl Jobs {
    /// A grid with the workload's dimensions, and no customers yet.
    pub fn new() -> wasmgrid_sdk::Result<Self> {
        let columns = |spec: CacheSpec| spec.columns.iter().map(ToString::to_string).collect::<Vec<_>>().join(", ");
        let mut grid = testing::Grid::new();
        grid.new_cache("customers", &columns(workload::customers_spec()))
            .key(["id"])
            .partitions(PARTITIONS)
            .create()?;
        let invoices = grid.new_cache("invoices", &columns(workload::invoices_spec()));
        invoices.key(["invoice_id", "customer_id"]).affinity("customer_id").colocate_with("customers").create()?;
        for (name, entries) in [("countries", &COUNTRIES[..]), ("genres", &GENRES)] {
            grid.new_cache(name, &columns(workload::dimension_spec(name))).key(["code"]).replicated().create()?;
            grid.load_batch(name, &workload::dimension(entries))?;
        }
        Ok(Self(grid))
    }

    /// Adds these customers and their invoices.
    pub fn load(&mut self, ids: RangeInclusive<i64>) -> wasmgrid_sdk::Result<()> {
        workload::runs(ids).try_for_each(|run| {
            self.0.load_batch("customers", &workload::customers(run.clone()))?;
            self.0.load_batch("invoices", &workload::invoices(run))
        })?;
        self.0.settle();
        Ok(())
    }

    /// Runs `top-customers` once for each of `scopes` shares of the partitions, on all cores, and reduces.
    pub fn top_customers(&self, scopes: usize) -> Vec<Revenue> {
        let top = Top::default();
        top_customers::merge(self.run(scopes, |cx| top_customers::top_customers(cx, top)), &top)
    }

    /// The same, for `star-report`.
    pub fn star_report(&self, scopes: usize) -> Vec<Line> {
        star_report::top_ten(star_report::add(self.run(scopes, star_report::star_report)))
    }

    fn run<T: Send>(&self, scopes: usize, job: impl Fn(&Context) -> wasmgrid_sdk::Result<T> + Sync) -> Vec<T> {
        on_all_cores(scopes, |share| {
            let scope = Scope::Partitions(share.map(|number| number as u32).collect());
            self.0.run("invoices", scope, |cx: &Context| job(cx)).expect("the job succeeds")
        })
    }
}

fn on_all_cores<T: Send>(scopes: usize, job: impl Fn(Range<usize>) -> T + Sync) -> Vec<T> {
    let count = PARTITIONS as usize;
    let scopes = scopes.min(count);
    let share = |at: usize| (at < scopes).then(|| at * count / scopes..(at + 1) * count / scopes);
    let next = AtomicUsize::new(0);
    let work = || std::iter::from_fn(|| share(next.fetch_add(1, Relaxed))).map(&job).collect::<Vec<T>>();
    std::thread::scope(|threads| {
        let helpers: Vec<_> = (1..cores()).map(|_| threads.spawn(work)).collect();
        let own = work();
        helpers.into_iter().flat_map(|helper| helper.join().expect("the job does not panic")).chain(own).collect()
    })
}

/// The cores that this process, and so each local node, may use.
pub fn cores() -> usize {
    // Asking reads several files.
    static CORES: std::sync::LazyLock<usize> =
        std::sync::LazyLock::new(|| std::thread::available_parallelism().map_or(1, usize::from));
    *CORES
}

/// Puts of whole rows, cut by partition as a loader would, each with its partition's number.
pub fn split(cache: &CacheDef, batches: impl Iterator<Item = Batch>) -> impl Iterator<Item = (usize, Change)> {
    batches.flat_map(move |batch| {
        let mut placed = vec![Vec::new(); PARTITIONS as usize];
        let affinity = &batch.columns[usize::from(cache.schema.affinity)];
        (0..batch.len()).for_each(|row| placed[partition_of(affinity.get(row), PARTITIONS) as usize].push(row as u32));
        placed.into_iter().enumerate().filter(|(_, listed)| !listed.is_empty()).map(move |(number, listed)| {
            let mut rows = batch.empty_like();
            rows.gather_from(&batch, &listed);
            (number, Change { cache: cache.id, kind: ChangeKind::Put, columns: cache.schema.all(), rows })
        })
    })
}

fn definition(id: u32, spec: &CacheSpec, parent: Option<CacheId>) -> CacheDef {
    let (name, schema) = (spec.name.clone(), spec.schema().expect("the workload's schemas are valid"));
    CacheDef { parent, ..CacheDef::new(CacheId(id), GroupId(1), name, schema) }
}
