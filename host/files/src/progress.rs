//! Tells the caller how far a load has got.

use std::io::{self, Read};
use std::sync::Arc;

type Listener = dyn Fn(Stage, u64, Option<u64>) + Send + Sync;

/// Who hears how far a load has got. By default, nobody.
#[derive(Clone, Default)]
pub struct Progress(Option<Arc<Listener>>);

/// A pass over an input's rows. A load skips those that it does not need, and may repeat one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stage {
    /// Taking them from a stream.
    Receiving,
    /// Finding the types of a new cache's columns.
    ChoosingTypes,
    /// Converting and checking every cell.
    Checking,
    /// Asking the cluster for the rows that they depend on.
    LookingUp,
    /// Sending them.
    Writing,
}

/// Counts the bytes of one pass.
pub(crate) struct Meter {
    progress: Progress,
    stage: Stage,
    done: u64,
    total: Option<u64>,
}

/// A reader whose bytes are counted.
pub(crate) struct Metered<R>(pub R, pub Meter);

impl Progress {
    /// Calls `listener`, from any thread, with a stage, the bytes done, and their total if that is known. Each pass
    /// starts with a call for 0 bytes.
    pub fn new(listener: impl Fn(Stage, u64, Option<u64>) + Send + Sync + 'static) -> Self {
        Self(Some(Arc::new(listener)))
    }

    pub(crate) fn start(&self, stage: Stage, total: Option<u64>) -> Meter {
        let mut meter = Meter { progress: self.clone(), stage, done: 0, total };
        meter.add(0);
        meter
    }
}

impl Meter {
    pub fn add(&mut self, bytes: usize) {
        self.done += bytes as u64;
        if let Some(listener) = &self.progress.0 {
            listener(self.stage, self.done, self.total);
        }
    }

    /// Moves on by this share of the total.
    #[cfg(feature = "parquet")]
    pub fn add_share(&mut self, share: f64) {
        self.add((self.total.unwrap_or(0) as f64 * share) as usize);
    }
}

impl<R: Read> Read for Metered<R> {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        self.0.read(into).inspect(|&bytes| self.1.add(bytes))
    }
}
