// Cross-entropy's log-sum-exp over rows of logits, in one pass. A workgroup takes a row. Each invocation keeps the
// largest logit that it has seen and the sum of exponentials relative to that, which it scales down whenever the
// largest grows.

struct Partial {
    top: f32,
    sum: f32,
    mean: f32,
}

// Finite, so that a logit of minus infinity has a weight of 0 relative to it.
const LOWEST = -3.4028234e38;

var<workgroup> partials: array<Partial, THREADS>;

fn joined(a: Partial, b: Partial) -> Partial {
    let top = max(a.top, b.top);
    return Partial(top, a.sum * exp_of(a.top - top) + b.sum * exp_of(b.top - top), a.mean + b.mean);
}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) id: vec3<u32>, @builtin(local_invocation_index) local: u32) {
    let row = group_index(id);
    if row >= params.groups { return; }
    let origin = params.x_start + row * params.row_stride;
    let share = 1.0 / f32(params.classes);

    var own = Partial(LOWEST, 0.0, 0.0);
    for (var start = local; start < params.classes; start += THREADS * SHARE) {
        var logits: array<f32, SHARE>;
        var top = own.top;
        for (var turn = 0u; turn < SHARE; turn++) {
            let at = start + turn * THREADS;
            let logit = read_x(origin + min(at, params.classes - 1u) * params.stride);
            logits[turn] = pick(minus_infinity(), logit, at < params.classes);
            top = max(top, logit);
            if SMOOTHED { own.mean += pick(0.0, logit * share, at < params.classes); }
        }
        own.sum *= exp_of(own.top - top);
        own.top = top;
        for (var turn = 0u; turn < SHARE; turn++) {
            own.sum += exp_of(logits[turn] - top);
        }
    }

    partials[local] = own;
    for (var reach = THREADS / 2u; reach > 0u; reach /= 2u) {
        workgroupBarrier();
        if local < reach { partials[local] = joined(partials[local], partials[local + reach]); }
    }
    if local > 0u { return; }

    let whole = partials[0];
    let log_sum = log_of(whole.sum);
    let label = bitcast<u32>(labels[params.labels_start + row * params.label_stride]);
    var expected = difference(read_x(origin + min(label, params.classes - 1u) * params.stride), whole.top);
    if SMOOTHED {
        expected = pick(0.0, expected * (1.0 - params.smoothing), params.smoothing < 1.0);
        expected += difference(whole.mean, whole.top) * params.smoothing;
    }
    losses[params.losses_start + row] = pick(log_sum - expected, 0.0, label == params.ignored);
    tops[params.tops_start + row] = whole.top;
    log_sums[params.log_sums_start + row] = log_sum;
}
