// If the step has overflowed, puts each of TENSORS small buffers back as it was. An invocation takes one place in all.

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) id: vec3<u32>, @builtin(local_invocation_index) local: u32) {
    if overflowed[params.overflowed_start] == 0 { return; }
    let at = group_index(id) * THREADS + local;
    # for i in range(TENSORS)
    if at < params.len{{ i }} { write_value{{ i }}(at, read_copy{{ i }}(params.copy{{ i }}_start + at)); }
    # endfor
}
