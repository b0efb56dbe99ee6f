//! The only calls to MPI. They are made under the world's lock, which is what MPI's serialised threading requires.

use std::time::Duration;

use mpi::Threading;
use mpi::collective::SystemOperation;
use mpi::environment::Universe;
use mpi::traits::{Communicator, CommunicatorCollectives, Root};

pub use mpi::traits::Equivalence as Summable;

use crate::{Error, Result};

/// Dropping it finalises MPI, which waits for every rank.
pub struct Link(Universe);

impl Link {
    /// Joins a job of at least `started` processes. There is no link in a job of one.
    pub fn open(started: usize) -> Result<Option<Self>> {
        let fail = |message: String| Err(Error::invalid("distributed::run", message));
        let Some((universe, threading)) = mpi::initialize_with_threading(Threading::Serialized) else {
            return fail("MPI has already been started in this process".into());
        };
        let size = universe.world().size() as usize;
        if size < started {
            return fail(format!(
                "{started} processes were started, but MPI sees {size}: use the mpirun of the MPI that this was \
                 built with, or give srun the --mpi that suits it (pmi2 for MPICH, pmix for Open MPI)"
            ));
        }
        if threading < Threading::Serialized {
            return fail("this MPI was built without support for threads".into());
        }
        Ok((size > 1).then_some(Self(universe)))
    }

    pub fn rank(&self) -> usize {
        self.0.world().rank() as usize
    }

    pub fn size(&self) -> usize {
        self.0.world().size() as usize
    }

    /// The rank among those on this machine. It is a collective call: every rank must make it.
    pub fn local_rank(&self) -> usize {
        let world = self.0.world();
        world.split_shared(world.rank()).rank() as usize
    }

    pub fn sum<T: Summable + Copy>(&self, values: &mut [T]) {
        let own = values.to_vec();
        self.0.world().all_reduce_into(&own[..], values, SystemOperation::sum());
    }

    pub fn broadcast(&self, words: &mut [u32]) {
        self.0.world().process_at_rank(0).broadcast_into(words);
    }

    pub fn abort(&self) {
        // mpirun drops the output that it has not passed on when the abort reaches it.
        std::thread::sleep(Duration::from_millis(200));
        self.0.world().abort(1)
    }
}
