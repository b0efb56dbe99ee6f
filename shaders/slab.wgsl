// `runs.wgsl` for a hand-written kernel's one `slab`.
# from "runs.wgsl" import runs

# if SLAB_IN_WORDS
fn word_at(at: u32) -> u32 { return bitcast<u32>(slab[params.slab_start + at]); }
fn pair_at(at: u32) -> vec2<u32> { return vec2(word_at(2u * at), word_at(2u * at + 1u)); }
# else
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
# endif

{{ runs("", dict(LOW=LOW, HIGH=HIGH, COARSE=COARSE, FINE=FINE, ROUNDING=ROUNDING, RUNS_IN_BLOCK=RUNS_IN_BLOCK, FLOAT=FLOAT, BIAS=BIAS, TABLE=TABLE, ENTRY_QUADS=ENTRY_QUADS)) }}
