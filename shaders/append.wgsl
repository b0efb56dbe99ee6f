// Writes each sequence's new token into a KV cache, at that sequence's own position. An invocation moves one quad.

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) id: vec3u, @builtin(local_invocation_index) thread: u32) {
    let at = group_index(id) * THREADS + thread;
    if at >= params.quads { return; }
    let head = at / params.row_quads;
    let position = u32(positions[params.positions_start + head / params.heads]);
    let place = (head * params.room + position) * params.row_quads + at % params.row_quads;
    cache[params.cache_start / 4u + place] = token[params.token_start / 4u + at];
}
