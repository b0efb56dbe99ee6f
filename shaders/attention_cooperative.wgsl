// Flash attention and its gradients in f16 on tensor cores. A step has three phases, with barriers around the second:
//   1. subgroups multiply their own rows, which they hold as fragments, with a block of the other side's;
//   2. since a fragment has no element access, invocations turn those products into f16 factors in workgroup memory;
//   3. subgroups add the block's rows, times those factors, to their f32 sums.
//
// Factors are scaled to stay within f16, whatever their size:
//   - Weights are relative to a row's *level*, a lazily updated running maximum. That moves only when a score outgrows
//     it by MARGIN, so the sums, which must then pass through workgroup memory, are rarely rescaled.
//   - For dq, each row guesses a scale from its dy and its result, and notes its peak. If that overflowed, the workgroup
//     walks again.
//   - For dk, the scale comes from those peaks.
//
// A subgroup has a band of SIDE rows. In a wide head SPLIT subgroups share a band, and each has a slice of its columns.

// naga cannot tell that a branch is the same for a whole subgroup.
diagnostic(off, derivative_uniformity);

// Enough for subgroups of the largest size. With smaller ones, the extra subgroups hold no fragments.
const THREADS = BANDS * SPLIT * LANES;
const SLICE = WIDTH / SPLIT;
// The neighbouring invocations that share a row, and the quads of a tile that each takes.
const PARTS = min(THREADS / ROWS, BLOCK / 4u);
const QUADS = BLOCK / 4u / PARTS;
const MARGIN = 8.0;
// What the largest factor becomes, where it is known.
const LIFT = 16384.0;

alias Left = coop_mat{{ SIDE }}x{{ SIDE }}<f16, A>;
alias Right = coop_mat{{ SIDE }}x{{ SIDE }}<f16, B>;
alias Sum = coop_mat{{ SIDE }}x{{ SIDE }}<f32, C>;

# include "attention_cooperative_memory.wgsl"
const NEVER = 0xffffffffu;

fn in_products(row: u32, column: u32) -> u32 { return row * PRODUCT_PITCH + column / SUM_UNIT; }
fn in_factors(plane: u32, row: u32, column: u32) -> u32 { return row * FACTOR_PITCH + (plane * BLOCK + column) / UNIT; }

fn put_factors(plane: u32, quad: u32, x: vec4f) {
    let at = first_factor + in_factors(plane, 0u, 4u * quad * PARTS);
    let halves = vec4h(x);
    # for e in range(0, 4, UNIT)
    factors[at + {{ e // UNIT }}u] = halves.{{ "xyzw"[e : e + UNIT] }};
    # endfor
}

fn put_products(at: u32, x: vec4f) {
    # if UNIT == 1
    for (var i = 0u; i < 4u; i++) { products[at + i] = x[i]; }
    # else
    products[at] = x;
    # endif
}

fn get_products(at: u32) -> vec4f {
    return {{ "vec4(products[at], products[at + 1u], products[at + 2u], products[at + 3u])" if UNIT == 1 else "products[at]" }};
}

// Metal does not promise that a new fragment is zeroed, so there it is loaded from zeros.
fn zero_fragment() -> Sum {
    # if UNIT == 1
    for (var at = thread; at < SIDE * SIDE; at += THREADS) { products[at] = 0.0; }
    workgroupBarrier();
    return coopLoadT<Sum>(&products[0], SIDE);
    # else
    return Sum();
    # endif
}

var<private> own_row: u32;
// The other side's rows that this row is not masked from: how far the first is before this invocation's first column,
// and how many.
var<private> met: vec2u;
var<private> first_product: u32;
var<private> first_factor: u32;

fn has_a_row() -> bool { return ROWS * PARTS == THREADS || thread < ROWS * PARTS; }
// Eight invocations read quads of `products` at once. With an odd pitch, their rows must be PARTS apart to use every bank.
fn row_at(place: u32) -> u32 {
    const TOGETHER = max(8u / PARTS, 1u);
    return place / 8u * 8u + place % TOGETHER * PARTS + place % 8u / TOGETHER;
}
fn quad_column(quad: u32) -> u32 { return 4u * (thread % PARTS + quad * PARTS); }
fn quad_pairs(tile: Tile, quad: u32) -> Pairs { return pairs_in(tile, vec4(own_row), quad_column(quad) + vec4(0u, 1u, 2u, 3u)); }

// The sum or the maximum over the invocations that share this row.
fn over_row(x: f32, sums: bool) -> f32 {
    var whole = x;
    for (var distance = 1u; distance < PARTS; distance *= 2u) {
        let other = subgroupShuffleXor(whole, distance);
        whole = select(max(whole, other), whole + other, sums);
    }
    return whole;
}

// Four products of whole rows, from those of their slices.
fn quad_products(plane: u32, quad: u32) -> vec4f {
    let at = first_product + in_products(0u, plane * BLOCK + 4u * quad * PARTS);
    var whole = get_products(at);
    for (var slice = 1u; slice < SPLIT; slice++) { whole += get_products(at + slice * CHUNK / SUM_UNIT); }
    return whole;
}

fn quad_scores(tile: Tile, quad: u32) -> vec4f {
    let allowed = tile.other + met.x + 4u * quad * PARTS + vec4(0u, 1u, 2u, 3u) < vec4(met.y);
    return scores_within(quad_products(0u, quad), quad_pairs(tile, quad), allowed);
}

fn largest_of(x: vec4f) -> f32 { return max(max(x.x, x.y), max(x.z, x.w)); }

# if FORWARD
var<private> level = LOWEST;
// The sum of this invocation's weights, before dropout.
var<private> total = 0.0;

// Stores a tile's weights, and gives what the row's sums so far must be multiplied by.
fn put_weights(tile: Tile, step: u32, seed: u32) -> f32 {
    var scores: array<vec4f, QUADS>;
    var highest = LOWEST;
    for (var quad = 0u; quad < trip_count(QUADS); quad++) {
        scores[quad] = quad_scores(tile, quad);
        highest = max(highest, largest_of(scores[quad]));
    }
    highest = over_row(highest, false);
    var carried = 1.0;
    if highest - level > MARGIN {
        atomicStore(&notices[step % 4u], select(step, NEVER, step == 0u));
        carried = exp(level - highest);
        total *= carried;
        level = highest;
    }
    for (var quad = 0u; quad < trip_count(QUADS); quad++) {
        let weights = exp(scores[quad] - level);
        total += weights.x + weights.y + weights.z + weights.w;
        put_factors(0u, quad, dropped(weights, vec4(seed), quad_pairs(tile, quad).key));
    }
    return carried;
}
# else
// What the gradients of the scores are multiplied by, and the largest of them so far.
var<private> gain: f32;
var<private> peak = 0.0;

fn put_slopes(tile: Tile, own_summary: vec4u) {
    for (var quad = 0u; quad < trip_count(QUADS); quad++) {
        var asking = array(own_summary, own_summary, own_summary, own_summary);
        # if OF_KEYS
        for (var i = 0u; i < 4u; i++) { asking[i] = staged_summaries[quad_column(quad) + i]; }
        # endif
        let slopes = slopes_of(quad_scores(tile, quad), quad_products(1u, quad), quad_pairs(tile, quad).key, asking);
        put_factors(0u, quad, slopes.scores * gain);
        if OF_KEYS { put_factors(1u, quad, slopes.weights * LIFT); } else { peak = max(peak, largest_of(abs(slopes.scores))); }
    }
}

fn gain_for(size: f32) -> f32 { return LIFT / max(size, 1e-30); }
# endif

// This function and the next work on a chunk of each slice's sums, while it lies in `products`.
fn scale_sums(factor: f32) {
    if !has_a_row() { return; }
    for (var quad = 0u; quad < trip_count(SPLIT * OWN_PLANES * QUADS); quad++) {
        let at = first_product + in_products(0u, 4u * quad * PARTS);
        put_products(at, get_products(at) * factor);
    }
}

fn store_sums(tensor: u32, walk: Walk, first: u32, factor: f32) {
    if !has_a_row() { return; }
    for (var quad = 0u; quad < trip_count(SPLIT * OWN_PLANES * QUADS); quad++) {
        let column = quad_column(quad);
        let in_slice = first + column % CHUNK;
        if in_slice < SLICE {
            let x = get_products(in_products(own_row, column)) * factor;
            store(tensor, walk.head, walk.first + own_row, (column / CHUNK * SLICE + in_slice) / 4u, x);
        }
    }
}
# if OF_QUERIES

// The summary of this invocation's row. It also guesses the gain. A result is no larger than the values, so the guess
// is never too low to be precise.
fn own_summary_of(walk: Walk, keeps: bool) -> vec4u {
    const HEADROOM = 4096.0;
    var expected = 0.0;
    var sizes = vec4f();
    for (var piece = thread % PARTS; piece < trip_count(PIECES); piece += PARTS) {
        let a = load(DY, walk.head, walk.first + own_row, piece);
        let b = load(RESULT, walk.head, walk.first + own_row, piece);
        for (var word = 0u; word < PIECE / 2u; word++) {
            let both = vec4(unpack2x16float(word_of(a, word)), unpack2x16float(word_of(b, word)));
            expected += dot(both.xy, both.zw);
            sizes = max(sizes, abs(both));
        }
    }
    gain = gain_for(HEADROOM * over_row(max(sizes.x, sizes.y), false) * over_row(max(sizes.z, sizes.w), false));
    return summarise(walk.head, walk.first + own_row, over_row(expected, true), keeps);
}

// A row that is not finite has lost its gradient, whatever the gain.
fn row_peak() -> f32 { return over_row(select(peak, 0.0, is_nan(peak) | is_inf(peak)), false); }

// Whether any row's factors have overflowed. Those rows get a gain that suits them.
fn must_walk_again() -> bool {
    let size = row_peak();
    if size * gain > 65000.0 {
        gain = gain_for(size);
        atomicStore(&notices[thread % 4u], 1u);
    }
    workgroupBarrier();
    return largest_notice() != 0u;
}
# elif OF_KEYS

// Every invocation takes some of the walk's queries. Positive floats compare as their bits do.
fn find_gain(walk: Walk) {
    var largest = 0.0;
    for (var head = walk.head; head < walk.head + params.group; head++) {
        for (var query = walk.other.first + thread; query < walk.other.end; query += THREADS) {
            largest = max(largest, peaks[params.peaks_start + index_of(head, query)]);
        }
    }
    atomicMax(&notices[thread % 4u], bitcast<u32>(largest));
    workgroupBarrier();
    gain = gain_for(bitcast<f32>(largest_notice()));
}
# endif

fn largest_notice() -> u32 {
    return max(max(atomicLoad(&notices[0]), atomicLoad(&notices[1])), max(atomicLoad(&notices[2]), atomicLoad(&notices[3])));
}

// Fragments are named by their plane and their first column in the slice.
# set own_planes = [0] if FORWARD else [0, 1]
# set sum_planes = [0, 1] if OF_KEYS else [0]
# set columns = range(0, WIDTH // SPLIT, SIDE)
# set chunk = own_planes | length * BLOCK
# set chunks = range(0, WIDTH // SPLIT, chunk)
# macro sums_to_products(plane, first)
    if holds {
        # for column in columns if first <= column and column < first + chunk
        { let at = own_products + {{ column - first }}u / SUM_UNIT; let x = sum{{ plane }}_{{ column }}; coopStoreT(x, &products[at], PRODUCT_PITCH); }
        # endfor
    }
    workgroupBarrier();
# endmacro

@compute @workgroup_size(THREADS)
fn main(
    @builtin(workgroup_id) id: vec3u,
    @builtin(subgroup_id) subgroup: u32,
    @builtin(subgroup_size) lanes: u32,
    @builtin(subgroup_invocation_id) lane: u32,
) {
    // A spare workgroup repeats the last, since an early return has upset NVIDIA's compiler.
    let walk = walk_of(min(group_index(id), params.groups - 1u));
    let holds = lanes == LANES || subgroup < BANDS * SPLIT;
    let band = subgroup / SPLIT % BANDS * SIDE;
    let slice = subgroup % SPLIT * SLICE;
    let own_products = in_products(band, subgroup % SPLIT * CHUNK);
    thread = subgroup * lanes + lane;
    own_row = row_at(thread / PARTS % ROWS);
    let keeps = has_a_row() && thread % PARTS == 0u;
    let run = met_by(walk.first + own_row);
    met = vec2(quad_column(0u) - run.first, run.end - run.first);
    first_product = in_products(own_row, quad_column(0u));
    first_factor = in_factors(0u, own_row, quad_column(0u));
    find_moves();
    atomicStore(&notices[thread % 4u], select(0u, NEVER, FORWARD));
    # if OF_QUERIES
    let own_summary = own_summary_of(walk, keeps);
    # else
    let own_summary = vec4(seed_of(walk.head, walk.first + own_row));
    # endif

    let zeros = zero_fragment();
    # for plane in own_planes
    stage_own({{ "OWN_SECOND" if plane else "OWN" }}, walk);
    workgroupBarrier();
    # for column in columns
    let own{{ plane }}_{{ column }} = coopLoadT<Left>(&staged[in_scored(0u, band, slice + {{ column }}u)], SCORED_PITCH);
    # endfor
    workgroupBarrier();
    # endfor

    # for plane in sum_planes
    {% for column in columns %}var sum{{ plane }}_{{ column }} = zeros; {% endfor %}
    # endfor
    {{ "find_gain(walk);" if OF_KEYS }}
    # if OF_QUERIES
    for (var attempt = 0u; ; attempt++) {
    # endif
    var next = first_tile(walk);
    fetch(next);
    if APART {
        stage_scored(tile_is_edge(next));
        workgroupBarrier();
    }
    for (var step = 0u; step < walk.steps; step++) {
        let tile = next;
        if !APART {
            workgroupBarrier();
            stage_scored(tile_is_edge(tile));
            workgroupBarrier();
        }
        # if OF_KEYS
        let summary = summary_of(tile.head, tile.other + thread % BLOCK);
        # endif
        fetched = array<array<Piece, 2>, MOVES * TALL>();
        // The branch also keeps compilers from moving the loads down to their use.
        if step + 1u < walk.steps {
            next = tile_after(walk, tile);
            fetch(next);
        }
        if holds {
            # for plane in own_planes
            for (var row = 0u; row < trip_count(BLOCK); row += SIDE) {
                var x = zeros;
                let start = in_scored({{ plane }}u, row, slice);
                # for column in columns
                x = coopMultiplyAdd(own{{ plane }}_{{ column }}, coopLoad<Right>(&staged[start + {{ column }}u / UNIT], SCORED_PITCH), x);
                # endfor
                let at = own_products + ({{ plane }}u * BLOCK + row) / SUM_UNIT;
                let whole = x;
                coopStoreT(whole, &products[at], PRODUCT_PITCH);
            }
            # endfor
        }
        # if OF_KEYS
        if thread < BLOCK { staged_summaries[thread] = summary; }
        # endif
        workgroupBarrier();

        # if FORWARD
        var carried = 1.0;
        if has_a_row() { carried = put_weights(tile, step, own_summary.w); }
        # else
        if has_a_row() { put_slopes(tile, own_summary); }
        # endif
        if APART {
            stage_mixed();
            stage_scored(tile_is_edge(next));
        }
        workgroupBarrier();

        # if FORWARD
        if atomicLoad(&notices[step % 4u]) == step {
            # for first in chunks
            {{ sums_to_products(0, first) }}
            scale_sums(carried);
            workgroupBarrier();
            if holds {
                # for column in columns if first <= column and column < first + chunk
                sum0_{{ column }} = coopLoadT<Sum>(&products[own_products + {{ column - first }}u / SUM_UNIT], PRODUCT_PITCH);
                # endfor
            }
            # endfor
        }
        # endif
        if holds {
            # for plane in sum_planes
            for (var row = 0u; row < trip_count(BLOCK); row += SIDE) {
                let x = coopLoadT<Left>(&factors[in_factors({{ plane }}u, band, row)], FACTOR_PITCH);
                let start = in_mixed({{ plane }}u, row, slice);
                # for column in columns
                sum{{ plane }}_{{ column }} = coopMultiplyAdd(x, coopLoad{{ "T" if not TRANSPOSES }}<Right>(&staged[start + {{ column }}u * MIXED_STEP / UNIT], MIXED_PITCH), sum{{ plane }}_{{ column }});
                # endfor
            }
            # endfor
        }
    }
    # if OF_QUERIES
    if attempt == 1u || !must_walk_again() { break; }
    {% for column in columns %}sum0_{{ column }} = zeros; {% endfor %}
    }
    peak = row_peak();
    if keeps && walk.first + own_row < params.queries { peaks[params.peaks_start + index_of(walk.head, walk.first + own_row)] = peak; }
    # endif

    # if FORWARD
    total = divisors_of(vec4(over_row(total, true))).x;
    if keeps && walk.first + own_row < params.queries {
        statistics[params.statistics_start / 2u + index_of(walk.head, walk.first + own_row)] = vec2(level, log_of(total));
    }
    # set results = [("RESULT", "params.gain / total")]
    # else
    # set results = [("select(DQ, DK, OF_KEYS)", "params.scale / gain"), ("DV", "params.gain / LIFT")]
    # endif
    # for plane in sum_planes
    # for first in chunks
    workgroupBarrier();
    {{ sums_to_products(plane, first) }}
    store_sums({{ results[plane][0] }}, walk, {{ first }}u, {{ results[plane][1] }});
    # endfor
    # endfor
}
