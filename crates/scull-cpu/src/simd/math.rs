//! Transcendental functions on vectors. The coefficients are minimax fits for relative error, highest power first.

use std::f32::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI, LOG2_E, SQRT_2};

use super::Vector;

#[inline(always)]
fn polynomial<V: Vector, const TERMS: usize>(x: V, coefficients: [f32; TERMS]) -> V {
    let mut sum = V::splat(coefficients[0]);
    for &coefficient in &coefficients[1..] {
        sum = sum.mul_add(x, V::splat(coefficient));
    }
    sum
}

/// Keeps NaN.
#[inline(always)]
pub(crate) fn clamp<V: Vector>(x: V, low: f32, high: f32) -> V {
    V::splat(high).min(V::splat(low).max(x))
}

/// Zero below -87, where the result is about to become denormal.
#[inline(always)]
pub(crate) fn exp<V: Vector>(x: V) -> V {
    // Adding this rounds to an integer `n` and leaves `n + 126`, the exponent field of `2^(n - 1)`, in the low bits.
    // The clamp makes that field 0 (zero) at one end and 255 (infinity) at the other.
    const ROUND: f32 = 12_582_912.0 + 126.0;
    // ln 2 in two parts, the first short enough for its product with `n` to be exact.
    const LN_2: [f32; 2] = [355.0 / 512.0, -2.121_944_4e-4];
    let x = clamp(x, -87.5, 89.5);
    let rounded = x.mul_add(V::splat(LOG2_E), V::splat(ROUND));
    let n = rounded - V::splat(ROUND);
    let rest = n.mul_add(V::splat(-LN_2[1]), n.mul_add(V::splat(-LN_2[0]), x));
    let twice = polynomial(rest, [0.016_580_567, 0.083_796_196, 0.333_352_74, 0.999_982_95, 1.999_999_4, 2.0]);
    twice * rounded.low_bits_to_exponent()
}

#[inline(always)]
pub(crate) fn sigmoid<V: Vector>(x: V) -> V {
    V::splat(1.0) / (V::splat(1.0) + exp(V::zero() - x))
}

#[inline(always)]
pub(crate) fn swish<V: Vector>(x: V) -> V {
    x / (V::splat(1.0) + exp(V::zero() - x))
}

#[inline(always)]
pub(crate) fn tanh<V: Vector>(x: V) -> V {
    let x = clamp(x, -9.0, 9.0);
    let above = polynomial(x * x, [1.335_468_9e-8, 2.060_910_4e-5, 0.003_495_589_6, 0.133_810_27, 1.0]);
    let below = polynomial(x * x, [7.776_57e-7, 0.000_328_563_7, 0.025_876_988, 0.467_143_42, 1.0]);
    clamp(x * above / below, -1.0, 1.0)
}

/// Beyond this, erf is ±1 to within half a unit in the last place.
const ERF_LIMIT: f32 = 3.85;
const ERF_ABOVE: [f32; 6] =
    [2.108_257_4e-6, 0.000_285_676_27, 0.003_674_020_3, 0.052_479_982, 0.187_899_87, FRAC_2_SQRT_PI];
const ERF_BELOW: [f32; 6] = [3.873_176e-5, 0.001_145_521_5, 0.014_785_074, 0.113_129_85, 0.499_854_8, 1.0];

#[inline(always)]
pub(crate) fn erf<V: Vector>(x: V) -> V {
    let x = clamp(x, -ERF_LIMIT, ERF_LIMIT);
    clamp(x * polynomial(x * x, ERF_ABOVE) / polynomial(x * x, ERF_BELOW), -1.0, 1.0)
}

/// The coefficients of `factor * p(u / 2)`.
const fn of_half(mut coefficients: [f32; 6], mut factor: f32) -> [f32; 6] {
    let mut index = coefficients.len();
    while index > 0 {
        index -= 1;
        coefficients[index] *= factor;
        factor *= 0.5;
    }
    coefficients
}

/// `x * (1 + erf(x / √2)) / 2`, with the constants folded into erf's coefficients.
#[inline(always)]
pub(crate) fn gelu<V: Vector>(x: V) -> V {
    // Far to the left the second factor is only rounding error, which a huge `x` must not magnify.
    let x = V::splat(-ERF_LIMIT * SQRT_2).max(x);
    let near = V::splat(ERF_LIMIT * SQRT_2).min(x);
    let above = polynomial(near * near, const { of_half(ERF_ABOVE, 0.5 * FRAC_1_SQRT_2) });
    let below = polynomial(near * near, const { of_half(ERF_BELOW, 1.0) });
    x * near.mul_add(above / below, V::splat(0.5))
}

/// GELU's tanh form, through `(1 + tanh(y)) / 2 = sigmoid(2 y)`.
#[inline(always)]
pub(crate) fn gelu_tanh<V: Vector>(x: V) -> V {
    const SLOPE: f32 = -2.0 * 0.797_884_6;
    x / (V::splat(1.0) + exp(x * (x * x).mul_add(V::splat(SLOPE * 0.044_715), V::splat(SLOPE))))
}
