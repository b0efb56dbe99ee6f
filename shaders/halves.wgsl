// Macros for single halves in a buffer whose `element` is f16, or words of two where shaders lack that type.

# macro read_half(data, element, at)
{%- if element == "f16" %}f32({{ data }}[{{ at }}])
{%- elif element == "u32" %}half_in({{ data }}[({{ at }}) / 2u], {{ at }})
{%- else %}half_in(atomicLoad(&{{ data }}[({{ at }}) / 2u]), {{ at }})
{%- endif -%}
# endmacro

// Another invocation may be writing the other half of the word.
# macro write_half(data, element, at, value)
{%- if element == "f16" %}{{ data }}[{{ at }}] = f16(round_to_half({{ value }}));
{%- else %}{
        let half_at = {{ at }};
        atomicAnd(&{{ data }}[half_at / 2u], 0xffff0000u >> (half_at % 2u * 16u));
        atomicOr(&{{ data }}[half_at / 2u], pack_halves(vec2({{ value }}, 0.0)) << (half_at % 2u * 16u));
    }
{%- endif -%}
# endmacro
