// Merges what `decode.wgsl` found in each share of the keys, weighing it by that share's total. An invocation makes one
// quad of the result.

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) id: vec3u, @builtin(local_invocation_index) thread: u32) {
    let at = group_index(id) * THREADS + thread;
    if at >= params.rows * params.quads { return; }
    let first = at / params.quads * params.shares;
    let softmax = params.statistics_start / 2u + first;
    var top = statistics[softmax].x;
    for (var share = 1u; share < params.shares; share++) { top = max(top, statistics[softmax + share].x); }
    # if HAS_SINKS
    let sink = sinks[params.sinks_start + at / params.quads / params.rows_per_head % params.heads];
    top = max(top, sink);
    var total = exp(sink - top);
    # else
    var total = 0.0;
    # endif
    var sum = vec4f();
    for (var share = 0u; share < params.shares; share++) {
        let weight = statistics[softmax + share].y * exp(statistics[softmax + share].x - top);
        total += weight;
        sum += weight * partial[params.partial_start / 4u + (first + share) * params.quads + at % params.quads];
    }
    write_output(params.output_start / 4u + at, sum / maximum(total, 1.0));
}
