// A grouped matmul, on `tile.wgsl`. `order` lists the rows by group, and `tiles` divides that list. Rows are gathered as they
// are loaded and scattered as they are stored, so no sorted copy is made.
//
//   - Usually a tile has some rows of one group, which are A. B is that group's matrix: `right`, or a quantised `slab`.
//   - BY_GROUPS gives each group's sum of the outer products of its rows of `left` and `right`, which are the terms.
//
// A row of `left` serves `left_repeats` neighbouring rows, and so does one of `right`. Pitches count packs.
# if SIDE
diagnostic(off, derivative_uniformity);
# endif
# include "tile.wgsl"
# from "tile_walk.wgsl" import walk
# from "tile_quantised.wgsl" import quantised_packs

struct Tile { row: u32, column: u32, terms: u32, live: bool, group: u32, first: u32, rows: u32 }

// One of a tile's rows. Past the end it is the last.
fn row_at(tile: Tile, place: u32) -> u32 {
    return u32(order[params.order_start + tile.first + min(place, max(tile.rows, 1u) - 1u)]);
}

// Past the end of a line it is the first.
fn pack_in_line(index: u32, pitch: u32) -> u32 { return select(index / PACK, 0u, index / PACK >= pitch); }

# macro floats(x, X, name)
alias {{ X }}Fetched = Pack;

fn {{ x }}_load(pack: u32) -> Pack { return bitcast<Pack>({{ name ~ "[pack]" if SIDE else "read_" ~ name ~ "(pack)" }}); }
fn {{ x }}_pack(fetched: Pack) -> Pack { return fetched; }
# endmacro

alias ASide = u32;
alias BSide = u32;
{{ floats("a", "A", "left") }}
# if QUANTISED
# include "slab.wgsl"
{{ quantised_packs("b", "B", "", "", PACK, SIDE) }}

fn b_load(pack: u32) -> BFetched { return b_quantised(pack); }
# else
{{ floats("b", "B", "right") }}
# endif

# if BY_GROUPS
# for x, name in [("a", "left"), ("b", "right")]
fn {{ x }}_side(tile: Tile, index: u32, within: u32) -> u32 {
    return params.{{ name }}_start / PACK + pack_in_line(index, params.{{ name }}_pitch);
}

fn {{ x }}_fetch(tile: Tile, side: u32, first: u32, within: u32) -> Pack {
    return {{ x }}_load(side + row_at(tile, first + within) / params.{{ name }}_repeats * params.{{ name }}_pitch);
}

# endfor
# else
fn a_side(tile: Tile, index: u32, within: u32) -> u32 {
    return (params.left_start + within) / PACK + row_at(tile, index) / params.left_repeats * params.left_pitch;
}

fn a_fetch(tile: Tile, side: u32, first: u32, within: u32) -> Pack { return a_load(side + in_packs(first)); }

fn b_side(tile: Tile, index: u32, within: u32) -> u32 {
    let matrix = {{ "" if QUANTISED else "params.right_start / PACK + " }}tile.group * params.height * params.right_pitch;
    if B_K_MAJOR { return matrix + min(index, params.height - 1u) * params.right_pitch + within / PACK; }
    return matrix + within * params.right_pitch + pack_in_line(index, params.right_pitch);
}

fn b_fetch(tile: Tile, side: u32, first: u32, within: u32) -> BFetched {
    return b_load(side + select(first * params.right_pitch, in_packs(first), B_K_MAJOR));
}
# endif

{{ walk("", [TRANSPOSES and not A_K_MAJOR, TRANSPOSES and not B_K_MAJOR]) }}

fn finish(tile: Tile, row: u32, column: u32, sums: vec4<f32>) {
    if !tile.live || row >= select(tile.rows, params.height, BY_GROUPS) || column >= params.width { return; }
    let line = {{ "tile.group * params.height + row" if BY_GROUPS else "row_at(tile, row)" }};
    write_result((params.result_start + line * params.width + column) / 4u, sums);
}

@compute @workgroup_size(THREADS)
fn main(
    @builtin(workgroup_id) id: vec3<u32>,
    @builtin(local_invocation_index) thread: u32,
    {{ "@builtin(subgroup_id) subgroup: u32," if SIDE }}
) {
    let index = min(group_index(id), params.groups - 1u);
    let height = select(1u, params.height, BY_GROUPS);
    let corner = tile_corner(index % tiles_in(height, params.width), height, params.width);
    let entry = vec4<u32>(tiles[params.tiles_start / 4u + index / tiles_in(height, params.width)]);
    // The group may be in another slab.
    let group = entry.x - params.first_matrix;
    let live = index == group_index(id) && group < params.matrices && (BY_GROUPS || entry.z > 0u);
    // A spare workgroup has no terms, so it leaves after one step: an early return has upset NVIDIA's tensor cores.
    let terms = select(0u, select(params.terms, entry.z, BY_GROUPS), live);
    let tile = Tile(corner.x, corner.y, terms, live, select(0u, group, live), entry.y, entry.z);
    {{ "clear_sums(thread);" if SIDE else "let subgroup = 0u;" }}
    {{ "fill_table(thread);" if TABLE }}
    add_products(tile, thread, subgroup);
    finish_tile(tile, thread, subgroup);
}
