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
use crate::error::note;
use link::Link;

/// Where MPICH and Open MPI tell a process how many were started.
const SIZE_VARIABLES: [&str; 2] = ["PMI_SIZE", "OMPI_COMM_WORLD_SIZE"];
/// Where a PMIx launcher tells a process its rank. It does not give the size.
const RANK_VARIABLE: &str = "PMIX_RANK";

/// Where Slurm's `srun` gives the size and the rank. `SLURM_NTASKS` would not do: a batch script, which runs once,
/// has it too.
const SLURM_VARIABLES: [&str; 2] = ["SLURM_STEP_NUM_TASKS", "SLURM_PROCID"];

/// A lower bound on the number of processes in the job, or `None` if this one should not use MPI. `number` reads an
/// environment variable.
fn launched_with(number: impl Fn(&str) -> Option<usize>) -> Option<usize> {
    let size = SIZE_VARIABLES.into_iter().filter_map(&number).max();
    let rank = number(RANK_VARIABLE);
    // An `mpirun` inside a Slurm job leaves Slurm's numbers behind, and they count its own helpers.
    let [tasks, task] = SLURM_VARIABLES.map(&number);
    let size = size.or(tasks.max(task.map(|task| task + 1)));
    size.max(rank.map(|rank| rank + 1)).filter(|&started| started > 1 || rank.is_some())
}

/// Runs `body` in each process of a job. It can be called once in a process that `mpirun` or `srun` started.
///
/// If `body` fails or panics in a job of several, this prints the cause and ends them all: the others would wait for
/// this one for ever.
pub fn run<R, E: From<Error> + Display>(body: impl FnOnce(&World) -> Result<R, E>) -> Result<R, E> {
    let started = launched_with(|name| std::env::var(name).ok()?.parse::<u32>().ok().map(|number| number as usize));
    let link = started.map(Link::open).transpose()?.flatten();
    let Some(link) = link else { return body(&World::alone()) };
    let world = World::over(link);
    let cause = match panic::catch_unwind(AssertUnwindSafe(|| body(&world))) {
        Ok(Ok(result)) => return world.close().map(|()| result).map_err(E::from),
        Ok(Err(error)) => format!("{error:#}"),
        Err(_) => "it panicked".to_owned(),
    };
    note!("error: rank {} of {} failed, which ends the job: {cause}", world.rank(), world.size());
    world.abort()
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_job_is_told_by_what_its_launcher_sets() {
        let started = |variables: &[(&str, usize)]| {
            super::launched_with(|name| variables.iter().find(|(other, _)| *other == name).map(|&(_, value)| value))
        };
        assert_eq!(started(&[("SLURM_NTASKS", 4), ("SLURM_PROCID", 0)]), None, "a batch script");
        assert_eq!(started(&[("SLURM_STEP_NUM_TASKS", 4), ("SLURM_PROCID", 0)]), Some(4));
        assert_eq!(started(&[("SLURM_STEP_NUM_TASKS", 1), ("SLURM_PROCID", 0)]), None);
        assert_eq!(started(&[("SLURM_STEP_NUM_TASKS", 4), ("PMIX_RANK", 0)]), Some(4), "srun --mpi=pmix");
        assert_eq!(started(&[("SLURM_STEP_NUM_TASKS", 4), ("PMI_SIZE", 2)]), Some(2), "mpirun in a Slurm job");
        assert_eq!(started(&[]), None);
    }
}
