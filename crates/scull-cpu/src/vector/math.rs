//! Transcendental functions on vectors. The coefficients are minimax fits or power series, highest power first.

use std::f32::consts::{FRAC_2_SQRT_PI, LOG2_E};

use super::{Arithmetic, Vector};

#[inline(always)]
fn polynomial<V: Arithmetic, const TERMS: usize>(x: V, coefficients: [f32; TERMS]) -> V {
    let mut sum = V::splat(coefficients[0]);
    for &coefficient in &coefficients[1..] {
        sum = sum.mul_add(x, V::splat(coefficient));
    }
    sum
}

/// Keeps NaN.
#[inline(always)]
pub(crate) fn clamp<V: Arithmetic>(x: V, low: f32, high: f32) -> V {
    V::splat(high).min(V::splat(low).max(x))
}

/// To the nearest whole number, and to the even one at a tie.
#[inline(always)]
pub(crate) fn round<V: Vector>(x: V) -> V {
    // From here on every value is whole, so a sum with it has no room for a fraction.
    let whole = V::splat(8_388_608.0);
    let size = x.abs() + whole - whole;
    // The product keeps the sign of a zero.
    let signed = size * V::select(x.less(V::zero()), V::splat(-1.0), V::splat(1.0));
    V::select(V::zero().less(x.abs()), V::select(x.abs().less(whole), signed, x), x)
}

/// Whether a quotient by this, of up to 2^22, may be taken as the dividend times the reciprocal, plus the remainder times the
/// reciprocal. With fused operations that rounds exactly as a division does, which takes AVX-512 seven times as long.
///
/// See Brisebarre, Muller and Raina, IEEE Transactions on Computers 53(8), 2004.
#[inline(always)]
pub(crate) fn has_reciprocal(divisor: f32) -> bool {
    (1e-18..1e18).contains(&divisor)
}

#[inline(always)]
pub(crate) fn floor<V: Vector>(x: V) -> V {
    let nearest = round(x);
    V::select(x.less(nearest), nearest - V::splat(1.0), nearest)
}

/// Applies a function without branches to each lane, which the compiler turns back into vector instructions.
#[inline(always)]
pub(crate) fn by_lanes<V: Vector>(x: V, function: fn(f32) -> f32) -> V {
    let mut lanes = x.to_array(0.0);
    for lane in &mut lanes[..V::LANES] {
        *lane = function(*lane);
    }
    // SAFETY: no vector is wider than the array.
    unsafe { V::load(lanes.as_ptr()) }
}

#[inline(always)]
pub(crate) fn round_to_f16(x: f32) -> f32 {
    // A sum with 2^13 times the value's power of two has room for 11 of its bits, or fewer where f16 is subnormal.
    let power = (x.to_bits() & 0x7f80_0000).clamp((127 - 14) << 23, (127 + 16) << 23);
    let large = f32::from_bits(power + (13 << 23));
    let size = x.abs() + large - large;
    (if size > 65504.0 { f32::INFINITY } else { size }).copysign(x)
}

#[inline(always)]
pub(crate) fn round_to_bf16(x: f32) -> f32 {
    let rounded = x.to_bits().wrapping_add(0x7fff + (x.to_bits() >> 16 & 1)) & 0xffff_0000;
    if x.is_nan() { x } else { f32::from_bits(rounded) }
}

/// The power of two that lifts the smallest exponential out of the subnormal numbers.
pub(crate) const EXP_LIFT: f32 = 32.0;

#[inline(always)]
pub(crate) fn exp<V: Arithmetic>(x: V) -> V {
    let is_negative = x.less(V::zero());
    let lifted = lifted_exp(clamp(x, -109.75, 89.5), V::select(is_negative, V::splat(EXP_LIFT), V::zero()));
    lifted * V::select(is_negative, V::splat(1.0 / (1u64 << EXP_LIFT as u32) as f32), V::splat(1.0))
}

/// For a sum with 1: zero below -87, where the result is about to become subnormal.
#[inline(always)]
fn exp_or_zero<V: Arithmetic>(x: V) -> V {
    lifted_exp(clamp(x, -87.5, 89.5), V::zero())
}

/// `exp(x) * 2^lift` for a whole `lift`. The result's exponent may range from -126, which gives zero, to 129, which gives
/// infinity.
#[inline(always)]
pub(crate) fn lifted_exp<V: Arithmetic>(x: V, lift: V) -> V {
    // Adding this rounds to an integer `n`, and leaves the exponent field of `2^(n + lift - 1)` in the low bits.
    let round = V::splat(12_582_912.0 + 126.0) + lift;
    // ln 2 in two parts, the first short enough for its product with `n` to be exact.
    const LN_2: [f32; 2] = [355.0 / 512.0, -2.121_944_4e-4];
    let rounded = x.mul_add(V::splat(LOG2_E), round);
    let n = rounded - round;
    let rest = n.mul_add(V::splat(-LN_2[1]), n.mul_add(V::splat(-LN_2[0]), x));
    let twice = polynomial(rest, [0.016_580_567, 0.083_796_196, 0.333_352_74, 0.999_982_95, 1.999_999_4, 2.0]);
    twice * rounded.low_bits_to_exponent()
}

#[inline(always)]
pub(crate) fn sigmoid<V: Arithmetic>(x: V) -> V {
    V::splat(1.0) / (V::splat(1.0) + exp_or_zero(V::zero() - x))
}

#[inline(always)]
pub(crate) fn swish<V: Arithmetic>(x: V) -> V {
    x / (V::splat(1.0) + exp_or_zero(V::zero() - x))
}

#[inline(always)]
pub(crate) fn tanh<V: Arithmetic>(x: V) -> V {
    let x = clamp(x, -9.0, 9.0);
    let above = polynomial(x * x, [1.335_468_9e-8, 2.060_910_4e-5, 0.003_495_589_6, 0.133_810_27, 1.0]);
    let below = polynomial(x * x, [7.776_57e-7, 0.000_328_563_7, 0.025_876_988, 0.467_143_42, 1.0]);
    clamp(x * above / below, -1.0, 1.0)
}

#[inline(always)]
pub(crate) fn erf<V: Arithmetic>(x: V) -> V {
    // Beyond the clamp, erf is ±1 to within half a unit in the last place.
    let x = clamp(x, -3.85, 3.85);
    let above = [2.108_257_4e-6, 0.000_285_676_27, 0.003_674_020_3, 0.052_479_982, 0.187_899_87, FRAC_2_SQRT_PI];
    let below = [3.873_176e-5, 0.001_145_521_5, 0.014_785_074, 0.113_129_85, 0.499_854_8, 1.0];
    clamp(x * polynomial(x * x, above) / polynomial(x * x, below), -1.0, 1.0)
}

/// `max(x, 0) - |x| * tail(|x|)`, where the normal distribution's tail is one over a polynomial's sixteenth power. That
/// takes fewer steps than erf, and is fitted for five digits near zero, absolute error beyond, and three in the tail.
#[inline(always)]
pub(crate) fn gelu<V: Arithmetic>(x: V) -> V {
    // The power has long overflowed at the clamp, which only keeps infinity out of the dividend.
    let size = V::splat(100.0).min(x.abs());
    let root =
        [7.251_537_7e-6, 3.873_793_3e-5, 7.344_547e-5, 0.003_381_682_3, 0.022_098_402, 0.052_071_58, 1.044_273_7];
    let mut power = polynomial(size, root);
    for _ in 0..4 {
        power = power * power;
    }
    V::zero().max(x) - size / power
}

/// GELU's tanh form, through `(1 + tanh(y)) / 2 = sigmoid(2 y)`.
#[inline(always)]
pub(crate) fn gelu_tanh<V: Arithmetic>(x: V) -> V {
    const SLOPE: f32 = -2.0 * 0.797_884_6;
    x / (V::splat(1.0) + exp_or_zero(x * (x * x).mul_add(V::splat(SLOPE * 0.044_715), V::splat(SLOPE))))
}

/// Up to this size, [`sine`] takes whole turns off exactly enough.
pub(crate) const SINE_REACH: f32 = 1e8;

/// `sin(x)`, or `cos(x)`. The turns are taken off in f64, where the first part of π times their number is exact.
#[inline(always)]
pub(crate) fn sine<const IS_COSINE: bool>(x: f32) -> f32 {
    const PI: [f64; 2] = [3.141_592_621_803_283_7, 3.178_650_954_705_639e-8];
    const ROUND: f64 = 6_755_399_441_055_744.0;
    let (wide, shift) = (f64::from(x), if IS_COSINE { 0.5 } else { 0.0 });
    let rounded = wide * std::f64::consts::FRAC_1_PI + shift + ROUND;
    let halves = rounded - ROUND - shift;
    let rest = (wide - halves * PI[0] - halves * PI[1]) as f32;
    let square = rest * rest;
    let terms = [-2.505_210_8e-8 + square * 1.605_904_4e-10, 2.755_732e-6, -1.984_127e-4, 8.333_334e-3, -0.166_666_67];
    let series = (((terms[0] * square + terms[1]) * square + terms[2]) * square + terms[3]) * square + terms[4];
    f32::from_bits((rest * (1.0 + series * square)).to_bits() ^ (rounded.to_bits() as u32) << 31)
}

#[inline(always)]
pub(crate) fn log(x: f32) -> f32 {
    let is_small = x < f32::MIN_POSITIVE;
    // From the root of a half to that of two.
    let bits = (if is_small { x * 16_777_216.0 } else { x }).to_bits().wrapping_add(0x3f80_0000 - 0x3f35_04f3);
    let power = ((bits >> 23) as i32 - if is_small { 127 + 24 } else { 127 }) as f32;
    let mantissa = f32::from_bits((bits & 0x007f_ffff) + 0x3f35_04f3);
    let ratio = (mantissa - 1.0) / (mantissa + 1.0);
    let square = ratio * ratio;
    let series = ((square * (2.0 / 9.0) + 2.0 / 7.0) * square + 0.4) * square + 2.0 / 3.0;
    let result = power * std::f32::consts::LN_2 + ratio * (2.0 + series * square);
    let special = if x == 0.0 {
        f32::NEG_INFINITY
    } else if x < 0.0 {
        f32::NAN
    } else {
        x
    };
    if (x > 0.0) & (x < f32::INFINITY) { result } else { special }
}

#[inline(always)]
pub(crate) fn softplus<V: Vector>(x: V) -> V {
    let small = exp(V::zero() - x.abs());
    let (sum, one) = (V::splat(1.0) + small, V::splat(1.0));
    // The quotient makes up for the rounding of the sum.
    V::zero().max(x) + V::select(sum.equal(one), small, by_lanes(sum, log) * (small / (sum - one)))
}

#[inline(always)]
pub(crate) fn atan<V: Vector>(x: V) -> V {
    use std::f32::consts::{FRAC_PI_2, FRAC_PI_4};
    let (size, one) = (x.abs(), V::splat(1.0));
    let (is_large, is_middle) = (V::splat(2.414_213_7).less(size), V::splat(0.414_213_57).less(size));
    let above = V::select(is_large, V::splat(-1.0), V::select(is_middle, size - one, size));
    let rest = above / V::select(is_large, size, V::select(is_middle, size + one, one));
    let start = V::select(is_large, V::splat(FRAC_PI_2), V::select(is_middle, V::splat(FRAC_PI_4), V::zero()));
    let series = [1.0 / 17.0, -1.0 / 15.0, 1.0 / 13.0, -1.0 / 11.0, 1.0 / 9.0, -1.0 / 7.0, 0.2, -1.0 / 3.0, 1.0];
    let angle = rest.mul_add(polynomial(rest * rest, series), start);
    V::select(x.less(V::zero()), V::zero() - angle, V::select(x.equal(V::zero()), x, angle))
}
