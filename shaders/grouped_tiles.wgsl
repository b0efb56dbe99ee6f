// Writes the table of tiles of a grouped matmul: each one's group, its first place among the sorted rows, and its number of rows.
//
// A group that starts at the place `start` has the tiles from `start / height + group` on. That leaves room for all its rows
// with no prefix sum, and at most one spare tile, which has no rows.

// The first place whose group is `group` or a later one.
fn start_of(group: u32) -> u32 {
    var low = 0u;
    var high = params.rows;
    while low < high {
        let middle = (low + high) / 2u;
        if u32(sorted[params.sorted_start + middle]) < group { low = middle + 1u; } else { high = middle; }
    }
    return low;
}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) id: vec3<u32>, @builtin(local_invocation_index) local: u32) {
    let tile = group_index(id) * THREADS + local;
    if tile >= params.tile_count { return; }
    var group = 0u;
    var end = params.group_count;
    while group + 1u < end {
        let middle = (group + end) / 2u;
        if start_of(middle) / params.height + middle <= tile { group = middle; } else { end = middle; }
    }
    let start = start_of(group);
    let first = start + (tile - start / params.height - group) * params.height;
    let rows = min(max(start_of(group + 1u), first) - first, params.height);
    tiles[params.tiles_start / 4u + tile] = vec4<i32>(vec4(group, select(first, 0u, rows == 0u), rows, 0u));
}
