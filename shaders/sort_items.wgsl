// What the sorting shaders share. An item is a key and its index in the row. No two items of a row are equal, so
// every way of sorting them gives the one stable order.
//
// The first stage makes items from the elements `x`, and the others read `items`. The last stage may write `values`
// and `indices`, and the others write `results`.

alias Item = vec2<i32>;

// Padding, which sorts after every real item.
const NOTHING = Item(2147483647, 2147483647);

fn precedes(a: Item, b: Item) -> bool { return (a.x < b.x) | ((a.x == b.x) & (a.y < b.y)); }

# if FIRST or LAST
fn element(row: u32, index: u32) -> Element {
    return read_x(params.x_start + row * params.row_stride + index * params.stride);
}
# endif

fn load(row: u32, at: u32) -> Item {
    # if not FIRST
    return items[params.items_start / 2u + row * params.len + at];
    # elif FLOATS
    // Integers in the floats' order, with one zero, and one NaN above infinity.
    let value = element(row, at);
    let size = i32(magnitude_bits(value));
    let key = select(select(size, -size, bitcast<i32>(value) < 0), 0x7fffffff, is_nan(value));
    return Item(key ^ bitcast<i32>(params.flip), i32(at));
    # else
    let value = element(row, at);
    let key = select(value, value + i32(params.wrap), value < 0);
    return Item(key ^ bitcast<i32>(params.flip), i32(at));
    # endif
}

fn store(row: u32, at: u32, item: Item) {
    if at >= params.result_len { return; }
    let place = row * params.result_len + at;
    # if LAST
    write_values(params.values_start + place, element(row, u32(item.y)));
    indices[params.indices_start + place] = item.y;
    # else
    results[params.results_start / 2u + place] = item;
    # endif
}
