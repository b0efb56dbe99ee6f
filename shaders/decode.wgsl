// Decoding: attention of a few queries to a long KV cache, which is memory-bound. A workgroup takes four of the queries
// that share a KV head, and an equal share of the keys that they see, THREADS at a time.
//
// Four neighbouring invocations compute a key's dot products. Then each takes one quad of every LANES-th value, with a
// softmax of its own; the lanes are merged at the end. With several shares, `decode_merge.wgsl` merges their results in
// the same way.

const QUADS = WIDTH / 4u;
const LANES = THREADS / QUADS;

// The four queries, transposed: a matrix for each quad of the width, in which each query is a row.
var<workgroup> asking: array<mat4x4f, QUADS>;
var<workgroup> parts: array<vec4f, 4u * THREADS>;
var<workgroup> scores: array<vec4f, THREADS>;

fn put_products(head: u32, first: u32, thread: u32) {
    for (var i = 0u; i < trip_count(4u); i++) {
        let at = thread + i * THREADS;
        var sum = vec4f();
        for (var step = 0u; step < trip_count(QUADS); step += 4u) {
            let quad = step + thread % 4u;
            sum += asking[quad] * widened(load(KEYS, head, first + at / 4u, quad));
        }
        parts[at % 4u * THREADS + at / 4u] = sum;
    }
}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) id: vec3u, @builtin(local_invocation_index) thread: u32) {
    let group = group_index(id);
    if group >= params.groups { return; }
    let sharing = params.group * params.queries;
    let fours = (sharing + 3u) / 4u;
    let share = group / fours % params.shares;
    let key_head = group / fours / params.shares;
    let known = enter_sequence(key_head * params.group / params.heads);
    let count = min(sharing - group % fours * 4u, 4u);
    let rows = group % fours * 4u + min(vec4(0u, 1u, 2u, 3u), vec4(count - 1u));
    let heads = key_head * params.group % params.heads + rows / params.queries;
    let places = rows % params.queries;

    let quad = thread % QUADS;
    let lane = thread / QUADS;
    let seeds = seeds_of(heads, places);
    var own: Square;
    for (var i = 0u; i < 4u; i++) { own[i] = widened(load(QUERIES, heads[i], places[i], quad)); }
    if lane == 0u { asking[quad] = transpose(mat4x4(own[0], own[1], own[2], own[3])); }
    workgroupBarrier();

    let seen = keys_seen_by(Run(0u, params.queries), known);
    let each = blocks_in(seen, THREADS * params.shares) * THREADS;
    let end = min(seen.first + (share + 1u) * each, seen.end);
    var top = vec4(LOWEST);
    var total = vec4f();
    var sums: Square;
    for (var first = seen.first + share * each; first < end; first += THREADS) {
        put_products(heads.x, first, thread);
        workgroupBarrier();
        let products = parts[thread] + parts[THREADS + thread] + parts[2u * THREADS + thread] + parts[3u * THREADS + thread];
        scores[thread] = scores_of(products, Pairs(heads, places, vec4(first + thread)), true);
        workgroupBarrier();

        var highest = top;
        for (var i = 0u; i < trip_count(QUADS); i++) { highest = max(highest, scores[lane + i * LANES]); }
        let carried = exp(top - highest);
        top = highest;
        total *= carried;
        for (var row = 0u; row < 4u; row++) { sums[row] *= carried[row]; }
        for (var i = 0u; i < trip_count(QUADS); i++) {
            let key = lane + i * LANES;
            let value = widened(load(VALUES, heads.x, first + key, quad));
            let weights = exp(scores[key] - top);
            total += weights;
            let kept = dropped(weights, seeds, vec4(first + key));
            let hidden = is_hidden(scores[key]);
            for (var row = 0u; row < 4u; row++) {
                sums[row] = fma(select(value, vec4f(), hidden[row]), vec4(kept[row]), sums[row]);
            }
        }
    }

    workgroupBarrier();
    if quad == 0u {
        scores[lane] = top;
        scores[LANES + lane] = total;
    }
    workgroupBarrier();
    var highest = top;
    for (var i = 0u; i < trip_count(LANES); i++) { highest = max(highest, scores[i]); }
    total = vec4f();
    for (var i = 0u; i < trip_count(LANES); i++) { total += scores[LANES + i] * exp(scores[i] - highest); }
    let factors = exp(top - highest) * params.gain / divisors_of(total);
    for (var row = 0u; row < 4u; row++) { parts[row * THREADS + thread] = sums[row] * factors[row]; }
    workgroupBarrier();
    for (var row = lane; row < count; row += LANES) {
        var sum = vec4f();
        for (var i = 0u; i < trip_count(LANES); i++) { sum += parts[row * THREADS + i * QUADS + quad]; }
        # if SPLITS
        let at = start_of(RESULT, heads[row], places[row]) / params.out * params.shares + share;
        if quad == 0u { statistics[params.statistics_start / 2u + at] = vec2(highest[row], total[row]); }
        if 4u * quad < params.out { output[(params.output_start + at * params.out) / 4u + quad] = sum; }
        # else
        store(RESULT, heads[row], places[row], quad, sum);
        # endif
    }
}
