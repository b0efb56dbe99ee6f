//! Tests that run the `tilegrad` program.

#[cfg(feature = "mpi")]
mod mpi;
mod program;
mod resume;
mod train;
