// Matmul for software adapters, where a load is a slow gather and a barrier is a switch of coroutines.
//
// A workgroup is one vector of 8 lanes. They share a tile's rows and take a pack of columns each, with every sum in
// a register. Each lane loads an eighth of A's block, and subgroup broadcasts hand it to the rest.
# include "matmul.wgsl"
# set number = operands[0].computed
# set a, b = k.a, 1 - k.a
# set a_along_k, b_along_k = operands[a].along == "k", operands[b].along == "k"
# set rows, columns, terms = range(k.tile_rows), range(k.pack), range(k.depth)

// Written out and not called: Mesa takes minutes to inline thousands of calls.
# set multiply_add = "fma(x, b%d_%d, sum%d_%d)" if number == "f32" else "x * b%d_%d + sum%d_%d"

// Terms past the end of k count as zero.
fn term(x: {{ number }}, index: u32) -> {{ number }} {
    return {{ "select(0, x, index < params.k_count)" if k.ragged else "x" }};
}

@compute @workgroup_size(8)
fn main(@builtin(workgroup_id) id: vec3<u32>, @builtin(local_invocation_index) lane: u32) {
    let group = group_index(id);
    if group >= params.groups { return; }
    let tile = tile_of(group);
    let column = tile.column + lane * {{ k.pack }}u;
    let a_origin = params.base{{ a }} + batch{{ a }}(tile.batch);
    let b_origin = params.base{{ b }} + batch{{ b }}(tile.batch);
    # for r in rows if a_along_k and (r % 8 == 0 or not k.shares)
    let a_row{{ r }} = a_origin + m{{ a }}(min(tile.row + {{ r }}u{{ " + lane" if k.shares }}, params.m_count - 1u));
    # endfor
    # for c in columns if b_along_k
    let b_column{{ c }} = b_origin + n{{ b }}(min(column + {{ c }}u, params.n_count - 1u));
    # endfor
    # for r in range(0, k.tile_rows, 8) if not a_along_k
    let a_places{{ r }} = locate{{ a }}(tile.row + {{ r }}u);
    # endfor
    # if not b_along_k
    let b_places = locate{{ b }}(column);
    # endif
    # for r in rows
    {% for c in columns %}var sum{{ r }}_{{ c }} = {{ number }}(); {% endfor %}
    # endfor

    var k = 0u;
    loop {
        # if a_along_k
        let a_places = locate{{ a }}(k);
        # elif k.shares
        let a_term = a_origin + k{{ a }}(min(k + lane, params.k_count - 1u));
        # endif
        # if b_along_k
        let b_places = locate{{ b }}(k);
        # endif
        # for c in columns if b_along_k
        let b{{ c }} = load{{ b }}(b_column{{ c }}, b_places);
        # endfor
        # for t in terms
        # if not b_along_k
        let b{{ t }} = load{{ b }}(b_origin + k{{ b }}(min(k + {{ t }}u, params.k_count - 1u)), b_places);
        # endif
        {% for c in columns %}let b{{ t }}_{{ c }} = term({{ "b%d[%d]" | format(c, t) if b_along_k else "b%d[%d]" | format(t, c) }}, k + {{ t }}u); {% endfor %}
        # endfor

        # for r in rows
        # set first = r // 8 * 8
        # if a_along_k and (r == first or not k.shares)
        let a{{ r }} = load{{ a }}(a_row{{ r }}, a_places);
        # elif r == first and k.shares
        let a{{ r }} = load{{ a }}(a_term, a_places{{ r }});
        # elif r == first
        # for t in terms
        let a{{ r }}_{{ t }} = load{{ a }}(a_origin + k{{ a }}(min(k + {{ t }}u, params.k_count - 1u)), a_places{{ r }});
        # endfor
        # endif
        # for t in terms
        # if k.shares and a_along_k
        { let x = subgroupBroadcast(term(a{{ first }}[{{ t }}], k + {{ t }}u), {{ r % 8 }}u);
        # elif k.shares
        { let x = subgroupBroadcast(term(a{{ first }}[{{ r % 8 }}], k + lane), {{ t }}u);
        # else
        { let x = term({{ "a%d[%d]" | format(r, t) if a_along_k else "a%d_%d[%d]" | format(first, t, r % 8) }}, k + {{ t }}u);
        # endif
          {% for c in columns %}sum{{ r }}_{{ c }} = {{ multiply_add | format(t, c, r, c) }}; {% endfor %}}
        # endfor
        # endfor
        k += {{ k.depth }}u;
        continuing { break if k >= params.k_count; }
    }

    // A loop, so that the fused ops are compiled once and not once a row.
    var sums = array(
        # for r in rows
        array({% for c in columns %}sum{{ r }}_{{ c }}, {% endfor %}),
        # endfor
    );
    let height = min({{ k.tile_rows }}u, params.m_count - tile.row);
    var row = 0u;
    loop {
        finish(tile.batch, tile.row + row, column, sums[row]);
        row++;
        continuing { break if row >= height; }
    }
}
