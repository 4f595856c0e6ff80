//! Windows and Fourier transforms.

use std::f64::consts::TAU;

use scull_ir::{Binary, DType, Dim, Node, Op, Relation, Result, Unary, ValueId, bail, ensure};

use super::Lowering::One;
use super::{Call, Table};
use crate::lower::{Builder, term};

pub const OPERATORS: Table = &[
    ("BlackmanWindow", One(|b, c| window(b, c, &[0.42, -0.5, 0.08]))),
    ("DFT", One(fourier)),
    ("HammingWindow", One(hamming)),
    ("HannWindow", One(|b, c| window(b, c, &[0.5, -0.5]))),
    ("MelWeightMatrix", One(mel_weights)),
    ("STFT", One(short_time_fourier)),
];

fn hamming(b: &mut Builder, c: &Call) -> Result<ValueId> {
    let (alpha, beta) = if c.opset < 29 { (25.0 / 46.0, 21.0 / 46.0) } else { (0.54, 0.46) };
    window(b, c, &[c.float("alpha", alpha)?, -c.float("beta", beta)?])
}

fn as_requested(b: &mut Builder, c: &Call, x: ValueId) -> Result<ValueId> {
    b.cast(x, c.optional_dtype("output_datatype")?.unwrap_or(DType::F32))
}

/// A sum of the cosines that fit the window 0, 1, 2, .. times.
fn window(b: &mut Builder, c: &Call, weights: &[f64]) -> Result<ValueId> {
    let size = b.size(c.input(0)?)?;
    let period = b.graph.dims.sub(size, usize::from(!c.flag("periodic", true)?).into());
    let cells = b.counting(DType::F64, size)?;
    let wave = |harmonic: usize| (term(cells) / period * (TAU * harmonic as f64)).apply(Unary::Cos) * weights[harmonic];
    let sum = b.compute((1..weights.len()).fold(term(weights[0]), |sum, harmonic| sum + wave(harmonic)))?;
    as_requested(b, c, sum)
}

fn fourier(b: &mut Builder, c: &Call) -> Result<ValueId> {
    let (x, inverse, onesided) = (c.input(0)?, c.flag("inverse", false)?, c.flag("onesided", false)?);
    let (shape, default) = (b.shape(x), Dim::Fixed(c.int("axis", if c.opset < 20 { 1 } else { -2 })?));
    let [ref sizes @ .., parts] = shape[..] else { bail!(Model, "a signal cannot be a scalar") };
    let axis = c.optional(2).map_or(Ok(default), |axis| b.size(axis))?;
    let axis = b.position(axis, shape.len().into());
    let [before, samples, after] = b.around_listed(sizes, axis)?;
    let gaps = b.graph.dims.sub(samples, Dim::ONE);
    let natural = if inverse && onesided { b.graph.dims.mul(gaps, Dim::Fixed(2)) } else { samples };
    let length = c.optional(1).map_or(Ok(natural), |length| b.size(length))?;
    let half = if onesided { b.one_side(length) } else { length };
    let (read, bins) =
        if inverse { (b.graph.dims.min(samples, half), length) } else { (b.graph.dims.min(samples, length), half) };

    let signal = b.reshape(x, vec![before, samples, after, parts])?;
    let signal = b.take_range(signal, 1, Dim::ZERO, read)?;
    let mut signal = b.move_axis(signal, 1, 2)?;
    if inverse {
        // In f64, so that weighing the bins neither rounds them nor loses the smallest.
        let (wide, weights) = (b.cast(signal, DType::F64)?, b.inverse_weights(read, length, onesided)?);
        signal = b.scale_and_shift(wide, 2, [Some(weights), None])?;
    }
    let (spectrum, parts) =
        (b.transform(signal, [bins, length], inverse)?, Dim::Fixed(2 - i64::from(inverse && onesided)));
    let spectrum = b.take_range(spectrum, 3, Dim::ZERO, parts)?;
    let spectrum = b.move_axis(spectrum, 2, 1)?;
    let named = b.per_axis(&[axis], &[Dim::ONE], sizes.len(), Dim::ZERO)?;
    let output =
        named.into_iter().zip(sizes).map(|(named, &size)| b.choose(named, bins, size)).chain([parts]).collect();
    let spectrum = b.reshape(spectrum, output)?;
    b.cast(spectrum, b.dtype(x))
}

fn short_time_fourier(b: &mut Builder, c: &Call) -> Result<ValueId> {
    let (signal, step) = (c.input(0)?, b.size(c.input(1)?)?);
    ensure!(matches!(b.rank(signal), 2 | 3), Model, "expected a signal of rank 3, found {}", b.rank(signal));
    let (signal, samples) = (b.align(signal, 0, 3)?, b.shape(signal)[1]);
    let natural = c.optional(2).and_then(|window| b.shape(window).first().copied()).unwrap_or(samples);
    let length = c.optional(3).map_or(Ok(natural), |length| b.size(length))?;
    b.graph.require(step, Relation::AtLeast, Dim::ONE, "the frame step")?;
    let step = b.graph.dims.max(step, Dim::ONE);
    let frames = b.frames(signal, 1, length, step)?;
    let frames = b.scale_and_shift(frames, 2, [c.optional(2), None])?;
    let bins = if c.flag("onesided", true)? { b.one_side(length) } else { length };
    b.transform(frames, [bins, length], false)
}

/// Triangles between bins that are evenly spaced in mels.
fn mel_weights(b: &mut Builder, c: &Call) -> Result<ValueId> {
    let (bands, length) = (b.size(c.input(0)?)?, b.size(c.input(1)?)?);
    let [low, high] = [3, 4].map(|index| {
        let ratio = b.compute(term(c.input(index)?).cast(DType::F64) / 700.0)?;
        b.log_one_plus(ratio)
    });
    let (low, count, bins) = (low?, b.graph.dims.add(bands, Dim::Fixed(2)), b.one_side(length));
    let (steps, bins) = (b.counting(DType::F64, count)?, b.counting(DType::F64, bins)?);
    let mels = b.compute((term(high?) - low) / count * steps + low)?;
    let (hertz, rate) = (term(b.exp_minus_one(mels)?) * 700.0, term(c.input(2)?).cast(DType::F64));
    let (edges, bins) =
        (b.compute((hertz * (term(length) + 1.0).cast(DType::F64) / rate).apply(Unary::Floor))?, b.align(bins, 0, 2)?);
    let [left, peaks, right] = [0, 1, 2].map(|start| b.take_range(edges, 0, Dim::Fixed(start), bands));
    let peaks = peaks?;
    let rising = (term(bins) - peaks) / (term(peaks) - left?).max(1.0) + 1.0;
    let falling = (term(peaks) - bins) / (term(right?) - peaks).max(1.0) + 1.0;
    let weights = b.compute(rising.min(falling).max(0.0))?;
    as_requested(b, c, weights)
}

/// PyTorch exports `atan2` as `Where(x < 0, Where(y > 0, a + pi, a - pi), a)` with `a = Atan(y / x)`, which turns the wrong way
/// at `y = 0` and gives NaN at the origin. The phases of a spectrum get there only by exact sums, which other runtimes' rounding
/// hides. So those get the function that was meant.
pub fn phase(b: &mut Builder, [is_left, turned, near]: [ValueId; 3]) -> Option<Result<ValueId>> {
    let made = |value, op: Op| b.graph.producer(value).filter(|node| node.op == op).map(|node| node.inputs.clone());
    let is_zero = |value| b.graph.scalar_value(value) == Some(0.0);
    let source = |value| {
        let is_passed = |node: &Node| {
            matches!(
                node.op,
                Op::Gather { .. } | Op::Slice(_) | Op::Reshape(_) | Op::Transpose(_) | Op::Expand(_) | Op::Cast(_)
            )
        };
        std::iter::successors(Some(value), |&own| {
            b.graph.producer(own).filter(|node| is_passed(node)).map(|node| node.inputs[0])
        })
        .take(16)
        .last()
    };
    let ratio = made(made(near, Op::Unary(Unary::Atan))?[0], Op::Binary(Binary::Div))?;
    let (left, halves) = (made(is_left, Op::Binary(Binary::Less))?, made(turned, Op::Select)?);
    let (upper, spectrum) = (made(halves[0], Op::Binary(Binary::Less))?, b.graph.producer(source(ratio[0])?)?);
    let is_atan2 = [upper[1], left[0]] == ratio[..] && is_zero(upper[0]) && is_zero(left[1]);
    let angle = term(is_left)
        .select(term(ratio[0]).below(0.0).select(halves[2], halves[1]), term(ratio[0]).equals(0.0).select(0.0, near));
    (is_atan2 && matches!(spectrum.op, Op::Fourier(_))).then(|| b.compute(angle))
}
