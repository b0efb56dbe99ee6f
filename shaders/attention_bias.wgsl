// The gradient of attention's bias. A workgroup owns a tile of it, and adds up the gradients of the scores of every
// sequence, head and query that shares the tile.

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) id: vec3u, @builtin(local_invocation_index) index: u32) {
    if group_index(id) >= params.groups { return; }
    let group = group_index(id);
    enter_thread(index);
    // Sequences, heads, tiles of queries: all of them, those that have a bias of their own, and those that share one.
    let whole = vec3(params.batch, params.heads, (params.queries + ROWS - 1u) / ROWS);
    let shares = vec3(params.bias_sequences, params.bias_heads, params.bias_queries) == vec3(1u);
    let owned = select(whole, vec3(1u), shares);
    let sharing = select(vec3(1u), whole, shares);
    let blocks = (params.keys + BLOCK - 1u) / BLOCK;
    let first_key = group % blocks * BLOCK;
    let place = group / blocks / vec3(owned.y * owned.z, owned.z, 1u) % owned;

    var sums: Square;
    for (var step = 0u; step < sharing.x * sharing.y * sharing.z; step++) {
        let at = place + step / vec3(sharing.y * sharing.z, sharing.z, 1u) % sharing;
        let tile = Tile(at.y, at.z * ROWS, first_key);
        let seen = keys_seen_by(Run(tile.own, tile.own + ROWS), enter_sequence(at.x));
        if first_key >= seen.end || first_key + BLOCK <= seen.first { continue; }
        var asking: array<vec4u, 4>;
        for (var own = 0u; own < 4u; own++) { asking[own] = summary_of(tile.head, tile.own + 4u * down + own); }
        let products = products_of(QUERIES, KEYS, tile);
        let by_weights = products_of(DY, VALUES, tile);
        for (var column = 0u; column < trip_count(4u); column++) {
            let pairs = column_pairs(tile, column);
            sums[column] += slopes_of(scores_of(products[column], pairs, true), by_weights[column], pairs.key, asking).scores;
        }
    }

    // For each column, the sum over this invocation's rows, and then over all the tile's.
    exchange[thread] = vec4(1.0) * mat4x4(sums[0], sums[1], sums[2], sums[3]);
    workgroupBarrier();
    var over_queries = vec4f();
    for (var i = 0u; i < trip_count(DOWN); i++) { over_queries += exchange[i * ACROSS + across]; }
    for (var column = 0u; column < trip_count(4u); column++) {
        for (var own = 0u; own < 4u; own++) {
            let query = place.z * ROWS + 4u * down + own;
            let key = first_key + across + column * ACROSS;
            if query < params.bias_queries && key < params.keys {
                let row = (place.x * owned.y + place.y) * params.bias_queries + query;
                dbias[params.dbias_start + row * params.keys + key] = select(sums[column][own], over_queries[column], shares.z);
            }
        }
    }
}
