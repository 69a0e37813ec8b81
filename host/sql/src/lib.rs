//! SQL over the grid, on DataFusion.
