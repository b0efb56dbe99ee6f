//! Bundling small, independent kernels into one dispatch: a LoRA adapter's thin matmuls, the projections of one token,
//! and the short kernels that follow those. Alone, each would leave most of a GPU idle.

use rustc_hash::FxHashSet;

use super::kernels::{fused, matmul};
use super::{Hardware, Tile, dequantise, fit};
use crate::kernel::{Body, Bundle, Contraction, Kernel, Operand};

/// How many dispatches a kernel may move by. Moving further would keep its buffers alive for long.
const REACH: usize = 24;
const NARROW_SIDE: usize = 64;
const FEW_RESULTS: usize = 1 << 18;
const FEW_NARROW_RESULTS: usize = 1 << 20;

/// What kernels must agree in to share a shader. An epilogue is a small kernel that reads the result of one of the
/// others.
#[derive(Clone, Copy, PartialEq)]
enum Kind {
    NarrowMatmul { tile: Tile, k_major: [bool; 2] },
    Matvec { threads: usize },
    Epilogue { threads: usize },
}

struct Draft {
    kernels: Bundle,
    /// `None` for a kernel that stays alone.
    kind: Option<Kind>,
}

pub fn bundle(kernels: Vec<Kernel>, hardware: &Hardware) -> Vec<Bundle> {
    if hardware.policy.bundle == 1 {
        return kernels.into_iter().map(|kernel| vec![kernel]).collect();
    }
    let mut matmul_results = FxHashSet::default();
    let dequantized: FxHashSet<usize> = kernels.iter().filter_map(dequantise::scratch_slot).collect();
    let alone = |kernel: Kernel| {
        // Together, such kernels would keep all their weights dequantised at once.
        let uses_dequantized = kernel.stored_operands().any(|(slot, _)| dequantized.contains(&slot));
        let kind = kind_of(&kernel, &matmul_results, hardware).filter(|_| !uses_dequantized);
        for (slot, _) in kernel.stored_operands().filter(|(_, operand)| operand.written) {
            match kind {
                Some(Kind::NarrowMatmul { .. } | Kind::Matvec { .. }) => matmul_results.insert(slot),
                _ => matmul_results.remove(&slot),
            };
        }
        Draft { kernels: vec![kernel], kind }
    };
    // First kernels move earlier, which joins layers that read the same input.
    let mut drafts = merged(kernels.into_iter().map(alone).collect(), |_| false, hardware);
    // Then they move later, which joins weight gradients. A wide matmul stops them, so every layer gets the same
    // bundles.
    drafts.reverse();
    let is_wide_matmul = |draft: &Draft| draft.kind.is_none() && matches!(draft.kernels[0].body, Body::Matmul(_));
    let mut bundles: Vec<Bundle> =
        merged(drafts, is_wide_matmul, hardware).into_iter().rev().map(|draft| draft.kernels).collect();
    for bundle in &mut bundles {
        put_siblings_together(bundle);
    }
    bundles
}

fn kind_of(kernel: &Kernel, matmul_results: &FxHashSet<usize>, hardware: &Hardware) -> Option<Kind> {
    match &kernel.body {
        Body::Matmul(_) if kernel.rows() <= FEW_NARROW_RESULTS => {
            let [_, m, n, _] = Contraction::of(kernel).sizes(kernel);
            let (tile, k_major) = matmul::workgroup_tile(kernel, hardware)?;
            (m.min(n) <= NARROW_SIDE).then_some(Kind::NarrowMatmul { tile, k_major })
        }
        Body::Fused(program) if kernel.rows() <= FEW_RESULTS => {
            let threads = || fused::threads(kernel, program, hardware);
            if program.matmul_count() > 0 {
                return Some(Kind::Matvec { threads: threads() });
            }
            let is_epilogue = kernel.stored_operands().any(|(slot, x)| !x.written && matmul_results.contains(&slot));
            is_epilogue.then(|| Kind::Epilogue { threads: threads() })
        }
        _ => None,
    }
}

/// Moves each draft into the nearest one before it that can take it, past drafts that are independent of it.
fn merged(drafts: Vec<Draft>, stops: impl Fn(&Draft) -> bool, hardware: &Hardware) -> Vec<Draft> {
    let mut done: Vec<Draft> = Vec::new();
    for draft in drafts {
        let reach = if draft.kind.is_some() { REACH } else { 0 };
        let mut nearby =
            done.iter_mut().rev().take(reach).take_while(|other| !stops(other) && !other.is_ordered_with(&draft));
        match nearby.find(|other| other.kind == draft.kind && other.has_room_for(&draft, hardware)) {
            Some(other) => other.kernels.extend(draft.kernels),
            None => done.push(draft),
        }
    }
    done
}

impl Draft {
    fn operands(&self) -> impl Iterator<Item = (usize, &Operand)> + Clone {
        self.kernels.iter().flat_map(Kernel::stored_operands)
    }

    /// Whether one of the two writes what the other uses.
    fn is_ordered_with(&self, other: &Self) -> bool {
        self.operands().any(|(slot, x)| other.operands().any(|(same, y)| slot == same && (x.written || y.written)))
    }

    fn has_room_for(&self, other: &Self, hardware: &Hardware) -> bool {
        let both = self.kernels.iter().chain(&other.kernels);
        both.clone().count() <= hardware.policy.bundle
            && self.operands().chain(other.operands()).count() <= hardware.can.storage_buffers
            && both.map(|kernel| fit::cost(kernel, hardware)).sum::<f64>() <= hardware.dispatch_cost
    }
}

/// Makes neighbours of kernels that read the same input, so that their workgroups can be interleaved.
fn put_siblings_together(bundle: &mut Bundle) {
    let inputs: Vec<Option<usize>> = bundle.iter().map(|kernel| kernel.main_input()?.slot).collect();
    bundle.sort_by_key(|kernel| inputs.iter().position(|&slot| slot == kernel.main_input().and_then(|x| x.slot)));
}
