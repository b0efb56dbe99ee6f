//! The library's integration tests, in one binary to keep link time down.

mod array;
mod autograd;
mod by_hand;
mod constructors;
mod damaged_files;
mod data;
mod devices;
mod distilgpt2;
mod faults;
mod files;
mod gpt2;
mod gradients;
mod limits;
mod matmul;
mod memory;
mod messages;
mod nn;
mod optim;
mod outcomes;
mod pytorch;
mod random_graphs;
mod special_values;
mod steady_step;
mod threads;
mod wgpu_interop;
