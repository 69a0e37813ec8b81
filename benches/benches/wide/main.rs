//! Every command, client method, SDK call and kind of query, on small and large caches of awkward shapes.
//!
//! It prints a table of milliseconds for each size. Arguments name the shapes to run; by default all do.

mod shape;
mod work;

use std::time::{Duration, Instant};

use shape::{Data, SHAPES};

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

const SIZES: [i64; 2] = [1000, 300_000];
/// Work is repeated until it has taken this long, or this many times.
const TIME_MAX: Duration = Duration::from_millis(40);
const REPEATS_MAX: usize = 25;

/// The times of one shape at one size, in the order taken.
#[derive(Default)]
struct Times(Vec<(String, Duration)>);

impl Times {
    /// For work that cannot be repeated.
    fn once<T>(&mut self, name: &str, work: impl FnOnce() -> T) -> T {
        let start = Instant::now();
        let result = work();
        self.0.push((name.into(), start.elapsed()));
        result
    }

    /// Notes the median.
    fn often<T>(&mut self, name: &str, mut work: impl FnMut() -> T) {
        let mut times = Vec::new();
        while times.len() < REPEATS_MAX && times.iter().sum::<Duration>() < TIME_MAX {
            let start = Instant::now();
            work();
            times.push(start.elapsed());
        }
        times.sort_unstable();
        self.0.push((name.into(), times[(times.len() - 1) / 2]));
    }
}

fn main() {
    let named: Vec<String> = std::env::args().skip(1).filter(|argument| !argument.starts_with('-')).collect();
    let shapes: Vec<_> =
        SHAPES.iter().filter(|shape| named.is_empty() || named.iter().any(|name| name == shape.name)).collect();
    let mut tables = SIZES.map(|_| Vec::new());
    for shape in &shapes {
        let bench = shape.start();
        for (rows, table) in SIZES.into_iter().zip(&mut tables) {
            let mut times = Times::default();
            let data = Data::load(&bench, shape, rows, &mut times);
            work::client(&data, &mut times);
            work::jobs(&data, &mut times);
            work::queries(&data, &mut times);
            work::commands(&data, &mut times);
            table.push(times);
        }
    }
    for (rows, table) in SIZES.into_iter().zip(tables) {
        let names: Vec<&str> = shapes.iter().map(|shape| shape.name).collect();
        println!("\n| {rows} rows, ms | {} |\n|{}", names.join(" | "), " --- |".repeat(names.len() + 1));
        for (at, (name, _)) in table.iter().take(1).flat_map(|times| times.0.iter().enumerate()) {
            let cells: Vec<String> = table.iter().map(|times| millis(times.0[at].1)).collect();
            println!("| {name} | {} |", cells.join(" | "));
        }
    }
}

fn millis(time: Duration) -> String {
    let millis = time.as_secs_f64() * 1e3;
    format!("{millis:.*}", usize::from(millis < 10.0) + usize::from(millis < 1.0))
}
