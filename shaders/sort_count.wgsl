// Sorts short runs of each row. An invocation takes one item, whose place is the number in its run that precede it.

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) id: vec3<u32>, @builtin(local_invocation_index) local: u32) {
    let invocation = group_index(id) * THREADS + local;
    let row = invocation / params.len;
    if row >= params.rows { return; }
    let at = invocation % params.len;
    let first = at - at % params.run;
    let item = load(row, at);
    var place = first;
    for (var other = first; other < min(first + params.run, params.len); other++) {
        place += u32(precedes(load(row, other), item));
    }
    store(row, place, item);
}
