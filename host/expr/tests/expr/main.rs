//! Scalar expressions, from their text to their values.
