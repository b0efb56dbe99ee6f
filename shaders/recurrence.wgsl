// The states of a linear recurrence of matrices: each is its step's transition times the one before, plus its step's input.
//
// The columns of a state are independent, so a workgroup takes PACKS packs of them through every step. An invocation has one
// row. `transposes` has the transitions by column, so that neighbours load neighbours.

var<workgroup> state: array<vec4<f32>, THREADS * PACKS>;

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) id: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    let index = group_index(id);
    if index >= params.groups { return; }
    let parts = (params.packs + PACKS - 1u) / PACKS;
    let sequence = index / parts;
    let first_pack = index % parts * PACKS;
    let matrix = params.height * params.packs;
    // What is past the edge repeats the last row or pack, and is not stored.
    let row = min(thread, params.height - 1u);
    # for pack in range(PACKS)
    let place{{ pack }} = row * params.packs + min(first_pack + {{ pack }}u, params.packs - 1u);
    var sums{{ pack }} = initial[params.initial_start / 4u + sequence * matrix + place{{ pack }}];
    # endfor

    for (var time = 0u; time <= params.steps; time++) {
        let stored = params.states_start / 4u + (sequence * (params.steps + 1u) + time) * matrix;
        # for pack in range(PACKS)
        state[thread * PACKS + {{ pack }}u] = sums{{ pack }};
        if thread < params.height && first_pack + {{ pack }}u < params.packs {
            states[stored + place{{ pack }}] = sums{{ pack }};
        }
        # endfor
        workgroupBarrier();
        if time < params.steps {
            let at = sequence * params.steps + time;
            # for pack in range(PACKS)
            sums{{ pack }} = inputs[params.inputs_start / 4u + at * matrix + place{{ pack }}];
            # endfor
            for (var term = 0u; term < params.height; term++) {
                let factor = transposes[params.transposes_start + (at * params.height + term) * params.height + row];
                # for pack in range(PACKS)
                sums{{ pack }} += factor * state[term * PACKS + {{ pack }}u];
                # endfor
            }
        }
        workgroupBarrier();
    }
}
