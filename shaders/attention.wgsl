// What the attention shaders share: where rows lie, which keys a query sees, and the arithmetic of four scores.
//
// A masked score is -∞. A tile that holds one is an *edge*; other tiles skip the mask tests.
//
// The pass is FORWARD, OF_QUERIES (dq), OF_KEYS (dk and dv) or, with none of those, the bias's gradient. The widths of
// the queries and of the values are both padded to WIDTH, and one load brings a Piece of PIECE numbers.
# set loaded = ["queries", "keys", "values"] + ([] if FORWARD else ["dy"]) + (["result"] if OF_QUERIES else [])
# set stored = ["result"] if FORWARD else ["dq"] if OF_QUERIES else ["dk", "dv"] if OF_KEYS else []

const LOWEST = -3.4028234663852886e38f;

const QUERIES = 0u;
const KEYS = 1u;
const VALUES = 2u;
const RESULT = 3u;
const DY = 4u;
const DQ = 5u;
const DK = 6u;
const DV = 7u;

var<private> batch: u32;
// How many of this sequence's keys are not padding.
var<private> key_count: u32;

// The bound of a loop that is best unrolled, except on lavapipe, which would take minutes to compile the result.
fn trip_count(count: u32) -> u32 { return count + select(params.zero, 0u, UNROLLS); }

// Gives `key_count` too, for the bounds of loops with barriers: a browser treats a private variable as non-uniform.
fn enter_sequence(index: u32) -> u32 {
    var count = params.filled;
    # if HAS_LENGTHS
    count = min(count, u32(max(lengths[params.lengths_start + index * params.lengths_batch], 0)));
    # endif
    batch = index;
    key_count = count;
    return count;
}

fn is_per_key(tensor: u32) -> bool { return tensor == KEYS || tensor == VALUES || tensor == DK || tensor == DV; }

fn width_of(tensor: u32) -> u32 {
    return select(params.out, params.width, tensor == QUERIES || tensor == KEYS || tensor == DQ || tensor == DK);
}

// Where a row starts, in numbers. A tensor with a row for each key is also indexed by query head (grouped-query
// attention).
fn start_of(tensor: u32, head: u32, row: u32) -> u32 {
    let at = vec4(1u, batch, select(head, head / params.group, is_per_key(tensor)), row);
    # for x in loaded + stored
    if tensor == {{ x | upper }} { return dot(at, vec4(params.{{ x }}_start, params.{{ x }}_batch, params.{{ x }}_head, params.{{ x }}_row)); }
    # endfor
    return 0u;
}

fn piece_at(tensor: u32, at: u32) -> Piece {
    # for x in loaded
    if tensor == {{ x | upper }} { return {{ x }}[at]; }
    # endfor
    return Piece(0);
}

// A piece of a row, or zeros past the end.
fn load(tensor: u32, head: u32, row: u32, piece: u32) -> Piece {
    if row < select(params.queries, key_count, is_per_key(tensor)) && piece * PIECE < width_of(tensor) {
        return piece_at(tensor, start_of(tensor, head, row) / PIECE + piece);
    }
    return Piece(0);
}
# if PIECE == 4

fn widened(piece: Piece) -> vec4f { return {{ "piece" if Piece == "vec4<f32>" else "unpack_quad(piece)" }}; }
# endif

// Four vectors. FXC refuses to assign a column of a matrix by a loop's index, but takes an array.
alias Square = array<vec4f, 4>;

# if stored
// Stores four numbers of a row, if they are within it.
fn store(tensor: u32, head: u32, row: u32, quad: u32, x: vec4f) {
    if row < select(params.queries, params.keys, is_per_key(tensor)) && 4u * quad < width_of(tensor) {
        write_output((params.output_start + start_of(tensor, head, row)) / 4u + quad, x);
    }
}
# endif

// A query's index across the batch and the heads.
fn index_of(head: u32, query: u32) -> u32 { return (batch * params.heads + head) * params.queries + query; }

// A run of queries or keys. Query `i` sees key `j` if `i + params.lead - j` is from 0 and below `params.window`.
struct Run { first: u32, end: u32 }

fn keys_seen_by(asking: Run, count: u32) -> Run {
    let first = max(i32(asking.first + params.lead + 1u - params.window), 0);
    return Run(u32(first), u32(clamp(i32(asking.end + params.lead), 0, i32(count))));
}

fn queries_that_see(held: Run, count: u32) -> Run {
    let end = clamp(i32(held.end - 1u - params.lead + params.window), 0, i32(params.queries));
    return Run(u32(max(i32(held.first - params.lead), 0)), select(0u, u32(end), held.first < count));
}

fn blocks_in(run: Run, block: u32) -> u32 { return (max(run.end, run.first) - run.first + block - 1u) / block; }

// The head, query and key of each of four scores.
struct Pairs { head: vec4u, query: vec4u, key: vec4u }

fn places_in(offset: u32, strides: vec4u, pairs: Pairs) -> vec4u {
    let query = min(pairs.query, vec4(params.queries - 1u));
    let key = min(pairs.key, vec4(params.keys - 1u));
    return offset + batch * strides.x + pairs.head * strides.y + query * strides.z + key * strides.w;
}

# if HAS_TREE
// The numbers of four tokens, in the column of the tree's table that begins at `first`.
fn in_tree(first: u32, tokens: vec4u) -> vec4u {
    let at = params.tree_start + first + tokens;
    return vec4u(vec4(tree[at.x], tree[at.y], tree[at.z], tree[at.w]));
}

// Given that no key is after its query.
fn are_ancestors(pairs: Pairs) -> vec4<bool> {
    let below = pairs.query < in_tree(0u, pairs.key);
    if !HAS_TREE_WINDOW { return below; }
    return below & (in_tree(params.tree_stride, pairs.query) - in_tree(params.tree_stride, pairs.key) < vec4(params.tree_window));
}

# endif
fn is_hidden(scores: vec4f) -> vec4<bool> { return bitcast<vec4u>(scores) == vec4(bitcast<u32>(minus_infinity())); }

fn scores_of(products: vec4f, pairs: Pairs, edge: bool) -> vec4f {
    if !edge { return products * params.scale; }
    let near = pairs.query + params.lead - pairs.key < vec4(params.window);
    return scores_within(products, pairs, near & (pairs.query < vec4(params.queries)) & (pairs.key < vec4(key_count)));
}

// Four scores from their dot products, for a caller that knows which pairs the window and the lengths allow.
fn scores_within(products: vec4f, pairs: Pairs, allowed: vec4<bool>) -> vec4f {
    var scores = products * params.scale;
    var seen = allowed;
    # if HAS_TREE
    seen &= are_ancestors(pairs);
    # endif
    # if HAS_MASK
    let flags = places_in(params.mask_start, vec4(params.mask_batch, params.mask_head, params.mask_row, params.mask_column), pairs);
    seen &= vec4(mask[flags.x], mask[flags.y], mask[flags.z], mask[flags.w]) != vec4(0);
    # endif
    # if HAS_BIAS
    let terms = places_in(params.bias_start, vec4(params.bias_batch, params.bias_head, params.bias_row, params.bias_column), pairs);
    let added = vec4(read_bias(terms.x), read_bias(terms.y), read_bias(terms.z), read_bias(terms.w));
    seen &= !is_hidden(added);
    scores += added;
    # endif
    return select(vec4(minus_infinity()), scores, seen);
}

// A total of weights is 0 only for a query that sees nothing, whose sums are to stay 0.
fn divisors_of(totals: vec4f) -> vec4f { return select(totals, vec4(1.0), bitcast<vec4u>(totals) == vec4(0u)); }

// A query's random bits, for dropout.
fn seed_of(head: u32, query: u32) -> u32 {
    return u32(hash(hash(i32(index_of(head, query)), i32(params.seed_low)), i32(params.seed_high)));
}

fn seeds_of(heads: vec4u, places: vec4u) -> vec4u {
    return vec4(seed_of(heads.x, places.x), seed_of(heads.y, places.y), seed_of(heads.z, places.z), seed_of(heads.w, places.w));
}

// Zeroes what dropout drops. The rest is still to be multiplied by `params.gain`.
fn dropped(x: vec4f, seeds: vec4u, key: vec4u) -> vec4f {
    if !DROPS { return x; }
    var bits = key + seeds;
    bits = (bits ^ (bits >> vec4(16u))) * 0x21f0aaadu;
    bits = (bits ^ (bits >> vec4(15u))) * 0x735a2d97u;
    return select(vec4f(), x, ((bits ^ (bits >> vec4(15u))) & vec4(0xffffffu)) >= vec4(params.threshold));
}
# if not FORWARD

// A summary is what the gradients need of a query, as bits: its maximum score, the log of its softmax denominator,
// dy·result, and its dropout seed.
# if OF_QUERIES

// Makes a query's summary, and leaves it for the later passes if this invocation `keeps` it.
fn summarise(head: u32, query: u32, expected: f32, keeps: bool) -> vec4u {
    let index = index_of(head, min(query, params.queries - 1u));
    let softmax = statistics[params.statistics_start / 2u + index];
    // A dy that is not finite goes into the query's weights, where a mask can hide it.
    let log_total = pick(softmax.y, not_a_number(), is_nan(expected) | is_inf(expected));
    let summary = vec4(bitcast<vec3u>(vec3(softmax.x, log_total, expected)), seed_of(head, query));
    if keeps && query < params.queries { summaries[params.summaries_start / 4u + index] = bitcast<vec4i>(summary); }
    return summary;
}
# else

fn summary_of(head: u32, query: u32) -> vec4u {
    return bitcast<vec4u>(summaries[params.summaries_start / 4u + index_of(head, min(query, params.queries - 1u))]);
}
# endif

// Four weights after dropout, and the gradients of their scores.
struct Slopes { weights: vec4f, scores: vec4f }

fn slopes_of(scores: vec4f, by_weights: vec4f, key: vec4u, asking: array<vec4u, 4>) -> Slopes {
    let top = bitcast<vec4f>(vec4(asking[0].x, asking[1].x, asking[2].x, asking[3].x));
    let log_total = bitcast<vec4f>(vec4(asking[0].y, asking[1].y, asking[2].y, asking[3].y));
    let expected = bitcast<vec4f>(vec4(asking[0].z, asking[1].z, asking[2].z, asking[3].z));
    let seeds = vec4(asking[0].w, asking[1].w, asking[2].w, asking[3].w);
    let weights = exp2(fma(differences(scores, top), vec4(1.4426950408889634), log_total * -1.4426950408889634));
    let slopes = weights * fma(dropped(by_weights, seeds, key), vec4(params.gain), -expected);
    let hidden = is_hidden(scores);
    return Slopes(select(dropped(weights, seeds, key), vec4f(), hidden), select(slopes, vec4f(), hidden));
}
# endif
