//! Recording the launches of one pass of flash attention.

use super::operands::{AttentionPass, Operands};
use super::problem::Sizes;
use super::tiles::Tile;
use crate::gpu::TensorCores;
use crate::tensor::fast::{Launcher, hardware};
use crate::{DType, Result, Tensor};

/// What the passes over one problem have in common.
pub struct Passes {
    pub operands: Operands,
    pub cores: Option<TensorCores>,
    /// The problem's sizes before any padding.
    pub sizes: Sizes,
    /// The bias's shape before any padding.
    pub bias_shape: Option<[usize; 4]>,
}

/// A buffer that a pass writes: a new one, or that of an earlier launch.
pub struct Output {
    name: &'static str,
    len: usize,
    dtype: DType,
    pack: usize,
    so_far: Option<Tensor>,
}

impl Output {
    pub fn new(name: &'static str, len: usize, dtype: DType, pack: usize) -> Self {
        Self { name, len, dtype, pack, so_far: None }
    }

    /// The same buffer, after an earlier pass has written a part of it.
    pub fn after(self, so_far: Tensor) -> Self {
        Self { so_far: Some(so_far), ..self }
    }
}

impl Passes {
    /// Records a pass. `None` if it does not fit. `describe` is told how many elements one load reads.
    pub fn run(
        &self,
        pass: AttentionPass,
        outputs: impl IntoIterator<Item = Output>,
        describe: impl Fn(&mut Launcher, usize),
    ) -> Result<Option<Vec<Tensor>>> {
        let device = self.operands.problem.queries.device();
        let Some(hardware) = hardware(device) else { return Ok(None) };
        let Some(tile) = Tile::new(pass, self.sizes, hardware, self.cores)? else { return Ok(None) };
        let (groups, steps) = self.groups_and_steps(pass, &tile);
        if steps.saturating_mul(tile.iterations) > hardware.can.long_loop_steps {
            return Ok(None);
        }
        let mut launcher = Launcher::new(tile.family, device);
        self.operands.describe(&mut launcher, pass, tile.piece);
        tile.describe(&mut launcher);
        describe(&mut launcher, tile.piece);
        launcher.matmul_flops(self.flops(pass), self.cores.is_some());
        for Output { name, len, dtype, pack, so_far } in outputs {
            match so_far {
                Some(base) => launcher.overwrite(name, &base, pack)?,
                None if hardware.can.window_bytes() < len as u64 * dtype.bytes() => return Ok(None),
                None => launcher.write(name, &[len], dtype, pack)?,
            };
        }
        launcher.run(groups)
    }

    /// The workgroups of a pass, and the most steps that one takes.
    fn groups_and_steps(&self, pass: AttentionPass, tile: &Tile) -> (usize, usize) {
        let Sizes { batch, heads, kv_heads, queries, keys, .. } = self.sizes;
        let window = self.operands.problem.window_in_places().map_or(usize::MAX, |window| window + tile.rows);
        let tiles = |rows: usize| rows.div_ceil(tile.rows);
        let blocks = |rows: usize| rows.min(window).div_ceil(tile.block);
        match (pass, self.bias_shape) {
            (AttentionPass::KeyValueGradient, _) => {
                (batch * kv_heads * tiles(keys) * tile.slices, self.sizes.group() * blocks(queries))
            }
            (AttentionPass::BiasGradient, Some([sequences, bias_heads, rows, _])) => {
                let owned = sequences * bias_heads * tiles(rows);
                (owned * keys.div_ceil(tile.block), batch * heads * tiles(queries) / owned)
            }
            _ => (batch * heads * tiles(queries) * tile.slices, blocks(keys)),
        }
    }

    fn flops(&self, pass: AttentionPass) -> f64 {
        let Sizes { width, out, .. } = self.sizes;
        let terms = match pass {
            AttentionPass::Forward | AttentionPass::BiasGradient => width + out,
            AttentionPass::QueryGradient => 2 * width + out,
            AttentionPass::KeyValueGradient => 2 * (width + out),
        };
        2.0 * terms as f64 * self.operands.problem.scores()
    }
}

#[cfg(test)]
mod tests {
    use crate::{AdapterClass, AttentionOptions, Device, DeviceOptions, Result, Tensor, eval, no_grad};

    #[test]
    fn passes_split_for_a_slow_gpu_give_the_same_bits() -> Result<()> {
        let run = |flops_per_second: Option<u32>| -> Result<(u64, Vec<Vec<f32>>)> {
            let options = DeviceOptions::new().policy(AdapterClass::Nvidia);
            let device = Device::gpu_with(&DeviceOptions { flops_per_second, ..options })?;
            let x = Tensor::arange(0, 5 * 70 * 32, 1, &device)?.mul(0.37)?.sin()?.reshape([5, 1, 70, 32])?;
            x.eval()?;
            let [queries, keys, values] = [x.with_grad()?, x.with_grad()?, x.with_grad()?];
            let before = device.counters().dispatches;
            let y = queries.attention(&keys, &values, AttentionOptions::new())?;
            let mut results = no_grad(|| y.vjp(&x, &[&queries, &keys, &values]))?;
            results.push(y);
            eval(&results)?;
            let dispatches = device.counters().dispatches - before;
            Ok((dispatches, results.iter().map(Tensor::to_vec).collect::<Result<_>>()?))
        };
        let (whole, expected) = run(None)?;
        let (split, actual) = run(Some(10_000_000))?;
        assert_eq!((whole, split), (3, 2 + 2 + 3));
        assert!(actual == expected);
        Ok(())
    }
}
