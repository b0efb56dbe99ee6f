// What every kernel begins with: its parameters, its buffers, and for each operand `i`
//   - a function such as `row{i}(index)` for each range of the domain, from an index to a distance in the buffer;
//   - `load{i}(origin, index)` or `store{i}(origin, index, pack)`, which move a pack of neighbours along one range.
# if f16
enable f16;
# endif

struct Params {
    groups: u32,
    grid_width: u32,
    infinity: u32,
    // Always 0. Mixed with a lane's number it makes a loop counter differ by lane, which lavapipe runs faster.
    zero: u32,
    # for name in sizes
    {{ name }}: u32,
    # endfor
    # for x in operands
    base{{ loop.index0 }}: u32,
    # endfor
    # for scalar in range(scalars)
    scalar{{ scalar }}: u32,
    # endfor
    // For each axis, last first: its size, its stride, and a multiplier and a shift that divide by its size.
    # for x in operands
    # set i = loop.index0
    # for span in x.ranges if span.rank
    {{ span.name }}{{ i }}: array<vec4<u32>, {{ span.rank }}>,
    # endfor
    # endfor
}

@group(0) @binding(0) var<uniform> params: Params;
# for buffer in buffers
@group(0) @binding({{ loop.index }}) var<storage, {{ "read_write" if buffer.written else "read" }}> buffer{{ loop.index0 }}: array<{{ buffer.element }}>;
# endfor

// The launcher folds a long list of workgroups into two dimensions.
fn group_index(id: vec3<u32>) -> u32 { return id.y * params.grid_width + id.x; }

fn quotient(index: u32, axis: vec4<u32>) -> u32 {
    # if int64
    return u32((u64(index) * u64(axis.z)) >> axis.w);
    # else
    return index / axis.x;
    # endif
}

# include "math.wgsl"

# for x in operands
# set i = loop.index0
# set data = "buffer" ~ x.buffer
# set along = x.along ~ i
# set pack = "array<" ~ x.computed ~ ", " ~ x.width ~ ">"
# for span in x.ranges
fn {{ span.name }}{{ i }}(index: u32) -> u32 {
    var rest = index;
    var at = 0u;
    # for axis in range(span.rank)
    # if loop.last
    at += rest * params.{{ span.name }}{{ i }}[{{ axis }}].y;
    # else
    {
        let axis = params.{{ span.name }}{{ i }}[{{ axis }}];
        let outer = quotient(rest, axis);
        at += (rest - outer * axis.x) * axis.y;
        rest = outer;
    }
    # endif
    # endfor
    return at;
}
# endfor

# if x.written
fn store{{ i }}(origin: u32, index: u32, pack: {{ pack }}) {
    # set convert = "to_half" if x.stored == "f16" else ""
    let at = origin + {{ along }}(index);
    # if x.access == "pairs"
    {{ data }}[at / {{ x.width }}u] = {{ buffers[x.buffer].element }}(
        # for e in range(0, x.width, 2)
        u64(bitcast<u32>(pack[{{ e }}])) | (u64(bitcast<u32>(pack[{{ e + 1 }}])) << 32u),
        # endfor
    );
    # elif x.access == "vectors"
    # for part in range(x.width) | batch(4)
    {{ data }}[at / {{ part | length }}u + {{ loop.index0 }}u] = vec{{ part | length }}({% for e in part %}{{ convert }}(pack[{{ e }}]), {% endfor %});
    # endfor
    # elif x.access == "scattered"
    # for e in range(x.width)
    if index + {{ e }}u < params.{{ x.along }}_count { {{ data }}[origin + {{ along }}(index + {{ e }}u)] = {{ convert }}(pack[{{ e }}]); }
    # endfor
    # else
    # for e in range(x.width)
    {{ data }}[at{% if e %} + {{ e }}u * params.{{ along }}[0].y{% endif %}] = {{ convert }}(pack[{{ e }}]);
    # endfor
    # endif
}
# else
// Past the end of the range it repeats elements from before the end.
fn load{{ i }}(origin: u32, index: u32) -> {{ pack }} {
    let at = origin + {{ along }}(min(index, params.{{ x.along }}_count - {{ x.width }}u));
    # if x.access == "pairs"
    let pairs = {{ data }}[at / {{ x.width }}u];
    # elif x.access == "vectors"
    # for part in range(x.width) | batch(4)
    let part{{ loop.index0 }} = {{ data }}[at / {{ part | length }}u + {{ loop.index0 }}u];
    # endfor
    # elif x.access == "same"
    let only = {{ x.computed }}({{ "at" if x.buffer is none else data ~ "[at]" }});
    # endif
    return {{ pack }}(
        # for e in range(x.width)
        # if x.access == "pairs"
        bitcast<{{ x.computed }}>(u32(pairs{% if x.width > 2 %}[{{ e // 2 }}]{% endif %} >> {{ e % 2 * 32 }}u)),
        # elif x.access == "vectors"
        {{ x.computed }}(part{{ e // 4 }}[{{ e % 4 }}]),
        # elif x.access == "same"
        only,
        # else
        # if x.access == "scattered"
        # set place = "origin + " ~ along ~ "(min(index + " ~ e ~ "u, params." ~ x.along ~ "_count - 1u))"
        # else
        # set place = "at + " ~ e ~ "u * params." ~ along ~ "[0].y"
        # endif
        {{ x.computed }}({{ place if x.buffer is none else data ~ "[" ~ place ~ "]" }}),
        # endif
        # endfor
    );
}
# endif

# endfor
