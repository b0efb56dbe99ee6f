// A convolution, its transpose or its filters' gradient, as an implicit GEMM on `tile.wgsl`: the im2col matrix is never
// stored.
//
//   - The first two have a row for each window, a column for each output channel, and a term for each tap and source
//     channel. A is the windows of `source`, and B is `other`: the filters, as `[out, down, across, channel]`.
//   - BY_FILTERS has a row for each output channel, a column for each tap and source channel, and a term for each window
//     of one part. A is `other`, the result's gradient, in NHWC. B is the windows.
# if SIDE
diagnostic(off, derivative_uniformity);
# endif
# include "tile.wgsl"
# include "windows.wgsl"
# from "tile_walk.wgsl" import walk

struct Tile { row: u32, column: u32, terms: u32, live: bool, group: u32, part: u32, phase: Phase }

// A distance in `source`, and the distance down and across that it includes.
struct Reach { offset: u32, place: vec2<u32> }

fn all_windows() -> u32 { return params.images * params.windows_down * params.windows_across; }
fn window_len(phase: Phase) -> u32 { return phase.taps.x * phase.taps.y * params.channels; }

fn window_reach(tile: Tile, index: u32) -> Reach {
    let window = window_at(index);
    let place = tile.phase.first_source + window.place * tile.phase.window_step;
    let image = params.source_start + window.image * params.image_stride;
    return Reach(image + tile.group * params.channels * params.channel_stride + source_offset(place), place);
}

// The tap, down and across, and the channel of an element of a window.
fn tap_at(tile: Tile, index: u32) -> vec3<u32> {
    let tap = divide(index, divisor(params.channels));
    return vec3(divide(tap.x, divisor(tile.phase.taps.y)), tap.y);
}

fn tap_reach(tile: Tile, index: u32) -> Reach {
    let tap = tap_at(tile, index);
    let place = tap.xy * tile.phase.reach;
    return Reach(tap.z * params.channel_stride + source_offset(place), place);
}

fn source_item(tile: Tile, window: Reach, tap: Reach) -> SourceItem {
    if tile.terms == 0u || !in_source(window.place + tap.place) { return SourceItem(0); }
    let at = (window.offset + tap.offset) / SOURCE_PACK;
    return {{ "source[at]" if SOURCE_PACK > 1 else "read_source(at)" }};
}

fn other_item(at: u32) -> OtherItem { return {{ "other[at / OTHER_PACK]" if OTHER_PACK > 1 else "read_other(at)" }}; }

// Each operand has a place along M or N, and loads an item there for each k. Past the end, it repeats the start.
fn or_first(index: u32, count: u32) -> u32 { return select(index, 0u, index >= count); }

# if BY_FILTERS
alias APlace = u32;
alias BPlace = Reach;

fn a_place(tile: Tile, row: u32) -> u32 { return params.other_start + tile.group * params.outputs + or_first(row, params.outputs); }

fn a_item(tile: Tile, place: u32, term: u32) -> OtherItem {
    return other_item(place + (tile.part * params.part_len + term) * params.channel_groups * params.outputs);
}

fn b_place(tile: Tile, column: u32) -> Reach { return tap_reach(tile, or_first(column, window_len(tile.phase))); }

fn b_item(tile: Tile, tap: Reach, term: u32) -> SourceItem {
    return source_item(tile, window_reach(tile, tile.part * params.part_len + term), tap);
}
# else
alias APlace = Reach;
alias BPlace = u32;

fn a_place(tile: Tile, row: u32) -> Reach { return window_reach(tile, or_first(row, all_windows())); }

fn a_item(tile: Tile, window: Reach, term: u32) -> SourceItem { return source_item(tile, window, tap_reach(tile, term)); }

fn b_place(tile: Tile, column: u32) -> u32 {
    let filter_len = params.taps_down * params.taps_across * params.channels;
    let group_start = params.other_start + tile.group * params.outputs * filter_len;
    return group_start + or_first(column, params.outputs) * select(filter_len, 1u, TRANSPOSED);
}

fn b_item(tile: Tile, place: u32, term: u32) -> OtherItem {
    if !TRANSPOSED { return other_item(place + term); }
    if tile.terms == 0u { return OtherItem(0); }
    let tap = tap_at(tile, term);
    let line = tap.z * params.taps_down * params.taps_across + tap_number(tile.phase, tap.xy);
    return other_item(place + line * params.outputs);
}
# endif

// An item is a whole pack where the channels allow it, and otherwise half of one or a single element.
# for x, X, k_major, is_source in [("a", "A", A_K_MAJOR, not BY_FILTERS), ("b", "B", B_K_MAJOR, BY_FILTERS)]
# set Item, width = ("SourceItem", SOURCE_PACK) if is_source else ("OtherItem", OTHER_PACK)
# set starts = range(0, PACK, width)
alias {{ X }}Side = array<{{ X }}Place, {{ 1 if k_major else starts | length }}>;
alias {{ X }}Fetched = array<{{ Item }}, {{ starts | length }}>;

fn {{ x }}_side(tile: Tile, index: u32, within: u32) -> {{ X }}Side {
    var places: {{ X }}Side;
    # for e in ([0] if k_major else starts)
    places[{{ loop.index0 }}] = {{ x }}_place(tile, index + {{ e }}u);
    # endfor
    return places;
}

fn {{ x }}_fetch(tile: Tile, side: {{ X }}Side, first: u32, within: u32) -> {{ X }}Fetched {
    let term = first + within;
    var fetched: {{ X }}Fetched;
    # for e in starts
    # set later_term = "or_first(term + %du, tile.terms)" | format(e)
    fetched[{{ loop.index0 }}] = {{ x }}_item(tile, side[{{ 0 if k_major else loop.index0 }}], {{ later_term if k_major and e > 0 else "term" }});
    # endfor
    return fetched;
}

fn {{ x }}_pack(x: {{ X }}Fetched) -> Pack {
    # if SIDE and width == 1
    return Pack({% for e in range(0, 8, 2) %}pack2x16float(vec2(x[{{ e }}], x[{{ e + 1 }}])), {% endfor %});
    # elif SIDE
    return Pack({% for e in starts %}x[{{ loop.index0 }}], {% endfor %});
    # elif width == 1
    return bitcast<Pack>(vec4(x[0], x[1], x[2], x[3]));
    # else
    return bitcast<Pack>({{ "x[0]" if (SourceItem if is_source else OtherItem) == "vec4<f32>" else "unpack_quad(x[0])" }});
    # endif
}

# endfor
{{ walk("", [TRANSPOSES and not A_K_MAJOR, TRANSPOSES and not B_K_MAJOR]) }}

// The rows and columns of the matmul.
fn product_size() -> vec2<u32> {
    if BY_FILTERS { return vec2(params.outputs, params.taps_down * params.taps_across * params.channels); }
    return vec2(all_windows(), params.outputs);
}

fn finish(tile: Tile, row: u32, column: u32, sums: vec4<f32>) {
    let size = product_size();
    if !tile.live || row >= size.x || column >= size.y { return; }
    var line = (tile.part * params.channel_groups + tile.group) * size.x + row;
    if !BY_FILTERS { line = row * params.channel_groups + tile.group; }
    if TRANSPOSED {
        let window = window_at(row);
        let place = tile.phase.first_result + window.place * tile.phase.result_step;
        if any(place >= vec2(params.result_height, params.result_width)) { return; }
        line = ((window.image * params.result_height + place.x) * params.result_width + place.y) * params.channel_groups + tile.group;
    }
    # if RESULT_PACK > 1
    write_result((line * size.y + column) / 4u, sums);
    # else
    for (var i = 0u; i < 4u; i++) {
        if column + i < size.y { write_result(line * size.y + column + i, sums[i]); }
    }
    # endif
}

@compute @workgroup_size(THREADS)
fn main(
    @builtin(workgroup_id) id: vec3<u32>,
    @builtin(local_invocation_index) thread: u32,
    {{ "@builtin(subgroup_id) subgroup: u32," if SIDE }}
) {
    let index = min(group_index(id), params.groups - 1u);
    let size = product_size();
    let tiles = tiles_in(size.x, size.y);
    let corner = tile_corner(index % tiles, size.x, size.y);
    let group = index / tiles % params.channel_groups;
    // A part of the windows, or a phase.
    let part = index / tiles / params.channel_groups;
    let phase = phase_at(vec2(part / params.stride_across, part % params.stride_across));
    let terms = select(window_len(phase), min(params.part_len, all_windows() - part * params.part_len), BY_FILTERS);
    let tile = Tile(corner.x, corner.y, terms, index == group_index(id), group, part, phase);
    {{ "clear_sums(thread);" if SIDE else "let subgroup = 0u;" }}
    add_products(tile, thread, subgroup);
    finish_tile(tile, thread, subgroup);
}
