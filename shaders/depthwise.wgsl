// Depthwise convolution: groups of one input channel, which are too thin for tiles. An invocation makes one result,
// and neighbouring invocations have neighbouring channels.
# include "windows.wgsl"

fn source_value(image: u32, channel: u32, place: vec2<u32>) -> f32 {
    if !in_source(place) { return 0.0; }
    return read_source(params.source_start + image * params.image_stride + channel * params.channel_stride + source_offset(place));
}

fn pixel_sum(pixel: u32, output: u32) -> f32 {
    let image = divide(pixel, divisor(params.result_height * params.result_width));
    let place = divide(image.y, divisor(params.result_width));
    let phase = phase_at(select(vec2(0u), place % strides(), TRANSPOSED));
    let corner = phase.first_source + select(place, place / strides(), TRANSPOSED) * phase.window_step;
    var sum = 0.0;
    // Transposed, each of a group's filters adds to its one channel.
    for (var i = 0u; i < params.channels; i++) {
        let channel = output / params.outputs * params.channels + i;
        let weights = params.other_start + select(output, channel, TRANSPOSED) * params.taps_down * params.taps_across;
        for (var down = 0u; down < phase.taps.x; down++) {
            for (var across = 0u; across < phase.taps.y; across++) {
                let tap = vec2(down, across);
                sum += source_value(image.x, channel, corner + tap * phase.reach) * read_other(weights + tap_number(phase, tap));
            }
        }
    }
    return sum;
}

fn tap_sum(part: u32, tap: u32, output: u32) -> f32 {
    let phase = phase_at(vec2(0u));
    let corner = phase.first_source + vec2(tap / params.taps_across, tap % params.taps_across) * phase.reach;
    let channel = output / params.outputs;
    let end = min((part + 1u) * params.part_len, params.images * params.windows_down * params.windows_across);
    var sum = 0.0;
    for (var index = part * params.part_len; index < end; index++) {
        let window = window_at(index);
        let slope = read_other(params.other_start + index * params.channel_groups * params.outputs + output);
        sum += slope * source_value(window.image, channel, corner + window.place * phase.window_step);
    }
    return sum;
}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) id: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    let index = group_index(id) * THREADS + thread;
    if index >= params.results { return; }
    let outputs = params.channel_groups * params.outputs;
    let line = index / outputs;
    let output = index % outputs;
    if BY_FILTERS {
        let taps = params.taps_down * params.taps_across;
        write_result((line / taps * outputs + output) * taps + line % taps, tap_sum(line / taps, line % taps, output));
    } else {
        write_result(index, pixel_sum(line, output));
    }
}
