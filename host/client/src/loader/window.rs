//! How many bytes a loader may have in flight, by what has lately got through. No I/O: it is told the time.

use std::time::Duration;

use tokio::time::Instant;

/// Before anything is known of the way to the nodes.
const BYTES_FIRST: usize = 256 << 10;
const BYTES_MIN: usize = 16 << 10;
/// What is in flight should take this share of the time-out to get through.
const TIMEOUT_SHARE: u32 = 8;
/// The slowest link that a row larger than the window is given time for.
const BYTES_PER_SECOND_MIN: usize = 64 << 10;

/// The bytes that may be in flight.
#[derive(Debug)]
pub(super) struct Window {
    bytes: usize,
    in_flight: usize,
    /// All the bytes that have been applied.
    delivered: u64,
    /// How long a batch may queue behind others.
    queueing: Duration,
    /// The shortest that a batch took. Distance and slow disks are no reason to send less.
    fastest: Duration,
}

/// A batch in flight.
#[derive(Debug)]
pub(super) struct Flight {
    pub(super) bytes: usize,
    started: Instant,
    delivered_before: u64,
}

impl Window {
    pub(super) fn new(timeout: Duration) -> Self {
        let queueing = timeout / TIMEOUT_SHARE;
        Self { bytes: BYTES_FIRST, in_flight: 0, delivered: 0, queueing, fastest: Duration::MAX }
    }

    /// Whether another batch may leave. With none in flight, one always may.
    pub(super) fn is_open(&self) -> bool {
        self.in_flight < self.bytes
    }

    pub(super) fn in_flight(&self) -> usize {
        self.in_flight
    }

    /// The size to cut batches to, so that one travels while another is being written.
    pub(super) fn batch_bytes(&self) -> usize {
        self.bytes / 2
    }

    /// The whole seconds that a batch needs beyond the time-out: if it is one row that cannot be cut to the window, or
    /// if even the fastest batch took that long.
    pub(super) fn allowance(&self, bytes: usize) -> Duration {
        let usual = if self.delivered == 0 { 0 } else { (2 * self.fastest).as_secs() };
        Duration::from_secs(usual + (bytes.saturating_sub(self.bytes) / BYTES_PER_SECOND_MIN) as u64)
    }

    pub(super) fn start(&mut self, bytes: usize, now: Instant) -> Flight {
        self.in_flight += bytes;
        Flight { bytes, started: now, delivered_before: self.delivered }
    }

    /// Takes in a batch that was applied at `now`, and took `sent_bytes` on the way. Going by those keeps the window
    /// right for rows that sealing does not shrink, which may come next.
    pub(super) fn applied(&mut self, flight: &Flight, sent_bytes: usize, now: Instant) {
        self.in_flight -= flight.bytes;
        self.delivered += sent_bytes as u64;
        let took = (now - flight.started).max(Duration::from_micros(1));
        self.fastest = self.fastest.min(took);
        let wanted = self.fastest + self.queueing;
        let fits = ((self.delivered - flight.delivered_before) as f64 * wanted.div_duration_f64(took)) as usize;
        self.bytes = if took > wanted {
            fits.clamp(BYTES_MIN, self.bytes)
        } else {
            // Step by step, as a link may let a first burst through faster than what follows.
            fits.clamp(self.bytes, self.bytes.saturating_add(2 * flight.bytes))
        };
    }

    /// Takes in a batch that failed, which says nothing of the link.
    pub(super) fn failed(&mut self, flight: &Flight) {
        self.in_flight -= flight.bytes;
    }
}

#[cfg(test)]
mod tests {
    use std::collections::VecDeque;

    use super::*;

    const TIMEOUT: Duration = Duration::from_secs(10);

    /// Keeps a window full for two minutes, over a link with this rate and delay. Returns the longest that a batch
    /// took, and the share of the link that was used.
    fn drive(bytes_per_second: f64, delay: Duration) -> (Duration, f64) {
        let (mut window, start) = (Window::new(TIMEOUT), Instant::now());
        let (mut flights, mut now, mut link_free, mut longest) = (VecDeque::new(), start, start, Duration::ZERO);
        while now < start + 12 * TIMEOUT {
            while window.is_open() {
                let bytes = window.batch_bytes().min(1 << 20);
                link_free = link_free.max(now) + Duration::from_secs_f64(bytes as f64 / bytes_per_second);
                flights.push_back((window.start(bytes, now), link_free + delay));
            }
            let (flight, answered) = flights.pop_front().unwrap();
            (now, longest) = (answered, longest.max(answered - flight.started));
            window.applied(&flight, flight.bytes, now);
        }
        (longest, window.delivered as f64 / bytes_per_second / (now - start).as_secs_f64())
    }

    #[test]
    fn any_link_is_kept_busy_and_no_batch_nears_its_time_out() {
        let seed = fastrand::u64(..);
        let mut random = fastrand::Rng::with_seed(seed);
        for _ in 0..100 {
            let (rate, delay) = (10f64.powf(5.0 + 2.5 * random.f64()), Duration::from_millis(random.u64(..1500)));
            let (longest, used) = drive(rate, delay);
            assert!(longest < TIMEOUT * 3 / 4 && used > 0.8, "seed {seed}: {rate} B/s, {delay:?}: {longest:?}, {used}");
        }
    }

    #[test]
    fn it_shrinks_when_the_link_slows_down() {
        let (mut window, start) = (Window::new(TIMEOUT), Instant::now());
        let [quick, slow] = [(); 2].map(|()| window.start(100_000, start));
        window.applied(&quick, quick.bytes, start);
        assert!(window.bytes > BYTES_FIRST);
        window.applied(&slow, slow.bytes, start + TIMEOUT / 2);
        assert_eq!(
            (window.bytes, window.allowance(50_000), window.allowance(1 << 20).as_secs()),
            (50_000, Duration::ZERO, 15)
        );
    }
}
