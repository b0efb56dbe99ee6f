//! The scalar program inside a fused kernel, and the passes over a row that it needs.

use smallvec::SmallVec;

use super::{Binary, MATMUL_SUM, Map, Reduction};
use crate::DType;

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Program {
    /// Each value refers only to earlier ones.
    pub values: Vec<Value>,
    pub stores: Vec<Store>,
    /// How many matmuls it has, if it was made by inlining one program into another. Otherwise 0.
    pub inlined_matmuls: usize,
}

/// Writes a value of the program to an operand of the kernel. Shader templates see the pair `(operand, value)`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, serde::Serialize)]
#[serde(into = "(usize, usize)")]
pub struct Store {
    pub operand: usize,
    pub value: usize,
}

impl From<Store> for (usize, usize) {
    fn from(store: Store) -> Self {
        (store.operand, store.value)
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Value {
    pub instr: Instr,
    pub dtype: DType,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Instr {
    Load(usize),
    Scalar(usize),
    Map(Map, SmallVec<[usize; 3]>),
    /// Combines a value over the row's columns.
    Reduce(Reduction, usize),
}

impl Instr {
    pub fn inputs(&self) -> &[usize] {
        match self {
            Self::Load(_) | Self::Scalar(_) => &[],
            Self::Map(_, inputs) => inputs,
            Self::Reduce(_, input) => std::slice::from_ref(input),
        }
    }
}

impl Program {
    /// The sum of the products of operands 0 and 1, as value [`MATMUL_SUM`].
    pub fn of_matmul(factors: DType, sum: DType) -> Self {
        let mut program = Self::default();
        let loads = [0, 1].map(|operand| program.push(Instr::Load(operand), factors));
        let term = program.push(Instr::Map(Map::Binary(Binary::Mul), loads.into_iter().collect()), sum.computed());
        program.push(Instr::Reduce(Reduction::Sum, term), sum);
        program
    }

    /// How many matmuls (sums of products) it computes for each row.
    pub fn matmul_count(&self) -> usize {
        use Instr::{Load, Reduce};
        let start: Vec<&Instr> = self.values.iter().map(|value| &value.instr).take(MATMUL_SUM + 1).collect();
        let starts_with_matmul =
            matches!(start[..], [Load(_), Load(_), Instr::Map(Map::Binary(Binary::Mul), _), Reduce(Reduction::Sum, _)]);
        self.inlined_matmuls.max(usize::from(starts_with_matmul))
    }

    /// The same program, for a kernel that has this many other operands and scalars before its own.
    pub fn after(mut self, operands: usize, scalars: usize) -> Self {
        for value in &mut self.values {
            match &mut value.instr {
                Instr::Load(operand) => *operand += operands,
                Instr::Scalar(scalar) => *scalar += scalars,
                Instr::Map(..) | Instr::Reduce(..) => {}
            }
        }
        for store in &mut self.stores {
            store.operand += operands;
        }
        self
    }

    pub fn push(&mut self, instr: Instr, dtype: DType) -> usize {
        self.values.push(Value { instr, dtype });
        self.values.len() - 1
    }

    /// The values that `roots` need, themselves included, in order. It does not follow the inputs of values that are
    /// `known`.
    pub fn needed(&self, roots: impl IntoIterator<Item = usize>, known: impl Fn(usize) -> bool) -> Vec<usize> {
        let mut needed = vec![false; self.values.len()];
        for root in roots {
            needed[root] = true;
        }
        for value in (0..needed.len()).rev() {
            if needed[value] && !known(value) {
                for &input in self.values[value].instr.inputs() {
                    needed[input] = true;
                }
            }
        }
        (0..needed.len()).filter(|&value| needed[value]).collect()
    }

    /// The distinct ops from value `first` on, for a kernel's name.
    pub fn op_names(&self, first: usize) -> String {
        let mut names = Vec::new();
        for value in &self.values[first..] {
            let name = match &value.instr {
                Instr::Load(_) | Instr::Scalar(_) => continue,
                Instr::Map(Map::Unary(op), _) => format!("{op:?}"),
                Instr::Map(Map::Binary(op), _) => format!("{op:?}"),
                Instr::Map(op, _) => format!("{op:?}"),
                Instr::Reduce(op, _) => format!("{op:?}"),
            };
            if !names.contains(&name) {
                names.push(name);
            }
        }
        names.join(" ").to_lowercase()
    }
}

/// The order of a program's work in one row.
#[derive(Clone, Debug)]
pub struct Passes {
    /// For each value, whether it differs from column to column.
    pub per_column: Vec<bool>,
    pub loops: Vec<ColumnLoop>,
    /// The row values that follow the last loop, and their stores.
    pub after: Vec<usize>,
    pub stores: Vec<Store>,
}

/// One loop over the columns.
#[derive(Clone, Debug)]
pub struct ColumnLoop {
    /// Row values that are computed before the loop.
    pub before: Vec<usize>,
    /// Column values, which later loops recompute.
    pub body: Vec<usize>,
    /// The part of `body` that no earlier loop has computed, which is all that must be computed if the row is held
    /// whole.
    pub fresh: Vec<usize>,
    pub reduces: Vec<usize>,
    pub stores: Vec<Store>,
}

impl Passes {
    pub fn of(program: &Program, operand_per_column: impl Fn(usize) -> bool) -> Self {
        // A value's level is the number of loops that must end before it is known.
        let mut per_column = Vec::<bool>::new();
        let mut level = Vec::<usize>::new();
        for Value { instr, .. } in &program.values {
            let is_reduce = matches!(instr, Instr::Reduce(..));
            let deepest_input = instr.inputs().iter().map(|&input| level[input]).max().unwrap_or(0);
            level.push(deepest_input + usize::from(is_reduce));
            per_column.push(match instr {
                Instr::Load(operand) => operand_per_column(*operand),
                _ => !is_reduce && instr.inputs().iter().any(|&input| per_column[input]),
            });
        }
        let (column_stores, stores): (Vec<Store>, Vec<Store>) =
            program.stores.iter().partition(|store| operand_per_column(store.operand));
        let count = column_stores.iter().map(|store| level[store.value] + 1).chain(level.iter().copied()).max();

        let mut known = vec![false; level.len()];
        let mut loops: Vec<ColumnLoop> = Vec::new();
        for pass in 1..=count.unwrap_or(0) {
            let is_reduce = |value: &usize| matches!(program.values[*value].instr, Instr::Reduce(..));
            let reduces: Vec<usize> =
                (0..level.len()).filter(is_reduce).filter(|&value| level[value] == pass).collect();
            // Only the last loop writes, since a buffer may be both read and written.
            let stores = if Some(pass) == count { column_stores.clone() } else { Vec::new() };
            let reduced = reduces.iter().map(|&value| program.values[value].instr.inputs()[0]);
            let needed = program.needed(reduced.chain(stores.iter().map(|store| store.value)), |value| known[value]);
            let (body, before): (Vec<_>, Vec<_>) =
                needed.into_iter().filter(|&value| !known[value]).partition(|&value| per_column[value]);
            for &value in before.iter().chain(&reduces) {
                known[value] = true;
            }
            let fresh =
                body.iter().copied().filter(|value| !loops.iter().any(|pass| pass.body.contains(value))).collect();
            loops.push(ColumnLoop { before, body, fresh, reduces, stores });
        }
        let mut after = program.needed(stores.iter().map(|store| store.value), |value| known[value]);
        after.retain(|&value| !known[value]);
        Self { per_column, loops, after, stores }
    }
}
