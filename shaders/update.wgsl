// A step of Adam or SGD on TENSORS parameters at once, in place. Each has a run of workgroups, which ends at its
// `end`, and each of those takes THREADS × PER_INVOCATION elements. A step that has overflowed writes nothing.

// One element of a parameter. SGD keeps its velocity in `mean`.
struct State { value: f32, mean: f32, square: f32 }

// What all elements share: the gradients' scale factor, and Adam's bias corrections.
struct Step { factor: f32, boost: f32, epsilon: f32 }

fn this_step() -> Step {
    var step = Step(1.0, 1.0, 0.0);
    # if FACTORED
    step.factor = factor[params.factor_start];
    # endif
    # if ADAM
    var taken = i32(params.steps);
    # if COUNTS_SKIPS
    taken = max(taken - skipped[params.skipped_start], 1);
    # endif
    let root = sqrt(-expm1(f32(taken) * params.log_second));
    step.boost = root / -expm1(f32(taken) * params.log_first);
    step.epsilon = root * params.epsilon;
    # endif
    return step;
}

fn moved(old: State, raw: f32, rate: f32, decay: f32, step: Step) -> State {
    var next = old;
    var gradient = raw * step.factor;
    if decay != 0.0 {
        if params.decoupled == 1u { next.value *= 1.0 - rate * decay; } else { gradient += old.value * decay; }
    }
    # if ADAM
    next.mean = old.mean * params.first + gradient * params.first_rest;
    next.square = old.square * params.second + gradient * gradient * params.second_rest;
    next.value -= next.mean * (rate * step.boost) / (sqrt(next.square) + step.epsilon);
    # elif MOMENTS == 1
    next.mean = old.mean * params.momentum + gradient;
    next.value -= rate * select(next.mean, gradient + next.mean * params.momentum, params.nesterov == 1u);
    # else
    next.value -= rate * gradient;
    # endif
    return next;
}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) id: vec3<u32>, @builtin(local_invocation_index) local: u32) {
    # if GUARDED
    if overflowed[params.overflowed_start] != 0 { return; }
    # endif
    let group = group_index(id);
    let step = this_step();
    var first = 0u;
    # for i in range(TENSORS)

    if group < params.end{{ i }} {
        for (var turn = 0u; turn < PER_INVOCATION; turn++) {
            let at = ((group - first) * PER_INVOCATION + turn) * THREADS + local;
            if at >= params.len{{ i }} { break; }
            var old = State(read_value{{ i }}(at), 0.0, 0.0);
            # for moment in ["mean", "square"][:MOMENTS]
            old.{{ moment }} = {{ moment }}{{ i }}[at];
            # endfor
            let raw = read_gradient{{ i }}(params.gradient{{ i }}_start + at);
            let next = moved(old, raw, params.rate{{ i }}, params.decay{{ i }}, step);
            write_value{{ i }}(at, next.value);
            # for moment in ["mean", "square"][:MOMENTS]
            {{ moment }}{{ i }}[at] = next.{{ moment }};
            # endfor
            # if COPIES
            write_copy{{ i }}(at, next.value);
            # endif
        }
        return;
    }
    first = params.end{{ i }};
    # endfor
}
