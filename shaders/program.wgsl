// Macros that write out a fused program. Value `v` of a pack's element `e` is named `v{v}_{e}`.

// Computes `ids` for `width` elements. Operand `i`'s pack is at `origin{i}` and `places{i}`.
# macro compute(values, ids, width)
# for id in ids
# set value = values[id]
# if value.operand is not none
    let x{{ id }} = load{{ value.operand }}(origin{{ value.operand }}, places{{ value.operand }});
# endif
# for e in range(width)
    let v{{ id }}_{{ e }} = {{ value.code | replace("@", e | string) }};
# endfor
# endfor
# endmacro

# macro write(values, stores, width, index)
# for operand, id in stores
    store{{ operand }}(origin{{ operand }}, places{{ operand }}, {{ index }}, array({% for e in range(width) %}{{ values[id].name | replace("@", e | string) }}, {% endfor %}));
# endfor
# endmacro

// One step of the reduction `value`.
{% macro combine(value, x, y) %}{{ value.code | replace("$x", x) | replace("$y", y) }}{% endmacro %}
