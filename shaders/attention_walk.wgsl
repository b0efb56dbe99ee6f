// How the tiled shaders divide attention. A workgroup owns ROWS rows of one side and walks the other in blocks: the
// forward pass and dq own queries, and dk and dv own keys. So each result has one writer, and no atomics are needed.

const OWN = select(QUERIES, KEYS, OF_KEYS);
const OTHER = select(KEYS, QUERIES, OF_KEYS);
// The two operands whose product is the weights' gradient.
const OWN_SECOND = select(DY, VALUES, OF_KEYS);
const OTHER_SECOND = select(VALUES, DY, OF_KEYS);

struct Walk { head: u32, first: u32, other: Run, blocks: u32, steps: u32 }

// A tile of scores: the first of its own rows and of the other side's.
struct Tile { head: u32, own: u32, other: u32 }

// The other side's rows that are unmasked for every own row.
var<private> clear: Run;

// The other side's rows that are unmasked for one own row. It is empty if the row is past the end.
fn met_by(row: u32) -> Run {
    var run = keys_seen_by(Run(row, row + 1u), select(0u, key_count, row < params.queries));
    if OF_KEYS { run = queries_that_see(Run(row, row + 1u), key_count); }
    return Run(run.first, max(run.first, run.end));
}

fn walk_of(group: u32) -> Walk {
    let tiles = (select(params.queries, params.keys, OF_KEYS) + ROWS - 1u) / ROWS;
    let sharing = select(1u, params.group, OF_KEYS);
    let heads = params.heads / sharing;
    let count = enter_sequence(group / tiles / heads);
    // Under a causal mask, the longest walks start first.
    let first = select(tiles - 1u - group % tiles, group % tiles, OF_KEYS) * ROWS;
    var other = keys_seen_by(Run(first, first + ROWS), count);
    if OF_KEYS { other = queries_that_see(Run(first, first + ROWS), count); }
    let blocks = blocks_in(other, BLOCK);
    let last = met_by(first + ROWS - 1u);
    clear = Run(last.first, min(met_by(first).end, last.end));
    return Walk(group / tiles % heads * sharing, first, other, blocks, blocks * sharing);
}

// Keys walk the queries of each head that shares them, last first: like queries, they then start where nothing is
// masked.
fn first_tile(walk: Walk) -> Tile {
    return Tile(walk.head, walk.first, walk.other.first + select(0u, (max(walk.blocks, 1u) - 1u) * BLOCK, OF_KEYS));
}

fn tile_after(walk: Walk, tile: Tile) -> Tile {
    if !OF_KEYS { return Tile(tile.head, tile.own, tile.other + BLOCK); }
    if tile.other > walk.other.first { return Tile(tile.head, tile.own, tile.other - BLOCK); }
    return Tile(tile.head + 1u, tile.own, first_tile(walk).other);
}

fn tile_is_edge(tile: Tile) -> bool { return HAS_MASK || HAS_BIAS || tile.other < clear.first || tile.other + BLOCK > clear.end; }

// Four of a tile's scores, by their rows and columns in it.
fn pairs_in(tile: Tile, rows: vec4u, columns: vec4u) -> Pairs {
    if OF_KEYS { return Pairs(vec4(tile.head), tile.other + columns, tile.own + rows); }
    return Pairs(vec4(tile.head), tile.own + rows, tile.other + columns);
}
