// Matmul for software drivers, where a load is a slow gather and a barrier is a switch of coroutines.
//
// A workgroup is one vector of 8 lanes. They share a tile's rows and take a pack of columns each, with every sum in
// a register. Each lane loads an eighth of A's block, and subgroup broadcasts hand it to the rest.
//
// The arithmetic is inlined by the template, since Mesa's inlining time grows with the square of the calls. Sums
// have names and not places in an array, which would double the time of a short matmul. The loop tests at its end,
// which takes a quarter of a `for` loop's time.
# include "matmul.wgsl"
# set k = parts[0].k
# set number = operands[0].computed
# set a, b = k.a, 1 - k.a
# set a_along_k, b_along_k = operands[a].along == "k", operands[b].along == "k"
# set rows, columns, terms = range(k.tile_rows), range(k.pack), range(k.depth)
// Where A is loaded along m: the rows in a load, and the first row of each load that a lane makes.
# set a_pack = operands[a].width
# set loaded_rows = [0] if k.shares else range(0, k.tile_rows, a_pack)
# set multiply_add = "fma(%s, %s, %s)" if number == "f32" else "%s * %s + %s"
// Terms past the end of k count as zero.
{% macro term(x, index) %}{{ "select(0, %s, k + %s < params.k_count)" | format(x, index) if k.ragged else x }}{% endmacro %}

struct Tile { batch: u32, row: u32, column: u32 }

fn tile_of(group: u32) -> Tile {
    let across = (params.n_count + {{ k.tile_columns - 1 }}u) / {{ k.tile_columns }}u;
    let down = (params.m_count + {{ k.tile_rows - 1 }}u) / {{ k.tile_rows }}u;
    let within = group % (across * down);
    return Tile(group / (across * down), within / across * {{ k.tile_rows }}u, within % across * {{ k.tile_columns }}u);
}

@compute @workgroup_size(8)
fn main(@builtin(workgroup_id) id: vec3<u32>, @builtin({{ "subgroup_invocation_id" if k.shares else "local_invocation_index" }}) lane: u32) {
    let group = group_index(id);
    if group >= params.groups { return; }
    let tile = tile_of(group);
    let column = tile.column + lane * {{ k.pack }}u;
    let a_origin = params.base{{ a }} + batch{{ a }}(tile.batch);
    let b_origin = params.base{{ b }} + batch{{ b }}(tile.batch);
    # if a_along_k
    # for r in rows if r % 8 == 0 or not k.shares
    let a_row{{ r }} = a_origin + m{{ a }}(min(tile.row + {{ r }}u{{ " + lane" if k.shares }}, params.m_count - 1u));
    # endfor
    # else
    # for r in loaded_rows
    let a_places{{ r }} = locate{{ a }}(tile.row + {{ "lane * %du" | format(a_pack) if k.shares else r }});
    # endfor
    # endif
    # for c in columns if b_along_k
    let b_column{{ c }} = b_origin + n{{ b }}(min(column + {{ c }}u, params.n_count - 1u));
    # else
    let b_places = locate{{ b }}(column);
    # endfor
    # for r in rows
    {% for c in columns %}var sum{{ r }}_{{ c }} = {{ number }}(); {% endfor %}
    # endfor

    var k = 0u;
    loop {
        // B's block: b{term}_{column}.
        # if b_along_k
        let b_places = locate{{ b }}(k);
        # for c in columns
        let b{{ c }} = load{{ b }}(b_column{{ c }}, b_places);
        {% for t in terms %}let b{{ t }}_{{ c }} = {{ term("b%d[%d]" | format(c, t), t) }}; {% endfor %}
        # endfor
        # else
        # for t in terms
        let b{{ t }} = load{{ b }}(b_origin + k{{ b }}(min(k + {{ t }}u, params.k_count - 1u)), b_places);
        {% for c in columns %}let b{{ t }}_{{ c }} = {{ term("b%d[%d]" | format(t, c), t) }}; {% endfor %}
        # endfor
        # endif

        // A's block: a{row}_{term}.
        # if a_along_k
        let a_places = locate{{ a }}(k);
        # for r in rows
        # set first = r // 8 * 8 if k.shares else r
        # if r == first
        let a{{ r }} = load{{ a }}(a_row{{ r }}, a_places);
        # endif
        # for t in terms
        # set own = term("a%d[%d]" | format(first, t), t)
        let a{{ r }}_{{ t }} = {{ "subgroupBroadcast(%s, %du)" | format(own, r % 8) if k.shares else own }};
        # endfor
        # endfor
        # else
        # for t in terms
        let a_term{{ t }} = a_origin + k{{ a }}(min(k + {{ t }}u, params.k_count - 1u));
        # for r in loaded_rows
        let rows{{ r }}_{{ t }} = load{{ a }}(a_term{{ t }}, a_places{{ r }});
        # endfor
        # for r in rows
        # set own = term("rows%d_%d[%d]" | format(0 if k.shares else r - r % a_pack, t, r % a_pack), t)
        let a{{ r }}_{{ t }} = {{ "subgroupBroadcast(%s, %du)" | format(own, r // a_pack) if k.shares else own }};
        # endfor
        # endfor
        # endif

        // A few columns at a time, so that their part of B stays in the processor's own registers.
        # for some in columns | batch(16 // k.depth)
        # for r in rows
        # for t in terms
        # for c in some
        sum{{ r }}_{{ c }} = {{ multiply_add | format("a%d_%d" | format(r, t), "b%d_%d" | format(t, c), "sum%d_%d" | format(r, c)) }};
        # endfor
        # endfor
        # endfor
        # endfor
        k += {{ k.depth }}u;
        continuing { break if k >= params.k_count; }
    }

    // Without this addition, LLVM gives each sum room for the 64-bit word that it ends in, and doubles the tile's stack.
    let zero = bitcast<{{ number }}>(params.zero);
    // A long epilogue is compiled for a few rows only, and each iteration shifts the next rows into their registers.
    var row = 0u;
    loop {
        # for r in range(k.finished_rows)
        finish_pack(tile.batch, tile.row + row + {{ r }}u, column, array({% for c in columns %}sum{{ r }}_{{ c }} + zero, {% endfor %}));
        # endfor
        # if k.finished_rows < k.tile_rows
        # for r in range(k.finished_rows, k.tile_rows)
        {% for c in columns %}sum{{ r - k.finished_rows }}_{{ c }} = sum{{ r }}_{{ c }}; {% endfor %}
        # endfor
        row += {{ k.finished_rows }}u;
        continuing { break if row >= {{ k.tile_rows }}u || tile.row + row >= params.m_count; }
        # else
        break;
        # endif
    }
}
