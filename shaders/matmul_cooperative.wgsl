// Matmul of f16 on tensor cores, with f32 sums. A workgroup owns a square tile of C and walks k in steps, through
// workgroup memory. Each subgroup owns a quarter of the tile, as fragments that its lanes hold together.
enable wgpu_cooperative_matrix;
# include "matmul.wgsl"
# set number = operands[0].computed
# set size, side = k.tile_rows, k.fragment
# set fragments = range(size // 2 // side)
# set matrix = "coop_mat%dx%d" | format(side, side)

var<workgroup> a_tile: array<f16, {{ size * k.depth }}>;
var<workgroup> b_tile: array<f16, {{ size * k.depth }}>;
// Zero at first, as all workgroup memory is.
var<workgroup> c_tile: array<f32, {{ size * size }}>;

# for name in ["a", "b"]
fn put_{{ name }}(term: u32, place: u32, line: vec4<f32>) {
    # for e in range(4)
    {{ name }}_tile[term * {{ size }}u + place + {{ e }}u] = f16(line[{{ e }}]);
    # endfor
}
# endfor

# include "matmul_stage.wgsl"

@compute @workgroup_size({{ k.threads }})
fn main(
    @builtin(workgroup_id) id: vec3<u32>,
    @builtin(local_invocation_index) thread: u32,
    @builtin(subgroup_id) subgroup: u32,
) {
    let group = group_index(id);
    // A spare workgroup does not return early, which naga would take for divergence.
    let tile = tile_of(min(group, params.groups - 1u));
    // There are four subgroups of the largest size. With a smaller size the extra ones repeat their work.
    let row = subgroup / 2u % 2u * {{ size // 2 }}u;
    let column = subgroup % 2u * {{ size // 2 }}u;
    # for r in fragments
    # for c in fragments
    var sum{{ r }}_{{ c }}: {{ matrix }}<f32, C>;
    # endfor
    # endfor

    for (var k = 0u; k < params.k_count; k += {{ k.depth }}u) {
        stage(tile, k, thread);
        # for t in range(0, k.depth, side)
        {
            # for f in fragments
            let a{{ f }} = coopLoad<{{ matrix }}<f16, A>>(&a_tile[row + {{ t * size + f * side }}u], {{ size }}u);
            let b{{ f }} = coopLoadT<{{ matrix }}<f16, B>>(&b_tile[column + {{ t * size + f * side }}u], {{ size }}u);
            # endfor
            # for r in fragments
            # for c in fragments
            sum{{ r }}_{{ c }} = coopMultiplyAdd(a{{ r }}, b{{ c }}, sum{{ r }}_{{ c }});
            # endfor
            # endfor
        }
        # endfor
    }

    # for r in fragments
    # for c in fragments
    coopStoreT(sum{{ r }}_{{ c }}, &c_tile[row * {{ size }}u + column + {{ (r * size + c) * side }}u], {{ size }}u);
    # endfor
    # endfor
    workgroupBarrier();
    if group >= params.groups { return; }
    for (var at = thread * 4u; at < {{ size * size }}u; at += {{ k.threads * 4 }}u) {
        let sums = array(c_tile[at], c_tile[at + 1u], c_tile[at + 2u], c_tile[at + 3u]);
        finish(tile.batch, tile.row + at / {{ size }}u, tile.column + at % {{ size }}u, sums);
    }
}
