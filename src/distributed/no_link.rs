//! The link of a build without the `mpi` feature: there can be none.

use crate::{Error, Result};

pub trait Summable {}
impl<T> Summable for T {}

pub enum Link {}

impl Link {
    pub fn open(started: usize) -> Result<Option<Self>> {
        if started == 1 {
            return Ok(None);
        }
        let message = "this was started several times by mpirun or srun, but was built without MPI, so each process \
                       would train a copy of its own; build with `--features mpi`, or start one process";
        Err(Error::invalid("distributed::run", message))
    }

    pub fn rank(&self) -> usize {
        match *self {}
    }

    pub fn size(&self) -> usize {
        match *self {}
    }

    pub fn local_rank(&self) -> usize {
        match *self {}
    }

    pub fn sum<T>(&self, _: &mut [T]) {
        match *self {}
    }

    pub fn broadcast(&self, _: &mut [u32]) {
        match *self {}
    }

    pub fn abort(&self) {
        match *self {}
    }
}
