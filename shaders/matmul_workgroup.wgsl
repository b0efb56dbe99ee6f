// Matmul for real GPUs. A workgroup owns a tile of C and walks k in steps, through workgroup memory. Its invocations
// form a square; each keeps 4 × 4 blocks of sums in registers, spaced a square apart so that loads do not collide.
# include "matmul.wgsl"
# set number = operands[0].computed
# set side = 16 if k.threads == 256 else 8
# set downs, acrosses = range(k.tile_rows // side // 4), range(k.tile_columns // side // 4)

var<workgroup> a_tile: array<array<vec4<{{ number }}>, {{ k.tile_rows // 4 }}>, {{ k.depth }}>;
var<workgroup> b_tile: array<array<vec4<{{ number }}>, {{ k.tile_columns // 4 }}>, {{ k.depth }}>;

fn put_a(term: u32, row: u32, line: vec4<{{ number }}>) { a_tile[term][row / 4u] = line; }
fn put_b(term: u32, column: u32, line: vec4<{{ number }}>) { b_tile[term][column / 4u] = line; }

# include "matmul_stage.wgsl"

@compute @workgroup_size({{ k.threads }})
fn main(@builtin(workgroup_id) id: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    let group = group_index(id);
    if group >= params.groups { return; }
    let tile = tile_of(group);
    let down = thread / {{ side }}u;
    let across = thread % {{ side }}u;
    # for r in range(downs | length * 4)
    {% for c in acrosses %}var sum{{ r }}_{{ c }} = vec4<{{ number }}>(); {% endfor %}
    # endfor

    for (var k = 0u; k < params.k_count; k += {{ k.depth }}u) {
        stage(tile, k, thread);
        for (var t = 0u; t < {{ k.depth }}u; t++) {
            {% for c in acrosses %}let b{{ c }} = b_tile[t][across + {{ c * side }}u]; {% endfor %}
            # for block in downs
            let a{{ block }} = a_tile[t][down + {{ block * side }}u];
            # for e in range(4)
            # for c in acrosses
            # set sum = "sum%d_%d" | format(block * 4 + e, c)
            # if operands[0].computed == "f32"
            {{ sum }} = fma(vec4(a{{ block }}[{{ e }}]), b{{ c }}, {{ sum }});
            # else
            {{ sum }} += a{{ block }}[{{ e }}] * b{{ c }};
            # endif
            # endfor
            # endfor
            # endfor
        }
    }

    # for r in range(downs | length * 4)
    # for c in acrosses
    # set sum = "sum%d_%d" | format(r, c)
    finish(tile.batch, tile.row + down * 4u + {{ r // 4 * side * 4 + r % 4 }}u, tile.column + across * 4u + {{ c * side * 4 }}u,
        array({{ sum }}.x, {{ sum }}.y, {{ sum }}.z, {{ sum }}.w));
    # endfor
    # endfor
}
