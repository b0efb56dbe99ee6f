// Dequantising a slab of weights. `src/format/runs.rs` describes it, and `src/format/mod.rs` the settings.

// The scale of each half of a run, and its offset.
struct Line {
    scales: vec2<f32>,
    offsets: vec2<f32>,
}

fn word_at(at: u32) -> u32 {
    return bitcast<u32>(slab[params.slab_start / 4u + at / 4u][at % 4u]);
}

fn pack_at(at: u32) -> vec4<u32> {
    return bitcast<vec4<u32>>(slab[params.slab_start / 4u + at]);
}

// Words `2 * at` and `2 * at + 1`. FXC would miscompile `word_at` of the second.
fn pair_at(at: u32) -> vec2<u32> {
    let pack = pack_at(at / 2u);
    return select(pack.xy, pack.zw, at % 2u == 1u);
}

fn half_word_at(region: u32, at: u32) -> u32 {
    return (word_at(region + at / 2u) >> (at % 2u * 16u)) & 0xffffu;
}

fn bytes_of(word: u32) -> vec4<f32> {
    return vec4<f32>((vec4(word) >> vec4(0u, 8u, 16u, 24u)) & vec4(0xffu));
}

# if not FLOAT
fn line_of(run: u32) -> Line {
    let block = run / RUNS_IN_BLOCK;
    # if COARSE == "scale"
    let coarse = unpack2x16float(half_word_at(params.coarse, block));
    # elif COARSE == "scale and offset"
    let coarse = unpack2x16float(word_at(params.coarse + block));
    # elif COARSE == "exponent"
    let exponent = (word_at(params.coarse + block / 4u) >> (block % 4u * 8u)) & 0xffu;
    let coarse = vec2(bitcast<f32>(select((exponent - 1u) << 23u, 0x00200000u << exponent, exponent < 2u)), 0.0);
    # elif COARSE == "wide scale"
    let coarse = vec2(bitcast<f32>(word_at(params.coarse + block)), 0.0);
    # endif
    # if FINE == "none"
    return Line(coarse.xx, -coarse.yy);
    # else
    let fine = (vec2(half_word_at(params.fine, run)) >> vec2(0u, 8u)) & vec2(0xffu);
    #   if FINE == "scales"
    return Line(coarse.x * (vec2<f32>(fine ^ vec2(0x80u)) - 128.0), vec2(0.0));
    #   elif FINE == "scale and offset"
    return Line(coarse.x * vec2<f32>(fine.xx), coarse.y * vec2<f32>(fine.yy));
    #   elif FINE == "floats"
    // In f16's place, the bits of an E4M3 are 1/256 of it.
    return Line(128.0 * unpack2x16float((fine.x << 7u) | (fine.y << 23u)), vec2(0.0));
    #   elif FINE == "odd"
    return Line(coarse.x * vec2<f32>(2u * vec2(fine.x & 15u, fine.x >> 4u) + 1u), vec2(0.0));
    #   else
    return Line(coarse.x * vec2<f32>(fine & vec2(15u)), coarse.y * vec2<f32>(fine >> vec2(4u)));
    #   endif
    # endif
}
# endif

# if TABLE
// Indexing a constant array by data would put it in scratch memory.
var<workgroup> table: array<f32, 16>;

fn fill_table(local: u32) {
    # for index in range(16)
    if local == {{ index }}u { table[{{ index }}] = params.level_{{ index }}; }
    # endfor
    workgroupBarrier();
}
# endif

# if not FLOAT
# set LOOK_UP = "vec4(table[bytes & 15u], table[(bytes >> 8u) & 15u], table[(bytes >> 16u) & 15u], table[bytes >> 24u])"
# if ENTRY_QUADS
// The levels of a run's weights `4 * quad` to `4 * quad + 3`. `src/format/codebook.rs` says where their index is.
fn levels_in_grid(run: u32, quad: u32) -> vec4<f32> {
    const INDEX_BITS = 4u * LOW * ENTRY_QUADS;
    let entry = quad / ENTRY_QUADS;
    # if LOW == 2
    let pair = pair_at(run);
    let indices = select(pair.x, pair.y, quad >= 4u);
    # else
    let indices = word_at(run);
    # endif
    var index = (indices >> (entry * INDEX_BITS % 32u)) & ((1u << INDEX_BITS) - 1u);
    index |= ((half_word_at(params.fine, run) >> (8u + entry * ENTRY_QUADS)) & ((1u << ENTRY_QUADS) - 1u)) << 8u;
    var bytes = (word_at(params.grid + (index & params.last_entry)) >> (quad % ENTRY_QUADS * 4u)) & 0x0f0f0f0fu;
    # if HIGH
    bytes |= ((word_at(params.high + run) >> quad) & 0x01010101u) << 3u;
    # endif
    return {{ LOOK_UP }};
}
# else
// The levels of a run's weights `4 * quad` to `4 * quad + 3`, before the zero point is subtracted, from the words that
// hold their bits.
fn levels_of(low: u32, high: u32, quad: u32) -> vec4<f32> {
    var bytes = (low >> (quad / LOW * LOW)) & (((1u << LOW) - 1u) * 0x01010101u);
    # if HIGH
    bytes |= ((high >> (quad / HIGH * HIGH)) & (((1u << HIGH) - 1u) * 0x01010101u)) << LOW;
    # endif
    # if TABLE
    return {{ LOOK_UP }};
    # else
    return bytes_of(bytes);
    # endif
}
# endif

fn weights_of(levels: vec4<f32>, scale: f32, offset: f32) -> vec4<f32> {
    let weights = scale * (levels - f32(BIAS)) - offset;
    # if ROUNDING == "f16"
    return unpack_quad(vec2(pack_halves(weights.xy), pack_halves(weights.zw)));
    # elif ROUNDING == "bf16"
    let bits = bitcast<vec4<u32>>(weights);
    return bitcast<vec4<f32>>((bits + 0x7fffu + ((bits >> vec4(16u)) & vec4(1u))) & vec4(0xffff0000u));
    # else
    return weights;
    # endif
}
# elif LOW == 16
fn floats_of(words: vec2<u32>) -> vec4<f32> {
    # if ROUNDING == "f16"
    return unpack_quad(words);
    # else
    return bitcast<vec4<f32>>((words.xxyy << vec4(16u, 0u, 16u, 0u)) & vec4(0xffff0000u));
    # endif
}
# endif
