//! The reference workload, for the demo, tests and benchmarks.
//!
//! Customer `c` has three invoices, `10c + 1` to `10c + 3`. The shape and the totals are those of GridGain's
//! data-locality tutorials, so the results that those print are the expected values.

mod answers;
mod rows;
mod shuffled;
mod top_ten;

pub use answers::*;
pub use rows::*;
pub use shuffled::Shuffled;
pub use top_customers::Revenue;
pub use top_ten::{Approach, TopTen};
