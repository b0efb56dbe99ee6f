// The arithmetic of `tile.wgsl` with no tensor cores. Each invocation keeps a few 4 × 4 blocks of sums in registers,
// spaced so that neighbours read neighbouring blocks.

alias Quad = vec4<Number>;
alias Block = array<Quad, 4>;

const ROW_BLOCKS = TILE_ROWS / DOWN / 4u;
const COLUMN_BLOCKS = TILE_COLUMNS / ACROSS / 4u;

// The four packs of a block are in four lines, at one place. The padding avoids bank conflicts.
var<workgroup> a_tile: array<array<Quad, TILE_ROWS / 4u + 1u>, COPIES * DEPTH>;
var<workgroup> b_tile: array<array<Quad, TILE_COLUMNS / 4u + 1u>, COPIES * DEPTH>;
var<private> sums: array<array<Block, COLUMN_BLOCKS>, ROW_BLOCKS>;

fn put_a(copy: u32, place: vec2<u32>, pack: Pack) {
    a_tile[copy * DEPTH + place.y + place.x % 4u][place.x / 4u] = bitcast<Quad>(pack);
}

fn put_b(copy: u32, place: vec2<u32>, pack: Pack) {
    b_tile[copy * DEPTH + place.y + place.x % 4u][place.x / 4u] = bitcast<Quad>(pack);
}

fn transposed(x: Block) -> Block {
    return Block(
        Quad(x[0].x, x[1].x, x[2].x, x[3].x),
        Quad(x[0].y, x[1].y, x[2].y, x[3].y),
        Quad(x[0].z, x[1].z, x[2].z, x[3].z),
        Quad(x[0].w, x[1].w, x[2].w, x[3].w),
    );
}

// By row, then term.
fn a_block(line: u32, place: u32) -> Block {
    let block = Block(a_tile[line][place], a_tile[line + 1u][place], a_tile[line + 2u][place], a_tile[line + 3u][place]);
    if A_K_MAJOR { return block; }
    return transposed(block);
}

// By term, then column.
fn b_block(line: u32, place: u32) -> Block {
    let block = Block(b_tile[line][place], b_tile[line + 1u][place], b_tile[line + 2u][place], b_tile[line + 3u][place]);
    if B_K_MAJOR { return transposed(block); }
    return block;
}

fn add_row(sum: Quad, a: Quad, b: Block) -> Quad { return sum + a.x * b[0] + a.y * b[1] + a.z * b[2] + a.w * b[3]; }

fn add_product(sum: Block, a: Block, b: Block) -> Block {
    return Block(add_row(sum[0], a[0], b), add_row(sum[1], a[1], b), add_row(sum[2], a[2], b), add_row(sum[3], a[3], b));
}

// An invocation's first block, down and across. 32 neighbours cover 4 × 8 blocks.
fn first_block(thread: u32) -> vec2<u32> { return vec2(thread / 8u % DOWN, thread / (8u * DOWN) * 8u + thread % 8u); }

fn multiply_step(copy: u32, thread: u32, subgroup: u32) {
    let first = first_block(thread);
    // A bound that is not constant keeps the compiler from loading a whole step at once.
    for (var term = 0u; term < DEPTH + select(0u, params.zero, FEW_REGISTERS); term += 4u) {
        for (var c = 0u; c < COLUMN_BLOCKS; c++) {
            let b = b_block(copy * DEPTH + term, first.y + c * ACROSS);
            for (var r = 0u; r < ROW_BLOCKS; r++) {
                sums[r][c] = add_product(sums[r][c], a_block(copy * DEPTH + term, first.x + r * DOWN), b);
            }
        }
    }
}

fn finish_block(tile: Tile, place: vec2<u32>, block: Block) {
    let corner = vec2(tile.row, tile.column) + 4u * place;
    var rest = block;
    // Each iteration shifts the rows up, so that they stay in registers whether or not this is unrolled.
    for (var row = 0u; row < 4u; row++) {
        finish(tile, corner.x + row, corner.y, rest[0]);
        rest = Block(rest[1], rest[2], rest[3], rest[0]);
    }
}

fn finish_tile(tile: Tile, thread: u32, subgroup: u32) {
    // Unrolled by the template, since a loop around a long `finish` would not be unrolled, and the sums would leave the
    // registers.
    # for r in range(TILE_ROWS // DOWN // 4)
    # for c in range(TILE_COLUMNS // ACROSS // 4)
    finish_block(tile, first_block(thread) + vec2({{ r }}u * DOWN, {{ c }}u * ACROSS), sums[{{ r }}][{{ c }}]);
    # endfor
    # endfor
}
