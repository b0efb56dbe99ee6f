// Adds `values`, [outer, len, inner], to a table along the middle axis. `items` holds each row of indices in sorted
// order, with where each stood, so the values for one entry of the table are a run of items.
//
// The first dispatch sums each chunk of items that lies wholly within a run. In the second, the invocation at the
// start of a run sums it, by whole chunks where it can. So no loop is long, and the order of every sum is fixed.

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) id: vec3<u32>, @builtin(local_invocation_index) local: u32) {
    let invocation = group_index(id) * THREADS + local;
    let chunks = params.len / params.chunk;
    let count = select(params.len, chunks, CHUNKS);
    let inner = invocation % params.inner;
    let outer = invocation / params.inner / count;
    if outer >= params.outer { return; }
    let row = params.items_start / 2u + outer * params.items_outer + inner * params.items_inner;
    let origin = params.values_start + outer * params.outer_stride + inner * params.inner_stride;
    var sum = Element(0);

    # if CHUNKS
    let first = row + invocation / params.inner % count * params.chunk;
    if items[first].x == items[first + params.chunk - 1u].x {
        for (var at = first; at < first + params.chunk; at++) {
            sum += values[origin + u32(items[at].y) * params.stride];
        }
    }
    sums[params.sums_start + invocation] = sum;
    # else
    var at = invocation / params.inner % count;
    let entry = items[row + at].x;
    if u32(entry) >= params.size || (at > 0u && items[row + at - 1u].x == entry) { return; }
    while at < params.len && items[row + at].x == entry {
        let chunk = at / params.chunk;
        if at % params.chunk == 0u && chunk < chunks && items[row + at + params.chunk - 1u].x == entry {
            sum += sums[params.sums_start + (outer * chunks + chunk) * params.inner + inner];
            at += params.chunk;
        } else {
            sum += values[origin + u32(items[row + at].y) * params.stride];
            at++;
        }
    }
    table[params.table_start + (outer * params.size + u32(entry)) * params.inner + inner] += sum;
    # endif
}
