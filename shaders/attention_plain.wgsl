// Flash attention and its gradients without tensor cores. A tile's scores become weights in registers, and pass through
// workgroup memory to mix the other side's rows. Each invocation sums COLUMNS quads of its four own rows.
//
// A workgroup sums SLICE columns, since those of a wide head would not all fit in registers.

const SLICES = WIDTH / SLICE;
const QUADS = SLICE / 4u;
const COLUMNS = QUADS / ACROSS;
// The rows that are mixed at a time.
const RUN = min(1u << firstLeadingBit(STAGE / QUADS), BLOCK);
const RUN_MOVES = (RUN * QUADS + THREADS - 1u) / THREADS;

alias Sums = array<Square, COLUMNS>;

var<private> first_quad: u32;

// Whether this invocation stores its rows' per-row values.
fn keeps() -> bool { return across == 0u && first_quad == 0u; }

// The sum or the maximum over the invocations that share these own rows.
fn over_rows(x: vec4f, sums: bool) -> vec4f {
    workgroupBarrier();
    exchange[thread] = x;
    workgroupBarrier();
    var whole = exchange[down * ACROSS];
    for (var i = 1u; i < trip_count(ACROSS); i++) {
        let part = exchange[down * ACROSS + i];
        whole = select(max(whole, part), whole + part, sums);
    }
    return whole;
}

fn fetch_rows(tensor: u32, tile: Tile, first: u32) -> array<Piece, RUN_MOVES> {
    var pieces: array<Piece, RUN_MOVES>;
    for (var i = 0u; i < RUN_MOVES; i++) {
        let at = thread + i * THREADS;
        if first < BLOCK { pieces[i] = load(tensor, tile.head, tile.other + first + at / QUADS, first_quad + at % QUADS); }
    }
    return pieces;
}

fn add_row(sums: ptr<function, Sums>, first: u32, row: u32, skips_zeros: bool) {
    let factors = weights[(first + row) * (DOWN + 1u) + down];
    for (var column = 0u; column < COLUMNS; column++) {
        let x = stage[row * QUADS + across + column * ACROSS];
        for (var own = 0u; own < 4u; own++) {
            let skips = skips_zeros && magnitude_bits(factors[own]) == 0u;
            (*sums)[column][own] = fma(select(x, vec4f(), skips), vec4(factors[own]), (*sums)[column][own]);
        }
    }
}

// Adds the tile's rows of `tensor`, each times its factor for each own row.
fn add_rows(sums: ptr<function, Sums>, factors: Square, tensor: u32, tile: Tile) {
    var next = fetch_rows(tensor, tile, 0u);
    workgroupBarrier();
    for (var column = 0u; column < 4u; column++) {
        weights[(across + column * ACROSS) * (DOWN + 1u) + down] = factors[column];
    }
    for (var first = 0u; first < trip_count(BLOCK); first += RUN) {
        if FEW_REGISTERS { next = fetch_rows(tensor, tile, first); }
        if first > 0u { workgroupBarrier(); }
        for (var i = 0u; i < RUN_MOVES; i++) {
            let x = widened(next[i]);
            if thread + i * THREADS < RUN * QUADS { stage[thread + i * THREADS] = x; }
            let special = (bitcast<vec4u>(x) & vec4(params.infinity)) == vec4(params.infinity);
            if tile_is_edge(tile) && any(special) { atomicStore(&tainted, 1u); }
        }
        workgroupBarrier();
        if !FEW_REGISTERS { next = fetch_rows(tensor, tile, first + RUN); }
        if atomicLoad(&tainted) == 0u {
            for (var row = 0u; row < select(trip_count(RUN), RUN + params.zero, FEW_REGISTERS); row++) { add_row(sums, first, row, false); }
        } else {
            for (var row = 0u; row < RUN + params.zero; row++) { add_row(sums, first, row, true); }
        }
    }
}

fn scale_rows(sums: ptr<function, Sums>, factors: vec4f) {
    for (var column = 0u; column < COLUMNS; column++) {
        for (var own = 0u; own < 4u; own++) { (*sums)[column][own] *= factors[own]; }
    }
}

fn store_rows(tensor: u32, walk: Walk, sums: ptr<function, Sums>, factors: vec4f) {
    for (var column = 0u; column < trip_count(COLUMNS); column++) {
        for (var own = 0u; own < trip_count(4u); own++) {
            let row = walk.first + 4u * down + own;
            store(tensor, walk.head, row, first_quad + across + column * ACROSS, (*sums)[column][own] * factors[own]);
        }
    }
}

# if FORWARD
fn attend(walk: Walk) {
    let asking = walk.first + own_rows();
    let seeds = seeds_of(vec4(walk.head), asking);
    var sums: Sums;
    var top = vec4(LOWEST);
    var total = vec4f();
    var tile = first_tile(walk);
    for (var step = 0u; step < walk.steps; step++) {
        var scores = products_of(QUERIES, KEYS, tile);
        var highest = top;
        for (var column = 0u; column < trip_count(4u); column++) {
            scores[column] = scores_of(scores[column], column_pairs(tile, column), tile_is_edge(tile));
            highest = max(highest, scores[column]);
        }
        highest = over_rows(highest, false);
        let carried = exp(top - highest);
        top = highest;
        total *= carried;
        scale_rows(&sums, carried);
        for (var column = 0u; column < 4u; column++) {
            let weight = exp(scores[column] - top);
            total += weight;
            scores[column] = dropped(weight, seeds, column_pairs(tile, column).key);
        }
        add_rows(&sums, scores, VALUES, tile);
        tile = tile_after(walk, tile);
    }
    total = divisors_of(over_rows(total, true));
    store_rows(RESULT, walk, &sums, params.gain / total);
    for (var own = 0u; own < 4u; own++) {
        if keeps() && asking[own] < params.queries {
            statistics[params.statistics_start / 2u + index_of(walk.head, asking[own])] = vec2(top[own], log_of(total[own]));
        }
    }
}
# elif OF_QUERIES
fn dy_by_result(walk: Walk, row: u32, quad: u32) -> f32 {
    return dot(widened(load(DY, walk.head, row, quad)), widened(load(RESULT, walk.head, row, quad)));
}

fn attend(walk: Walk) {
    let rows = walk.first + own_rows();
    var expected = vec4f();
    // Quads past the end load zeros. FXC allows the later barriers only if every invocation loops as often.
    for (var start = 0u; 4u * start < params.out; start += ACROSS) {
        let quad = start + across;
        expected += vec4(dy_by_result(walk, rows.x, quad), dy_by_result(walk, rows.y, quad), dy_by_result(walk, rows.z, quad), dy_by_result(walk, rows.w, quad));
    }
    expected = over_rows(expected, true);
    var asking: array<vec4u, 4>;
    for (var own = 0u; own < 4u; own++) { asking[own] = summarise(walk.head, rows[own], expected[own], keeps()); }
    var sums: Sums;
    var tile = first_tile(walk);
    for (var step = 0u; step < walk.steps; step++) {
        let products = products_of(QUERIES, KEYS, tile);
        var slopes = products_of(DY, VALUES, tile);
        for (var column = 0u; column < trip_count(4u); column++) {
            let pairs = column_pairs(tile, column);
            let scores = scores_of(products[column], pairs, tile_is_edge(tile));
            slopes[column] = slopes_of(scores, slopes[column], pairs.key, asking).scores;
        }
        add_rows(&sums, slopes, KEYS, tile);
        tile = tile_after(walk, tile);
    }
    store_rows(DQ, walk, &sums, vec4(params.scale));
}
# else
fn attend(walk: Walk) {
    var by_keys: Sums;
    var by_values: Sums;
    var tile = first_tile(walk);
    for (var step = 0u; step < walk.steps; step++) {
        var factors = products_of(KEYS, QUERIES, tile);
        var slopes = products_of(VALUES, DY, tile);
        for (var column = 0u; column < trip_count(4u); column++) {
            let pairs = column_pairs(tile, column);
            let scores = scores_of(factors[column], pairs, tile_is_edge(tile));
            let asking = summary_of(tile.head, pairs.query.x);
            let both = slopes_of(scores, slopes[column], pairs.key, array(asking, asking, asking, asking));
            factors[column] = both.weights;
            slopes[column] = both.scores;
        }
        add_rows(&by_values, factors, DY, tile);
        add_rows(&by_keys, slopes, QUERIES, tile);
        tile = tile_after(walk, tile);
    }
    store_rows(DK, walk, &by_keys, vec4(params.scale));
    store_rows(DV, walk, &by_values, vec4(params.gain));
}
# endif

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) id: vec3u, @builtin(local_invocation_index) index: u32) {
    if group_index(id) >= params.groups { return; }
    enter_thread(index);
    atomicStore(&tainted, 0u);
    first_quad = group_index(id) % SLICES * QUADS;
    attend(walk_of(group_index(id) / SLICES));
}
