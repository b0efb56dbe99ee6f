//! Gather and scatter-add.

use super::GRAIN;
use super::buffer::Pointer;
use super::strided::{read, write};
use super::threads::in_parallel;
use crate::kernel::{Body, Kernel};

const BLOCK: usize = 256;

/// # Safety
/// The pointers must cover the kernel's operands, and nothing else may be using the one that is written.
pub unsafe fn run(kernel: &Kernel, operands: &[Pointer]) {
    let (Body::Gather(axis) | Body::Scatter(axis)) = kernel.body else { return };
    let by_row = [0, 1, 2].map(|operand| kernel.operands[operand].along(&kernel.row_axes()));
    let by_column = [0, 1, 2].map(|operand| kernel.operands[operand].along(&kernel.column_axes()));
    let is_float = kernel.operands[0].dtype.is_float();
    in_parallel(kernel.rows(), BLOCK, GRAIN / kernel.columns(), |rows| {
        let mut blocks = [[0; BLOCK]; 3];
        for start in rows.clone().step_by(BLOCK) {
            let [places, indices, values] = blocks.each_mut().map(|block| &mut block[..BLOCK.min(rows.end - start)]);
            // The remainder keeps any index within the axis, whatever checked it before.
            let entry = |place: u32, index: u32| {
                operands[0]
                    .moved(i64::from(place as i32) + i64::from(index as i32).rem_euclid(axis.size as i64) * axis.stride)
            };
            // SAFETY: the caller's promise. Rows reach different entries of a table that is written.
            unsafe {
                read(Pointer::IOTA, &by_row[0], start, places);
                for column in 0..kernel.columns() {
                    let at = |operand: usize| operands[operand].moved(by_column[operand].position(column));
                    read(at(1), &by_row[1], start, indices);
                    let entries = places.iter().zip(&*indices).map(|(&place, &index)| entry(place, index));
                    if matches!(kernel.body, Body::Gather(_)) {
                        entries.zip(&mut *values).for_each(|(entry, value)| *value = entry.read());
                        write(at(2), &by_row[2], start, values);
                    } else {
                        read(at(2), &by_row[2], start, values);
                        entries
                            .zip(&*values)
                            .for_each(|(entry, &value)| *entry.address() = add(entry.read(), value, is_float));
                    }
                }
            }
        }
    });
}

fn add(a: u32, b: u32, is_float: bool) -> u32 {
    if is_float { (f32::from_bits(a) + f32::from_bits(b)).to_bits() } else { a.wrapping_add(b) }
}
