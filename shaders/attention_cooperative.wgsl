// Attention and its gradients in f16 on tensor cores. Each subgroup holds SIDE own rows, and their f32 sums, as
// fragments. A fragment has no element access, so a tile's scores pass through workgroup memory, where each invocation
// turns a part of one row into the f16 factors that mix the other side's rows.
//
// A row's factors are stored relative to `exp(offset)`, which keeps them within f16 whatever their size. The offset
// moves only when they outgrow it by MARGIN, so the sums, which must then pass through workgroup memory, rarely do.
//
// A workgroup sums SLICE columns, since those of a wide head would not all fit in registers.

// naga cannot tell that a branch is the same for a whole subgroup.
diagnostic(off, derivative_uniformity);

// Enough for subgroups of the largest size. With smaller ones, the extra subgroups hold no fragments.
const THREADS = SUBGROUPS * LANES;
const ROWS = SUBGROUPS * SIDE;

// The invocations that share a row, and the quads of a tile that each takes.
const PARTS = THREADS / ROWS;
const QUADS = BLOCK / 4u / PARTS;
const PIECES = WIDTH / PIECE;
const MOVES = (BLOCK * PIECES + THREADS - 1u) / THREADS;
const MARGIN = 8.0;
// The weights that make dv are at most 1, and are stored times this.
const LIFT = 16384.0;

alias Left = coop_mat{{ SIDE }}x{{ SIDE }}<f16, A>;
alias Right = coop_mat{{ SIDE }}x{{ SIDE }}<f16, B>;
alias Sum = coop_mat{{ SIDE }}x{{ SIDE }}<f32, C>;

// An element of workgroup memory is UNIT numbers: Metal's fragments take only pointers to scalars. Rows are padded by
// 16 bytes, so that neighbours lie in different banks.
const ROW_PITCH = (WIDTH + 8u) / UNIT;
const SCORE_PITCH = (BLOCK + 4u) / UNIT;
const FACTOR_PITCH = (BLOCK + 8u) / UNIT;
// Each array has a plane for the scores' side, and one for the values' side if the pass needs it.
var<workgroup> staged: array<{{ "vec4h" if UNIT == 4 else "f16" }}, 2u * BLOCK * ROW_PITCH>;
var<workgroup> products: array<{{ "vec4f" if UNIT == 4 else "f32" }}, select(2u, 1u, FORWARD) * ROWS * SCORE_PITCH>;
var<workgroup> factors: array<{{ "vec4h" if UNIT == 4 else "f16" }}, select(1u, 2u, OF_KEYS) * ROWS * FACTOR_PITCH>;
var<workgroup> exchange: array<f32, THREADS>;
var<workgroup> staged_summaries: array<vec4u, BLOCK>;
// One more than the last step in which a row outgrew its offset. It is padded, since fragments need arrays that are
// aligned to 16 bytes wherever a driver puts this.
var<workgroup> outgrown: array<atomic<u32>, 4>;

fn in_staged(plane: u32, row: u32, column: u32) -> u32 { return (plane * BLOCK + row) * ROW_PITCH + column / UNIT; }
fn in_products(plane: u32, row: u32, column: u32) -> u32 { return (plane * ROWS + row) * SCORE_PITCH + column / UNIT; }
fn in_factors(plane: u32, row: u32, column: u32) -> u32 { return (plane * ROWS + row) * FACTOR_PITCH + column / UNIT; }

# for name, quad in [("staged", "vec4h"), ("products", "vec4f"), ("factors", "vec4h")]
fn put_{{ name }}(at: u32, x: {{ quad }}) {
    # if UNIT == 4
    {{ name }}[at] = x;
    # else
    for (var i = 0u; i < 4u; i++) { {{ name }}[at + i] = x[i]; }
    # endif
}

# endfor
fn get_products(at: u32) -> vec4f {
    # if UNIT == 4
    return products[at];
    # else
    return vec4(products[at], products[at + 1u], products[at + 2u], products[at + 3u]);
    # endif
}

var<private> thread: u32;
var<private> own_row: u32;
var<private> first_column: u32;
var<private> fetched: array<array<Piece, 2>, MOVES>;
// This invocation's scores in the forward pass, and their gradients in the others.
var<private> held: array<vec4f, QUADS>;

fn fetch(first: u32, second: u32, head: u32, first_row: u32) {
    for (var i = 0u; i < turns(MOVES); i++) {
        let at = thread + i * THREADS;
        let row = first_row + at / PIECES;
        fetched[i] = array(load(first, head, row, at % PIECES), load(second, head, row, at % PIECES));
    }
}

// All ones in each half that is NaN or infinite.
fn special_halves(piece: Piece) -> Piece {
    return ((((piece & vec4(0x7c007c00u)) + vec4(0x04000400u)) >> vec4(15u)) & vec4(0x00010001u)) * 0xffffu;
}

// At an edge, rows meet factors of 0 and must be finite. What they lose reaches those who see them another way: in the
// forward pass through the key, and in the others through the query's summary.
fn stage(edge: bool) {
    for (var i = 0u; i < turns(MOVES); i++) {
        var pair = fetched[i];
        if edge {
            let special = special_halves(pair[1]);
            pair[0] = select(pair[0] & ~special_halves(pair[0]), pair[0] | special, FORWARD);
            pair[1] &= ~special;
        }
        let at = thread + i * THREADS;
        if at < BLOCK * PIECES {
            for (var plane = 0u; plane < 2u; plane++) {
                put_staged(in_staged(plane, at / PIECES, at % PIECES * PIECE), bitcast<vec4h>(pair[plane].xy));
                put_staged(in_staged(plane, at / PIECES, at % PIECES * PIECE + 4u), bitcast<vec4h>(pair[plane].zw));
            }
        }
    }
}

// The sum or the maximum over the invocations that share this row.
fn over_row(x: f32, sums: bool) -> f32 {
    workgroupBarrier();
    exchange[thread] = x;
    workgroupBarrier();
    var whole = exchange[own_row];
    for (var part = 1u; part < PARTS; part++) {
        whole = select(max(whole, exchange[own_row + part * ROWS]), whole + exchange[own_row + part * ROWS], sums);
    }
    return whole;
}

fn quad_pairs(tile: Tile, quad: u32) -> Pairs {
    return pairs_in(tile, vec4(own_row), first_column + 4u * quad + vec4(0u, 1u, 2u, 3u));
}

// Fills `held` from a tile's products, and gives the log of the largest factor.
fn hold(tile: Tile, own_summary: vec4u) -> f32 {
    var highest = vec4(select(1e-30, LOWEST, FORWARD));
    for (var quad = 0u; quad < turns(QUADS); quad++) {
        let column = first_column + 4u * quad;
        let pairs = quad_pairs(tile, quad);
        held[quad] = scores_of(get_products(in_products(0u, own_row, column)), pairs, tile_is_edge(tile));
        # if not FORWARD
        var asking = array(own_summary, own_summary, own_summary, own_summary);
        if OF_KEYS {
            for (var i = 0u; i < 4u; i++) { asking[i] = staged_summaries[column + i]; }
        }
        let slopes = slopes_of(held[quad], get_products(in_products(1u, own_row, column)), pairs.key, asking);
        held[quad] = slopes.scores;
        if OF_KEYS { put_factors(in_factors(1u, own_row, column), vec4h(slopes.weights * LIFT)); }
        # endif
        highest = max(highest, select(abs(held[quad]), held[quad], FORWARD));
    }
    let top = max(max(highest.x, highest.y), max(highest.z, highest.w));
    return select(log(top), top, FORWARD);
}

// Stores what is held as factors. In the forward pass it gives their sum before dropout.
fn put_held(tile: Tile, offset: f32, seed: u32) -> f32 {
    var total = vec4f();
    for (var quad = 0u; quad < turns(QUADS); quad++) {
        var x = held[quad] * exp(-offset);
        if FORWARD {
            let weights = exp(held[quad] - offset);
            total += weights;
            x = dropped(weights, vec4(seed), quad_pairs(tile, quad).key);
        }
        put_factors(in_factors(0u, own_row, first_column + 4u * quad), vec4h(x));
    }
    return total.x + total.y + total.z + total.w;
}

// These two work on a run of the sums' columns, while it lies in `products`.
fn scale_sums(factor: f32) {
    for (var quad = 0u; quad < turns(QUADS); quad++) {
        let at = in_products(0u, own_row, first_column + 4u * quad);
        put_products(at, get_products(at) * factor);
    }
}

fn store_sums(tensor: u32, walk: Walk, slice: u32, first: u32, factor: f32) {
    for (var quad = 0u; quad < turns(QUADS); quad++) {
        let column = first_column + 4u * quad;
        let x = get_products(in_products(0u, own_row, column)) * factor;
        if first + column < SLICE { store(tensor, walk.head, walk.first + own_row, (slice + first + column) / 4u, x); }
    }
}
# if OF_QUERIES

fn own_summary_of(walk: Walk, keeps: bool) -> vec4u {
    var expected = 0.0;
    for (var piece = thread / ROWS; piece < turns(PIECES); piece += PARTS) {
        let a = load(DY, walk.head, walk.first + own_row, piece);
        let b = load(RESULT, walk.head, walk.first + own_row, piece);
        expected += dot(vec4f(bitcast<vec4h>(a.xy)), vec4f(bitcast<vec4h>(b.xy)));
        expected += dot(vec4f(bitcast<vec4h>(a.zw)), vec4f(bitcast<vec4h>(b.zw)));
    }
    return summarise(walk.head, walk.first + own_row, over_row(expected, true), keeps);
}
# endif

// Fragments are named by their plane and their first column.
# set own_planes = [0] if FORWARD else [0, 1]
# set sum_planes = [0, 1] if OF_KEYS else [0]
# set own_columns = range(0, WIDTH, SIDE)
# set sum_columns = range(0, SLICE, SIDE)
# macro sums_to_products(plane, first)
    workgroupBarrier();
    if holds {
        # for column in sum_columns if first <= column and column < first + BLOCK
        { let at = in_products(0u, band, {{ column - first }}u); let x = sum{{ plane }}_{{ column }}; coopStoreT(x, &products[at], SCORE_PITCH); }
        # endfor
    }
    workgroupBarrier();
# endmacro

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) id: vec3u, @builtin(local_invocation_index) index: u32, @builtin(subgroup_id) subgroup: u32) {
    // A spare workgroup repeats the last, since an early return has upset NVIDIA's compiler.
    let group = params.first_group + min(group_index(id), params.groups - 1u);
    let walk = walk_of(group / (WIDTH / SLICE));
    let slice = group % (WIDTH / SLICE) * SLICE;
    let holds = subgroup < SUBGROUPS;
    let band = subgroup * SIDE;
    thread = index;
    own_row = thread % ROWS;
    first_column = thread / ROWS * QUADS * 4u;
    let keeps = slice == 0u && thread < ROWS;
    if thread == 0u { atomicStore(&outgrown[0], 0u); }
    # if OF_QUERIES
    let own_summary = own_summary_of(walk, keeps);
    # else
    let own_summary = vec4(seed_of(walk.head, walk.first + own_row));
    # endif

    # for plane in own_planes
    # for column in own_columns
    var own{{ plane }}_{{ column }}: Left;
    # endfor
    # endfor
    for (var first = 0u; first < ROWS; first += BLOCK) {
        fetch(OWN, OWN_SECOND, walk.head, walk.first + first);
        workgroupBarrier();
        stage(false);
        workgroupBarrier();
        if band - first < BLOCK {
            # for plane in own_planes
            # for column in own_columns
            own{{ plane }}_{{ column }} = coopLoadT<Left>(&staged[in_staged({{ plane }}u, band - first, {{ column }}u)], ROW_PITCH);
            # endfor
            # endfor
        }
    }

    # for plane in sum_planes
    # for column in sum_columns
    var sum{{ plane }}_{{ column }} = Sum();
    # endfor
    # endfor
    var offset = select(-69.0, LOWEST, FORWARD);
    var total = 0.0;
    var next = tile_at(walk, 0u);
    fetch(OTHER, OTHER_SECOND, next.head, next.other);
    for (var step = 0u; step < walk.steps; step++) {
        let tile = next;
        workgroupBarrier();
        stage(tile_is_edge(tile));
        workgroupBarrier();
        # if OF_KEYS
        let summary = summary_of(tile.head, tile.other + thread % BLOCK);
        # endif
        next = tile_at(walk, min(step + 1u, walk.steps - 1u));
        fetch(OTHER, OTHER_SECOND, next.head, next.other);
        if holds {
            # for plane in own_planes
            for (var row = 0u; row < turns(BLOCK); row += SIDE) {
                var x = Sum();
                # for column in own_columns
                x = coopMultiplyAdd(own{{ plane }}_{{ column }}, coopLoad<Right>(&staged[in_staged({{ plane }}u, row, {{ column }}u)], ROW_PITCH), x);
                # endfor
                let at = in_products({{ plane }}u, band, row);
                let whole = x;
                coopStoreT(whole, &products[at], SCORE_PITCH);
            }
            # endfor
        }
        # if OF_KEYS
        if thread < BLOCK { staged_summaries[thread] = summary; }
        # endif
        workgroupBarrier();

        let highest = hold(tile, own_summary);
        if highest - offset > MARGIN { atomicStore(&outgrown[0], step + 1u); }
        var added = put_held(tile, offset, own_summary.w);
        workgroupBarrier();
        if atomicLoad(&outgrown[0]) == step + 1u {
            let moved = max(offset, over_row(highest, false));
            let carried = exp(offset - moved);
            offset = moved;
            total *= carried;
            added = put_held(tile, offset, own_summary.w);
            if step > 0u {
                # for first in range(0, SLICE, BLOCK)
                {{ sums_to_products(0, first) }}
                scale_sums(carried);
                workgroupBarrier();
                if holds {
                    # for column in sum_columns if first <= column and column < first + BLOCK
                    sum0_{{ column }} = coopLoadT<Sum>(&products[in_products(0u, band, {{ column - first }}u)], SCORE_PITCH);
                    # endfor
                }
                # endfor
            }
            workgroupBarrier();
        }
        total += added;

        if holds {
            # for plane in sum_planes
            for (var row = 0u; row < turns(BLOCK); row += SIDE) {
                let x = coopLoadT<Left>(&factors[in_factors({{ plane }}u, band, row)], FACTOR_PITCH);
                let at = in_staged(select({{ plane }}u, 1u, FORWARD), row, slice);
                # for column in sum_columns
                sum{{ plane }}_{{ column }} = coopMultiplyAdd(x, coopLoadT<Right>(&staged[at + {{ column }}u / UNIT], ROW_PITCH), sum{{ plane }}_{{ column }});
                # endfor
            }
            # endfor
        }
    }

    # if FORWARD
    total = divisors_of(vec4(over_row(total, true))).x;
    if keeps && walk.first + own_row < params.queries {
        statistics[params.statistics_start / 2u + index_of(walk.head, walk.first + own_row)] = vec2(offset, log_of(total));
    }
    # set results = [("RESULT", "params.gain / total")]
    # else
    # set results = [("select(DQ, DK, OF_KEYS)", "params.scale * exp(offset)"), ("DV", "params.gain / LIFT")]
    # endif
    # for plane in sum_planes
    # for first in range(0, SLICE, BLOCK)
    {{ sums_to_products(plane, first) }}
    store_sums({{ results[plane][0] }}, walk, slice, {{ first }}u, {{ results[plane][1] }});
    # endfor
    # endfor
}
