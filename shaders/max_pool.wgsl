// Max-pooling of images as [outer, down, across, inner], or its gradient. An invocation writes one element.
//
// The forward pass notes each maximum's place in its image. The gradient of an element is then the sum over the
// windows that cover it, and whose maximum it is. Padding is never visited, so it cannot win.

fn load(outer: u32, place: vec2<u32>, inner: u32) -> f32 {
    let within = place.x * params.down_stride + place.y * params.across_stride;
    return read_x(params.x_start + outer * params.outer_stride + within + inner * params.inner_stride);
}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) id: vec3<u32>, @builtin(local_invocation_index) local: u32) {
    let image = vec2(params.height, params.width);
    let windows = vec2(params.windows_down, params.windows_across);
    let size = vec2(params.size_down, params.size_across);
    let stride = vec2(params.step_down, params.step_across);
    let padding = vec2(params.padding_down, params.padding_across);

    let invocation = group_index(id) * THREADS + local;
    let sides = select(windows, image, GRADIENT);
    let inner = invocation % params.inner;
    let pixel = invocation / params.inner;
    let own = vec2(pixel / sides.y % sides.x, pixel % sides.y);
    let outer = pixel / sides.y / sides.x;
    if outer >= params.outer { return; }

    # if GRADIENT
    let padded = own + padding;
    let first = (max(padded + stride, size) - size) / stride;
    let end = min(padded / stride + 1u, windows);
    var result = 0.0;
    for (var down = first.x; down < end.x; down++) {
        for (var across = first.y; across < end.y; across++) {
            let window = ((outer * windows.x + down) * windows.y + across) * params.inner + inner;
            if u32(places[params.places_start + window]) == own.x * image.y + own.y {
                result += load(outer, vec2(down, across), inner);
            }
        }
    }
    # else
    let first = max(own * stride, padding) - padding;
    let end = min(own * stride + size - padding, image);
    var result = minus_infinity();
    var place = first.x * image.y + first.y;
    for (var down = first.x; down < end.x; down++) {
        for (var across = first.y; across < end.y; across++) {
            let value = load(outer, vec2(down, across), inner);
            let wins = !is_nan(result) & (is_nan(value) | (value > result));
            result = pick(result, value, wins);
            place = select(place, down * image.y + across, wins);
        }
    }
    # if PLACES
    places[params.places_start + invocation] = i32(place);
    # endif
    # endif
    write_y(params.y_start + invocation, result);
}
