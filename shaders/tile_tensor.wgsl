// The arithmetic of `tile.wgsl` on tensor cores: f16 operands, f32 accumulators. Each of DOWN × ACROSS subgroups owns a
// block of the tile, as fragments that its lanes hold together. Where subgroups are smaller than they might be, the
// spare ones only move packs. Fragments cannot be indexed, so the template names them.
# set rows, columns = range(TILE_ROWS // DOWN // SIDE), range(TILE_COLUMNS // ACROSS // SIDE)
# set matrix = "coop_mat%dx%d" | format(SIDE, SIDE)

alias Sum = {{ matrix }}<f32, C>;
alias AFragment = {{ matrix }}<f16, A>;
alias BFragment = {{ matrix }}<f16, B>;

const BLOCK = vec2(TILE_ROWS / DOWN, TILE_COLUMNS / ACROSS);
// Operands keep the layout that they have in memory, unless TRANSPOSES transposes them to be K-major. A pack of padding
// after each line avoids bank conflicts.
const A_BY_TERMS = A_K_MAJOR || TRANSPOSES;
const B_BY_TERMS = B_K_MAJOR || TRANSPOSES;
const A_PITCH = select(TILE_ROWS, DEPTH, A_BY_TERMS) + PACK;
const B_PITCH = select(TILE_COLUMNS, DEPTH, B_BY_TERMS) + PACK;
const A_LEN = select(DEPTH, TILE_ROWS, A_BY_TERMS) * A_PITCH;
const B_LEN = select(DEPTH, TILE_COLUMNS, B_BY_TERMS) * B_PITCH;
// Sums leave through a strip for each subgroup, SIDE high and STRIP wide.
const STRIP_QUADS = SIDE * STRIP / 4u;

// Fragments must begin at multiples of 16 bytes, so every array in workgroup memory is a multiple of that.
# set unit = 1 if SCALAR_FRAGMENTS else 2 if TRANSPOSES else 4
# set Unit = "f16" if unit == 1 else "vec%d<f16>" | format(unit)
const UNIT = {{ unit }}u;
var<workgroup> a_tile: array<{{ Unit }}, COPIES * A_LEN / UNIT>;
var<workgroup> b_tile: array<{{ Unit }}, COPIES * B_LEN / UNIT>;
# if SCALAR_FRAGMENTS
const SUM_UNIT = 1u;
var<workgroup> strips: array<f32, DOWN * ACROSS * STRIP_QUADS * 4u>;

fn strip_quad(at: u32) -> vec4<f32> {
    return vec4(strips[4u * at], strips[4u * at + 1u], strips[4u * at + 2u], strips[4u * at + 3u]);
}
# else
const SUM_UNIT = 4u;
var<workgroup> strips: array<vec4<f32>, DOWN * ACROSS * STRIP_QUADS>;

fn strip_quad(at: u32) -> vec4<f32> { return strips[at]; }
# endif

# for x, X, by_rows in [("a", "A", A_K_MAJOR or TRANSPOSES), ("b", "B", not (B_K_MAJOR or TRANSPOSES))]
// The unit that holds a place along the side and along K.
fn {{ x }}_unit(copy: u32, place: vec2<u32>) -> u32 {
    let line = select(place.yx, place, {{ X }}_BY_TERMS);
    return copy * ({{ X }}_LEN / UNIT) + line.x * ({{ X }}_PITCH / UNIT) + line.y / UNIT;
}

fn put_{{ x }}(copy: u32, place: vec2<u32>, pack: Pack) {
    let at = {{ x }}_unit(copy, place);
    let quads = array(bitcast<vec4<f16>>(pack.xy), bitcast<vec4<f16>>(pack.zw));
    # for e in range(0, 8, unit)
    {{ x }}_tile[at + {{ e // unit }}u] = quads[{{ e // 4 }}].{{ "xyzw"[e % 4 : e % 4 + unit] }};
    # endfor
}

# if TRANSPOSES
// Transposes the packs of two neighbouring k into a pair of elements in each of eight lines.
fn put_transposed_{{ x }}(copy: u32, place: vec2<u32>, first: Pack, second: Pack) {
    let at = {{ x }}_unit(copy, place);
    for (var word = 0u; word < 4u; word++) {
        let one = bitcast<vec2<f16>>(first[word]);
        let other = bitcast<vec2<f16>>(second[word]);
        {{ x }}_tile[at + 2u * word * ({{ X }}_PITCH / UNIT)] = vec2(one.x, other.x);
        {{ x }}_tile[at + (2u * word + 1u) * ({{ X }}_PITCH / UNIT)] = vec2(one.y, other.y);
    }
}

# endif
fn {{ x }}_fragment(copy: u32, place: vec2<u32>) -> {{ X }}Fragment {
    return coopLoad{{ "T" if by_rows }}<{{ X }}Fragment>(&{{ x }}_tile[{{ x }}_unit(copy, place)], {{ X }}_PITCH / UNIT);
}

# endfor
# for r in rows
{% for c in columns %}var<private> sum{{ r }}_{{ c }}: Sum; {% endfor %}
# endfor

// Metal does not promise that a new fragment is zeroed, so there the sums are loaded from zeros.
fn clear_sums(thread: u32) {
    # if SCALAR_FRAGMENTS
    for (var at = thread; at < SIDE * SIDE; at += THREADS) { strips[at] = 0.0; }
    workgroupBarrier();
    let zeros = coopLoadT<Sum>(&strips[0], SIDE);
    # for r in rows
    {% for c in columns %}sum{{ r }}_{{ c }} = zeros; {% endfor %}
    # endfor
    # endif
}

fn block_corner(subgroup: u32) -> vec2<u32> { return vec2(subgroup / ACROSS, subgroup % ACROSS) * BLOCK; }

fn multiply_step(copy: u32, thread: u32, subgroup: u32) {
    if subgroup >= DOWN * ACROSS { return; }
    let corner = block_corner(subgroup);
    for (var term = 0u; term < DEPTH; term += SIDE) {
        {% for c in columns %}let b{{ c }} = b_fragment(copy, vec2(corner.y + {{ c }}u * SIDE, term)); {% endfor %}
        # for r in rows
        let a{{ r }} = a_fragment(copy, vec2(corner.x + {{ r }}u * SIDE, term));
        {% for c in columns %}sum{{ r }}_{{ c }} = coopMultiplyAdd(a{{ r }}, b{{ c }}, sum{{ r }}_{{ c }}); {% endfor %}
        # endfor
    }
}

fn put_sum(sum: Sum, subgroup: u32, column: u32) {
    // naga needs a store's arguments to have names.
    let to = &strips[(subgroup * STRIP_QUADS * 4u + column) / SUM_UNIT];
    let pitch = STRIP / SUM_UNIT;
    coopStoreT(sum, to, pitch);
}

fn put_strip(strip: u32, subgroup: u32) {
    if subgroup >= DOWN * ACROSS { return; }
    # for r in rows
    # for c in columns
    if strip == {{ (r * columns | length + c) * SIDE // STRIP }}u { put_sum(sum{{ r }}_{{ c }}, subgroup, {{ c * SIDE % STRIP }}u); }
    # endfor
    # endfor
}

fn finish_tile(tile: Tile, thread: u32, subgroup: u32) {
    const IN_ROW = BLOCK.y / STRIP;
    for (var strip = 0u; strip < BLOCK.x / SIDE * IN_ROW; strip++) {
        put_strip(strip, subgroup);
        workgroupBarrier();
        let strip_corner = vec2(tile.row + strip / IN_ROW * SIDE, tile.column + strip % IN_ROW * STRIP);
        for (var at = thread; at < DOWN * ACROSS * STRIP_QUADS; at += THREADS) {
            let within = at % STRIP_QUADS * 4u;
            let place = strip_corner + block_corner(at / STRIP_QUADS) + vec2(within / STRIP, within % STRIP);
            finish(tile, place.x, place.y, strip_quad(at));
        }
        workgroupBarrier();
    }
}
