//! Counts and times requests for the metrics. Each I/O thread counts its own, and a scrape adds them up.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use prometheus_client::encoding::{EncodeMetric, MetricEncoder, NoLabelSet};
use prometheus_client::metrics::MetricType;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use tokio::time::Instant;
use wasmgrid_model::PerThread;
use wasmgrid_net::Reply;
use wasmgrid_net::message::{DataRequest, Request};

const KINDS: [&str; 8] = ["get", "write", "transaction", "scan", "job", "sql", "admin", "peer"];
const GET: usize = 0;
/// The kinds before this one are the work of clients.
const ADMIN: usize = 6;
/// The buckets double from this, up to 26 s. One more takes all that is slower.
const FIRST_BUCKET: Duration = Duration::from_micros(25);
const BUCKETS: usize = 21;

/// How many requests of each kind have ended, how soon, and how many of them in an error. It encodes as their times.
#[derive(Clone, Debug)]
pub(crate) struct Requests {
    threads: Arc<PerThread<[Arc<Counts>; KINDS.len()]>>,
    /// Nothing is timed until somebody may look.
    is_on: Arc<AtomicBool>,
}

#[derive(Debug, Default)]
struct Counts {
    buckets: [AtomicU64; BUCKETS + 1],
    nanos: AtomicU64,
    failures: AtomicU64,
}

impl Requests {
    pub fn new(threads: usize, is_on: bool) -> Self {
        Self { threads: Arc::new(PerThread::new(threads, |_| Default::default())), is_on: Arc::new(is_on.into()) }
    }

    /// The bound of each bucket in microseconds, and how many requests of clients it has. They are counted from now on.
    pub fn traffic(&self) -> Vec<(u64, u64)> {
        self.is_on.store(true, Relaxed);
        let count = |at: usize| (0..ADMIN).map(|kind| self.sum(kind, |counts| &counts.buckets[at])).sum();
        (0..=BUCKETS).map(|at| ((FIRST_BUCKET.as_micros() as u64) << at, count(at))).collect()
    }

    /// Counts a request once `reply` has ended it.
    pub fn observe(&self, request: &Request, reply: &mut Reply) {
        if !self.is_on.load(Relaxed) {
            return;
        }
        let [get, write, transaction, scan, job, sql, admin, peer] = self.threads.mine();
        let counts = match request {
            Request::Data(DataRequest::Get { .. } | DataRequest::GetOne(_)) => get,
            Request::Data(
                DataRequest::Write { .. }
                | DataRequest::WriteOne { .. }
                | DataRequest::WriteIf { .. }
                | DataRequest::Load { .. },
            ) => write,
            Request::Transaction(_) => transaction,
            Request::Scan(_) => scan,
            Request::Job(_) => job,
            Request::Sql(_) => sql,
            Request::Admin(_) => admin,
            Request::Peer(_) => peer,
            // It is part of a scan, job or query, and ends when its caller goes away.
            Request::Hold(_) => return,
            // It lasts for as long as nothing happens, so its time says nothing.
            Request::Feed(_) => return,
        };
        let (counts, start) = (counts.clone(), Instant::now());
        reply.observe(move |succeeded| counts.add(start.elapsed(), succeeded));
    }

    /// Counts a get, if `answer` answers it.
    pub fn observe_get(&self, answer: impl FnOnce() -> bool) -> bool {
        if !self.is_on.load(Relaxed) {
            return answer();
        }
        let (start, answered) = (Instant::now(), answer());
        if answered {
            self.threads.mine()[GET].add(start.elapsed(), true);
        }
        answered
    }

    /// Counts a statement of the PostgreSQL port.
    #[cfg(feature = "sql")]
    pub fn add_statement(&self, time: Duration, succeeded: bool) {
        let kind = KINDS.iter().position(|kind| *kind == "sql").expect("it is listed");
        self.threads.mine()[kind].add(time, succeeded);
    }

    /// The failures so far.
    pub fn failures(&self) -> Family<[(&'static str, &'static str); 1], Counter> {
        let family = Family::<_, Counter>::default();
        for (kind, name) in KINDS.into_iter().enumerate() {
            family.get_or_create(&[("kind", name)]).inc_by(self.sum(kind, |counts| &counts.failures));
        }
        family
    }

    fn sum(&self, kind: usize, count: impl Fn(&Counts) -> &AtomicU64) -> u64 {
        self.threads.iter().map(|kinds| count(&kinds[kind]).load(Relaxed)).fold(0, u64::wrapping_add)
    }
}

impl EncodeMetric for Requests {
    fn encode(&self, mut encoder: MetricEncoder<'_>) -> fmt::Result {
        for (kind, name) in KINDS.into_iter().enumerate() {
            let bound = |at| if at < BUCKETS { FIRST_BUCKET.as_secs_f64() * f64::from(1 << at) } else { f64::MAX };
            let buckets: Vec<_> =
                (0..=BUCKETS).map(|at| (bound(at), self.sum(kind, |counts| &counts.buckets[at]))).collect();
            let seconds = Duration::from_nanos(self.sum(kind, |counts| &counts.nanos)).as_secs_f64();
            let count = buckets.iter().map(|(_, count)| count).sum();
            encoder.encode_family(&[("kind", name)])?.encode_histogram::<NoLabelSet>(seconds, count, &buckets, None)?;
        }
        Ok(())
    }

    fn metric_type(&self) -> MetricType {
        MetricType::Histogram
    }
}

impl Counts {
    fn add(&self, time: Duration, succeeded: bool) {
        let bucket = (0..BUCKETS).find(|at| time <= FIRST_BUCKET * (1 << at)).unwrap_or(BUCKETS);
        self.buckets[bucket].fetch_add(1, Relaxed);
        self.nanos.fetch_add(time.as_nanos() as u64, Relaxed);
        if !succeeded {
            self.failures.fetch_add(1, Relaxed);
        }
    }
}
