//! Tests that run the `tilegrad` program.

mod adapters;
mod bench;
mod chats;
mod data_forms;
mod examples;
mod experts;
mod fitting;
mod folders;
mod gguf;
mod judging;
mod language;
mod methods;
#[cfg(feature = "mpi")]
mod mpi;
mod new_tokens;
mod overflow;
mod pictures;
mod program;
mod prompts;
mod python;
mod real_steps;
mod released;
mod resume;
mod shaders;
mod table_traps;
mod tables;
mod terminal;
mod texts;
mod train;
