//! Frames, Fourier transforms, and what is done with their complex results, which are kept as two real tensors.

use scull_ir::{Binary, DType, Dim, Relation, Result, Unary, ValueId, bail, ensure};

use super::call::{missing, unsupported};
use super::variable::{Kind, Variable};
use super::{Call, Operator, one, tensor_as, whole};
use crate::lower::{self, Builder, Layout, Padding, Window, term};

/// The real and the imaginary part.
type Complex = [ValueId; 2];

pub const OPERATORS: &[Operator] = &[
    one("frame", "frame", "X", frame),
    one("overlap_add", "overlap_add", "X", overlap_add),
    one("conj", "conj", "X", |_, c| c.x()),
    whole("fft_r2c", "fft_r2c", "X", "Out", from_real),
    whole("complex", "complex", "X Y", "Out", |b, c| {
        let parts = b.expand_together(&[c.x()?, c.input("Y")?])?;
        Ok(complex([parts[0], parts[1]]))
    }),
    whole("as_complex", "as_complex", "X", "Out", |b, c| apart(b, c.x()?).map(complex)),
];

/// What these names mean if an operand is complex.
pub const ON_COMPLEX: &[Operator] = &[
    one("real", "real", "X", |_, c| Ok(operand(c, "X")?[0])),
    one("imag", "imag", "X", |_, c| Ok(operand(c, "X")?[1])),
    one("angle", "angle", "X", |b, c| operand(c, "X").and_then(|[x, y]| super::math::angle(b, y, x))),
    one("as_real", "as_real", "X", |b, c| together(b, operand(c, "X")?)),
    // In f64, where the squares neither overflow nor vanish.
    one("abs", "abs", "X", |b, c| {
        let parts = operand(c, "X")?;
        let [real, imaginary] = parts.map(|part| term(part).cast(DType::F64) * term(part).cast(DType::F64));
        b.compute((real + imaginary).apply(Unary::Sqrt).cast(b.dtype(parts[0])))
    }),
    whole("conj", "conj", "X", "Out", |b, c| {
        let [real, imaginary] = operand(c, "X")?;
        Ok(complex([real, b.unary(Unary::Neg, imaginary)?]))
    }),
    whole("elementwise_mul", "multiply", "X Y", "Out", |b, c| {
        let ([p, q], [r, s]) = (operand(c, "X")?, operand(c, "Y")?);
        ensure!(c.int("axis", -1)? == -1, Unsupported, "axis must be -1");
        Ok(complex([b.compute(term(p) * r - term(q) * s)?, b.compute(term(p) * s + term(q) * r)?]))
    }),
    whole("elementwise_add", "add", "X Y", "Out", |b, c| by_parts(b, c, "add", &["X", "Y"])),
    whole("elementwise_sub", "subtract", "X Y", "Out", |b, c| by_parts(b, c, "subtract", &["X", "Y"])),
    whole("assign", "assign", "X", "Out", |_, c| operand(c, "X").map(complex)),
    whole("reshape2", "reshape", "X Shape", "Out", |b, c| by_parts(b, c, "reshape", &["X"])),
    whole("slice", "slice", "Input starts ends", "Out", |b, c| by_parts(b, c, "slice", &["Input"])),
    whole("squeeze2", "squeeze", "X axes", "Out", |b, c| by_parts(b, c, "squeeze", &["X"])),
    whole("transpose2", "transpose", "X", "Out", |b, c| by_parts(b, c, "transpose", &["X"])),
    whole("unsqueeze2", "unsqueeze", "X axes", "Out", |b, c| by_parts(b, c, "unsqueeze", &["X"])),
    whole("fft_c2c", "fft_c2c", "X", "Out", |b, c| {
        let x = operand(c, "X")?;
        let (others, last) = axes(b, c, x[0])?;
        along_each(b, c, x, &[others, vec![last]].concat()).map(complex)
    }),
    one("fft_c2r", "fft_c2r", "X", to_real),
];

pub(super) fn complex(parts: Complex) -> Vec<Variable> {
    vec![Variable { kind: Kind::Complex, values: parts.into() }]
}

fn operand(c: &Call, slot: &str) -> Result<Complex> {
    match c.variable(slot).ok_or_else(|| missing(slot))? {
        Variable { kind: Kind::Complex, values } if values.len() == 2 => Ok([values[0], values[1]]),
        _ => bail!(Unsupported, "'{slot}' must be complex too"),
    }
}

/// Applies the real operator of this PIR name to each part.
fn by_parts(b: &mut Builder, c: &Call, name: &str, slots: &[&'static str]) -> Result<Vec<Variable>> {
    let [real, imaginary] = [0, 1].map(|part| {
        let parts = slots.iter().map(|&slot| Ok((slot, operand(c, slot)?[part])));
        let call = c.with(&parts.collect::<Result<Vec<_>>>()?);
        tensor_as(b, &call, name)
    });
    Ok(complex([real?, imaginary?]))
}

/// With a last axis of 2.
fn together(b: &mut Builder, [real, imaginary]: Complex) -> Result<ValueId> {
    let parts = [b.unsqueeze(real, &[-1])?, b.unsqueeze(imaginary, &[-1])?];
    b.concat(&parts, -1)
}

pub(super) fn apart(b: &mut Builder, pairs: ValueId) -> Result<Complex> {
    let last = lower::axis(-1, b.rank(pairs))?;
    b.graph.require(b.shape(pairs)[last], Relation::Equal, Dim::Fixed(2), "the numbers of a complex number's parts")?;
    Ok([b.pick(pairs, last, Dim::ZERO)?, b.pick(pairs, last, Dim::ONE)?])
}

/// Gives `[frames, length, ..]` along the first axis, and `[.., length, frames]` along the last.
fn frame(b: &mut Builder, c: &Call) -> Result<ValueId> {
    let (x, axis, length, hop) = (c.x()?, c.axis(b, "axis", -1)?, c.size(b, "frame_length")?, c.int("hop_length", 1)?);
    ensure!(hop > 0, Model, "hop_length must be positive");
    let frames = b.frames(x, axis, length, Dim::Fixed(hop))?;
    b.matrix_transposed(frames, c.int("axis", -1)? != 0)
}

/// Adds up what [`frame`] gives.
fn overlap_add(b: &mut Builder, c: &Call) -> Result<ValueId> {
    let (mut x, is_first, hop) = (c.x()?, c.int("axis", -1)? == 0, c.int("hop_length", 1)?);
    ensure!(b.rank(x) >= 2 && hop > 0, Model, "expected rank 2 or more, and a positive hop_length");
    let others = b.rank(x) - 2;
    if is_first {
        x = b.transpose(x, &Vec::from_iter((2..others + 2).chain([1, 0])))?;
    }
    let shape = b.shape(x);
    let (padding, dims) = (Padding::Explicit(vec![(0, 0)]), &mut b.graph.dims);
    let window = Window { layout: Layout::ChannelsFirst, strides: vec![hop], dilations: vec![1], padding };
    let hops = dims.sub(shape[others + 1], Dim::ONE);
    let last_start = dims.mul(hops, Dim::Fixed(hop));
    let (samples, frames) = (dims.add(last_start, shape[others]), b.flatten(x, 0, others)?);
    let sums = b.add_windows(frames, &[samples], &[shape[others]], &window)?;
    let sums = b.reshape(sums, [&shape[..others], &[samples]].concat())?;
    b.move_axis(sums, others, if is_first { 0 } else { others })
}

/// The last transformed axis comes apart, since it alone may be one-sided.
fn axes(b: &mut Builder, c: &Call, x: ValueId) -> Result<(Vec<usize>, usize)> {
    let mut axes = lower::axes(&c.constants(b, "axes")?, b.rank(x))?;
    let last = axes.pop().ok_or_else(|| missing("axes"))?;
    Ok((axes, last))
}

/// `x` has a last axis of one part or two. Of `[bins, length]`, the length is the transform's.
fn along(b: &mut Builder, c: &Call, x: ValueId, axis: usize, sizes: [Dim; 2]) -> Result<Complex> {
    let (forward, last, dtype) = (c.flag("forward", true)?, b.rank(x) - 2, b.dtype(x));
    let rows = b.move_axis(x, axis, last)?;
    let spectra = b.transform(rows, sizes, !forward)?;
    let length = term(sizes[1]).cast(dtype);
    let spectra = match (c.text("normalization", "backward")?, forward) {
        ("backward", true) | ("forward", false) => spectra,
        ("backward" | "forward", _) => b.compute(term(spectra) / length)?,
        ("ortho", _) => b.compute(term(spectra) / length.apply(Unary::Sqrt))?,
        (other, _) => return Err(unsupported("normalization", other)),
    };
    let spectra = b.move_axis(spectra, last, axis)?;
    apart(b, spectra)
}

fn along_each(b: &mut Builder, c: &Call, x: Complex, axes: &[usize]) -> Result<Complex> {
    axes.iter().try_fold(x, |x, &axis| together(b, x).and_then(|x| along(b, c, x, axis, [b.shape(x)[axis]; 2])))
}

fn from_real(b: &mut Builder, c: &Call) -> Result<Vec<Variable>> {
    let (x, (others, last)) = (b.unsqueeze(c.x()?, &[-1])?, axes(b, c, c.x()?)?);
    let length = b.shape(x)[last];
    let bins = if c.flag("onesided", true)? { b.one_side(length) } else { length };
    let spectra = along(b, c, x, last, [bins, length])?;
    along_each(b, c, spectra, &others).map(complex)
}

fn to_real(b: &mut Builder, c: &Call) -> Result<ValueId> {
    let x = operand(c, "X")?;
    let (others, last) = axes(b, c, x[0])?;
    let x = along_each(b, c, x, &others).and_then(|x| together(b, x))?;
    let (given, dims) = (b.shape(x)[last], &mut b.graph.dims);
    let gaps = dims.sub(given, Dim::ONE);
    let length = match c.int("last_dim_size", 0)? {
        0 => dims.mul(gaps, Dim::Fixed(2)),
        length => Dim::Fixed(length),
    };
    let half = b.one_side(length);
    let read = b.graph.dims.min(given, half);
    let (x, bins) = (b.take_range(x, last, Dim::ZERO, read)?, b.positions(DType::I64, read, last, b.rank(x))?);
    // A bin that is not its own mirror image counts twice.
    let counts = (term(bins) * 2.0).with(Binary::Rem, length).min(1.0) + 1.0;
    let x = b.compute(counts.cast(b.dtype(x)) * x)?;
    Ok(along(b, c, x, last, [length; 2])?[0])
}
