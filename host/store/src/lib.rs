//! A partition's columns, indexes and snapshots.
