//! Letting small kernels that do not wait for each other share a dispatch: an adapter's thin products, the projections
//! of one token, and the short steps that finish those. Alone, each would leave most of a card idle.

use rustc_hash::FxHashSet;

use super::kernels::{fused, matmul};
use super::{Hardware, Tile, fit};
use crate::kernel::{Body, Bundle, Contraction, HandWritten, Kernel, Operand};

/// How many dispatches a kernel may move by. Moving further would keep its buffers alive for long.
const REACH: usize = 24;
const NARROW_SIDE: usize = 64;
const FEW_RESULTS: usize = 1 << 18;
const FEW_NARROW_RESULTS: usize = 1 << 20;

/// What kernels must agree in to share a shader.
#[derive(Clone, Copy, PartialEq)]
enum Kind {
    NarrowProduct(Tile, [bool; 2]),
    /// These two hold the size of a workgroup.
    VectorProduct(usize),
    Finish(usize),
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
    let mut from_products = FxHashSet::default();
    let expanded = expanded_weights(&kernels);
    let alone = |kernel: Kernel| {
        // Together, such kernels would keep all their weights expanded at once.
        let uses_expanded = kernel.stored_operands().any(|(slot, _)| expanded.contains(&slot));
        let kind = kind_of(&kernel, &from_products, hardware).filter(|_| !uses_expanded);
        for (slot, _) in kernel.stored_operands().filter(|(_, operand)| operand.written) {
            match kind {
                Some(Kind::NarrowProduct(..) | Kind::VectorProduct(_)) => from_products.insert(slot),
                _ => from_products.remove(&slot),
            };
        }
        Draft { kernels: vec![kernel], kind }
    };
    // Kernels move earlier, as the layers that read one input can.
    let mut drafts = gathered(kernels.into_iter().map(alone).collect(), |_| false, hardware);
    // Then they move later, as gradients of weights can. A wide product stops them, so every layer gets the same bundles.
    drafts.reverse();
    let is_wide_product = |draft: &Draft| draft.kind.is_none() && matches!(draft.kernels[0].body, Body::Matmul(_));
    let mut bundles: Vec<Bundle> =
        gathered(drafts, is_wide_product, hardware).into_iter().rev().map(|draft| draft.kernels).collect();
    bundles.iter_mut().for_each(put_siblings_together);
    bundles
}

/// The slots that weights in few bits are written out to.
fn expanded_weights(kernels: &[Kernel]) -> FxHashSet<usize> {
    let expands = |kernel: &&Kernel| matches!(&kernel.body, Body::Launch(launch, _) if launch.interface.family.name == HandWritten::EXPAND);
    kernels
        .iter()
        .filter(expands)
        .flat_map(Kernel::stored_operands)
        .filter(|(_, x)| x.written)
        .map(|(slot, _)| slot)
        .collect()
}

fn kind_of(kernel: &Kernel, from_products: &FxHashSet<usize>, hardware: &Hardware) -> Option<Kind> {
    match &kernel.body {
        Body::Matmul(_) if kernel.rows() <= FEW_NARROW_RESULTS => {
            let [_, m, n, _] = Contraction::of(kernel).sizes(kernel);
            let (tile, along_terms) = matmul::workgroup_tile(kernel, hardware)?;
            (m.min(n) <= NARROW_SIDE).then_some(Kind::NarrowProduct(tile, along_terms))
        }
        Body::Fused(program) if kernel.rows() <= FEW_RESULTS => {
            let threads = || fused::threads(kernel, program, hardware);
            if program.products() > 0 {
                return Some(Kind::VectorProduct(threads()));
            }
            let finishes = kernel.stored_operands().any(|(slot, x)| !x.written && from_products.contains(&slot));
            finishes.then(|| Kind::Finish(threads()))
        }
        _ => None,
    }
}

/// Moves each draft into the nearest one before it that can take it, past those that have nothing to do with it.
fn gathered(drafts: Vec<Draft>, stops: impl Fn(&Draft) -> bool, hardware: &Hardware) -> Vec<Draft> {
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

/// Those that read the same input become neighbours, so that their workgroups can take turns on it.
fn put_siblings_together(bundle: &mut Bundle) {
    let inputs: Vec<Option<usize>> = bundle.iter().map(|kernel| kernel.main_input()?.slot).collect();
    bundle.sort_by_key(|kernel| inputs.iter().position(|&slot| slot == kernel.main_input().and_then(|x| x.slot)));
}
