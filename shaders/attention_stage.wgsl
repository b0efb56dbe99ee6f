// How `attention_cooperative.wgsl` brings a block of the other side's rows into workgroup memory. They are `scored`,
// along their width, and `mixed`, along the rows. With TRANSPOSES, the mixed ones get a transposed copy.

// The numbers from one mixed column to the next.
const MIXED_STEP = select(1u, MIXED_PITCH * UNIT, TRANSPOSES);

fn in_scored(plane: u32, row: u32, column: u32) -> u32 { return (plane * BLOCK + row) * SCORED_PITCH + column / UNIT; }

fn in_mixed(plane: u32, row: u32, column: u32) -> u32 {
    if TRANSPOSES { return SCORED_LEN + column * MIXED_PITCH + (plane * BLOCK + row) / UNIT; }
    return select(0u, SCORED_LEN, APART) + in_scored(plane, row, column);
}

// An invocation moves pieces of both tensors: in each move, one from each of TALL neighbouring rows.
const TALL = select(1u, 2u, TRANSPOSES);
const PIECES = WIDTH / PIECE;
const MOVES = (BLOCK / TALL * PIECES + THREADS - 1u) / THREADS;

var<private> thread: u32;
var<private> fetched: array<array<Piece, 2>, MOVES * TALL>;
// For each piece, where it lies in the first block of a head, and where it would in the last row. They are kept, as
// are the places in `staged`, since not every compiler hoists such arithmetic out of a loop.
var<private> sources: array<array<vec2u, 2>, MOVES * TALL>;
var<private> first_scored: u32;
var<private> first_mixed: u32;

// The row and the piece of `fetched[i]`. Spare invocations repeat another's.
fn place_of(invocation: u32, i: u32) -> vec2u {
    const LINES = BLOCK / TALL;
    let at = (invocation + i / TALL * THREADS) % (LINES * PIECES);
    return select(vec2(at / PIECES, at % PIECES), vec2(at % LINES * TALL + i % TALL, at / LINES), TRANSPOSES);
}

// Whether all invocations' moves are the same distances from their first.
const IN_STEP = MOVES == 1u || (BLOCK / TALL * PIECES % THREADS == 0u && THREADS % select(PIECES, BLOCK / TALL, TRANSPOSES) == 0u);

fn scored_place(plane: u32, i: u32) -> u32 {
    let place = place_of(select(thread, 0u, IN_STEP), i);
    return select(0u, first_scored, IN_STEP) + in_scored(plane, place.x, place.y * PIECE);
}

fn mixed_place(plane: u32, i: u32) -> u32 {
    let place = place_of(select(thread, 0u, IN_STEP), i);
    return select(0u, first_mixed, IN_STEP) + in_mixed(plane, place.x, place.y * PIECE);
}

fn other_tensor(plane: u32) -> u32 { return select(OTHER, OTHER_SECOND, plane == 1u); }
fn is_padding(plane: u32, i: u32) -> bool { return PADDED && place_of(thread, i).y * PIECE >= width_of(other_tensor(plane)); }
fn row_distance(plane: u32, rows: u32) -> u32 { return start_of(other_tensor(plane), 0u, rows) - start_of(other_tensor(plane), 0u, 0u); }

fn find_moves() {
    let first = place_of(thread, 0u);
    first_scored = in_scored(0u, first.x, first.y * PIECE);
    first_mixed = in_mixed(0u, first.x, first.y * PIECE) - in_mixed(0u, 0u, 0u);
    let last = select(params.keys, params.queries, OF_KEYS) - 1u;
    for (var i = 0u; i < trip_count(MOVES * TALL); i++) {
        let place = place_of(thread, i);
        for (var plane = 0u; plane < 2u; plane++) {
            let piece = select(place.y, 0u, is_padding(plane, i));
            sources[i][plane] = vec2(row_distance(plane, place.x), row_distance(plane, last)) / PIECE + piece;
        }
    }
}

// A row past the end repeats the last, which a mask hides. Columns past the end are zeros.
fn fetch(tile: Tile) {
    for (var plane = 0u; plane < 2u; plane++) {
        let start = start_of(other_tensor(plane), tile.head, 0u) / PIECE;
        let block = row_distance(plane, tile.other) / PIECE;
        for (var i = 0u; i < trip_count(MOVES * TALL); i++) {
            let at = start + min(block + sources[i][plane].x, sources[i][plane].y);
            fetched[i][plane] = select(piece_at(other_tensor(plane), at), Piece(0), is_padding(plane, i));
        }
    }
}

// The pieces to be mixed, from when they arrive until the block before them has been mixed.
var<private> waiting: array<array<Piece, SUM_PLANES>, MOVES * TALL>;

fn word_of(piece: Piece, word: u32) -> u32 { return piece{{ "[word]" if PIECE > 2 }}; }

fn put_piece(at: u32, piece: Piece) {
    # if UNIT == 4
    for (var quad = 0u; quad < PIECE / 4u; quad++) { staged[at + quad] = bitcast<Unit>(vec2(piece[2u * quad], piece[2u * quad + 1u])); }
    # else
    for (var word = 0u; word < PIECE / 2u; word++) {
        let pair = bitcast<vec2h>(word_of(piece, word));
        {{ "staged[at + word] = pair;" if UNIT == 2 else "staged[at + 2u * word] = pair.x; staged[at + 2u * word + 1u] = pair.y;" }}
    }
    # endif
}

// Before the walk, the workgroup's own rows of a tensor pass through the same memory.
fn stage_own(tensor: u32, walk: Walk) {
    for (var at = thread; at < trip_count(ROWS * PIECES); at += THREADS) {
        let place = vec2(at / PIECES, at % PIECES);
        put_piece(in_scored(0u, place.x, place.y * PIECE), load(tensor, walk.head, walk.first + place.x, place.y));
    }
}

fn stage_scored(edge: bool) {
    for (var i = 0u; i < trip_count(MOVES * TALL); i++) {
        for (var plane = 0u; plane < SUM_PLANES; plane++) { waiting[i][plane] = fetched[i][select(plane, 1u, FORWARD)]; }
    }
    var scored = fetched;
    // At an edge, mixed rows meet factors of 0 and must be finite. A NaN or infinity that is removed still reaches the
    // unmasked rows another way: in the forward pass through the key, and in the others through the scores or the
    // query's summary.
    if edge {
        for (var i = 0u; i < trip_count(MOVES * TALL); i++) {
            for (var plane = 0u; plane < SUM_PLANES; plane++) {
                // The top bit of the exponent of each half that is NaN or infinite.
                let special = (((waiting[i][plane] & Piece(0x7c007c00u)) + Piece(0x04000400u)) >> Piece(1u)) & Piece(0x40004000u);
                waiting[i][plane] ^= special;
                if FORWARD && any(special != Piece(0)) { scored[i][0]{{ ".x" if PIECE > 2 }} = 0xffffffffu; }
                if !APART { scored[i][plane] = waiting[i][plane]; }
            }
        }
    }
    for (var i = 0u; i < trip_count(MOVES * TALL); i++) {
        for (var plane = 0u; plane < OWN_PLANES; plane++) { put_piece(scored_place(plane, i), scored[i][plane]); }
    }
}

fn stage_mixed() {
    for (var plane = 0u; plane < SUM_PLANES; plane++) {
        for (var i = 0u; i < trip_count(MOVES * TALL); i += TALL) {
            let at = mixed_place(plane, i);
            # if TRANSPOSES
            for (var word = 0u; word < PIECE / 2u; word++) {
                let upper = bitcast<Unit>(word_of(waiting[i][plane], word));
                let lower = bitcast<Unit>(word_of(waiting[i + 1u][plane], word));
                staged[at + 2u * word * MIXED_PITCH] = vec2(upper.x, lower.x);
                staged[at + (2u * word + 1u) * MIXED_PITCH] = vec2(upper.y, lower.y);
            }
            # else
            put_piece(at, waiting[i][plane]);
            # endif
        }
    }
}
