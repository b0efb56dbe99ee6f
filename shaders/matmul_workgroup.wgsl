// Matmul for real GPUs: `tile.wgsl` on operands of any strides, with a fused epilogue. A part's sums may be of
// several pairs of operands, and several parts may share the dispatch.
# if SIDE
enable wgpu_cooperative_matrix;
diagnostic(off, derivative_uniformity);
# endif
# include "matmul.wgsl"
# include "settings.wgsl"
# include "tile.wgsl"
# from "tile_walk.wgsl" import walk
# from "runs.wgsl" import runs
# from "tile_quantised.wgsl" import quantised_packs

struct Tile { part: u32, batch: u32, row: u32, column: u32, terms: u32, live: bool }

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

# for part in parts
# for pair in part.pairs
# set s = pair.s
# for x, X, i, side in [("a", "A", pair.a, "m"), ("b", "B", pair.b, "n")]
# set operand, data = operands[i], "buffer" ~ operands[i].buffer
# set k_major = operand.along == "k"
# if operand.whole_pack
# set origin = "params.base%d + batch%d(tile.batch) + %s%d(select(index, 0u, index >= params.%s_count%s))" | format(i, i, side, i, side, s)
alias {{ X }}Side{{ s }} = u32;
# if operand.straddles
alias {{ X }}Fetched{{ s }} = Straddled;

fn {{ x }}_side{{ s }}(tile: Tile, index: u32, within: u32) -> u32 { return {{ origin }}; }

fn {{ x }}_fetch{{ s }}(tile: Tile, side: u32, first: u32, within: u32) -> Straddled {
    let at = side + k{{ i }}(first + within);
    let next = min(at / PACK + 1u, arrayLength(&{{ data }}) - 1u);
    let both = Straddled(bitcast<Pack>({{ data }}[at / PACK]), bitcast<Pack>({{ data }}[next]), at % PACK * (16u / PACK));
    return {{ "Straddled(realigned(both), Pack(0), 0u)" if FEW_REGISTERS else "both" }};
}

fn {{ x }}_pack{{ s }}(fetched: Straddled) -> Pack { return realigned(fetched); }
# else
# set has_one_axis = (operand.ranges | last).rank <= 1
# set pack_index = "side + in_packs(k%d(%s))" | format(i, "first" if has_one_axis else "first + within")

// In packs. Where K is one axis, a step's distance is the same for the whole workgroup.
fn {{ x }}_side{{ s }}(tile: Tile, index: u32, within: u32) -> u32 {
    return in_packs({{ origin }}{% if has_one_axis %} + k{{ i }}(within){% endif %});
}

# if operand.format
# set of = "_of" ~ i
fn word_at{{ of }}(at: u32) -> u32 { return {{ data }}[at]; }
fn pair_at{{ of }}(at: u32) -> vec2<u32> { return vec2({{ data }}[2u * at], {{ data }}[2u * at + 1u]); }
{{ runs(of, operand.format) }}
{{ quantised_packs(x, X, s, of, PACK, SIDE) }}

fn {{ x }}_fetch{{ s }}(tile: Tile, side: u32, first: u32, within: u32) -> {{ X }}Fetched{{ s }} {
    return {{ x }}_quantised{{ s }}({{ pack_index }});
}
# else
alias {{ X }}Fetched{{ s }} = Pack;

fn {{ x }}_fetch{{ s }}(tile: Tile, side: u32, first: u32, within: u32) -> Pack { return bitcast<Pack>({{ data }}[{{ pack_index }}]); }
fn {{ x }}_pack{{ s }}(fetched: Pack) -> Pack { return fetched; }
# endif
# endif
# else
// This operand's packs are gathered, from runs or from single elements.
struct {{ X }}Side{{ s }} { origin: u32, places: array<u32, {{ operand.width // operand.run }}> }
struct {{ X }}Fetched{{ s }} { elements: array<{{ operand.computed }}, PACK> }

fn {{ x }}_side{{ s }}(tile: Tile, index: u32, within: u32) -> {{ X }}Side{{ s }} {
    let origin = params.base{{ i }} + batch{{ i }}(tile.batch);
    # if k_major
    return {{ X }}Side{{ s }}(origin + {{ side }}{{ i }}(min(index, params.{{ side }}_count{{ s }} - 1u)), locate{{ i }}(0u));
    # else
    return {{ X }}Side{{ s }}(origin, locate{{ i }}(index));
    # endif
}

fn {{ x }}_fetch{{ s }}(tile: Tile, side: {{ X }}Side{{ s }}, first: u32, within: u32) -> {{ X }}Fetched{{ s }} {
    let term = first + within;
    # if k_major
    return {{ X }}Fetched{{ s }}(load{{ i }}(side.origin, locate{{ i }}(term)));
    # else
    return {{ X }}Fetched{{ s }}(load{{ i }}(side.origin + k{{ i }}(term), side.places));
    # endif
}

fn {{ x }}_pack{{ s }}(fetched: {{ X }}Fetched{{ s }}) -> Pack {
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
{{ walk(s, [TRANSPOSES and not A_K_MAJOR, TRANSPOSES and not B_K_MAJOR]) }}

# endfor
fn multiply_part{{ part.s }}(share: Share, thread: u32, subgroup: u32) -> Tile {
    let size = vec2(params.m_count{{ part.s }}, params.n_count{{ part.s }});
    let tiles = tiles_in(size.x, size.y);
    let corner = tile_corner(share.group % tiles, size.x, size.y);
    var tile = Tile(share.part, share.group / tiles, corner.x, corner.y, 0u, share.exists);
    # for pair in part.pairs
    {{ "workgroupBarrier();" if not loop.first }}
    tile.terms = params.k_count{{ pair.s }};
    add_products{{ pair.s }}(tile, thread, subgroup);
    # endfor
    return tile;
}

# endfor
fn finish(tile: Tile, row: u32, column: u32, sums: vec4<Number>) {
    # for part in parts
    {{ "else " if not loop.first }}{{ "if tile.part == %du " | format(loop.index0) if not loop.last }}{
        finish_pack{{ part.s }}(tile.batch, select(params.m_count{{ part.s }}, row, tile.live), column, array(sums.x, sums.y, sums.z, sums.w));
    }
    # endfor
}

@compute @workgroup_size(THREADS)
fn main(
    @builtin(workgroup_id) id: vec3<u32>,
    @builtin(local_invocation_index) thread: u32,
    {{ "@builtin(subgroup_id) subgroup: u32," if SIDE }}
) {
    {{ "clear_sums(thread);" if SIDE else "let subgroup = 0u;" }}
    # for operand in operands
    {{ "fill_table_of%d(thread);" | format(loop.index0) if operand.format and operand.format.TABLE }}
    # endfor
    // A spare workgroup repeats a tile and stores nothing: an early return has upset NVIDIA's tensor cores.
    let share = share_of(id);
    var tile: Tile;
    # for part in parts
    {{ "else " if not loop.first }}{{ "if share.part == %du " | format(loop.index0) if not loop.last }}{ tile = multiply_part{{ part.s }}(share, thread, subgroup); }
    # endfor
    finish_tile(tile, thread, subgroup);
}
