//! Tests that run the `tilegrad` program.

mod bench;
mod language;
#[cfg(feature = "mpi")]
mod mpi;
mod program;
mod resume;
mod train;
