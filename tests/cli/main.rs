//! Tests that run the `tilegrad` program.

mod bench;
#[cfg(feature = "mpi")]
mod mpi;
mod program;
mod resume;
mod train;
