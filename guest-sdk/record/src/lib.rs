//! Values, column batches and the `Record` trait, shared by jobs and the host.

mod batch;
pub mod cells;
mod column;
mod decimal;
mod field;
mod key;
mod record;
mod serial;
mod time;
mod types;
mod uuid;
mod value;

pub use batch::Batch;
pub use column::{Column, Values};
pub use decimal::Decimal;
pub use field::{AsValue, Field};
pub use key::{AffinityKey, Key};
pub use record::{FieldDef, FieldType, Record, Source};
pub use time::{Date, Timestamp};
pub use types::Type;
pub use uuid::Uuid;
pub use value::{Value, ValueError, ValueRef};
