//! Values, column batches and the `Record` trait, shared by jobs and the host.

mod batch;
mod column;
mod decimal;
mod time;
mod types;
mod value;

pub use batch::Batch;
pub use column::{Column, Values};
pub use decimal::Decimal;
pub use time::{Date, Timestamp};
pub use types::Type;
pub use value::{Value, ValueError, ValueRef};
