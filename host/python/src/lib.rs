//! The native part of the Python package. Routing, retries and the rest are the Rust client's.
//!
//! Each class serves both kinds of connection: a method that waits gives its value if the grid came from `connect`,
//! and a coroutine if from `connect_async`. `_native.pyi` has their types and their documentation.

mod admin;
mod cache;
mod compute;
mod driver;
mod frames;
mod grid;
mod rows;
mod source;
mod table;
mod testing;
mod transaction;
mod values;

use pyo3::prelude::*;

#[pymodule]
fn _native(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_function(wrap_pyfunction!(grid::open, module)?)?;
    module.add_class::<admin::Admin>()?;
    module.add_class::<cache::Cache>()?;
    module.add_class::<cache::NearCache>()?;
    module.add_class::<compute::Call>()?;
    module.add_class::<compute::Compute>()?;
    module.add_class::<compute::Job>()?;
    module.add_class::<compute::Module>()?;
    module.add_class::<driver::Inbox>()?;
    module.add_class::<grid::Grid>()?;
    module.add_class::<grid::Snapshot>()?;
    module.add_class::<table::Table>()?;
    module.add_class::<testing::TestGrid>()?;
    module.add_class::<transaction::Transaction>()?;
    for name in ["Admin", "Cache", "Call", "Compute", "Grid", "NearCache", "Snapshot", "Transaction"] {
        module.add(format!("Async{name}"), module.getattr(name)?)?;
    }
    Ok(())
}
