// A tile of dot products of rows, without tensor cores. Each invocation keeps 4 × 4 of them: four neighbouring own rows
// by four of the other side's, ACROSS apart. The rows pass through workgroup memory 16 numbers at a time.

# include "attention_plain_memory.wgsl"

const OWN_MOVES = ROWS * DEPTH / THREADS;
const MOVES = (ROWS + BLOCK) * DEPTH / THREADS;

var<private> thread: u32;
var<private> across: u32;
var<private> down: u32;

fn enter_thread(index: u32) {
    thread = index;
    across = index % ACROSS;
    down = index / ACROSS;
}

fn own_rows() -> vec4u { return 4u * down + vec4(0u, 1u, 2u, 3u); }

fn column_pairs(tile: Tile, column: u32) -> Pairs { return pairs_in(tile, own_rows(), vec4(across + column * ACROSS)); }

fn fetch_terms(own: u32, other: u32, tile: Tile, first: u32) -> array<Piece, MOVES> {
    var pieces: array<Piece, MOVES>;
    for (var i = 0u; i < MOVES; i++) {
        let row = thread / DEPTH + i * (THREADS / DEPTH);
        if i < OWN_MOVES {
            pieces[i] = load(own, tile.head, tile.own + row, first + thread % DEPTH);
        } else {
            pieces[i] = load(other, tile.head, tile.other + row - ROWS, first + thread % DEPTH);
        }
    }
    return pieces;
}

// For each of this invocation's columns, the products with its own rows.
fn products_of(own: u32, other: u32, tile: Tile) -> Square {
    var sums: Square;
    // With FEW_REGISTERS there is room neither to prefetch nor to unroll.
    var next = fetch_terms(own, other, tile, 0u);
    for (var first = 0u; 4u * first < width_of(own); first += DEPTH) {
        if FEW_REGISTERS { next = fetch_terms(own, other, tile, first); }
        workgroupBarrier();
        for (var i = 0u; i < MOVES; i++) {
            stage[(thread / DEPTH + i * (THREADS / DEPTH)) * PITCH + thread % DEPTH] = widened(next[i]);
        }
        workgroupBarrier();
        if !FEW_REGISTERS { next = fetch_terms(own, other, tile, first + DEPTH); }
        for (var quad = 0u; quad < select(trip_count(DEPTH), DEPTH + params.zero, FEW_REGISTERS); quad++) {
            let at = own_rows() * PITCH + quad;
            let a = transpose(mat4x4(stage[at.x], stage[at.y], stage[at.z], stage[at.w]));
            for (var column = 0u; column < 4u; column++) {
                let b = stage[(ROWS + across + column * ACROSS) * PITCH + quad];
                sums[column] = fma(a[3], b.wwww, fma(a[2], b.zzzz, fma(a[1], b.yyyy, fma(a[0], b.xxxx, sums[column]))));
            }
        }
    }
    return sums;
}
