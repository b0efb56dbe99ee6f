// How the tiled shaders divide attention. A workgroup owns ROWS rows of one side and walks the other in blocks: the
// forward pass and dq own queries, and dk and dv own keys. So each result has one writer, and no atomics are needed.

const OWN = select(QUERIES, KEYS, OF_KEYS);
const OTHER = select(KEYS, QUERIES, OF_KEYS);
// The factors of the weights' gradient.
const OWN_SECOND = select(DY, VALUES, OF_KEYS);
const OTHER_SECOND = select(VALUES, DY, OF_KEYS);

struct Walk { head: u32, first: u32, other: Run, blocks: u32, steps: u32 }

// A tile of scores: the first of its own rows and of the other side's.
struct Tile { head: u32, own: u32, other: u32 }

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
    return Walk(group / tiles % heads * sharing, first, other, blocks, blocks * sharing);
}

// Keys walk the queries of each head that shares them, last first: like queries, they then start where all see all.
fn tile_at(walk: Walk, step: u32) -> Tile {
    if !OF_KEYS { return Tile(walk.head, walk.first, walk.other.first + step * BLOCK); }
    let blocks = max(walk.blocks, 1u);
    return Tile(walk.head + step / blocks, walk.first, walk.other.first + (blocks - 1u - step % blocks) * BLOCK);
}

fn tile_is_edge(tile: Tile) -> bool {
    let own = Run(tile.own, tile.own + ROWS);
    let other = Run(tile.other, tile.other + BLOCK);
    if OF_KEYS { return is_edge(other, own); }
    return is_edge(own, other);
}

// Four of a tile's scores, by their rows and columns in it.
fn pairs_in(tile: Tile, rows: vec4u, columns: vec4u) -> Pairs {
    if OF_KEYS { return Pairs(vec4(tile.head), tile.other + columns, tile.own + rows); }
    return Pairs(vec4(tile.head), tile.own + rows, tile.other + columns);
}
