// What the matmul kernels share. C[batch, m, n] is the sum over k of A[batch, m, k] · B[batch, k, n].
//
// Each of batch, m, n and k may be several axes with any strides, so transposes, broadcasts and windows are all index
// functions.
# include "operands.wgsl"
# from "program.wgsl" import compute, write

// Runs the fused elementwise ops on a pack of finished sums along n, and stores the results.
fn finish_pack(batch: u32, row: u32, column: u32, sums: array<{{ operands[0].computed }}, {{ k.pack }}>) {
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
