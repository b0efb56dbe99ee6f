// What surrounds a hand-written kernel: its settings, its parameters and its buffers. See `src/fast/mod.rs`.
# if f16
enable f16;
# endif
# if on_tensor_cores
enable wgpu_cooperative_matrix;
# endif

{{ body }}

# include "settings.wgsl"

struct Params {
    groups: u32,
    grid_width: u32,
    infinity: u32,
    zero: u32,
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

fn group_index(id: vec3<u32>) -> u32 { return id.y * params.grid_width + id.x; }

# include "math.wgsl"
