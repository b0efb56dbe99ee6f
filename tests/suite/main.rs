//! The library's integration tests, in one binary to keep link time down.

mod damaged_files;
mod data;
mod files;
