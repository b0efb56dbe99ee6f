// Copies a tile's next terms of A and B into workgroup memory, term by term, for the kernels that share them there.
// An invocation moves blocks of 4 × 4, so it can turn them in registers. The kernel defines `put_a` and `put_b`.

# for name, i, side, size in [("a", k.a, "m", k.tile_rows), ("b", 1 - k.a, "n", k.tile_columns)]
# set along_k = operands[i].along == "k"
fn stage_{{ name }}(batch: u32, first: u32, first_term: u32, thread: u32) {
    let origin = params.base{{ i }} + batch{{ i }}(batch);
    # for round in range(0, size * k.depth // 16, k.threads)
    if {{ round }}u + thread < {{ size * k.depth // 16 }}u {
        let block = {{ round }}u + thread;
        # if along_k
        let place = block / {{ k.depth // 4 }}u * 4u;
        let term = block % {{ k.depth // 4 }}u * 4u;
        # else
        let place = block % {{ size // 4 }}u * 4u;
        let term = block / {{ size // 4 }}u * 4u;
        # endif
        let places = locate{{ i }}({{ "first_term + term" if along_k else "first + place" }});
        # for e in range(4)
        # if along_k
        let x{{ e }} = load{{ i }}(origin + {{ side }}{{ i }}(min(first + place + {{ e }}u, params.{{ side }}_count - 1u)), places);
        # else
        let x{{ e }} = load{{ i }}(origin + k{{ i }}(min(first_term + term + {{ e }}u, params.k_count - 1u)), places);
        # endif
        # endfor
        # for t in range(4)
        let line{{ t }} = vec4({% for e in range(4) %}{{ "x%d[%d]" | format(e, t) if along_k else "x%d[%d]" | format(t, e) }}, {% endfor %});
        put_{{ name }}(term + {{ t }}u, place, select(vec4<{{ number }}>(), line{{ t }}, first_term + term + {{ t }}u < params.k_count));
        # endfor
    }
    # endfor
}
# endfor

fn stage(tile: Tile, first_term: u32, thread: u32) {
    workgroupBarrier();
    stage_a(tile.batch, tile.row, first_term, thread);
    // The other half of the workgroup begins with B, so that both are busy when there are few blocks.
    stage_b(tile.batch, tile.column, first_term, thread ^ {{ k.threads // 2 }}u);
    workgroupBarrier();
}
