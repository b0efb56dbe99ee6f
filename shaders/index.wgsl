// Gather and scatter-add. Operand 0 is the table, 1 the indices, and 2 what is picked or added.
//
// A gather has one invocation for each result. A scatter has one for each row and band of the table, which walks the
// indices in order and takes those of its band: no atomics, and the same sums every time.
# include "operands.wgsl"
# set k = parts[0].k

// An index as a distance from the start of this dispatch's window of the table.
fn within_window(index: i32) -> u32 {
    return bitcast<u32>(select(index, index + i32(params.table_size), index < 0)) - params.window_start;
}

fn table_origin(place: u32) -> u32 {
    return params.base0 + (place + params.window_start) * params.table_stride;
}

@compute @workgroup_size({{ k.threads }})
fn main(@builtin(workgroup_id) id: vec3<u32>, @builtin(local_invocation_index) local: u32) {
    let invocation = group_index(id) * {{ k.threads }}u + local;
    if invocation >= params.row_count * params.bands { return; }
    # if k.scatters
    let row = invocation % params.row_count;
    let band = invocation / params.row_count;
    var column = local & params.zero;
    loop {
        let place = within_window(load1(params.base1 + column1(column), locate1(row))[0]);
        if place < params.window_len && (place & (params.bands - 1u)) == band {
            buffer0[table_origin(place) + row0(row)] += load2(params.base2 + column2(column), locate2(row))[0];
        }
        column++;
        continuing { break if column >= params.column_count; }
    }
    # else
    let place = within_window(load1(params.base1, locate1(invocation))[0]);
    if place < params.window_len {
        store2(params.base2, locate2(invocation), invocation, load0(table_origin(place), locate0(invocation)));
    }
    # endif
}
