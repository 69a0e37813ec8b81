//! Plans that are kept to be run again, since planning a small query takes longer than running it.

use std::collections::HashMap;
use std::hash::Hash;
use std::time::{Duration, Instant};

use parking_lot::RwLock;
use wasmgrid_expr::{Expr, PgType, SqlType, Zone};

const PLANS_MAX: usize = 256;
/// A longer query is planned each time.
const SOURCE_BYTES_MAX: usize = 16 << 10;
/// A plan is right at any age, but the row counts that shaped it go stale.
pub const AGE_MAX: Duration = Duration::from_secs(10);

/// Plans, by what they were made from.
pub struct Plans<T>(RwLock<HashMap<Source, (Instant, T)>>);

/// A query's text and the types of its parameters, and the time zone and the declared types of a session's.
#[derive(PartialEq, Eq, Hash)]
pub struct Source(Vec<u8>, Vec<SqlType>, Option<(Zone, Vec<PgType>)>);

impl Source {
    pub fn new(bytes: impl AsRef<[u8]>, parameters: &[Expr]) -> Self {
        Self(bytes.as_ref().to_vec(), parameters.iter().map(Expr::ty).collect(), None)
    }

    #[cfg(feature = "cluster")]
    pub fn within(self, session: &wasmgrid_expr::Session, declared: &[PgType]) -> Self {
        Self(self.0, self.1, Some((session.zone, declared.to_vec())))
    }
}

impl<T> Default for Plans<T> {
    fn default() -> Self {
        Self(RwLock::default())
    }
}

impl<T: Clone> Plans<T> {
    pub fn get(&self, source: &Source) -> Option<T> {
        self.0.read().get(source).filter(|(made, _)| made.elapsed() < AGE_MAX).map(|(_, plan)| plan.clone())
    }

    pub fn keep(&self, source: Source, plan: T) {
        if source.0.len() > SOURCE_BYTES_MAX {
            return;
        }
        let mut plans = self.0.write();
        if plans.len() >= PLANS_MAX {
            let mut ages: Vec<Instant> = plans.values().map(|(made, _)| *made).collect();
            let median = *ages.select_nth_unstable(PLANS_MAX / 2).1;
            plans.retain(|_, (made, _)| *made > median);
        }
        plans.insert(source, (Instant::now(), plan));
    }
}
