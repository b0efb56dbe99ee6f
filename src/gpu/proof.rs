//! Shaders on tensor cores rest on an experimental feature, for which naga names Vulkan's memory model and then sets
//! none of its flags. So each must pass a known-answer test, its *proof*, before it is trusted.

use std::sync::atomic::Ordering::Relaxed;

use super::kernels::matmul;
use super::{Ending, Gpu, Tile, block_on};
use crate::kernel::{Body, Kernel, MATMUL_SUM, Operand, Program, Store};
use crate::layout::Layout;
use crate::memory::Upload;
use crate::{DType, Error, Result};

impl Gpu {
    /// Whether the shader that `variant` describes is right. `gives_known_answer` runs it, at its first use. Running
    /// out of memory says nothing about it, and is an error.
    pub fn passes_self_test(&self, variant: String, gives_known_answer: impl FnOnce() -> Result<bool>) -> Result<bool> {
        let Some(proofs) = &self.proofs else { return Ok(true) };
        if let Some(problem) = proofs.lock().get(&variant) {
            return Ok(problem.is_none());
        }
        let problem = match gives_known_answer() {
            Ok(is_right) => (!is_right).then(|| "gave a wrong answer".to_owned()),
            Err(error @ Error::OutOfMemory { .. }) => return Err(error),
            Err(error) => Some(format!("failed ({error})")),
        };
        if let Some(problem) = &problem {
            log::warn!(
                "{variant} on the tensor cores of {} {problem}, so plain tiles are used; please report this",
                self.info
            );
        }
        Ok(proofs.lock().entry(variant).or_insert(problem).is_none())
    }

    /// A line for each shader that failed its test and fell back to plain tiles.
    #[cfg(feature = "cli")]
    pub fn failed_self_tests(&self) -> Vec<String> {
        let Some(proofs) = &self.proofs else { return Vec::new() };
        let line = |(variant, problem): (&String, &Option<String>)| Some(format!("{variant} {}", problem.as_ref()?));
        proofs.lock().iter().filter_map(line).collect()
    }

    /// Whether every tensor-core tile among `kernels` passes its test. If not, no matmul uses tensor cores again.
    pub(super) fn prove_tiles(&self, kernels: &[Kernel]) -> Result<bool> {
        let tiles = kernels.iter().filter_map(|kernel| matmul::workgroup_tile(kernel, &self.hardware));
        for (tile, k_major) in tiles.filter(|(tile, _)| tile.tensor_cores.is_some()) {
            let variant = format!("matmul in {tile}, K-major {k_major:?},");
            if !self.passes_self_test(variant, || self.sibling(Some(tile))?.matmul_is_exact(tile, k_major))? {
                self.hardware.tensor_cores_failed.store(true, Relaxed);
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// Checks a matmul of small integers, over ragged tiles and several steps of K.
    fn matmul_is_exact(&self, tile: Tile, k_major: [bool; 2]) -> Result<bool> {
        let side = tile.size.rows.max(2 * tile.size.depth) + 8;
        let shape = [side; 3];
        let step = side as i64;
        let operand = |slot: usize, dtype: DType, strides: [i64; 3]| {
            let layout = Layout::from_dims(shape.into_iter().zip(strides), 0);
            Operand { slot: Some(slot), dtype, layout, shift: None, written: slot == 1, packed: None }
        };
        let [a_k_major, b_k_major] = k_major;
        let a = operand(0, DType::F16, if a_k_major { [step, 0, 1] } else { [1, 0, step] });
        let b = operand(0, DType::F16, if b_k_major { [0, step, 1] } else { [0, 1, step] });
        let element = |place: i64| (place * place / 3 % 7) as f32 - 3.0;
        let term = |point: usize| element(a.layout.position(point)) * element(b.layout.position(point));
        let known: Vec<f32> = (0..side * side).map(|at| (at * side..(at + 1) * side).map(term).sum()).collect();

        let words: Vec<u32> = (0..step * step).map(|place| element(place).to_bits()).collect();
        let allocate = |bytes: usize| self.allocate(bytes as u64, Upload::Usual);
        let inputs = allocate(2 * words.len())?;
        let sums = allocate(4 * known.len())?;
        self.fill(&inputs, &words, DType::F16, Upload::Usual)?;
        let stores = vec![Store { operand: 2, value: MATMUL_SUM }];
        let program = Program { stores, ..Program::of_matmul(DType::F16, DType::F32) };
        let operands = vec![a, b, operand(1, DType::F32, [step, 1, 0])];
        let kernel = Kernel::new(shape[..].into(), 2, operands, Body::Matmul(program));
        let dispatches = self.compile(&[vec![kernel]])?;
        self.run(&dispatches, &[&inputs, &sums], &[], Ending::HoldForRead, None)?;
        let found = block_on("matmul", self.read(&sums, DType::F32, 0..known.len()))?;
        Ok(bytemuck::cast_slice::<u32, f32>(&found) == known)
    }
}
