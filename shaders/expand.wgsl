// Dequantises a slab: all its rows, or those that `indices` name. An invocation takes four weights.

# include "slab.wgsl"

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) id: vec3<u32>, @builtin(local_invocation_index) local: u32) {
    # if TABLE
    fill_table(local);
    # endif
    let group = group_index(id);
    if group >= params.groups { return; }
    for (var turn = 0u; turn < SHARE; turn++) {
        let place = (group * SHARE + turn) * THREADS + local;
        if place >= params.quads { return; }
        # if INDEXED
        let row = bitcast<u32>(indices[params.indices_start + place / params.row_quads]) - params.first_row;
        // The row is in another slab.
        if row >= params.rows { continue; }
        write_result(params.result_start / 4u + place, quad_at(row * params.row_quads + place % params.row_quads));
        # else
        write_result(params.result_start / 4u + place, quad_at(place));
        # endif
    }
}

fn quad_at(at: u32) -> vec4<f32> {
    # if LOW == 32
    return bitcast<vec4<f32>>(pack_at(at));
    # else
    return quad_of(quad_words(at), scale_words(at / 8u), at);
    # endif
}
