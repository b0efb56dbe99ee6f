//! A grouped matmul's launch, as the CPU runs it.

use bytemuck::{cast_slice, cast_slice_mut};

use crate::cpu::few_rows::Weights;
use crate::cpu::grouped::{GroupedRows, Stack, sum_outer_products};
use crate::tensor::fast::Host;
use crate::tensor::fast::packed::slab_of;

pub fn run(mut host: Host) {
    let result = cast_slice_mut(host.outputs.remove(0));
    let word = |name: &str| host.word(name) as usize;
    let elements = |input: usize| &host.inputs[input].0[..host.inputs[input].1.len()];
    let indices = cast_slice(elements(2));
    let left = GroupedRows { numbers: cast_slice(elements(1)), width: word("left_pitch"), indices };
    if host.setting("BY_GROUPS") == 1 {
        let right = GroupedRows { numbers: cast_slice(elements(0)), width: word("right_pitch"), indices };
        return sum_outer_products(left, right, &mut result[..word("matrices") * left.width * right.width]);
    }
    let is_quantised = host.setting("QUANTISED") == 1;
    let stack = Stack {
        weights: if is_quantised {
            Weights::Packed(slab_of(&host).0)
        } else {
            Weights::Floats(cast_slice(elements(0)))
        },
        matrices: word("first_matrix")..word("first_matrix") + word("matrices"),
        height: word("height"),
        width: word("right_pitch"),
    };
    stack.multiply(left, host.setting("B_K_MAJOR") == 1, result);
}
