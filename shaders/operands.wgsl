// What every kernel begins with: its parameters, its buffers, and for each operand `i`
//   - a function such as `row{i}(index)` for each range of the domain, from an index to a distance in the buffer;
//   - `locate{i}(index)`, which finds a pack of neighbours along one range, as runs that each lie along one axis;
//   - `load{i}` or `store{i}`, which move a located pack, in the largest units that its alignment allows.
# if f16
enable f16;
# endif

struct Params {
    groups: u32,
    grid_width: u32,
    infinity: u32,
    // A 0 that the compiler cannot fold. With a lane's number it makes a loop counter differ by lane, which lavapipe
    // runs faster.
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

// Several kernels may share a dispatch. This gives a workgroup's part, and its number within that.
struct Share { part: u32, group: u32, exists: bool }

fn share_of(id: vec3<u32>) -> Share {
    # if parts | length > 1
    // Barriers depend on the result, so FXC allows no early return.
    var share = Share(0u, 0u, false);
    # for part in parts
    {
        let distance = group_index(id) - params.first_group{{ part.s }};
        let group = distance / params.group_step{{ part.s }};
        let is_its_turn = distance == group * params.group_step{{ part.s }};
        if is_its_turn && group < params.own_groups{{ part.s }} && !share.exists { share = Share({{ loop.index0 }}u, group, true); }
    }
    # endfor
    return share;
    # else
    return Share(0u, min(group_index(id), params.groups - 1u), group_index(id) < params.groups);
    # endif
}

fn quotient(index: u32, axis: vec4<u32>) -> u32 {
    # if int64
    return u32((u64(index) * u64(axis.z)) >> axis.w);
    # else
    return index / axis.x;
    # endif
}

# include "math.wgsl"
# from "halves.wgsl" import read_half, write_half

// A pack of `x.width` elements is divided in three ways. `e` is an element's place in it.
//   - Chunks of `x.chunk` are neighbours in the domain, and begin `x.spread` apart.
//   - Runs of `x.run` each lie along one axis of the buffer, so one address locates a run.
//   - Units of `x.unit` are moved by one load or store.

// How far along the range element `e` is from the pack's first.
# macro distance(x, e)
{%- set chunk, within = e // x.chunk, e % x.chunk -%}
{{ chunk * x.spread + within }}{{ "u" -}}
# endmacro

// The index in the buffer of the unit that holds element `e`. `step` scales the distance within a strided run.
# macro unit_at(x, e, step)
{%- set run, within = e // x.run, e % x.run // x.unit -%}
(origin + places[{{ run }}]) / {{ x.unit }}u + {{ within }}u{{ step -}}
# endmacro

// The word that holds element `e` of a loaded unit, where elements are two to a word.
# macro word_of(x, unit, e)
{{ unit }}{% if x.unit > 2 %}[{{ e // 2 }}]{% endif -%}
# endmacro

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

# set element = none if x.buffer is none else buffers[x.buffer].element
# set word_halves = x.stored == "f16" and x.unit > 1
# set single_halves = x.stored == "f16" and x.unit == 1
# set runs = x.width // x.run
# set places = "array<u32, " ~ runs ~ ">"
# if not x.whole_pack
// Past the end of the range it repeats the last run.
fn locate{{ i }}(index: u32) -> {{ places }} {
    let last = params.{{ x.count }} - {{ x.run }}u;
    return {{ places }}(
        # for e in range(0, x.width, x.run)
        {{ along }}(min(index + {{ distance(x, e) }}, last)),
        # endfor
    );
}

# set step = " * params." ~ along ~ "[0].y" if x.spacing == "strided" else ""
# if x.written
fn store{{ i }}(origin: u32, places: {{ places }}, index: u32, pack: {{ pack }}) {
    # for e in range(0, x.width, x.unit)
    # if x.overhangs and e % x.run == 0
    if index + {{ distance(x, e) }} >= params.{{ x.count }} { return; }
    # endif
    # if single_halves
    {{ write_half(data, element, unit_at(x, e, step), "pack[%d]" | format(e)) }}
    # else
    {{ data }}[{{ unit_at(x, e, step) }}] = {{ element }}(
        # for part in range(e, e + x.unit, 2 if x.paired or word_halves else 1)
        # if word_halves
        pack2x16float(vec2(round_to_half(pack[{{ part }}]), round_to_half(pack[{{ part + 1 }}]))),
        # elif x.paired
        u64(bitcast<u32>(pack[{{ part }}])) | (u64(bitcast<u32>(pack[{{ part + 1 }}])) << 32u),
        # else
        pack[{{ part }}],
        # endif
        # endfor
    );
    # endif
    # endfor
}
# else
fn load{{ i }}(origin: u32, places: {{ places }}) -> {{ pack }} {
    // One load serves a unit, or a whole run if that repeats one element.
    # set reach = x.run if x.spacing == "same" else x.unit
    # for e in range(0, x.width, reach)
    # if x.buffer is none
    let unit{{ e // reach }} = {{ unit_at(x, e, step) }};
    # elif single_halves
    let unit{{ e // reach }} = {{ read_half(data, element, unit_at(x, e, step)) }};
    # else
    let unit{{ e // reach }} = {{ data }}[{{ unit_at(x, e, step) }}];
    # endif
    # endfor
    return {{ pack }}(
        # for e in range(x.width)
        # set unit, within = "unit" ~ (e // reach), e % reach
        # if word_halves
        unpack2x16float({{ word_of(x, unit, within) }})[{{ e % 2 }}],
        # elif x.paired
        bitcast<{{ x.computed }}>(u32({{ word_of(x, unit, within) }} >> {{ 32 if e is odd else 0 }}u)),
        # else
        {{ x.computed }}({{ unit }}{% if x.unit > 1 %}[{{ within }}]{% endif %}),
        # endif
        # endfor
    );
}
# endif
# endif

# endfor
