// Merges each pair of sorted runs. An invocation writes SHARE items: a binary search finds how many from each run
// come before those, and it merges on from there.

// The item at `at` of a run that stops at `end`.
fn head(row: u32, at: u32, end: u32) -> Item {
    return select(NOTHING, load(row, min(at, params.len - 1u)), at < end);
}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) id: vec3<u32>, @builtin(local_invocation_index) local: u32) {
    let invocation = group_index(id) * THREADS + local;
    let shares = (params.result_len + SHARE - 1u) / SHARE;
    let row = invocation / shares;
    if row >= params.rows { return; }
    let at = invocation % shares * SHARE;
    let earlier = at % (2u * params.run);
    let first = at - earlier;
    let middle = min(first + params.run, params.len);
    let end = min(middle + params.run, params.len);

    var low = earlier - min(earlier, end - middle);
    var high = min(earlier, middle - first);
    while low < high {
        let taken = (low + high) / 2u;
        if precedes(load(row, first + taken), load(row, middle + earlier - 1u - taken)) {
            low = taken + 1u;
        } else {
            high = taken;
        }
    }

    var left = first + low;
    var right = middle + earlier - low;
    var left_item = head(row, left, middle);
    var right_item = head(row, right, end);
    for (var done = 0u; done < SHARE; done++) {
        let is_left = precedes(left_item, right_item);
        store(row, at + done, select(right_item, left_item, is_left));
        left += u32(is_left);
        right += u32(!is_left);
        let successor = head(row, select(right, left, is_left), select(end, middle, is_left));
        left_item = select(left_item, successor, is_left);
        right_item = select(successor, right_item, is_left);
    }
}
