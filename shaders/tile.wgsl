// A workgroup's tile of a product, for matmul and convolution. It walks the terms in steps through workgroup memory,
// and fetches the next step's terms into registers while it multiplies this step's. Each factor moves in packs of 16
// bytes, along the terms or along its own side, whichever way it lies in memory.
//
// The kernel defines `Tile`, with its first `row` and `column` and its count of `terms`; `finish(tile, row, column,
// sums)`, for four neighbours in a row; and for the factor A, as for B,
//   - `a_side(tile, row) -> ASide`, all that does not change from step to step. The row may be past the end;
//   - `a_fetch(tile, side, term) -> AFetched`, which starts a load;
//   - `a_pack(fetched) -> Pack`, which is the first to need its result.
# include "tile_tensor.wgsl" if SIDE else "tile_plain.wgsl"

alias Pack = vec4<u32>;

// Tiles are walked in bands of a few rows, so that those that run together share their factors in the cache.
fn tile_corner(index: u32, rows: u32, columns: u32) -> vec2<u32> {
    const BAND = 8u;
    let down = (rows + TILE_ROWS - 1u) / TILE_ROWS;
    let across = (columns + TILE_COLUMNS - 1u) / TILE_COLUMNS;
    let top = index / (BAND * across) * BAND;
    let height = min(BAND, down - top);
    let within = index - top * across;
    return vec2((top + within % height) * TILE_ROWS, within / height * TILE_COLUMNS);
}

fn tiles_in(rows: u32, columns: u32) -> u32 {
    return (rows + TILE_ROWS - 1u) / TILE_ROWS * ((columns + TILE_COLUMNS - 1u) / TILE_COLUMNS);
}

// Where an invocation's pack begins within a step: along the factor's side, and along the terms.
fn pack_place(thread: u32, pack: u32, side: u32, along_terms: bool) -> vec2<u32> {
    let in_line = select(side, DEPTH, along_terms) / PACK;
    let place = vec2(thread / in_line + pack * (THREADS / in_line), thread % in_line * PACK);
    return select(place.yx, place, along_terms);
}

// A pack with zeros for the terms from `end` on.
fn before_end(pack: Pack, term: u32, end: u32, along_terms: bool) -> Pack {
    let first = term + select(vec4(0u), vec4(0u, 1u, 2u, 3u) * (PACK / 4u), along_terms);
    let second = first + select(0u, PACK / 4u - 1u, along_terms);
    let low = select(Pack(), Pack(0xffffu), first < vec4(end));
    return pack & (low | select(Pack(), Pack(0xffff0000u), second < vec4(end)));
}

# for x, X, SIZE, start in [("a", "A", "TILE_ROWS", "row"), ("b", "B", "TILE_COLUMNS", "column")]
const {{ X }}_PACKS = {{ SIZE }} * DEPTH / PACK / THREADS;
const_assert {{ X }}_PACKS * PACK * THREADS == {{ SIZE }} * DEPTH;
var<private> {{ x }}_sides: array<{{ X }}Side, {{ X }}_PACKS>;
var<private> {{ x }}_next: array<{{ X }}Fetched, {{ X }}_PACKS>;

fn find_{{ x }}(tile: Tile, thread: u32) {
    for (var i = 0u; i < {{ X }}_PACKS; i++) {
        {{ x }}_sides[i] = {{ x }}_side(tile, tile.{{ start }} + pack_place(thread, i, {{ SIZE }}, {{ X }}_ALONG_TERMS).x);
    }
}

fn fetch_{{ x }}(tile: Tile, thread: u32, first: u32, ragged: bool) {
    for (var i = 0u; i < {{ X }}_PACKS; i++) {
        let term = first + pack_place(thread, i, {{ SIZE }}, {{ X }}_ALONG_TERMS).y;
        {{ x }}_next[i] = {{ x }}_fetch(tile, {{ x }}_sides[i], select(term, 0u, ragged && term >= tile.terms));
    }
}

fn stage_{{ x }}(thread: u32, copy: u32, terms: u32, ragged: bool) {
    for (var i = 0u; i < {{ X }}_PACKS; i++) {
        let place = pack_place(thread, i, {{ SIZE }}, {{ X }}_ALONG_TERMS);
        let pack = {{ x }}_pack({{ x }}_next[i]);
        put_{{ x }}(copy, place, select(pack, before_end(pack, place.y, terms, {{ X }}_ALONG_TERMS), ragged));
    }
}

# endfor
fn multiply_tile(tile: Tile, thread: u32, subgroup: u32) {
    find_a(tile, thread);
    find_b(tile, thread);
    // The last step, which may be ragged, goes first. Then the loop tests no bounds.
    let whole = (max(tile.terms, 1u) - 1u) / DEPTH * DEPTH;
    fetch_a(tile, thread, whole, true);
    fetch_b(tile, thread, whole, true);
    stage_a(thread, 0u, tile.terms - whole, true);
    stage_b(thread, 0u, tile.terms - whole, true);
    var copy = 0u;
    for (var first = 0u; ; first += DEPTH) {
        workgroupBarrier();
        if first < whole {
            fetch_a(tile, thread, first, false);
            fetch_b(tile, thread, first, false);
        }
        multiply_step(copy, thread, subgroup);
        if first >= whole { break; }
        if COPIES == 1u { workgroupBarrier(); }
        copy = (copy + 1u) % COPIES;
        stage_a(thread, copy, DEPTH, false);
        stage_b(thread, copy, DEPTH, false);
    }
    finish_tile(tile, thread, subgroup);
}
