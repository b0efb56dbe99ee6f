// What the matmul kernels share. C[batch, m, n] is the sum over k of A[batch, m, k] · B[batch, k, n].
//
// Each of batch, m, n and k may be several axes with any strides, so transposes, broadcasts and a convolution's
// windows are all index functions. Whether an operand is loaded along k or along its other side is fixed here.
# include "operands.wgsl"
# from "program.wgsl" import compute, write

# set number = operands[0].computed

struct Tile { batch: u32, row: u32, column: u32 }

fn tile_of(group: u32) -> Tile {
    let across = (params.n_count + {{ k.tile_columns - 1 }}u) / {{ k.tile_columns }}u;
    let down = (params.m_count + {{ k.tile_rows - 1 }}u) / {{ k.tile_rows }}u;
    let within = group % (across * down);
    return Tile(group / (across * down), within / across * {{ k.tile_rows }}u, within % across * {{ k.tile_columns }}u);
}

// Runs the fused elementwise ops on a pack of finished sums along n, and stores the results.
fn finish(batch: u32, row: u32, column: u32, sums: array<{{ number }}, {{ k.pack }}>) {
    # for x in operands[2:]
    # set i = loop.index + 1
    let origin{{ i }} = params.base{{ i }} + batch{{ i }}(batch) + m{{ i }}(min(row, params.m_count - 1u));
    let places{{ i }} = locate{{ i }}(column);
    # endfor
    # for e in range(k.pack)
    let v{{ product }}_{{ e }} = sums[{{ e }}];
    # endfor
{{ compute(values, after, k.pack) }}
    if row < params.m_count && column < params.n_count {
{{ write(values, stores, k.pack, "column") | indent(4, true) }}
    }
}
