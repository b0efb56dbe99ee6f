//! Data-parallel training over MPI: every process holds the whole model, and works on its share of each batch.
//!
//! A program written this way also runs alone, with or without the `mpi` feature. `mpirun` needs the feature.
//!
//! ```
//! use tilegrad::distributed::{self, DataParallel};
//! use tilegrad::nn::{Layer, Linear, Module};
//! use tilegrad::optim::{Optimizer, Sgd};
//! use tilegrad::{Device, DeviceOptions, data::Dataset};
//!
//! distributed::run(|world| {
//!     let device = Device::gpu_with(&DeviceOptions::new().adapter_index(world.adapter_index()?))?;
//!     let model = Linear::new(64, 10, &device)?;
//!     let mut sgd = DataParallel::new(Sgd::new(model.parameters(), 0.1), model.parameters(), world)?;
//!     let batch: Vec<usize> = (0..128).collect();
//!     let (x, labels) = Dataset::digits().train.batch(&batch[world.share(batch.len())], &device)?;
//!     sgd.set_weight(labels.len() as f64);
//!     sgd.step(&model.forward(&x.flatten(1)?)?.cross_entropy(&labels)?.backward()?)
//! })?;
//! # Ok::<(), tilegrad::Error>(())
//! ```

#[cfg(feature = "mpi")]
mod link;
#[cfg(not(feature = "mpi"))]
#[path = "no_link.rs"]
mod link;
mod optimizer;
mod world;

use std::fmt::Display;
use std::panic::{self, AssertUnwindSafe};

pub use optimizer::DataParallel;
pub use world::{Traffic, World};

use crate::Error;
use link::Link;

/// Where MPICH and Open MPI tell a process how many were started.
const SIZE_VARIABLES: [&str; 2] = ["PMI_SIZE", "OMPI_COMM_WORLD_SIZE"];
/// Where a PMIx launcher tells a process its rank. It does not give the size.
const RANK_VARIABLE: &str = "PMIX_RANK";

/// Runs `body` in each process of a job. It can be called once in a process that `mpirun` started.
///
/// If `body` fails or panics in a job of several, this prints the cause and ends them all: the others would wait for
/// this one for ever.
pub fn run<R, E: From<Error> + Display>(body: impl FnOnce(&World) -> Result<R, E>) -> Result<R, E> {
    let number = |name: &str| std::env::var(name).ok()?.parse::<usize>().ok();
    let rank = number(RANK_VARIABLE);
    let started = SIZE_VARIABLES.into_iter().filter_map(number).chain(rank.map(|rank| rank + 1)).max().unwrap_or(1);
    let link = if started > 1 || rank.is_some() { Link::open(started)? } else { None };
    let Some(link) = link else { return body(&World::alone()) };
    let world = World::over(link);
    let cause = match panic::catch_unwind(AssertUnwindSafe(|| body(&world))) {
        Ok(Ok(result)) => return world.close().map(|()| result).map_err(E::from),
        Ok(Err(error)) => format!("{error:#}"),
        Err(_) => "it panicked".to_owned(),
    };
    eprintln!("error: rank {} of {} failed, which ends the job: {cause}", world.rank(), world.size());
    world.abort()
}
