//! Warm instances: each is put back to its first state after a call, and kept for the next.
//!
//! No call may see anything that another left. This is all that an instance can change, and what becomes of it:
//!
//! | State | Put back by |
//! | --- | --- |
//! | The bytes and the size of its memory | [`Pages`], which learns from the processor which pages are written |
//! | Globals | The functions that [`add_reset`] gives the module |
//! | Tables, segments, resources, and the work of a start function | Nothing: such a module gets no reset, so each of its instances serves one call |
//! | Open caches, cursors and writes | They are the call's `Session`, and end with it |
//! | Whatever a trap interrupted, and WASI's streams and timers | Nothing: the instance is dropped |

mod faults;
mod pages;
mod reset;
mod shelves;

pub(crate) use faults::{Watching, watch_writes};
pub(crate) use pages::{Image, Mapper, Pages, has_address_space};
pub(crate) use reset::{add_reset, nth_reset, reset_name};
pub(crate) use shelves::Shelves;
