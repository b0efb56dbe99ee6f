//! A matmul kernel's domain, sorted into batch, rows, columns and inner axes by which operand moves along each.

use super::Kernel;
use crate::layout::Shape;

/// In a matmul's program, values 0 and 1 load the operands, 2 multiplies them, and this one is the sum.
pub const MATMUL_SUM: usize = 3;

#[derive(Clone, Debug)]
pub struct Contraction {
    /// The operand that moves along `m`, and the one that moves along `n`.
    pub a: usize,
    pub b: usize,
    pub batch: Shape,
    pub m: Shape,
    pub n: Shape,
    pub k: Shape,
}

impl Contraction {
    /// A batch that one operand lacks joins the other's rows or columns. `n` holds the result's fastest axis.
    pub fn of(kernel: &Kernel) -> Self {
        let moves = |operand: usize, axis: usize| kernel.operands[operand].moves_along(&[axis]);
        let mut sorted =
            Self { a: 0, b: 1, batch: Shape::new(), m: Shape::new(), n: Shape::new(), k: kernel.column_axes() };
        for axis in (0..kernel.row_rank).filter(|&axis| kernel.shape[axis] > 1) {
            match (moves(0, axis), moves(1, axis)) {
                (true, false) => sorted.m.push(axis),
                (false, true) => sorted.n.push(axis),
                _ => sorted.batch.push(axis),
            }
        }
        if sorted.m.last() > sorted.n.last() { sorted.swapped() } else { sorted }
    }

    /// The same matmul with A and B swapped, (BᵀAᵀ)ᵀ, which has the same result.
    pub fn swapped(&self) -> Self {
        Self { a: self.b, b: self.a, m: self.n.clone(), n: self.m.clone(), ..self.clone() }
    }

    /// The sizes of the batch, `m`, `n` and `k`.
    pub fn sizes(&self, kernel: &Kernel) -> [usize; 4] {
        [&self.batch, &self.m, &self.n, &self.k].map(|axes| kernel.size_along(axes))
    }
}
