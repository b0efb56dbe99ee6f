// Stable scalar functions, for the table in `src/kernel/scalar.rs`.
//
// Drivers may assume that no float is NaN or infinite, so those are tested and made by their bits. The mask is
// data, or Metal's fast math could see a test for NaN in it and fold that away.

fn magnitude_bits(x: f32) -> u32 { return bitcast<u32>(x) & (0x7fffffffu | params.zero); }
fn is_nan(x: f32) -> bool { return magnitude_bits(x) > 0x7f800000u; }
fn is_inf(x: f32) -> bool { return magnitude_bits(x) == 0x7f800000u; }
fn ordered(x: f32, y: f32) -> bool { return max(magnitude_bits(x), magnitude_bits(y)) <= 0x7f800000u; }

// The bits are data, because WGSL forbids a constant that is not finite.
fn infinity() -> f32 { return bitcast<f32>(params.infinity); }
fn minus_infinity() -> f32 { return bitcast<f32>(params.infinity | 0x80000000u); }
fn not_a_number() -> f32 { return bitcast<f32>(params.infinity | 0x400000u); }

// x - y, rounded before anything else is done with it. Fast math would turn (x - top) - log_sum into
// x - (top + log_sum), which loses what the centring kept. It cannot see through the bits.
fn difference(x: f32, y: f32) -> f32 { return bitcast<f32>(bitcast<u32>(x - y) | params.zero); }
fn differences(x: vec4f, y: vec4f) -> vec4f { return bitcast<vec4f>(bitcast<vec4u>(x - y) | vec4(params.zero)); }

// A choice between floats that is made on their bits, so that it cannot become a native min or max.
fn pick(if_false: f32, if_true: f32, condition: bool) -> f32 {
    return bitcast<f32>(select(bitcast<u32>(if_false), bitcast<u32>(if_true), condition));
}

fn keep_nan(x: f32, result: f32) -> f32 { return pick(result, x, is_nan(x)); }
fn with_sign_of(size: f32, x: f32) -> f32 { return bitcast<f32>(bitcast<u32>(size) | (bitcast<u32>(x) & 0x80000000u)); }
fn maximum(x: f32, y: f32) -> f32 { return pick(y, x, is_nan(x) | (!is_nan(y) & (x >= y))); }
fn minimum(x: f32, y: f32) -> f32 { return pick(y, x, is_nan(x) | (!is_nan(y) & (x <= y))); }
fn sign_of(x: f32) -> f32 { return pick(sign(x), 0.0, is_nan(x)); }

fn to_int(x: f32) -> i32 { return select(select(i32(x), 2147483647, x >= 2147483648.0), 0, is_nan(x)); }

fn exp_of(x: f32) -> f32 {
    return keep_nan(x, pick(pick(exp(x), infinity(), x > 88.7228), 0.0, x < -87.3));
}

// 2 atanh(s), which is log((1 + s) / (1 - s)), for small s.
fn log_ratio(s: f32) -> f32 {
    let q = s * s;
    return s * (2.0 + q * (2.0 / 3.0 + q * (2.0 / 5.0 + q * (2.0 / 7.0 + q * (2.0 / 9.0)))));
}

// WGSL bounds only the absolute error of log near 1, so a series takes over there.
fn log_of(x: f32) -> f32 {
    let finite = pick(log(x), log_ratio((x - 1.0) / (x + 1.0)), abs(x - 1.0) < 0.25);
    let signed = pick(pick(finite, x, is_inf(x)), not_a_number(), x < 0.0);
    return keep_nan(x, pick(signed, minus_infinity(), x == 0.0));
}

fn log1p(x: f32) -> f32 { return pick(log_of(1.0 + x), log_ratio(x / (2.0 + x)), magnitude_bits(x) < 0x3e800000u); }

fn expm1(x: f32) -> f32 {
    let tail = 1.0 / 24.0 + x * (1.0 / 120.0 + x * (1.0 / 720.0 + x * (1.0 / 5040.0)));
    return pick(exp_of(x) - 1.0, x * (1.0 + x * (0.5 + x * (1.0 / 6.0 + x * tail))), magnitude_bits(x) < 0x3e800000u);
}

fn tanh_of(x: f32) -> f32 {
    let q = x * x;
    let near_zero = x * (1.0 + q * (-1.0 / 3.0 + q * (2.0 / 15.0 + q * (-17.0 / 315.0 + q * (62.0 / 2835.0)))));
    let far = with_sign_of(1.0 - 2.0 / (exp(2.0 * min(abs(x), 20.0)) + 1.0), x);
    return keep_nan(x, pick(far, near_zero, abs(x) < 0.3));
}

// |x| / 2π less its whole part, in units of 2⁻³², for |x| from 0.5. In integers, which no driver can round otherwise.
fn turn_of(x: f32) -> u32 {
    // The bits of 1 / 2π, from 32 places before the point. The exponent says which 64 of them matter.
    // They are selected, since an indexed array would leave the registers on some compilers.
    let first = max(magnitude_bits(x) >> 23u, 126u) - 118u;
    var words = vec3(0u, 0x28be60dbu, 0x9391054au);
    # for digits in ["0x7f09d5f4u", "0x7d4d3770u", "0x36d8a566u", "0x4f10e410u"]
    words = select(words, vec3(words.yz, {{ digits }}), first >= {{ 32 * loop.index }}u);
    # endfor
    let window = (words.xy << vec2(first % 32u)) | ((words.yz >> vec2(1u)) >> vec2(31u - first % 32u));
    let mantissa = (bitcast<u32>(x) & 0x7fffffu) | 0x800000u;
    let low = window.y >> 12u;
    return mantissa * window.x + (((mantissa >> 12u) * low) >> 8u) + (((mantissa & 0xfffu) * low) >> 20u);
}

// sin(|x| + quarters · π/2). WGSL's own may be off by 2⁻¹¹, and by anything past π.
fn wave(x: f32, quarters: u32) -> f32 {
    let is_small = magnitude_bits(x) < 0x3f400000u;
    let turn = turn_of(x);
    let nearest = select((turn + 0x20000000u) >> 30u, 0u, is_small);
    let rest = pick(f32(bitcast<i32>(turn - (nearest << 30u))) * 1.4629180792671596e-9, abs(x), is_small);
    let q = rest * rest;
    let sine = rest * (1.0 + q * (-1.0 / 6.0 + q * (1.0 / 120.0 + q * (-1.0 / 5040.0 + q * (1.0 / 362880.0)))));
    let cosine = 1.0 + q * (-0.5 + q * (1.0 / 24.0 + q * (-1.0 / 720.0 + q * (1.0 / 40320.0))));
    let size = pick(sine, cosine, ((nearest + quarters) & 1u) != 0u);
    return pick(pick(size, -size, ((nearest + quarters) & 2u) != 0u), not_a_number(), is_nan(x) | is_inf(x));
}

fn sin_of(x: f32) -> f32 { return wave(x, (bitcast<u32>(x) >> 31u) * 2u); }
fn cos_of(x: f32) -> f32 { return wave(x, 1u); }

// exp(-|x|), which cannot overflow. It does not keep NaN.
fn decay(x: f32) -> f32 { return pick(exp(-abs(x)), 0.0, abs(x) > 87.3); }

fn sigmoid(x: f32) -> f32 {
    let small = decay(x);
    return keep_nan(x, pick(1.0, small, x < 0.0) / (1.0 + small));
}

fn softplus(x: f32) -> f32 { return maximum(x, 0.0) + log1p(decay(x)); }

// 1 - erf(z) for z >= 0, by a Chebyshev fit with a relative error near 1e-7.
fn erfc_positive(z: f32) -> f32 {
    let t = 1.0 / (1.0 + 0.5 * min(z, 20.0));
    let high = 0.27886807 + t * (-1.13520398 + t * (1.48851587 + t * (-0.82215223 + t * 0.17087277)));
    let fit = -1.26551223 + t * (1.00002368 + t * (0.37409196 + t * (0.09678418 + t * (-0.18628806 + t * high))));
    return t * pick(exp(fit - z * z), 0.0, z > 9.0);
}

fn erf(x: f32) -> f32 {
    let q = x * x;
    let series = 1.0 + q * (-1.0 / 3.0 + q * (1.0 / 10.0 + q * (-1.0 / 42.0 + q * (1.0 / 216.0 - q / 1320.0))));
    return keep_nan(x, pick(with_sign_of(1.0 - erfc_positive(abs(x)), x), 1.1283791671 * x * series, abs(x) < 0.5));
}

fn gelu(x: f32) -> f32 {
    let tail = 0.5 * erfc_positive(abs(x) * 0.7071067812);
    return x * pick(1.0 - tail, tail, x < 0.0);
}

fn gelu_tanh(x: f32) -> f32 {
    let bounded = clamp(x, -20.0, 20.0);
    return x * sigmoid(bounded * (1.595769122 + 0.071354816 * bounded * bounded));
}

// As C's pow: defined for negative bases and for zeros. Small whole exponents are multiplied out.
fn power(x: f32, y: f32) -> f32 {
    let whole = (floor(y) == y) & !is_nan(y);
    let steps = u32(min(abs(y), 16.0));
    let x2 = x * x;
    let x4 = x2 * x2;
    let low = pick(1.0, x, (steps & 1u) != 0u) * pick(1.0, x2, (steps & 2u) != 0u);
    let product = low * pick(1.0, x4, (steps & 4u) != 0u) * pick(1.0, x4 * x4, (steps & 8u) != 0u);
    let size = pick(exp_of(y * log_of(abs(x))), 1.0, (magnitude_bits(x) == 0x3f800000u) & !is_nan(y));
    let odd = whole & (floor(y * 0.5) * 2.0 != y) & !is_inf(y);
    let general = pick(pick(size, with_sign_of(size, x), odd), not_a_number(), (x < 0.0) & !whole & !is_inf(x));
    let result = pick(general, pick(product, 1.0 / product, y < 0.0), whole & (steps < 16u));
    return pick(result, 1.0, bitcast<u32>(x) == 0x3f800000u);
}

// x less a whole number of y, with the sign of x. The second step corrects a quotient that was rounded up.
fn truncated_remainder(x: f32, y: f32) -> f32 {
    let first = fma(-trunc(x / y), y, x);
    let rest = pick(first, first + with_sign_of(abs(y), x), (first != 0.0) & ((first < 0.0) != (x < 0.0)));
    return pick(pick(rest, 0.0, abs(rest) >= abs(y)), x, is_inf(y));
}

fn remainder(x: f32, y: f32) -> f32 {
    let rest = truncated_remainder(x, y);
    let result = pick(rest, rest + y, (rest != 0.0) & ((rest < 0.0) != (y < 0.0)));
    return pick(result, not_a_number(), !ordered(x, y) | is_inf(x) | (y == 0.0));
}

fn floor_div(x: f32, y: f32) -> f32 {
    let rest = truncated_remainder(x, y);
    let result = round((x - rest) / y) - f32((rest != 0.0) & ((rest < 0.0) != (y < 0.0)));
    return pick(pick(pick(result, not_a_number(), is_inf(x)), x / y, y == 0.0), not_a_number(), !ordered(x, y));
}

// Unsigned division, since drivers disagree on the signed kind.
fn int_floor_div(x: i32, y: i32) -> i32 {
    let size = bitcast<u32>(abs(x));
    let divisor = max(bitcast<u32>(abs(y)), 1u);
    let down = bitcast<i32>(size / divisor);
    return select(select(down, -down - i32(size % divisor != 0u), (x < 0) != (y < 0)), 0, y == 0);
}

fn int_remainder(x: i32, y: i32) -> i32 { return select(x - int_floor_div(x, y) * y, 0, y == 0); }

// Unrolled, so that it takes nothing from an invocation's budget of loop iterations.
fn int_power(x: i32, y: i32) -> i32 {
    let steps = bitcast<u32>(abs(y));
    var square = x;
    var result = 1i;
    # for bit in range(32)
    result *= select(1, square, (steps & {{ 2 ** bit }}u) != 0u); square *= square;
    # endfor
    return select(result, 0, (y < 0) & (abs(x) != 1));
}

fn hash(x: i32, key: i32) -> i32 {
    var bits = bitcast<u32>(x) + bitcast<u32>(key);
    bits = (bits ^ (bits >> 16u)) * 0x21f0aaadu;
    bits = (bits ^ (bits >> 15u)) * 0x735a2d97u;
    return bitcast<i32>(bits ^ (bits >> 15u));
}
# if halves

fn half_in(word: u32, at: u32) -> f32 { return unpack2x16float(word >> (at % 2u * 16u)).x; }
fn unpack_quad(words: vec2<u32>) -> vec4<f32> { return vec4(unpack2x16float(words.x), unpack2x16float(words.y)); }

// WGSL leaves the direction of a conversion open and its overflow undefined, and loss scaling needs an infinity.
fn pack_halves(x: vec2<f32>) -> u32 { return pack2x16float(vec2(round_to_half(x.x), round_to_half(x.y))); }

// The nearest f16, computed on the bits so that no compiler can drop the rounding. It runs on every element of an
// f16 kernel, and calls nothing, since Mesa is slow to inline nested calls.
fn round_to_half(x: f32) -> f32 {
    let word = bitcast<u32>(x);
    let bits = word & (0x7fffffffu | params.zero);
    let normal = (bits + 0xfffu + ((bits >> 13u) & 1u)) & 0xffffe000u;
    let size = select(normal, bitcast<u32>(round(abs(x) * 16777216.0) / 16777216.0), bits < 0x38800000u);
    // From 65520 up it is infinite, and a NaN keeps its bits.
    return bitcast<f32>(select(size, max(bits, params.infinity), bits >= 0x477ff000u) | (word & 0x80000000u));
}
# endif
