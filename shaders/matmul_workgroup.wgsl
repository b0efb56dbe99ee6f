// Matmul for real GPUs: `tile.wgsl` on operands of any strides, with fused ops on the sums.
# if SIDE
enable wgpu_cooperative_matrix;
diagnostic(off, derivative_uniformity);
# endif
# include "matmul.wgsl"
# include "settings.wgsl"
# include "tile.wgsl"

struct Tile { batch: u32, row: u32, column: u32, terms: u32, live: bool }

// The two aligned packs around one that may begin anywhere, and the bytes of them that come before it.
struct Straddled { low: Pack, high: Pack, skipped: u32 }

fn realigned(x: Straddled) -> Pack {
    let far = (x.skipped & 8u) != 0u;
    let front = select(x.low, Pack(x.low.zw, x.high.xy), far);
    let back = select(x.high.xy, x.high.zw, far);
    let odd = (x.skipped & 4u) != 0u;
    let words = select(front, Pack(front.yzw, back.x), odd);
    if PACK == 4u { return words; }
    let next = Pack(words.yzw, select(back.x, back.y, odd));
    return select(words, (words >> Pack(16u)) | (next << Pack(16u)), (x.skipped & 2u) != 0u);
}

# for x, X, i, side in [("a", "A", k.a, "m"), ("b", "B", 1 - k.a, "n")]
# set operand, data = operands[i], "buffer" ~ operands[i].buffer
# set along_terms = operand.along == "k"
# if operand.whole_pack
alias {{ X }}Side = u32;

fn {{ x }}_side(tile: Tile, index: u32) -> u32 {
    return params.base{{ i }} + batch{{ i }}(tile.batch) + {{ side }}{{ i }}(select(index, 0u, index >= params.{{ side }}_count));
}

# if operand.straddles
alias {{ X }}Fetched = Straddled;

fn {{ x }}_fetch(tile: Tile, side: u32, term: u32) -> Straddled {
    let at = side + k{{ i }}(term);
    let next = min(at / PACK + 1u, arrayLength(&{{ data }}) - 1u);
    return Straddled(bitcast<Pack>({{ data }}[at / PACK]), bitcast<Pack>({{ data }}[next]), at % PACK * (16u / PACK));
}

fn {{ x }}_pack(fetched: Straddled) -> Pack { return realigned(fetched); }
# else
alias {{ X }}Fetched = Pack;

fn {{ x }}_fetch(tile: Tile, side: u32, term: u32) -> Pack { return bitcast<Pack>({{ data }}[(side + k{{ i }}(term)) / PACK]); }

fn {{ x }}_pack(fetched: Pack) -> Pack { return fetched; }
# endif
# else
// This operand's packs are gathered, from runs or from single elements.
struct {{ X }}Side { origin: u32, places: array<u32, {{ operand.width // operand.run }}> }
struct {{ X }}Fetched { elements: array<{{ operand.computed }}, PACK> }

fn {{ x }}_side(tile: Tile, index: u32) -> {{ X }}Side {
    let origin = params.base{{ i }} + batch{{ i }}(tile.batch);
    # if along_terms
    return {{ X }}Side(origin + {{ side }}{{ i }}(min(index, params.{{ side }}_count - 1u)), locate{{ i }}(0u));
    # else
    return {{ X }}Side(origin, locate{{ i }}(index));
    # endif
}

fn {{ x }}_fetch(tile: Tile, side: {{ X }}Side, term: u32) -> {{ X }}Fetched {
    # if along_terms
    return {{ X }}Fetched(load{{ i }}(side.origin, locate{{ i }}(term)));
    # else
    return {{ X }}Fetched(load{{ i }}(side.origin + k{{ i }}(term), side.places));
    # endif
}

fn {{ x }}_pack(fetched: {{ X }}Fetched) -> Pack {
    let x = fetched.elements;
    # if SIDE
    let low = vec2(pack2x16float(vec2(x[0], x[1])), pack2x16float(vec2(x[2], x[3])));
    return Pack(low, pack2x16float(vec2(x[4], x[5])), pack2x16float(vec2(x[6], x[7])));
    # else
    return bitcast<Pack>(vec4(x[0], x[1], x[2], x[3]));
    # endif
}
# endif

# endfor
fn finish(tile: Tile, row: u32, column: u32, sums: vec4<Number>) {
    finish_pack(tile.batch, select(params.m_count, row, tile.live), column, array(sums.x, sums.y, sums.z, sums.w));
}

@compute @workgroup_size(THREADS)
fn main(
    @builtin(workgroup_id) id: vec3<u32>,
    @builtin(local_invocation_index) thread: u32,
    {{ "@builtin(subgroup_id) subgroup: u32," if SIDE }}
) {
    // A spare workgroup repeats the last tile and stores nothing: an early return has upset NVIDIA's tensor cores.
    let group = min(group_index(id), params.groups - 1u);
    let tiles = tiles_in(params.m_count, params.n_count);
    let corner = tile_corner(group % tiles, params.m_count, params.n_count);
    let tile = Tile(group / tiles, corner.x, corner.y, params.k_count, group == group_index(id));
    multiply_tile(tile, thread, {{ "subgroup" if SIDE else "0u" }});
}
