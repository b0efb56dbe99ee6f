//! Fused kernels: the program is run one op at a time over a block of rows and columns that stays in cache.

use std::cell::RefCell;
use std::ops::Range;

use super::buffer::Pointer;
use super::strided::{Block, Side};
use super::threads::{self, in_parallel};
use super::{GRAIN, loops};
use crate::DType;
use crate::kernel::{Binary, Instr, Kernel, Map, Passes, Program, Store, Value};
use crate::layout::Layout;

/// The elements of a block, unless a row that is passed over several times can be held whole.
const BLOCK: usize = 1024;
const WHOLE_ROW: usize = 4096;
/// The elements of a block that is only reduced, and so needs no room in the cache.
const BARE_BLOCK: usize = 1 << 15;
/// A longer row is still held whole for several passes, if all its values together are no more than this.
const WHOLE_PROGRAM: usize = 1 << 19;
/// Shorter rows are reduced many at a time, one to each lane.
const MIN_ACROSS: usize = 32;
/// From this many rows, a block is a single column, which is read where it lies.
const LONG_COLUMN: usize = 512;

pub struct Fused {
    program: Program,
    passes: Passes,
    /// Each operand's layout over the rows, and over the columns.
    layouts: Vec<[Layout; 2]>,
    dtypes: Vec<DType>,
    /// The size of the domain.
    rows: usize,
    columns: usize,
    /// The rows and the columns of a block.
    block_height: usize,
    block_width: usize,
    /// A block holds each row's columns side by side, rather than each column's rows.
    across: bool,
    /// For each pass, the row values that it needs broadcast to every column.
    spread: Vec<Vec<usize>>,
    /// For each value, its op if that takes a row value as it is, without a broadcast copy.
    by_row: Vec<Option<Binary>>,
    /// For each value, an operand that it can be computed directly into, since nothing else uses that buffer.
    destinations: Vec<Option<usize>>,
}

/// One thread's registers: two for each value, the second for a row value's broadcast copy.
struct Machine<'a> {
    fused: &'a Fused,
    operands: &'a [Pointer],
    scalars: &'a [u32],
    registers: *mut u32,
    /// Where each value is now, for the rows and for the whole block. A load may point into its buffer.
    at: Vec<[*const u32; 2]>,
    nowhere: Layout,
}

thread_local! {
    static REGISTERS: RefCell<Vec<u32>> = const { RefCell::new(Vec::new()) };
}

impl Fused {
    pub fn new(kernel: &Kernel, program: &Program) -> Self {
        let rows = kernel.rows();
        let columns = kernel.columns();
        let passes = kernel.passes(program);
        let across = (columns >= MIN_ACROSS && kernel.runs_across_columns()) || (rows < 8 && columns > rows);
        let [block_height, block_width] = if across {
            let is_reread = passes.loops.len() > 1 && columns * program.values.len() <= WHOLE_PROGRAM;
            let width = if columns <= WHOLE_ROW || is_reread { columns } else { BLOCK };
            let is_computed =
                |(value, per_column): (&Value, &bool)| *per_column && matches!(value.instr, Instr::Map(..));
            let is_bare = !passes.loops.is_empty() && !program.values.iter().zip(&passes.per_column).any(is_computed);
            let elements = if is_bare { BARE_BLOCK } else { BLOCK };
            [(elements / width).clamp(1, rows), width]
        } else if columns > MIN_ACROSS && rows >= LONG_COLUMN && rows / threads::count() >= LONG_COLUMN {
            [(rows / threads::count()).min(2 * BLOCK).next_multiple_of(16).min(rows), 1]
        } else {
            let height = rows.min(if columns == 1 { BLOCK } else { BLOCK / 4 });
            [height, (WHOLE_ROW / height).min(columns)]
        };
        let by_row_of = |Value { instr, dtype }: &Value| match instr {
            Instr::Map(Map::Binary(op), inputs) if across && dtype.is_float() && loops::BY_ROW.contains(op) => {
                (passes.per_column[inputs[0]] && !passes.per_column[inputs[1]]).then_some(*op)
            }
            _ => None,
        };
        let by_row: Vec<Option<Binary>> = program.values.iter().map(by_row_of).collect();
        let spread = passes.loops.iter().map(|pass| {
            let readers = pass.body.iter().chain(&pass.reduces).filter(|&&value| by_row[value].is_none());
            let inputs = readers.flat_map(|&value| program.values[value].instr.inputs());
            let mut used: Vec<usize> = inputs.copied().chain(pass.stores.iter().map(|store| store.value)).collect();
            used.retain(|&value| !passes.per_column[value]);
            used.sort_unstable();
            used.dedup();
            used
        });
        let layouts =
            kernel.operands.iter().map(|x| [x.along(&kernel.row_axes()), x.along(&kernel.column_axes())]).collect();
        let dtypes = kernel.operands.iter().map(|operand| operand.dtype).collect();
        let mut destinations = vec![None; program.values.len()];
        for &Store { operand, value } in &program.stores {
            let stored = &kernel.operands[operand];
            let alone = kernel.operands.iter().filter(|other| other.slot == stored.slot).count() == 1;
            let once = program.stores.iter().filter(|store| store.value == value).count() == 1;
            // The value must have the operand's shape: a row value would have to be broadcast over its own destination.
            let fits = passes.per_column[value] == stored.moves_along(&kernel.column_axes());
            destinations[value] = (alone && once && fits && stored.dtype != DType::F16).then_some(operand);
        }
        Self {
            destinations,
            program: program.clone(),
            spread: spread.collect(),
            by_row,
            passes,
            layouts,
            dtypes,
            rows,
            columns,
            block_height,
            block_width,
            across,
        }
    }

    fn register_len(&self) -> usize {
        // An odd number of cache lines, so that registers do not share cache sets.
        (self.block_height * self.block_width).next_multiple_of(32) + 16
    }

    /// # Safety
    /// The pointers must cover the kernel's operands, and nothing else may be using those that are written.
    pub unsafe fn run(&self, operands: &[Pointer], scalars: &[u32]) {
        in_parallel(self.rows, self.block_height, GRAIN / self.columns, |rows| {
            REGISTERS.with_borrow_mut(|memory| {
                let count = self.program.values.len();
                memory.resize(memory.len().max(2 * count * self.register_len() + 16), 0);
                let registers = memory.as_mut_ptr().wrapping_add(memory.as_ptr().align_offset(64).min(16));
                let at = vec![[std::ptr::null(); 2]; count];
                let nowhere = Layout::contiguous(&[]);
                let mut machine = Machine { fused: self, operands, scalars, registers, at, nowhere };
                for start in rows.clone().step_by(self.block_height) {
                    // SAFETY: the caller's promise; threads take different rows, and the registers were just sized.
                    unsafe { machine.rows(start..rows.end.min(start + self.block_height)) };
                }
            });
        });
    }
}

/// The methods here are unsafe as [`Fused::run`] is. An op never writes a register that it reads, since each
/// value has its own.
#[expect(unsafe_op_in_unsafe_fn, reason = "every line rests on the one promise above")]
impl Machine<'_> {
    const ROWS: usize = 0;
    const BLOCK: usize = 1;

    unsafe fn register<'r>(&mut self, value: usize, level: usize, len: usize) -> &'r mut [u32] {
        let start = self.registers.add((2 * value + level) * self.fused.register_len());
        self.at[value][level] = start;
        std::slice::from_raw_parts_mut(start, len)
    }

    unsafe fn value<'r>(&self, value: usize, level: usize, len: usize) -> &'r [u32] {
        std::slice::from_raw_parts(self.at[value][level], len)
    }

    /// An operand's block: of the rows alone, or of the rows and some columns.
    fn block(&self, operand: usize, rows: &Range<usize>, columns: Option<&Range<usize>>) -> Block<'_> {
        let [by_row, by_column] = &self.fused.layouts[operand];
        let rows = Side { layout: by_row, range: rows.clone() };
        let columns = match columns {
            Some(columns) => Side { layout: by_column, range: columns.clone() },
            None => Side { layout: &self.nowhere, range: 0..1 },
        };
        match self.fused.across && columns.range.len() > 1 {
            true => Block { outer: rows, inner: columns },
            false => Block { outer: columns, inner: rows },
        }
    }

    /// Whether an operand's block is the same for all rows, so that it need be loaded only once.
    fn is_steady(&self, operand: usize, level: usize) -> bool {
        let Fused { across, block_width, columns, layouts, .. } = self.fused;
        let [by_row, _] = &layouts[operand];
        level == Self::BLOCK && *across && block_width == columns && by_row.strides.iter().all(|&step| step == 0)
    }

    unsafe fn rows(&mut self, rows: Range<usize>) {
        let Fused { program, passes, columns, block_width: width, across, spread, .. } = self.fused;
        for (index, pass) in passes.loops.iter().enumerate() {
            for &value in &pass.before {
                self.compute(value, &rows, None);
            }
            for &value in &spread[index] {
                let source = self.value(value, Self::ROWS, rows.len());
                let target = self.register(value, Self::BLOCK, rows.len() * width);
                match across {
                    true => target.chunks_exact_mut(*width).zip(source).for_each(|(line, &word)| line.fill(word)),
                    false => target.chunks_exact_mut(rows.len()).for_each(|line| line.copy_from_slice(source)),
                }
            }
            for start in (0..*columns).step_by(*width) {
                let part = start..(start + width).min(*columns);
                // When a block holds whole rows, what earlier passes computed is still there.
                let values = if width == columns { &pass.fresh } else { &pass.body };
                for &value in values {
                    self.compute(value, &rows, Some(&part));
                }
                for &value in &pass.reduces {
                    let Value { instr: Instr::Reduce(op, input), dtype } = program.values[value] else { continue };
                    let totals = self.register(value, Self::ROWS, rows.len());
                    if start == 0 {
                        totals.fill(dtype.computed().word(op.identity()));
                    }
                    loops::fold(op, dtype, self.value(input, Self::BLOCK, rows.len() * part.len()), totals, *across);
                }
                for &store in &pass.stores {
                    self.store(store, &rows, Some(&part));
                }
            }
        }
        for &value in &passes.after {
            self.compute(value, &rows, None);
        }
        for &store in &passes.stores {
            self.store(store, &rows, None);
        }
    }

    unsafe fn compute(&mut self, value: usize, rows: &Range<usize>, columns: Option<&Range<usize>>) {
        let (level, len) = columns.map_or((Self::ROWS, rows.len()), |part| (Self::BLOCK, rows.len() * part.len()));
        let values = &self.fused.program.values;
        match &values[value].instr {
            // What is the same for all rows, such as a norm's weights, is still there from the first and tallest block.
            &Instr::Load(operand) if self.is_steady(operand, level) && !self.at[value][level].is_null() => {}
            &Instr::Load(operand) => match self.block(operand, rows, columns).in_place(self.operands[operand]) {
                Some(address) => self.at[value][level] = address,
                None => {
                    let target = self.register(value, level, len);
                    self.block(operand, rows, columns).read(self.operands[operand], target);
                }
            },
            // The first block is the tallest, so one filling serves them all.
            &Instr::Scalar(scalar) if self.at[value][level].is_null() => {
                self.register(value, level, len).fill(self.scalars[scalar])
            }
            Instr::Map(op, inputs) => {
                let in_place = |operand: usize| self.block(operand, rows, columns).in_place(self.operands[operand]);
                let target = match self.fused.destinations[value].and_then(in_place) {
                    Some(address) => {
                        self.at[value][level] = address;
                        std::slice::from_raw_parts_mut(address, len)
                    }
                    None => self.register(value, level, len),
                };
                if let Some(op) = self.fused.by_row[value] {
                    let x = self.value(inputs[0], level, len);
                    let y = self.value(inputs[1], Self::ROWS, rows.len());
                    return loops::map_by_row(op, x, y, target);
                }
                let words =
                    [0, 1, 2].map(|place| inputs.get(place).map_or(&[][..], |&input| self.value(input, level, len)));
                loops::map(*op, values[inputs[0]].dtype, values[value].dtype, words, target);
            }
            Instr::Scalar(_) | Instr::Reduce(..) => {}
        }
    }

    unsafe fn store(&mut self, Store { operand, value }: Store, rows: &Range<usize>, columns: Option<&Range<usize>>) {
        let level = usize::from(columns.is_some());
        let len = self.block(operand, rows, columns).len();
        if self.fused.dtypes[operand] == DType::F16 {
            // A stored value is never a load, so it is in its own register.
            self.register(value, level, len).iter_mut().for_each(|word| *word = loops::round_to_half(*word));
        }
        let block = self.block(operand, rows, columns);
        let words = self.value(value, level, len);
        if block.in_place(self.operands[operand]).is_none_or(|address| address.cast_const() != words.as_ptr()) {
            block.write(self.operands[operand], words);
        }
    }
}
