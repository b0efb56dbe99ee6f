// Elementwise ops and reductions, fused: a program of scalar ops over rows, with a loop over a row's columns for
// each round of reductions. Plain elementwise work has no loop; a softmax has three.
//
// An invocation handles packs of neighbouring elements, either across columns or across rows. A team of invocations
// shares each row; a workgroup has several teams. A team of one goes on to further rows. A row that is one pack for
// each member needs no loop, and stays in registers from one round to the next.
# include "operands.wgsl"
# from "program.wgsl" import combine, compute, write
# set threads = parts[0].k.threads

var<workgroup> exchange: array<u32, {{ threads }}>;

// The word of the invocation whose number differs from this one's by the bit `distance`.
fn partner(word: u32, local: u32, distance: u32) -> u32 {
    workgroupBarrier();
    exchange[local] = word;
    workgroupBarrier();
    return exchange[local ^ distance];
}

# for part in parts
# set s, k, values = part.s, part.k, part.values
# set row_width = 1 if k.across else k.width
# set column_width = k.width if k.across else 1
fn work{{ s }}(row: u32, member: u32, local: u32, live: bool) {
    const TEAM = {{ k.team }}u;
    const TEAMS = {{ threads // k.team }}u;
    var column = member * {{ k.chunk if k.across else 1 }}u;
    # for i in part.operands
    # set x = operands[i]
    let origin{{ i }} = params.base{{ i }}{% if x.along == "column" %} + row{{ i }}(row){% endif %};
    # if x.along == "row" or k.whole_rows
    let places{{ i }} = locate{{ i }}({{ "row" if x.along == "row" else "column" }});
    # endif
    # endfor
    # for pass in part.loops

{{ compute(values, pass.before, row_width) }}
    # for id in pass.reduces
    # for e in range(row_width)
    var v{{ id }}_{{ e }} = {{ values[id].identity }};
    # endfor
    # endfor
    # if not k.whole_rows
    column = member * {{ column_width }}u + (local & params.zero);
    if live { loop {
        # for i in part.operands
        # if operands[i].along == "column"
        let places{{ i }} = locate{{ i }}(column);
        # elif not k.across
        let origin{{ i }} = params.base{{ i }} + column{{ i }}(column);
        # endif
        # endfor
    # endif
{{ compute(values, pass.fresh if k.whole_rows else pass.body, k.width) | indent(4, true) }}
        # for id in pass.reduces
        # set value = values[id]
        # if k.across
        // The pack is combined in pairs first, so that the loop carries one total.
        # for e in range(k.width)
        var part{{ id }}_{{ e }} = {{ value.input | replace("@", e | string) }};
        # if k.whole_rows and k.team > 1
        if column + {{ e // k.chunk * k.chunk }}u * TEAM >= params.column_count{{ s }} { part{{ id }}_{{ e }} = {{ value.identity }}; }
        # endif
        # endfor
        # for reach in [1, 2, 4, 8, 16]
        # for e in range(0, k.width, 2 * reach) if e + reach < k.width
        part{{ id }}_{{ e }} = {{ combine(value, "part%d_%d" | format(id, e), "part%d_%d" | format(id, e + reach)) }};
        # endfor
        # endfor
        v{{ id }}_0 = {{ combine(value, "v%d_0" | format(id), "part%d_0" | format(id)) }};
        # else
        # for e in range(k.width)
        v{{ id }}_{{ e }} = {{ combine(value, "v%d_%d" | format(id, e), value.input | replace("@", e | string)) }};
        # endfor
        # endif
        # endfor
        if live {
{{ write(values, pass.stores, k.width, "column" if k.across else "row") | indent(8, true) }}
        }
    # if not k.whole_rows
        column += TEAM * {{ column_width }}u;
        continuing { break if column >= params.column_count{{ s }}; }
    } }
    # endif
    # for id in pass.reduces
    # set value = values[id]
    # for e in range(row_width)
    # set total = "v" ~ id ~ "_" ~ e
    // Each step combines with a partner twice as far away, and leaves the whole team with the same total.
    # for step in [1, 2, 4, 8, 16, 32, 64, 128] if step < k.team
    # if step < k.shuffled
    { let other = subgroupShuffleXor({{ total }}, {{ step }}u);
    # else
    { let other = bitcast<{{ value.computed }}>(partner(bitcast<u32>({{ total }}), local, {{ step }}u{{ "" if k.across else " * TEAMS" }}));
    # endif
      {{ total }} = {{ combine(value, total, "other") }}; }
    # endfor
    # endfor
    # endfor
    # endfor

    if live && member == 0u {
{{ compute(values, part.after, row_width) | indent(4, true) }}
{{ write(values, part.stores, row_width, "row") | indent(4, true) }}
    }
}

fn run{{ s }}(group: u32, local: u32) {
    const TEAM = {{ k.team }}u;
    const TEAMS = {{ threads // k.team }}u;
    let packs = params.row_count{{ s }} / {{ row_width }}u;
    # if k.team == 1
    var pack = group * TEAMS * params.steps{{ s }} + local;
    let end = min(packs, (group + 1u) * TEAMS * params.steps{{ s }});
    if pack >= end { return; }
    loop {
        work{{ s }}(pack * {{ row_width }}u, 0u, local, true);
        pack += TEAMS;
        continuing { break if pack >= end; }
    }
    # else
    // Neighbouring invocations read neighbouring elements. Those past the last row stay for the barriers. Where a row
    // is held in registers, spare places load what others may be overwriting: that saves a branch, and is never used.
    let pack = group * TEAMS + {{ "local / TEAM" if k.across else "local % TEAMS" }};
    work{{ s }}(min(pack, packs - 1u) * {{ row_width }}u, {{ "local % TEAM" if k.across else "local / TEAMS" }}, local, pack < packs);
    # endif
}

# endfor
@compute @workgroup_size({{ threads }})
fn main(
    @builtin(workgroup_id) id: vec3<u32>,
    # if parts | map(attribute="k.shuffled") | max > 1
    @builtin(subgroup_id) subgroup: u32,
    @builtin(subgroup_size) lanes: u32,
    @builtin(subgroup_invocation_id) lane: u32,
) {
    // Nothing promises that lanes follow the workgroup's own numbering.
    let local = subgroup * lanes + lane;
    # else
    @builtin(local_invocation_index) local: u32,
) {
    # endif
    let share = share_of(id);
    if !share.exists { return; }
    # for part in parts
    {{ "else " if not loop.first }}{{ "if share.part == %du " | format(loop.index0) if not loop.last }}{ run{{ part.s }}(share.group, local); }
    # endfor
}
