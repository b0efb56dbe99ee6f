// Where a convolution's windows lie. Pairs are (down, across). Places in the padding wrap around, and so fail the
// test against the source's size.
//
// A TRANSPOSED convolution gathers too. Its results fall into stride × stride phases, each of which is a plain
// convolution with the taps that reach it.

// Divides by multiplying. It is exact while the quotient is below 2²⁰.
struct Divisor { size: u32, inverse: f32 }

fn divisor(size: u32) -> Divisor { return Divisor(max(size, 1u), 1.0 / f32(max(size, 1u))); }

// The quotient and the remainder.
fn divide(index: u32, by: Divisor) -> vec2<u32> {
    let guess = u32(f32(index) * by.inverse);
    let rest = bitcast<i32>(index - guess * by.size);
    let quotient = guess + u32(rest >= i32(by.size)) - u32(rest < 0);
    return vec2(quotient, index - quotient * by.size);
}

fn strides() -> vec2<u32> { return vec2(params.stride_down, params.stride_across); }
fn all_taps() -> vec2<u32> { return vec2(params.taps_down, params.taps_across); }
fn window_counts() -> vec2<u32> { return vec2(params.windows_down, params.windows_across); }

struct Phase {
    // Window w begins at `first_source + w * window_step`, and its result is at `first_result + w * result_step`.
    first_source: vec2<u32>,
    window_step: vec2<u32>,
    first_result: vec2<u32>,
    result_step: vec2<u32>,
    // Its tap t is `t * reach` further on, and is the filter's `first_tap + t * tap_step`.
    taps: vec2<u32>,
    reach: vec2<u32>,
    first_tap: vec2<u32>,
    tap_step: vec2<u32>,
}

fn phase_at(first_result: vec2<u32>) -> Phase {
    let padding = vec2(params.padding_down, params.padding_across);
    let dilation = vec2(params.dilation_down, params.dilation_across);
    if !TRANSPOSED { return Phase(vec2(0u) - padding, strides(), vec2(0u), vec2(1u), all_taps(), dilation, vec2(0u), vec2(1u)); }

    let padded = first_result + padding;
    let tap_step = vec2(params.tap_step_down, params.tap_step_across);
    var first_tap = all_taps();
    for (var tap = 0u; tap < max(min(tap_step.x, all_taps().x), min(tap_step.y, all_taps().y)); tap++) {
        first_tap = select(first_tap, min(first_tap, vec2(tap)), tap * dilation % strides() == padded % strides());
    }
    let taps = (all_taps() - first_tap + tap_step - 1u) / tap_step;
    let first_source = padded / strides() - first_tap * dilation / strides();
    return Phase(first_source, vec2(1u), first_result, strides(), taps, vec2(0u) - tap_step * dilation / strides(), first_tap, tap_step);
}

// The image and the place of a window, from its number.
struct Window { image: u32, place: vec2<u32> }

fn window_at(index: u32) -> Window {
    let image = divide(index, divisor(params.windows_down * params.windows_across));
    return Window(image.x, divide(image.y, divisor(params.windows_across)));
}

fn in_source(place: vec2<u32>) -> bool { return all(place < vec2(params.source_height, params.source_width)); }

fn source_offset(place: vec2<u32>) -> u32 { return place.x * params.row_stride + place.y * params.pixel_stride; }

// The place of a tap in filters of `[out, down, across, channel]`, counted in channels.
fn tap_number(phase: Phase, tap: vec2<u32>) -> u32 {
    let place = phase.first_tap + tap * phase.tap_step;
    return place.x * params.taps_across + place.y;
}
