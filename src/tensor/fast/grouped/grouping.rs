//! Which group each row is in, and the table of tiles that follows from that.

use std::sync::Arc;

use parking_lot::Mutex;

use crate::error::ensure;
use crate::tensor::call::named;
use crate::tensor::fast::{HandWritten, Launcher};
use crate::{DType, Result, Tensor};

static TILES: HandWritten = HandWritten {
    name: "grouped tiles",
    shader: include_str!("../../../../shaders/grouped_tiles.wgsl"),
    is_tiled: false,
    on_cpu: None,
};

const THREADS: usize = 64;

/// The group of each row of a [grouped matmul](Tensor::grouped_matmul). The rows are sorted on the device, once for all the
/// matmuls that are given this or a clone of it.
#[derive(Clone, Debug)]
pub struct Grouping {
    indices: Tensor,
    groups: usize,
    sorted: Arc<Mutex<Option<Sorted>>>,
}

#[derive(Debug)]
struct Sorted {
    indices: Tensor,
    /// Where each of those stood.
    order: Tensor,
    /// The tables so far, by the height of their tiles.
    tables: Vec<(usize, Tensor)>,
}

/// What `shaders/grouped.wgsl` finds its rows by.
pub(super) struct Tiles {
    pub order: Tensor,
    /// `[count, 4]`.
    pub table: Tensor,
}

impl Grouping {
    /// `indices` are i32 of any shape, each below `groups`.
    #[track_caller]
    pub fn new(indices: &Tensor, groups: usize) -> Result<Self> {
        named("Grouping::new", &[indices], || {
            ensure!((1..=1 << 16).contains(&groups), "there must be from 1 to 65536 groups, not {groups}");
            Ok(Self::of_valid(indices.checked_indices(0..groups as i64, None)?, groups))
        })
    }

    pub(crate) fn of_valid(indices: Tensor, groups: usize) -> Self {
        Self { indices, groups, sorted: Arc::default() }
    }

    /// Each row's group.
    pub fn indices(&self) -> &Tensor {
        &self.indices
    }

    /// The number of groups.
    pub fn groups(&self) -> usize {
        self.groups
    }

    /// The indices as a vector in a buffer.
    pub(crate) fn flat(&self) -> Result<Tensor> {
        self.indices.reshaped(&[self.indices.len()])?.whole()?.in_buffer()
    }

    /// How many tiles of `height` rows any grouping of as many rows may need.
    pub(super) fn most_tiles(&self, height: usize) -> usize {
        self.indices.len() / height + self.groups
    }

    /// `None` if the launch does not fit.
    pub(super) fn tiles(&self, height: usize) -> Result<Option<Tiles>> {
        let mut guard = self.sorted.lock();
        let sorted = match &mut *guard {
            Some(sorted) => sorted,
            none => {
                let (indices, order) = self.flat()?.sort(0)?;
                none.insert(Sorted {
                    indices: indices.whole()?.in_buffer()?,
                    order: order.whole()?.in_buffer()?,
                    tables: Vec::new(),
                })
            }
        };
        if !sorted.tables.iter().any(|(known, _)| *known == height) {
            let count = self.most_tiles(height);
            let mut launcher = Launcher::new(&TILES, self.indices.device());
            launcher.set("THREADS", THREADS).word("rows", self.indices.len()).word("height", height);
            launcher.word("tile_count", count).word("group_count", self.groups);
            launcher.read("sorted", &sorted.indices, 1).write("tiles", &[count, 4], DType::I32, 4)?;
            let written = launcher.run(count.div_ceil(THREADS))?;
            sorted.tables.extend(written.map(|mut written| (height, written.remove(0))));
        }
        let table = sorted.tables.iter().find(|(known, _)| *known == height);
        Ok(table.map(|(_, table)| Tiles { order: sorted.order.clone(), table: table.clone() }))
    }
}
