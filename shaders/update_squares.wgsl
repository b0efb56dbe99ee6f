// Sums of the squares of TENSORS gradients at once, one for each workgroup. Each gradient has a run of workgroups,
// which ends at its `end`, and each of those takes THREADS × PER_INVOCATION elements.

var<workgroup> sums: array<f32, THREADS>;

fn own_sum(group: u32, local: u32) -> f32 {
    // The factor comes first, so that the loss scale cannot make a square overflow.
    let scale = {{ "factor[params.factor_start]" if FACTORED else "1.0" }};
    var sum = 0.0;
    // With one return: FXC takes seconds over an early one for each tensor.
    var first = 0u;
    # for i in range(TENSORS)

    if first <= group && group < params.end{{ i }} {
        for (var turn = 0u; turn < PER_INVOCATION; turn++) {
            let at = ((group - first) * PER_INVOCATION + turn) * THREADS + local;
            if at >= params.len{{ i }} { break; }
            let term = read_gradient{{ i }}(params.gradient{{ i }}_start + at) * scale;
            sum += term * term;
        }
    }
    first = params.end{{ i }};
    # endfor
    return sum;
}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) id: vec3<u32>, @builtin(local_invocation_index) local: u32) {
    let group = group_index(id);
    sums[local] = own_sum(group, local);
    for (var reach = THREADS / 2u; reach > 0u; reach /= 2u) {
        workgroupBarrier();
        if local < reach { sums[local] += sums[local + reach]; }
    }
    if local == 0u && group < params.groups { totals[params.first_total + group] = sums[0]; }
}
