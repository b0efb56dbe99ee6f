// What surrounds a hand-written kernel: its settings, its parameters and its buffers. See `src/tensor/fast/mod.rs`.
# if f16
enable f16;
# endif
# if on_tensor_cores
enable wgpu_cooperative_matrix;
# endif

{{ body }}

# include "settings.wgsl"

struct Params {
    // A long launch is split into dispatches. This one has `dispatched` of its workgroups, from `first_group`.
    dispatched: u32,
    grid_width: u32,
    infinity: u32,
    zero: u32,
    groups: u32,
    first_group: u32,
    # for buffer in buffers
    {{ buffer.name }}_start: u32,
    # endfor
    # for name, type in words
    {{ name }}: {{ type }},
    # endfor
}

@group(0) @binding(0) var<uniform> params: Params;
# for buffer in buffers
@group(0) @binding({{ loop.index }}) var<storage, {{ "read_write" if buffer.written else "read" }}> {{ buffer.name }}: array<{{ buffer.element }}>;
# endfor

# from "halves.wgsl" import read_half, write_half
# for x in buffers
# if "read_" ~ x.name ~ "(" in body
fn read_{{ x.name }}(at: u32) -> {{ x.value }} {
    # if not x.halves
    return {{ x.name }}[at];
    # elif x.pack == 1
    return {{ read_half(x.name, x.element, "at") }};
    # else
    return unpack_quad({{ x.name }}[at]);
    # endif
}
# endif
# if "write_" ~ x.name ~ "(" in body
fn write_{{ x.name }}(at: u32, item: {{ x.value }}) {
    # if not x.halves
    {{ x.name }}[at] = item;
    # elif x.pack == 1
    {{ write_half(x.name, x.element, "at", "item") }}
    # else
    {{ x.name }}[at] = vec2(pack_halves(item.xy), pack_halves(item.zw));
    # endif
}
# endif
# endfor

fn group_index(id: vec3<u32>) -> u32 {
    let index = id.y * params.grid_width + id.x;
    return select(params.groups, params.first_group + index, index < params.dispatched);
}

# set halves = halves or "unpack_quad(" in body
# include "math.wgsl"
