// Dequantising a slab of weights. `src/format/runs.rs` describes it, and `src/gpu/kernels/packed.rs` its settings, `f`,
// and its words in `params`. Those, and all names here, end in `s`, so that a shader can read several slabs.
//
// Loading is apart from decoding, so that a tile can do other work between them. The shader defines `word_at` and
// `pair_at`, and before it decodes calls `fill_table` if the format has a TABLE.
# macro runs(s, f)
# set LOW, HIGH = f.LOW ~ "u", f.HIGH ~ "u"
# if f.TABLE
// Indexing a constant array by data would put it in scratch memory.
var<workgroup> table{{ s }}: array<f32, 16>;

fn fill_table{{ s }}(local: u32) {
    # for index in range(16)
    if local == {{ index }}u { table{{ s }}[{{ index }}] = bitcast<f32>(params.level_{{ index }}{{ s }}); }
    # endfor
    workgroupBarrier();
}

fn look_up{{ s }}(bytes: u32) -> vec4<f32> {
    return vec4(table{{ s }}[bytes & 15u], table{{ s }}[(bytes >> 8u) & 15u], table{{ s }}[(bytes >> 16u) & 15u], table{{ s }}[bytes >> 24u]);
}
# endif

# if f.FLOAT
// The words of weights `4 * at` to `4 * at + 3`.
fn quad_words{{ s }}(at: u32) -> vec4<u32> {
    # if f.LOW == 32
    return vec4(word_at{{ s }}(4u * at), word_at{{ s }}(4u * at + 1u), word_at{{ s }}(4u * at + 2u), word_at{{ s }}(4u * at + 3u));
    # else
    return vec4(pair_at{{ s }}(at), 0u, 0u);
    # endif
}

fn scale_words{{ s }}(run: u32) -> vec2<u32> { return vec2(0u); }

fn floats_of{{ s }}(words: vec4<u32>) -> vec4<f32> {
    # if f.LOW == 32
    return bitcast<vec4<f32>>(words);
    # elif f.ROUNDING == "f16"
    return unpack_quad(words.xy);
    # else
    return bitcast<vec4<f32>>((words.xxyy << vec4(16u, 0u, 16u, 0u)) & vec4(0xffff0000u));
    # endif
}

fn quad_of{{ s }}(words: vec4<u32>, scales: vec2<u32>, at: u32) -> vec4<f32> { return floats_of{{ s }}(words); }
# else
// The words that hold a run's coarse scale, and its fine ones.
fn scale_words{{ s }}(run: u32) -> vec2<u32> {
    # set in_word = { "scale": 2, "exponent": 4 }[f.COARSE] | default(1)
    let coarse = {{ "0u" if f.COARSE == "none" else "word_at%s(params.coarse%s + run / %du)" | format(s, s, f.RUNS_IN_BLOCK * in_word) }};
    return vec2(coarse, {{ "0u" if f.FINE == "none" else "word_at%s(params.fine%s + run / 2u)" | format(s, s) }});
}

// The scale of each half of a run, and then their offsets.
fn line_of{{ s }}(words: vec2<u32>, run: u32) -> vec4<f32> {
    let block = run / {{ f.RUNS_IN_BLOCK }}u;
    # if f.COARSE == "scale"
    let coarse = vec2(unpack2x16float(words.x >> (block % 2u * 16u)).x, 0.0);
    # elif f.COARSE == "scale and offset"
    let coarse = unpack2x16float(words.x);
    # elif f.COARSE == "exponent"
    let exponent = (words.x >> (block % 4u * 8u)) & 0xffu;
    let coarse = vec2(bitcast<f32>(select((exponent - 1u) << 23u, 0x00200000u << (exponent & 1u), exponent < 2u)), 0.0);
    # elif f.COARSE == "wide scale"
    let coarse = vec2(bitcast<f32>(words.x), 0.0);
    # endif
    # if f.FINE == "none"
    return vec4(coarse.xx, -coarse.yy);
    # else
    let fine = (vec2(words.y >> (run % 2u * 16u)) >> vec2(0u, 8u)) & vec2(0xffu);
    #   if f.FINE == "scales"
    return vec4(coarse.x * (vec2<f32>(fine ^ vec2(0x80u)) - 128.0), 0.0, 0.0);
    #   elif f.FINE == "scale and offset"
    return coarse.xxyy * vec4<f32>(fine.xxyy);
    #   elif f.FINE == "floats"
    // In f16's place, the bits of an E4M3 are 1/256 of it.
    return vec4(128.0 * unpack2x16float((fine.x << 7u) | (fine.y << 23u)), 0.0, 0.0);
    #   elif f.FINE == "odd"
    return vec4(coarse.x * vec2<f32>(2u * vec2(fine.x & 15u, fine.x >> 4u) + 1u), 0.0, 0.0);
    #   else
    return coarse.xxyy * vec4<f32>(vec4(fine & vec2(15u), fine >> vec2(4u)));
    #   endif
    # endif
}

// The words that hold the low and the high bits of weights `4 * at` to `4 * at + 3`. For a codebook, those are their index and
// their signs.
fn quad_words{{ s }}(at: u32) -> vec4<u32> {
    let run = at / 8u;
    let low = word_at{{ s }}(run * {{ LOW }} + {{ "at % 8u * " ~ LOW ~ " / 8u" if f.ENTRY_QUADS else "at % " ~ LOW }});
    return vec4(low, {{ "word_at%s(params.high%s + run * %s + at %% %s)" | format(s, s, HIGH, HIGH) if f.HIGH else "0u" }}, 0u, 0u);
}

// The levels of a run's weights `4 * quad` to `4 * quad + 3`, before the zero point is subtracted.
fn levels_of{{ s }}(words: vec2<u32>, scales: vec2<u32>, run: u32, quad: u32) -> vec4<f32> {
    # if f.ENTRY_QUADS
    // `src/format/codebook.rs` says where the index into the grid is.
    const ENTRY = {{ f.ENTRY_QUADS }}u;
    const INDEX_BITS = 4u * {{ LOW }} * ENTRY;
    let entry = quad / ENTRY;
    var index = (words.x >> (entry * INDEX_BITS % 32u)) & ((1u << INDEX_BITS) - 1u);
    index |= ((scales.y >> (run % 2u * 16u + 8u + entry * ENTRY)) & ((1u << ENTRY) - 1u)) << 8u;
    var bytes = (word_at{{ s }}(params.grid{{ s }} + (index & params.last_entry{{ s }})) >> (quad % ENTRY * 4u)) & 0x0f0f0f0fu;
    bytes |= ((words.y >> quad) & 0x01010101u) << 3u;
    # else
    var bytes = (words.x >> (quad / {{ LOW }} * {{ LOW }})) & (((1u << {{ LOW }}) - 1u) * 0x01010101u);
    #   if f.HIGH
    bytes |= ((words.y >> (quad / {{ HIGH }} * {{ HIGH }})) & (((1u << {{ HIGH }}) - 1u) * 0x01010101u)) << {{ LOW }};
    #   endif
    # endif
    # if f.TABLE
    return look_up{{ s }}(bytes);
    # else
    return vec4<f32>((vec4(bytes) >> vec4(0u, 8u, 16u, 24u)) & vec4(0xffu));
    # endif
}

fn weights_of{{ s }}(levels: vec4<f32>, scale: f32, offset: f32) -> vec4<f32> {
    let weights = scale * (levels - {{ f.BIAS }}.0) - offset;
    # if f.ROUNDING == "f16"
    return unpack_quad(vec2(pack_halves(weights.xy), pack_halves(weights.zw)));
    # elif f.ROUNDING == "bf16"
    let bits = bitcast<vec4<u32>>(weights);
    return bitcast<vec4<f32>>((bits + 0x7fffu + ((bits >> vec4(16u)) & vec4(1u))) & vec4(0xffff0000u));
    # else
    return weights;
    # endif
}

// Weights `4 * at` to `4 * at + 3`, from their `quad_words` and their run's `scale_words`.
fn quad_of{{ s }}(words: vec4<u32>, scales: vec2<u32>, at: u32) -> vec4<f32> {
    let line = line_of{{ s }}(scales, at / 8u);
    let own = select(line.xz, line.yw, at % 8u >= 4u);
    return weights_of{{ s }}(levels_of{{ s }}(words.xy, scales, at / 8u, at % 8u), own.x, own.y);
}
# endif
# endmacro
