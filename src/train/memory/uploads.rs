//! Whether a step that streams its weights waits longer for the bus than for its arithmetic.

use crate::nn::{MemoryPlan, Workload};

/// What a mid-range card computes while a byte crosses its bus: 30 TFLOP/s, and 12 GB/s.
const FLOPS_PER_BYTE: f64 = 2500.0;

/// The batch whose arithmetic would take as long as the uploads of `plan`, if that is more than `batch`.
pub fn batch_to_match_uploads(
    plan: &MemoryPlan,
    workload: &Workload,
    batch: usize,
    flops_per_token: f64,
) -> Option<usize> {
    let streamed_bytes = workload.streamable_layer_bytes? * plan.stream_layers.min(workload.layers) as u64;
    // They are sent for the forward pass, and again for the backward.
    let tokens = 2.0 * streamed_bytes as f64 * FLOPS_PER_BYTE / flops_per_token.max(1.0);
    let tokens_per_example = workload.rows?.mean.max(1) as f64 / batch as f64;
    // Past this, a step sends them again.
    let useful_tokens = tokens.min(MemoryPlan::default().tokens_per_upload as f64);
    let matching = (useful_tokens / tokens_per_example).ceil() as usize;
    (matching > batch).then_some(matching)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::nn::RowLengths;

    #[test]
    fn a_batch_is_suggested_only_while_the_bus_is_the_slower() {
        let workload = Workload {
            layers: 10,
            streamable_layer_bytes: Some(1_000_000_000),
            rows: Some(RowLengths { usual: 1024, shortest: 512, mean: 800, most: 1200 }),
            ..Workload::default()
        };
        let suggested = |stream_layers, flops_per_token| {
            let plan = MemoryPlan { stream_layers, ..MemoryPlan::default() };
            batch_to_match_uploads(&plan, &workload, 4, flops_per_token)
        };
        // 20 GB take as long as 50 TFLOP, which is 5,000 tokens, or 25 examples of 200.
        assert_eq!(suggested(10, 1e10), Some(25));
        assert_eq!(suggested(10, 1e11), None);
        assert_eq!(suggested(0, 1e10), None);
    }
}
