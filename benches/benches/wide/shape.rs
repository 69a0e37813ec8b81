//! The shapes of data: `owners`, and their `items`.

use std::ops::Range;
use std::time::Duration;

use wasmgrid_benches::Bench;
use wasmgrid_client::{Batch, CacheSpec, ColumnDef, Decimal, UntypedCache, Value};
use wasmgrid_workload::load_batches;

use crate::Times;

pub const NODES: usize = 3;
const ITEMS_EACH: i64 = 4;

pub struct Shape {
    pub name: &'static str,
    text_keys: bool,
    /// Half of them are ints and half text.
    more_columns: usize,
    /// Whether one owner has nine items in ten.
    skewed: bool,
    /// How many times the items are written again, in another order, before they are read.
    overwrites: usize,
    partitions: u32,
    /// Empty caches beside them, in groups of ten.
    other_caches: usize,
}

const PLAIN: Shape = Shape {
    name: "plain",
    text_keys: false,
    more_columns: 0,
    skewed: false,
    overwrites: 0,
    partitions: 64,
    other_caches: 0,
};

pub const SHAPES: [Shape; 7] = [
    PLAIN,
    Shape { name: "text-keys", text_keys: true, ..PLAIN },
    Shape { name: "50-columns", more_columns: 45, ..PLAIN },
    Shape { name: "skew", skewed: true, ..PLAIN },
    Shape { name: "overwritten", overwrites: 5, ..PLAIN },
    Shape { name: "1024-partitions", partitions: 1024, ..PLAIN },
    Shape { name: "1000-caches", other_caches: 997, ..PLAIN },
];

/// Caches of one shape, filled.
pub struct Data<'a> {
    pub bench: &'a Bench,
    shape: &'a Shape,
    pub rows: i64,
    pub items: UntypedCache,
}

impl Shape {
    pub fn start(&self) -> Bench {
        let bench = Bench::start(NODES);
        for number in 0..self.other_caches {
            let parent = (number % 10 > 0).then(|| format!("other{}", number / 10 * 10));
            bench.run(bench.grid().create_untyped(&self.spec(&format!("other{number}"), "owner int", parent)));
        }
        bench
    }

    fn spec(&self, name: &str, columns: &str, parent: Option<String>) -> CacheSpec {
        let columns = ColumnDef::parse_list(columns).expect("valid columns");
        let key = columns.iter().map(|column| column.name.clone()).filter(|name| name == "id" || name == "owner");
        let (key, affinity) = (key.collect(), Some("owner".into()));
        let spec = CacheSpec { name: name.into(), columns, key, affinity, ..CacheSpec::default() };
        match parent {
            Some(_) => CacheSpec { colocate_with: parent, ..spec },
            None => CacheSpec { partitions: Some(self.partitions), backups: Some(1), memory_only: true, ..spec },
        }
    }
}

impl<'a> Data<'a> {
    /// Owners and items both come in random order.
    pub fn load(bench: &'a Bench, shape: &'a Shape, rows: i64, times: &mut Times) -> Self {
        let (grid, key) = (bench.grid(), if shape.text_keys { "text" } else { "int" });
        let more: String = (0..shape.more_columns).map(|at| format!(", c{at} {}", ["int", "text"][at % 2])).collect();
        let columns = format!("id {key}, owner {key}, amount decimal(12,2), kind text, note text{more}");
        let owners = shape.spec("owners", &format!("owner {key}, name text"), None);
        let owners = times.once("client: create", || bench.run(grid.create_untyped(&owners)));
        let items = bench.run(grid.create_untyped(&shape.spec("items", &columns, Some("owners".into()))));
        bench.run(grid.settle(NODES, Duration::from_secs(60)));

        let data = Self { bench, shape, rows, items };
        let owner = |number| vec![data.value(number), format!("Owner {}", number % 1000).into()];
        bench.run(load_batches(&owners, [batch(&owners, shuffled(0..rows / ITEMS_EACH + 1).map(owner))]));
        for _ in 0..shape.overwrites {
            bench.run(load_batches(&data.items, [data.batch(shuffled(0..rows))]));
        }
        let all = data.batch(shuffled(0..rows));
        times.once("client: loader", || bench.run(load_batches(&data.items, [all])));
        // Backups apply the last rows, and compaction runs.
        std::thread::sleep(Duration::from_millis(250));
        data
    }

    /// An item's id and owner. Ids past the loaded ones have the loaded owners.
    pub fn key(&self, id: i64) -> [Value; 2] {
        let owner = if self.shape.skewed && id % 10 > 0 { 0 } else { id % self.rows / ITEMS_EACH };
        [self.value(id), self.value(owner)]
    }

    /// The key of an item whose owner has few.
    pub fn any_key(&self) -> [Value; 2] {
        self.key(fastrand::i64(1..self.rows / 10) * 10)
    }

    pub fn batch(&self, ids: impl Iterator<Item = i64>) -> Batch {
        let item = |id: i64| {
            let amount = Decimal::new((id * 7919 % 100_000).into(), 2);
            let rest = [amount.into(), format!("k{}", id % 20).into(), format!("a note about item {id}").into()];
            let more =
                (0..self.shape.more_columns).map(move |at| if at % 2 == 0 { id.into() } else { "some text".into() });
            self.key(id).into_iter().chain(rest).chain(more).collect()
        };
        batch(&self.items, ids.map(item))
    }

    fn value(&self, number: i64) -> Value {
        match self.shape.text_keys {
            true => format!("{:032x}", (number as u128).wrapping_mul(0x9e37_79b9_7f4a_7c15_f39c_c060_5ced_c835)).into(),
            false => number.into(),
        }
    }
}

fn shuffled(numbers: Range<i64>) -> impl Iterator<Item = i64> {
    let mut numbers: Vec<i64> = numbers.collect();
    fastrand::shuffle(&mut numbers);
    numbers.into_iter()
}

fn batch(cache: &UntypedCache, rows: impl Iterator<Item = Vec<Value>>) -> Batch {
    let mut batch = Batch::new(cache.schema().columns.iter().map(|column| column.ty));
    for row in rows {
        batch
            .columns
            .iter_mut()
            .zip(row)
            .for_each(|(column, cell)| column.push(cell.as_ref()).expect("a cell that fits"));
    }
    batch
}
