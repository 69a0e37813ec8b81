//! The example jobs compiled natively, over one copy of the store in this process: the floor for a shipped job.

use std::ops::RangeInclusive;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use foldhash::HashMap;
use star_report::Line;
use top_customers::{Revenue, Top, Totals};
use wasmgrid_client::{Batch, Decimal, Record};
use wasmgrid_model::{CacheDef, CacheId, CacheSpec, Change, ChangeKind, GroupId, Memory, partition_of};
use wasmgrid_store::{Partition, Rows};
use wasmgrid_workload::{self as workload, COUNTRIES, GENRES, PARTITIONS};

/// The rows copied out of the store at a time.
const BATCH_ROWS: usize = 4096;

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
        self.partitions.iter().filter(|partition| partition.needs_upkeep()).for_each(Partition::upkeep);
    }

    /// The `top-customers` job's own code, run once for each of `scopes` shares of the partitions, on all cores.
    pub fn top_customers(&self, scopes: usize) -> Vec<Revenue> {
        let top = Top::default();
        let parts = self.on_all_cores(scopes, |scope| {
            let mut totals = Totals::default();
            scan(scope, &self.invoices, |invoice| totals.add(&invoice));
            totals.largest(top.n)
        });
        top_customers::merge(parts, &top)
    }

    /// The `star-report` job's loops, with its own reduce and finish, run as [`Store::top_customers`] is.
    pub fn star_report(&self, scopes: usize) -> Vec<Line> {
        #[derive(Record)]
        struct Customer {
            id: i64,
            country_code: String,
        }
        #[derive(Record)]
        struct Invoice {
            customer_id: i64,
            genre_code: String,
            total: Decimal,
        }
        let positions = |entries: &[(&'static str, &str)]| entries.iter().map(|entry| entry.0).zip(0..).collect();
        let (countries, genres): (HashMap<&str, usize>, HashMap<&str, usize>) =
            (positions(&COUNTRIES), positions(&GENRES));
        let parts = self.on_all_cores(scopes, |scope| {
            let count: u64 = scope.iter().map(|partition| partition.snapshot().len(self.customers.id)).sum();
            let mut country_of = HashMap::with_capacity_and_hasher(count as usize, Default::default());
            scan(scope, &self.customers, |Customer { id, country_code }| {
                country_of.insert(id, countries[&*country_code]);
            });
            let mut totals = HashMap::<_, Decimal>::default();
            scan(scope, &self.invoices, |Invoice { customer_id, genre_code, total }| {
                *totals.entry((country_of[&customer_id], genres[&*genre_code])).or_default() += total;
            });
            let line = |((country, genre), revenue): ((usize, usize), _)| Line {
                country: COUNTRIES[country].1.into(),
                genre: GENRES[genre].1.into(),
                revenue,
            };
            totals.into_iter().map(line).collect()
        });
        star_report::top_ten(star_report::add(parts))
    }

    /// Runs `job` once for each of about `scopes` shares of the partitions, on a thread for each core.
    pub fn on_all_cores<T: Send>(&self, scopes: usize, job: impl Fn(&[Partition]) -> T + Sync) -> Vec<T> {
        let count = self.partitions.len();
        let share = |at: usize| (at < scopes).then(|| &self.partitions[at * count / scopes..(at + 1) * count / scopes]);
        let next = AtomicUsize::new(0);
        let work = || std::iter::from_fn(|| share(next.fetch_add(1, Relaxed))).map(&job).collect::<Vec<T>>();
        std::thread::scope(|threads| {
            let helpers: Vec<_> = (1..cores()).map(|_| threads.spawn(work)).collect();
            let own = work();
            helpers.into_iter().flat_map(|helper| helper.join().expect("the job does not panic")).chain(own).collect()
        })
    }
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

#[inline]
fn scan<T: Record>(scope: &[Partition], cache: &CacheDef, mut each: impl FnMut(T)) {
    let columns = cache.bind(T::FIELDS).expect("the record fits the workload");
    let mut rows = cache.schema.batch(&columns).expect("the columns are bound");
    for partition in scope {
        let mut cursor = partition.snapshot().scan(cache.id, &columns, Rows::All).expect("the cache exists");
        let mut more = true;
        while more {
            rows.truncate(0);
            more = cursor.fill(&mut rows, BATCH_ROWS);
            (0..rows.len()).for_each(|row| each(T::read(&rows.columns, row).expect("the workload has no nulls")));
        }
    }
}

fn definition(id: u32, spec: &CacheSpec, parent: Option<CacheId>) -> CacheDef {
    let (name, schema) = (spec.name.clone(), spec.schema().expect("the workload's schemas are valid"));
    CacheDef { id: CacheId(id), group: GroupId(1), name, schema, parent, allow_orphans: false }
}
