// An operand of `tile.wgsl` whose weights are quantised. They are fetched as they are stored, and dequantised as they are
// staged. `of` ends the names of its `runs.wgsl`, and `s` those of its pair of operands.
# macro quantised_packs(x, X, s, of, PACK, SIDE)
# set quads = range(PACK // 4)
struct {{ X }}Fetched{{ s }} { first_quad: u32, scales: vec2<u32>, {% for quad in quads %}words{{ quad }}: vec4<u32>, {% endfor %}}

fn {{ x }}_quantised{{ s }}(pack: u32) -> {{ X }}Fetched{{ s }} {
    let at = pack * (PACK / 4u);
    return {{ X }}Fetched{{ s }}(at, scale_words{{ of }}(at / 8u){% for quad in quads %}, quad_words{{ of }}(at | {{ quad }}u){% endfor %});
}

fn {{ x }}_pack{{ s }}(fetched: {{ X }}Fetched{{ s }}) -> Pack {
    # for quad in quads
    let weights{{ quad }} = quad_of{{ of }}(fetched.words{{ quad }}, fetched.scales, fetched.first_quad | {{ quad }}u);
    # endfor
    # if SIDE
    return Pack(bitcast<vec2<u32>>(vec4<f16>(weights0)), bitcast<vec2<u32>>(vec4<f16>(weights1)));
    # else
    return bitcast<Pack>(weights0);
    # endif
}
# endmacro
