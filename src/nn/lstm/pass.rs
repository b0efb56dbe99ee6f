//! One layer of an LSTM in one direction, and its gradient. The gates are in the order input, forget, cell, output.
//!
//! Forward and backward, a time step is two dispatches: a matmul, and one elementwise kernel that writes the step's
//! slice of a buffer for the whole sequence. The weights' gradients are then one matmul each.

use super::stack::{Steps, Weights};
use crate::kernel::Reduction::Sum;
use crate::nn::adapter::affine;
use crate::tensor::fast::hardware;
use crate::tensor::tape::{Context, Contribution, Contributions, Reads, Rule, is_tracking, no_grad};
use crate::{Result, Tensor};

/// What the gradient needs of one step.
struct SavedStep {
    step: usize,
    /// Before their activations, `[batch, 4 * width]`.
    gates: Tensor,
    cell_before: Tensor,
    cell: Tensor,
}

pub fn run(weights: &Weights, steps: &Steps, x: &Tensor, [hidden, cell]: [Tensor; 2]) -> Result<(Tensor, [Tensor; 2])> {
    let dtype = x.dtype();
    let projected = affine(x, &weights.weight_ih.value_as(dtype)?, Some(&weights.bias_ih.value_as(dtype)?))?;
    let inputs = [projected.add(weights.bias_hh.value_as(dtype))?, weights.weight_hh.value_as(dtype)?, hidden, cell];
    let (states, saved) = no_grad(|| unroll(steps, &inputs))?;
    let own_steps = steps.clone();
    let rule = Rule::own(Reads::Both, move |context| match is_tracking() {
        true => recorded_gradients(context, &own_steps),
        false => gradients(context, &own_steps, &saved),
    });
    let states = states.made_by(rule, &inputs.each_ref());
    let first_output = steps.first_output();
    let start = steps.start();
    let end = [states.select(0, steps.time - start)?, states.select(0, -1)?];
    Ok((states.narrow(0, first_output, steps.time), end))
}

/// Indices into a pass's single result, `[time + 2, batch, width]`. It holds the hidden state after each step, with the
/// initial state next to the first step taken, and then the final cell state.
impl Steps {
    fn first_output(&self) -> usize {
        usize::from(!self.backwards)
    }

    fn start(&self) -> usize {
        if self.backwards { self.time } else { 0 }
    }
}

fn unroll(steps: &Steps, [from_inputs, recurrent, hidden, cell]: &[Tensor; 4]) -> Result<(Tensor, Vec<SavedStep>)> {
    let put = |states: Tensor, index: usize, state: &Tensor| states.slice_update(0, index, &state.unsqueeze(0)?);
    let [batch, width] = hidden.dims()?;
    let mut saved = Vec::with_capacity(steps.time);
    let states = Tensor::uninitialised(hidden.dtype(), &[steps.time + 2, batch, width], hidden.device())?;
    let mut states = put(states, steps.start(), hidden)?;
    let mut hidden = hidden.clone();
    let mut cell = cell.clone();
    for step in steps.order() {
        let gates = affine(&hidden, recurrent, Some(&from_inputs.select(0, step)?))?;
        let [input, forget, candidate, output] = gates.chunk(-1)?;
        let next_cell = forget.sigmoid()?.mul(&cell)?.add(input.sigmoid()? * candidate.tanh())?;
        let cell_before = cell;
        cell = steps.choose(step, next_cell, &cell_before)?;
        hidden = steps.choose(step, output.sigmoid()?.mul(cell.tanh())?, &hidden)?;
        states = put(states, steps.first_output() + step, &hidden)?;
        saved.push(SavedStep { step, gates, cell_before, cell: cell.clone() });
    }
    Ok((put(states, steps.time + 1, &cell)?, saved))
}

fn gradients(context: &Context, steps: &Steps, saved: &[SavedStep]) -> Result<Contributions> {
    let dy = context.dy;
    let recurrent = context.input(1)?;
    let [_, batch, width] = dy.dims()?;
    let time = steps.time;
    // A GPU would use split-K on a step's matmul to fill its cores, and spend a dispatch on adding the parts. So there
    // it runs gate by gate, and the gates' kernel adds the parts, with a copy of the running gradients for each gate.
    let parts = if hardware(dy.device()).is_some_and(|hardware| hardware.policy.spreads_small_work) { 4 } else { 1 };
    let shape = [batch, parts, width];
    let depth = 4 * width / parts;
    let recurrent = recurrent.reshaped(&[parts, depth, width])?;
    let spread = |x: &Tensor| x.unsqueeze(1)?.broadcast_to(shape);
    let zero = Tensor::constant(0.0, dy.dtype(), &[], dy.device());
    let mut d_gates = Tensor::uninitialised(dy.dtype(), &[time, batch, 4 * width], dy.device())?;
    // The gradients that flow back from later steps.
    let mut d_hidden = zero.clone();
    let mut d_cell = spread(&dy.select(0, -1)?)?;
    for saved in saved.iter().rev() {
        let step = saved.step;
        let [_, forget, _, output] = saved.gates.chunk(-1)?;
        d_hidden = d_hidden.add(spread(&dy.select(0, steps.first_output() + step)?))?;
        let derivative = spread(&output)?.sigmoid()?.mul(1 - spread(&saved.cell)?.tanh()?.square()?)?;
        d_cell = d_cell.add(steps.choose(step, d_hidden.mul(derivative)?, &zero))?;
        let d_step_gates = steps.choose(step, saved.gate_gradients(&d_hidden, &d_cell)?, &zero)?;
        d_gates = d_gates.slice_update(0, step, &d_step_gates.reshaped(&[1, batch, 4 * width])?)?;

        let products =
            d_gates.select(0, step)?.reshaped(&[batch, parts, depth])?.transpose(0, 1)?.matmul(&recurrent)?;
        let product =
            products.unsqueeze(2)?.broadcast_to([parts, batch, parts, width])?.reduce(Sum, &[0])?.squeeze(0)?;
        d_hidden = steps.choose(step, product, &d_hidden)?;
        d_cell = steps.choose(step, d_cell.mul(spread(&forget)?.sigmoid())?, &d_cell)?;
    }
    context.each(|index| match index {
        0 => Ok(d_gates.clone()),
        1 => {
            let before = context.result()?.narrow(0, 1 - steps.first_output(), time);
            let d_gates = d_gates.reshape([time * batch, 4 * width, 1])?;
            let before = before.reshape([time * batch, 1, width])?;
            d_gates.contract_in_order(&before, &[0], &[0, 1, 2], context.dtype(1))?.without_axes(&[0])
        }
        2 => d_hidden.select(1, 0)?.add(dy.select(0, steps.start())),
        _ => d_cell.select(1, 0),
    })
}

impl SavedStep {
    /// `[batch, 4, width]`. One expression serves all four gates, so that they are one kernel.
    fn gate_gradients(&self, d_hidden: &Tensor, d_cell: &Tensor) -> Result<Tensor> {
        let [batch, width] = self.cell.dims()?;
        let gates = self.gates.reshaped(&[batch, 4, width])?;
        let spread = |x: &Tensor| x.unsqueeze(1)?.broadcast_to(gates.shape());
        let which = gates.indices_along(&[1])?.broadcast_to(gates.shape())?;
        let is_forget = which.eq(1)?;
        let is_candidate = which.eq(2)?;
        let is_output = which.eq(3)?;
        let [input, _, candidate, _] = self.gates.chunk(-1)?;

        // What each gate's activation was multiplied by.
        let squashed = is_output.where_cond(spread(&self.cell), spread(&candidate))?.tanh()?;
        let partner = is_candidate.where_cond(spread(&input)?.sigmoid(), squashed)?;
        let partner = is_forget.where_cond(spread(&self.cell_before), partner)?;
        // The derivative of tanh at x is four times that of the sigmoid at 2x.
        let stretched = is_candidate.where_cond(gates.mul(2), &gates)?;
        let derivative = stretched.sigmoid()?.mul(stretched.neg()?.sigmoid())?;
        let derivative = is_candidate.where_cond(derivative.mul(4), &derivative)?;
        is_output.where_cond(d_hidden, d_cell)?.mul(derivative * partner)
    }
}

/// The gradients from the ops' own rules, on a recomputed pass, so that they can be differentiated again.
fn recorded_gradients(context: &Context, steps: &Steps) -> Result<Contributions> {
    // Each input gets its own tape step, since one may have been computed from another.
    let input = |index| context.input(index)?.copy();
    let inputs = [input(0)?, input(1)?, input(2)?, input(3)?];
    let wanted: Vec<&Tensor> =
        inputs.iter().zip(&context.wanted).filter(|(_, wanted)| **wanted).map(|(input, _)| input).collect();
    let mut found = unroll(steps, &inputs)?.0.vjp(context.dy, &wanted)?.into_iter().map(Contribution::Whole);
    Ok(context.wanted.iter().map(|&wanted| if wanted { found.next() } else { None }).collect())
}
