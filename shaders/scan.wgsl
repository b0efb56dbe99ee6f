// Cumulative sums or products along the middle axis of [outer, len, inner].
//
// The axis is split into parts. The first dispatch writes each part's total, the second makes those running totals, and
// the third runs through each part from the total before it. An axis of one part needs only the third.
// LANES invocations share a part, and take SHARE neighbours each at a time.

// What is known of a stretch of elements. It is made so that no stretch can overflow where the plain order would not.
alias State = vec2<i32>;

# if not FLOATS
const EMPTY = State({{ 1 if PRODUCT else 0 }}, 0);
fn state_of(value: i32) -> State { return State(value, 0); }
fn combine(a: State, b: State) -> State { return a {{ "*" if PRODUCT else "+" }} b; }
fn value_of(state: State) -> i32 { return state.x; }
# elif PRODUCT
// The bits of a mantissa from 1 to 2, and an exponent. Zero, infinity and NaN are their own mantissas.
const EMPTY = State(0x3f800000, 0);
const FAR = 1 << 29;

fn exponent_field(bits: i32) -> i32 { return (bits & i32(params.infinity)) >> 23u; }
fn is_plain(bits: i32) -> bool { return (exponent_field(bits) != 0) & (exponent_field(bits) != 0xff); }

fn state_of(value: f32) -> State {
    let bits = bitcast<i32>(value);
    let exponent = select(0, exponent_field(bits) - 127, is_plain(bits));
    return State(bits - (exponent << 23u), exponent);
}

fn combine(a: State, b: State) -> State {
    return state_of(bitcast<f32>(a.x) * bitcast<f32>(b.x)) + State(0, clamp(a.y + b.y, -FAR, FAR));
}

fn value_of(state: State) -> f32 {
    let signed_zero = bitcast<u32>(state.x) & 0x80000000u;
    let in_range = select(bitcast<u32>(state.x + (state.y << 23u)), signed_zero, state.y < -126);
    let bits = select(in_range, signed_zero | params.infinity, state.y > 127);
    return bitcast<f32>(select(bitcast<u32>(state.x), bits, is_plain(state.x)));
}
# else
// The bits of the sum, and of the sum of the elements scaled down, which stands in for it once it has overflowed.
const EMPTY = State(0, 0);
const HEADROOM = 4294967296.0;

fn state_of(value: f32) -> State { return bitcast<State>(vec2(value, value / HEADROOM)); }
fn combine(a: State, b: State) -> State { return bitcast<State>(bitcast<vec2<f32>>(a) + bitcast<vec2<f32>>(b)); }

fn value_of(state: State) -> f32 {
    let sums = bitcast<vec2<f32>>(state);
    return pick(sums.x, sums.y * HEADROOM, magnitude_bits(sums.x) >= 0x7f800000u);
}
# endif

fn load(place: u32) -> State {
    # if OF_TOTALS
    return x[params.x_start / 2u + place];
    # else
    return state_of(x[params.x_start + place]);
    # endif
}

# if LANES > 1
var<workgroup> reached: array<State, 2u * LANES>;

// The totals of the lanes before this one, and of them all. The rounds use the two halves of `reached` in turn.
fn across_lanes(own: State, lane: u32) -> array<State, 2> {
    var total = own;
    var side = 0u;
    reached[lane] = total;
    workgroupBarrier();
    for (var reach = 1u; reach < LANES; reach *= 2u) {
        if lane >= reach { total = combine(reached[side + lane - reach], total); }
        side = LANES - side;
        reached[side + lane] = total;
        workgroupBarrier();
    }
    let totals = array(select(EMPTY, reached[side + max(lane, 1u) - 1u], lane > 0u), reached[side + LANES - 1u]);
    workgroupBarrier();
    return totals;
}
# else
fn across_lanes(own: State, lane: u32) -> array<State, 2> { return array(EMPTY, own); }
# endif

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) id: vec3<u32>, @builtin(local_invocation_index) local: u32) {
    let job = group_index(id){{ "" if LANES > 1 else " * THREADS + local" }};
    let lane = local % LANES;
    let inner = job % params.inner;
    let part = job / params.inner % params.parts;
    let outer = job / params.inner / params.parts;
    if outer >= params.outer { return; }
    let origin = outer * params.outer_stride + inner * params.inner_stride;
    let slot = (outer * params.inner + inner) * params.parts + part;
    let end = min((part + 1u) * params.part_len, params.len);

    var carry = EMPTY;
    # if CARRIES
    if part > 0u { carry = carries[params.carries_start / 2u + slot - 1u]; }
    # endif
    for (var start = part * params.part_len; start < end; start += LANES * SHARE) {
        let first = start + lane * SHARE;
        var own: array<State, SHARE>;
        var total = EMPTY;
        for (var at = 0u; at < SHARE; at++) {
            let state = load(origin + min(first + at, end - 1u) * params.stride);
            total = combine(total, select(EMPTY, state, first + at < end));
            own[at] = total;
        }
        let totals = across_lanes(total, lane);
        # if not TOTALS
        let before = combine(carry, totals[0]);
        for (var at = 0u; at < SHARE; at++) {
            if first + at < end {
                let place = (outer * params.len + first + at) * params.inner + inner;
                # if OF_TOTALS
                y[params.y_start / 2u + place] = combine(before, own[at]);
                # else
                y[params.y_start + place] = value_of(combine(before, own[at]));
                # endif
            }
        }
        # endif
        carry = combine(carry, totals[1]);
    }
    # if TOTALS
    if lane == 0u { y[params.y_start / 2u + slot] = carry; }
    # endif
}
