//! Tests that run the `tilegrad` program.

mod bench;
mod language;
#[cfg(feature = "mpi")]
mod mpi;
mod pictures;
mod program;
mod released;
mod resume;
mod shaders;
mod tables;
mod train;
