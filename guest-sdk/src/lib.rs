//! Write jobs that run where the rows are.
