// How the tiled shaders divide attention. A workgroup owns ROWS rows of one side and walks the other in blocks: the
// forward pass and dq own queries, and dk and dv own keys. So each result has one writer, and no atomics are needed.

const OWN = select(QUERIES, KEYS, OF_KEYS);
const OTHER = select(KEYS, QUERIES, OF_KEYS);
// The two operands whose product is the weights' gradient.
const OWN_SECOND = select(DY, VALUES, OF_KEYS);
const OTHER_SECOND = select(VALUES, DY, OF_KEYS);

// `start` is the first of the other side's rows in the first tile.
struct Walk { head: u32, first: u32, other: Run, start: u32, steps: u32 }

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

# if HAS_TREE
// The bounds of the ends and the depths of an aligned run of tokens.
struct Extent { last_end: u32, first_end: u32, shallowest: u32, deepest: u32 }

fn extent_of(first: u32, side: u32) -> Extent {
    let stride = params.tree_stride;
    let x = in_tree(3u * stride + 4u * (first / side) - 8u * (stride / side), vec4(0u, 1u, 2u, 3u));
    return Extent(x.x, x.y, x.z, x.w);
}

fn extent_of_keys(own: u32, other: u32) -> Extent { return extent_of(select(other, own, OF_KEYS), select(BLOCK, ROWS, OF_KEYS)); }
fn extent_of_queries(own: u32, other: u32) -> Extent { return extent_of(select(own, other, OF_KEYS), select(ROWS, BLOCK, OF_KEYS)); }

fn is_past_window(own: u32, other: u32) -> bool {
    return HAS_TREE_WINDOW && extent_of_queries(own, other).shallowest >= extent_of_keys(own, other).deepest + params.tree_window;
}

// The first block from `first` on, in the walk's direction, of which the tree shows something. The walk ends with the
// own rows, which see themselves.
fn shown_from(own: u32, first: u32) -> u32 {
    var other = first;
    # if OF_KEYS
    while other > own && is_past_window(own, other) { other -= BLOCK; }
    # else
    while other + BLOCK <= own {
        let end = extent_of_keys(own, other).last_end;
        if end > own && !is_past_window(own, other) { break; }
        // All that is below these keys is hidden with them.
        other = max(other + BLOCK, select(0u, end / BLOCK * BLOCK, end <= own));
    }
    # endif
    return other;
}

fn tree_hides_some(tile: Tile) -> bool {
    let held = extent_of_keys(tile.own, tile.other);
    let reaches_all = held.first_end >= select(tile.own + ROWS, tile.other + BLOCK, OF_KEYS);
    let is_near = !HAS_TREE_WINDOW || extent_of_queries(tile.own, tile.other).deepest < held.shallowest + params.tree_window;
    return !(reaches_all && is_near);
}
# else
fn shown_from(own: u32, first: u32) -> u32 { return first; }
fn tree_hides_some(tile: Tile) -> bool { return false; }
# endif

// Keys walk the queries of each head that shares them, last first: like queries, they then start where nothing is
// masked.
fn walk_of(group: u32) -> Walk {
    let tiles = (select(params.queries, params.keys, OF_KEYS) + ROWS - 1u) / ROWS;
    let sharing = select(1u, params.group, OF_KEYS);
    let heads = params.heads / sharing;
    let count = enter_sequence(group / tiles / heads);
    // Under a causal mask, the longest walks start first.
    let first = select(tiles - 1u - group % tiles, group % tiles, OF_KEYS) * ROWS;
    var other = keys_seen_by(Run(first, first + ROWS), count);
    if OF_KEYS { other = queries_that_see(Run(first, first + ROWS), count); }
    # if HAS_TREE and OF_KEYS
    other = Run(first / BLOCK * BLOCK, extent_of(first, ROWS).last_end);
    # endif
    var blocks = blocks_in(other, BLOCK);
    let start = shown_from(first, other.first + select(0u, (max(blocks, 1u) - 1u) * BLOCK, OF_KEYS));
    # if HAS_TREE and OF_KEYS
    blocks = 1u;
    for (var at = start; at > other.first; at = shown_from(first, at - BLOCK)) { blocks++; }
    # elif HAS_TREE
    blocks = 0u;
    for (var at = start; at < other.end; at = shown_from(first, at + BLOCK)) { blocks++; }
    # endif
    let last = met_by(first + ROWS - 1u);
    clear = Run(last.first, min(met_by(first).end, last.end));
    return Walk(group / tiles % heads * sharing, first, other, start, blocks * sharing);
}

fn first_tile(walk: Walk) -> Tile { return Tile(walk.head, walk.first, walk.start); }

fn tile_after(walk: Walk, tile: Tile) -> Tile {
    if !OF_KEYS { return Tile(tile.head, tile.own, shown_from(tile.own, tile.other + BLOCK)); }
    if tile.other > walk.other.first { return Tile(tile.head, tile.own, shown_from(tile.own, tile.other - BLOCK)); }
    return Tile(tile.head + 1u, tile.own, walk.start);
}

fn tile_is_edge(tile: Tile) -> bool {
    return HAS_MASK || HAS_BIAS || tile.other < clear.first || tile.other + BLOCK > clear.end || tree_hides_some(tile);
}

// Four of a tile's scores, by their rows and columns in it.
fn pairs_in(tile: Tile, rows: vec4u, columns: vec4u) -> Pairs {
    if OF_KEYS { return Pairs(vec4(tile.head), tile.other + columns, tile.own + rows); }
    return Pairs(vec4(tile.head), tile.own + rows, tile.other + columns);
}
