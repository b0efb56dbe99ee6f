// What the matmul kernels share. C[batch, m, n] is the sum over k of A[batch, m, k] · B[batch, k, n].
//
// Each of batch, m, n and k may be several axes with any strides, so transposes, broadcasts and windows are all index
// functions.
# include "operands.wgsl"
# from "program.wgsl" import compute, write

# for part in parts
# set s, pack = part.s, part.k.pack
// The epilogue: runs the fused elementwise ops on a pack of finished sums along n, and stores the results.
fn finish_pack{{ s }}(batch: u32, row: u32, column: u32, sums: array<{{ operands[0].computed }}, {{ pack }}>) {
    # for i in part.operands[2:]
    let origin{{ i }} = params.base{{ i }} + batch{{ i }}(batch) + m{{ i }}(row);
    let places{{ i }} = locate{{ i }}(column);
    # endfor
    # for e in range(pack)
    let v{{ product }}_{{ e }} = sums[{{ e }}];
    # endfor
    if row < params.m_count{{ s }} && column < params.n_count{{ s }} {
{{ compute(part.values, part.after, pack) | indent(4, true) }}
{{ write(part.values, part.stores, pack, "column") | indent(4, true) }}
    }
}

# endfor
