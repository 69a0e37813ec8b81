//! Times a work in windows, as the Java drivers do, and prints its samples.

use std::time::{Duration, Instant};

use futures::future::join_all;
use serde_json::json;

/// The callers of a throughput.
const CALLERS: usize = 64;
/// The windows that a measurement is cut into. A slow report gets fewer, once it has overrun this many times.
const WINDOWS: u32 = 5;
const OVERRUN_MAX: u32 = 6;
/// With no JIT to wait for, this is enough to compile a module and fill the pools.
const WARM_TIME_MAX: Duration = Duration::from_millis(500);

/// Measures at one size.
pub struct Meter {
    /// The system's release.
    pub version: String,
    /// The size.
    pub customers: i64,
    /// The longest warm-up of a work.
    pub warm: Duration,
    /// How long a work is measured.
    pub time: Duration,
}

/// A stretch of time in which each caller has one request in flight, and makes at least one.
struct Window {
    /// How long each request took, in order of length.
    times: Vec<Duration>,
    per_second: f64,
}

impl Meter {
    /// Times a question about all the rows, in milliseconds.
    pub async fn report<T: PartialEq + std::fmt::Debug>(
        &self,
        work: &str,
        variant: &str,
        ask: impl AsyncFn() -> T,
        right: &T,
    ) {
        let windows = self.windows(1, &async |_| ask().await, &|_, answer| assert_eq!(&answer, right)).await;
        let times = windows.iter().flat_map(|window| &window.times);
        self.print(work, variant, times.copied().map(millis).collect(), Some(p99(&windows)));
    }

    /// Times a request for random customers: its rate with many callers, then its microseconds with one.
    pub async fn request<T>(&self, work: &str, variant: &str, ask: impl AsyncFn(i64) -> T, check: impl Fn(i64, T)) {
        let windows = self.windows(CALLERS, &ask, &check).await;
        let rates = windows.iter().map(|window| window.per_second).collect();
        self.print(&format!("{work}_throughput"), variant, rates, Some(p99(&windows)));

        let windows = self.windows(1, &ask, &check).await;
        let medians = windows.iter().map(|window| micros(percentile(&window.times, 50))).collect();
        self.print(&format!("{work}_latency"), variant, medians, Some(p99(&windows)));
    }

    /// Prints a line for `report.jq`.
    pub fn print(&self, work: &str, variant: &str, samples: Vec<f64>, p99: Option<Duration>) {
        let line = json!({
            "version": self.version, "customers": self.customers, "work": work, "variant": variant,
            "samples": samples, "p99_us": p99.map(micros),
        });
        println!("{line}");
    }

    /// Says that this size has all its figures.
    pub fn finish(&self) {
        println!("{}", json!({ "finished": self.customers }));
    }

    async fn windows<T>(&self, callers: usize, ask: &impl AsyncFn(i64) -> T, check: &impl Fn(i64, T)) -> Vec<Window> {
        self.window(self.warm.min(WARM_TIME_MAX), callers, ask, check).await;
        let (mut windows, start) = (Vec::new(), Instant::now());
        while windows.is_empty() || windows.len() < WINDOWS as usize && start.elapsed() < OVERRUN_MAX * self.time {
            windows.push(self.window(self.time / WINDOWS, callers, ask, check).await);
        }
        windows
    }

    async fn window<T>(
        &self,
        length: Duration,
        callers: usize,
        ask: &impl AsyncFn(i64) -> T,
        check: &impl Fn(i64, T),
    ) -> Window {
        let start = Instant::now();
        let caller = async |_| {
            let mut times = Vec::new();
            loop {
                let (id, asked) = (fastrand::i64(1..=self.customers), Instant::now());
                let answer = ask(id).await;
                let answered = Instant::now();
                times.push(answered - asked);
                check(id, answer);
                if answered - start >= length {
                    return times;
                }
            }
        };
        let times = join_all((0..callers).map(caller)).await;
        let (seconds, mut times) = (start.elapsed().as_secs_f64(), times.concat());
        times.sort_unstable();
        Window { per_second: times.len() as f64 / seconds, times }
    }
}

/// A time in the unit of the report's longer works.
pub fn millis(time: Duration) -> f64 {
    time.as_secs_f64() * 1e3
}

fn micros(time: Duration) -> f64 {
    time.as_secs_f64() * 1e6
}

fn p99(windows: &[Window]) -> Duration {
    let mut times: Vec<Duration> = windows.iter().flat_map(|window| &window.times).copied().collect();
    times.sort_unstable();
    percentile(&times, 99)
}

fn percentile(sorted: &[Duration], percent: usize) -> Duration {
    sorted[sorted.len() * percent / 100]
}
