//! A data grid that ships code to the data.

fn main() {}
