//! One dispatch of a plan, without its buffers and with them.

use super::pipelines::Pipeline;
use crate::kernel::Summary;

pub struct Dispatch {
    pub pipeline: Pipeline,
    pub grid: [u32; 3],
    /// Where its parameters lie among the plan's, in words. A user's shader has none.
    pub params: std::ops::Range<usize>,
    /// Where its operands' base offsets begin among those; the scalars follow them.
    pub first_base: usize,
    pub operands: Vec<Placed>,
    pub scalars: Vec<usize>,
    /// The argument that says what share of its arithmetic is done, if that depends on data.
    pub work_share: Option<usize>,
    pub cost: f64,
    pub summary: Summary,
}

/// Where an operand lies in its slot.
pub struct Placed {
    pub slot: Option<usize>,
    /// False if an earlier operand's binding serves this one too.
    pub binds: bool,
    pub element_bytes: i64,
    pub offset: i64,
    /// The lowest and the highest position that it touches, before the shift.
    pub bounds: (i64, i64),
    pub shift: Option<usize>,
}

/// A uniform buffer of dispatches' parameters. Writes to it are ordered between submits, so one serves every run.
pub struct Params {
    pub buffer: wgpu::Buffer,
    /// What it holds, so that an unchanged write is skipped. A write takes a staging buffer from the driver, which costs
    /// as much as a small plan does.
    pub written: Vec<u32>,
}

/// A dispatch with its buffers.
pub struct Bound<'a> {
    pub dispatch: &'a Dispatch,
    pub bind_group: wgpu::BindGroup,
}

impl Bound<'_> {
    pub fn encode(&self, pass: &mut wgpu::ComputePass) {
        let [x, y, z] = self.dispatch.grid;
        pass.set_pipeline(&self.dispatch.pipeline.compute);
        pass.set_bind_group(0, &self.bind_group, &[]);
        pass.dispatch_workgroups(x, y, z);
    }
}
