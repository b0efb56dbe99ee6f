// A workgroup's tile of a matmul or convolution. It walks K (the *terms*) in steps through workgroup memory, and
// prefetches the next step into registers while it multiplies this one. Each operand moves in packs of 16 bytes, along
// K or along its own side (M or N), whichever way it lies in memory.
//
// The kernel calls `add_products`, from `tile_walk.wgsl`, for each pair of operands, and then `finish_tile`. On tensor
// cores it first calls `clear_sums`.
// It defines `Tile`, with its first `row` and `column` and its count of `terms`; `finish(tile, row, column,
// sums)`, for four neighbours in a row; and for the operand A, as for B,
//   - `a_side(tile, row, within) -> ASide`, all that does not change from step to step. The row may be past the end;
//   - `a_fetch(tile, side, first, within) -> AFetched`, which starts the load of term `first + within`;
//   - `a_pack(fetched) -> Pack`, which is the first to need its result.
# include "tile_tensor.wgsl" if SIDE else "tile_plain.wgsl"

alias Pack = vec4<u32>;

// A distance that is a whole number of packs, and may be negative.
fn in_packs(distance: u32) -> u32 { return bitcast<u32>(bitcast<i32>(distance) >> firstLeadingBit(PACK)); }

// Tiles are walked in bands of a few rows, so that those that run together share their operands in the cache.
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

// Where an invocation's pack begins within a step: along the operand's side, and along K. An operand that is transposed
// moves two packs at a time, for neighbouring k.
fn pack_place(thread: u32, pack: u32, side: u32, k_major: bool) -> vec2<u32> {
    if TRANSPOSES && !k_major {
        const TWOS = DEPTH / 2u;
        return vec2((thread / TWOS + pack / 2u * (THREADS / TWOS)) * PACK, thread % TWOS * 2u + pack % 2u);
    }
    let in_line = select(side, DEPTH, k_major) / PACK;
    let place = vec2(thread / in_line + pack * (THREADS / in_line), thread % in_line * PACK);
    return select(place.yx, place, k_major);
}

// A pack with zeros for the terms from `end` on.
fn before_end(pack: Pack, term: u32, end: u32, k_major: bool) -> Pack {
    let first = term + select(vec4(0u), vec4(0u, 1u, 2u, 3u) * (PACK / 4u), k_major);
    let second = first + select(0u, PACK / 4u - 1u, k_major);
    let low = select(Pack(0), Pack(0xffffu), first < vec4(end));
    return pack & (low | select(Pack(0), Pack(0xffff0000u), second < vec4(end)));
}

# for X, SIZE in [("A", "TILE_ROWS"), ("B", "TILE_COLUMNS")]
// The packs of a step that each of the first MOVERS invocations moves.
const {{ X }}_PACKS = max({{ SIZE }} * DEPTH / PACK / THREADS, select(1u, 2u, TRANSPOSES && !{{ X }}_K_MAJOR));
const {{ X }}_MOVERS = {{ SIZE }} * DEPTH / PACK / {{ X }}_PACKS;
const_assert {{ X }}_PACKS * PACK * {{ X }}_MOVERS == {{ SIZE }} * DEPTH;
# endfor
