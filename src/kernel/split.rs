//! Splitting a kernel into several that do the same work.

use super::{ALIGNMENT, Binary, Body, IndexedAxis, Instr, Kernel, MATMUL_SUM, Map, Operand, Program, Slot, Store};
use crate::DType;
use crate::layout::{Layout, Shape};

impl Kernel {
    /// The part of the domain from `start` to `start + len` along `axis`.
    pub fn part(&self, axis: usize, start: usize, len: usize) -> Self {
        let mut part = self.clone();
        part.shape[axis] = len;
        for operand in &mut part.operands {
            operand.layout = operand.layout.slice(axis, start, len, 1);
        }
        part.addends = self.addends.iter().map(|addend| addend.part(axis, start, len)).collect();
        part
    }

    /// Two kernels, to be run in order. `axis` must be a row axis, or a scatter's column axis.
    pub fn halves(&self, axis: usize) -> [Self; 2] {
        let size = self.shape[axis];
        // Whole tiles and aligned packs, where the size allows.
        let unit = [128, ALIGNMENT as usize, 1].into_iter().find(|&unit| size >= 2 * unit).unwrap_or(1);
        let first = size / 2 / unit * unit;
        [self.part(axis, 0, first), self.part(axis, first, size - first)]
    }

    /// Two gathers or scatters, which each handle half of the table.
    pub fn table_halves(&self, axis: IndexedAxis) -> [Self; 2] {
        let half = axis.len / 2;
        let low = IndexedAxis { len: half, ..axis };
        let high = IndexedAxis { first: axis.first + half, len: axis.len - half, ..axis };
        [low, high].map(|axis| {
            let body = if matches!(self.body, Body::Gather(_)) { Body::Gather(axis) } else { Body::Scatter(axis) };
            Self { body, ..self.clone() }
        })
    }

    /// Reduces at most about `terms` columns at a time: see [`in_stages`](Self::in_stages).
    pub fn in_stages_of(&self, terms: usize, slots: &mut Vec<Slot>) -> Vec<Self> {
        let axis = self.column_axes().into_iter().find(|&axis| self.shape[axis] > 1).unwrap_or(self.row_rank);
        let size = self.shape[axis];
        let inner = self.columns() / self.shape[axis];
        let most = (terms / inner).clamp(1, size);
        // A length that divides the axis saves a dispatch for the remainder.
        let aligned = |len: &usize| most < 4 * ALIGNMENT as usize || len.is_multiple_of(ALIGNMENT as usize);
        let mut lengths = (most.div_ceil(2)..=most).rev().filter(aligned);
        let len = lengths.clone().find(|&len| size.is_multiple_of(len)).or(lengths.next());
        self.in_stages(axis, len.unwrap_or(most), slots)
    }

    /// Kernels that reduce runs of `len` along a column axis into new slots, then one that combines those in a
    /// fixed order and finishes the program. This is also split-K. The kernel must be single-pass.
    pub fn in_stages(&self, axis: usize, len: usize, slots: &mut Vec<Slot>) -> Vec<Self> {
        let Some(program) = self.program() else { return vec![self.clone()] };
        let passes = self.passes(program);
        let whole = self.shape[axis] / len;
        let rest = self.shape[axis] % len;
        let parts = self.shape[axis].div_ceil(len);
        let partial = Layout::contiguous(&[&[parts], &self.shape[..self.row_rank]].concat());

        let mut first = self.clone();
        let mut last = self.clone();
        let mut early = Program { stores: Vec::new(), ..program.clone() };
        let mut late = Program::default();
        last.shape = self.shape[..self.row_rank].iter().copied().chain([parts]).collect();
        for operand in &mut last.operands {
            operand.layout =
                Layout::from_dims(operand.layout.dims().take(self.row_rank).chain([(parts, 0)]), operand.layout.offset);
        }
        let mut totals = Vec::new();
        for &value in passes.loops.iter().flat_map(|pass| &pass.reduces) {
            let Instr::Reduce(op, _) = program.values[value].instr else { continue };
            let dtype = program.values[value].dtype.computed();
            slots.push(Slot { len: partial.len(), dtype });
            let partials = |layout| Operand {
                slot: Some(slots.len() - 1),
                dtype,
                layout,
                shift: None,
                written: false,
                packed: None,
            };
            let mut spread = Layout::repeated(&self.shape);
            spread.strides[..self.row_rank].copy_from_slice(&partial.strides[1..]);
            early.stores.push(Store { operand: first.operands.len(), value });
            first.operands.push(Operand { written: true, ..partials(spread) });
            let loaded = late.push(Instr::Load(last.operands.len()), dtype);
            let order: Shape = (1..=self.row_rank).chain([0]).collect();
            last.operands.push(partials(partial.permute(&order)));
            totals.push((value, late.push(Instr::Reduce(op, loaded), program.values[value].dtype)));
        }
        early.stores.extend(passes.loops.iter().flat_map(|pass| &pass.stores));

        let runs = |first_run: usize, count: usize, run_len: usize| {
            let mut stage = first.part(axis, first_run * len, run_len);
            for (place, operand) in stage.operands.iter_mut().enumerate() {
                let is_partial = place >= self.operands.len();
                let stride = if is_partial { partial.strides[0] } else { operand.layout.strides[axis] * len as i64 };
                operand.layout.offset += if is_partial { first_run as i64 * stride } else { 0 };
                operand.layout.shape.insert(0, count);
                operand.layout.strides.insert(0, stride);
            }
            stage.shape.insert(0, count);
            stage.row_rank += 1;
            let body = if matches!(self.body, Body::Matmul(_)) { Body::Matmul } else { Body::Fused };
            stage.with_program(&early, &[], Program::default(), body)
        };
        let mut kernels = vec![runs(0, whole, len)];
        if rest > 0 {
            kernels.push(runs(whole, 1, rest));
        }
        if !passes.stores.is_empty() {
            let finish = Program { stores: passes.stores, ..program.clone() };
            kernels.push(last.with_program(&finish, &totals, late, Body::Fused));
        }
        kernels
    }

    /// A matmul that stores its bare sums, then an elementwise kernel for the epilogue. The sums go straight into an
    /// f32 result, and are finished in place, unless that result overwrites something that the epilogue reads.
    pub fn matmul_then_epilogue(&self, slots: &mut Vec<Slot>) -> Vec<Self> {
        let Some(program) = self.program() else { return vec![self.clone()] };
        let unread = |result: &&Operand| self.operands.iter().filter(|other| other.slot == result.slot).count() == 1;
        let sums = self.operands.iter().filter(|x| x.written && x.dtype == DType::F32).find(unread).cloned();
        let sums = sums.unwrap_or_else(|| {
            let slot = push_indexed(slots, Slot { len: self.rows(), dtype: DType::F32 });
            Operand { written: true, ..self.f32_per_row(slot) }
        });
        let mut matmul = self.clone();
        let mut epilogue = self.clone();
        let place = self.operands.len();
        matmul.operands.push(sums.clone());
        epilogue.operands.push(Operand { written: false, ..sums });
        for axis in self.column_axes() {
            epilogue = epilogue.part(axis, 0, 1);
        }
        let mut start = Program::default();
        let mut total = start.push(Instr::Load(place), DType::F32);
        if program.stores.iter().any(|store| store.value == MATMUL_SUM) {
            // A stored value must not be a bare load.
            total = start.push(Instr::Map(Map::Cast, [total].into_iter().collect()), DType::F32);
        }
        let bare = Program { stores: vec![Store { operand: place, value: MATMUL_SUM }], ..program.clone() };
        vec![
            matmul.with_program(&bare, &[], Program::default(), Body::Matmul),
            epilogue.with_program(program, &[(MATMUL_SUM, total)], start, Body::Fused),
        ]
    }

    /// A matmul that stores the sum of the addends, then this one, which adds that to its own sums.
    pub fn addends_then_matmul(&self, slots: &mut Vec<Slot>) -> Vec<Self> {
        let (Some(program), [first, rest @ ..]) = (self.program(), &self.addends[..]) else {
            return vec![self.clone()];
        };
        let slot = push_indexed(slots, Slot { len: self.rows(), dtype: DType::F32 });
        let mut earlier = Self { addends: rest.to_vec(), ..first.clone() };
        let mut stored = Program::of_matmul(first.operands[0].dtype, DType::F32);
        let sums = push_indexed(&mut earlier.operands, Operand { written: true, ..first.f32_per_row(slot) });
        stored.stores.push(Store { operand: sums, value: MATMUL_SUM });
        earlier.body = Body::Matmul(stored);

        let mut later = Self { addends: Vec::new(), ..self.clone() };
        let mut start = Program::of_matmul(self.operands[0].dtype, DType::F32);
        let earlier_sums = push_indexed(&mut later.operands, self.f32_per_row(slot));
        let loaded = start.push(Instr::Load(earlier_sums), DType::F32);
        let add = Instr::Map(Map::Binary(Binary::Add), [MATMUL_SUM, loaded].into_iter().collect());
        let total = start.push(add, program.values[MATMUL_SUM].dtype);
        vec![earlier, later.with_program(program, &[(MATMUL_SUM, total)], start, Body::Matmul)]
    }

    /// An operand that reads an f32 for each row, in order.
    fn f32_per_row(&self, slot: usize) -> Operand {
        let (rows, columns) = self.shape.split_at(self.row_rank);
        let layout = Layout::from_dims(Layout::contiguous(rows).dims().chain(Layout::repeated(columns).dims()), 0);
        Operand { slot: Some(slot), dtype: DType::F32, layout, shift: None, written: false, packed: None }
    }

    /// This kernel with a new program: `onto`, followed by the values that `program`'s stores need. Each `(old, new)`
    /// in `given` replaces a value of `program` with one of `onto`. Unused operands and scalars are dropped. `body` is
    /// `Body::Matmul` or `Body::Fused`.
    pub fn with_program(
        self,
        program: &Program,
        given: &[(usize, usize)],
        mut onto: Program,
        body: fn(Program) -> Body,
    ) -> Self {
        let mut renamed = vec![None; program.values.len()];
        for &(old, new) in given {
            renamed[old] = Some(new);
        }
        for value in program.needed(program.stores.iter().map(|store| store.value), |value| renamed[value].is_some()) {
            if renamed[value].is_none() {
                let new = |input: &usize| renamed[*input].unwrap_or_default();
                let instr = match &program.values[value].instr {
                    Instr::Map(op, inputs) => Instr::Map(*op, inputs.iter().map(new).collect()),
                    Instr::Reduce(op, input) => Instr::Reduce(*op, new(input)),
                    leaf => leaf.clone(),
                };
                renamed[value] = Some(onto.push(instr, program.values[value].dtype));
            }
        }
        let renumbered = |store: &Store| Store { value: renamed[store.value].unwrap_or_default(), ..*store };
        onto.stores = program.stores.iter().map(renumbered).collect();
        if given.is_empty() {
            onto.inlined_matmuls += program.inlined_matmuls;
        }

        let mut operands = Vec::new();
        let mut scalars = Vec::new();
        for value in &mut onto.values {
            match &mut value.instr {
                Instr::Load(operand) => *operand = push_indexed(&mut operands, self.operands[*operand].clone()),
                Instr::Scalar(scalar) => *scalar = push_indexed(&mut scalars, self.scalars[*scalar]),
                Instr::Map(..) | Instr::Reduce(..) => {}
            }
        }
        for store in &mut onto.stores {
            store.operand = push_indexed(&mut operands, self.operands[store.operand].clone());
        }
        Self { operands, scalars, body: body(onto), ..self }
    }
}

/// Appends `item`, and gives its index.
fn push_indexed<T>(list: &mut Vec<T>, item: T) -> usize {
    list.push(item);
    list.len() - 1
}
