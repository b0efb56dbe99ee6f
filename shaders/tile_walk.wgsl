// The K loop of `tile.wgsl`, for the pair of operands whose names end in `s`.
# macro walk(s, transposed)
# for x, X, SIZE, start in [("a", "A", "TILE_ROWS", "row"), ("b", "B", "TILE_COLUMNS", "column")]
var<private> {{ x }}_sides{{ s }}: array<{{ X }}Side{{ s }}, {{ X }}_PACKS>;
var<private> {{ x }}_next{{ s }}: array<{{ X }}Fetched{{ s }}, {{ X }}_PACKS>;

fn find_{{ x }}{{ s }}(tile: Tile, thread: u32) {
    for (var i = 0u; i < {{ X }}_PACKS; i++) {
        let place = pack_place(thread, i, {{ SIZE }}, {{ X }}_K_MAJOR);
        {{ x }}_sides{{ s }}[i] = {{ x }}_side{{ s }}(tile, tile.{{ start }} + place.x, place.y);
    }
}

fn fetch_{{ x }}{{ s }}(tile: Tile, thread: u32, first: u32, ragged: bool) {
    for (var i = 0u; i < {{ X }}_PACKS; i++) {
        let within = pack_place(thread, i, {{ SIZE }}, {{ X }}_K_MAJOR).y;
        // A term past the end goes back to the first.
        let start = select(first, 0u - within, ragged && first + within >= tile.terms);
        {{ x }}_next{{ s }}[i] = {{ x }}_fetch{{ s }}(tile, {{ x }}_sides{{ s }}[i], start, within);
    }
}

fn stage_{{ x }}{{ s }}(thread: u32, copy: u32, terms: u32, ragged: bool) {
    if {{ X }}_MOVERS < THREADS && thread >= {{ X }}_MOVERS { return; }
    var earlier = Pack(0);
    for (var i = 0u; i < {{ X }}_PACKS; i++) {
        let place = pack_place(thread, i, {{ SIZE }}, {{ X }}_K_MAJOR);
        var pack = {{ x }}_pack{{ s }}({{ x }}_next{{ s }}[i]);
        if ragged { pack = before_end(pack, place.y, terms, {{ X }}_K_MAJOR); }
        # if transposed[loop.index0]
        if i % 2u == 1u { put_transposed_{{ x }}(copy, place - vec2(0u, 1u), earlier, pack); }
        earlier = pack;
        # else
        put_{{ x }}(copy, place, pack);
        # endif
    }
}

# endfor
fn add_products{{ s }}(tile: Tile, thread: u32, subgroup: u32) {
    // Spare invocations load what another does, which keeps the loads free of branches.
    let a_thread = thread % A_MOVERS;
    let b_thread = thread % B_MOVERS;
    find_a{{ s }}(tile, a_thread);
    find_b{{ s }}(tile, b_thread);
    // The last step, which may be ragged, goes first. Then the loop tests no bounds.
    let whole = (max(tile.terms, 1u) - 1u) / DEPTH * DEPTH;
    fetch_a{{ s }}(tile, a_thread, whole, true);
    fetch_b{{ s }}(tile, b_thread, whole, true);
    stage_a{{ s }}(thread, 0u, tile.terms - whole, true);
    stage_b{{ s }}(thread, 0u, tile.terms - whole, true);
    var copy = 0u;
    for (var first = 0u; ; first += DEPTH) {
        workgroupBarrier();
        if first < whole {
            fetch_a{{ s }}(tile, a_thread, first, false);
            fetch_b{{ s }}(tile, b_thread, first, false);
        }
        multiply_step(copy, thread, subgroup);
        if first >= whole { break; }
        if COPIES == 1u { workgroupBarrier(); }
        copy = (copy + 1u) % COPIES;
        stage_a{{ s }}(thread, copy, DEPTH, false);
        stage_b{{ s }}(thread, copy, DEPTH, false);
    }
}
# endmacro
