//! The mutable part of a cache: rows as they were written, with hash indexes.

mod hidden;
mod page;
mod slots;
mod table;

pub(crate) use page::{PAGES_MAX, Page, Written};
pub(crate) use table::{Extent, Table, Version};
