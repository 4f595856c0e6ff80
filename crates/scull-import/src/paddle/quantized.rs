//! Quantised operators. Paddle's are symmetric: a scale is the value of the highest level, the zero point is not read, and
//! levels are kept in floats.

use scull_ir::{Binary, DType, Dim, Op, ReduceKind, Result, Tensor, Unary, ValueId, ensure};

use super::call::unsupported;
use super::{Call, Operator, one};
use crate::lower::{self, Builder, Quantization};

pub const OPERATORS: &[Operator] = &[
    one("quantize_linear", "quantize_linear", "X Scale ZeroPoint InAccum InState", quantize_linear).giving("Y"),
    one("dequantize_linear", "dequantize_linear", "X Scale ZeroPoint InAccum InState", dequantize_linear).giving("Y"),
    one("fake_quantize_dequantize_abs_max", "fake_quantize_dequantize_abs_max", "X", |b, c| round_to_fit(b, c, -1)),
    one(
        "fake_channel_wise_quantize_dequantize_abs_max",
        "fake_channel_wise_quantize_dequantize_abs_max",
        "X",
        |b, c| round_to_fit(b, c, c.int("quant_axis", 0)?),
    ),
    one(
        "fake_quantize_dequantize_moving_average_abs_max",
        "fake_quantize_dequantize_moving_average_abs_max",
        "X InScale InAccum InState",
        round_to_scale,
    ),
    one("moving_average_abs_max_scale", "moving_average_abs_max_scale", "X InAccum InState", |_, c| c.x()),
];

/// Shrinks a step by two units in the last place, which sends exact ties away from zero and moves no other value by more
/// than Paddle's own rounding errors do.
const TIES_AWAY: f64 = 1.0 - 1.0 / (1 << 22) as f64;

/// The distance between levels, and the highest level.
#[derive(Clone, Copy)]
struct Grid {
    by: Quantization,
    highest: i64,
}

impl Grid {
    fn new(b: &mut Builder, c: &Call, scale: ValueId, axis: i64) -> Result<Self> {
        let bits = c.int("bit_length", 8)?;
        ensure!((2..=16).contains(&bits), Unsupported, "bit_length = {bits} is not supported");
        let highest = c.int("qmax", (1 << (bits - 1)) - 1)?;
        ensure!((1..=i16::MAX.into()).contains(&highest), Unsupported, "qmax = {highest} is not supported");
        // Only the range tells 8-bit floats from integers.
        let lowest = c.int("qmin", -highest - 1)?;
        ensure!(
            lowest == -highest - 1,
            Unsupported,
            "levels from {lowest} to {highest} are not supported, only integers"
        );
        let scale = b.binary_with(Binary::Div, scale, highest as f64)?;
        Ok(Self { by: Quantization { scale, zero: None, axis }, highest })
    }

    /// `round_type` is the attribute's default.
    fn quantize(self, b: &mut Builder, c: &Call, round_type: i64) -> Result<ValueId> {
        let (lowest, factor) = match c.int("round_type", round_type)? {
            0 => (-self.highest - 1, 1.0),
            1 => (-self.highest, TIES_AWAY),
            other => return Err(unsupported("round_type", other)),
        };
        // A channel of zeros has a scale of zero.
        let step = b.binary_with(Binary::Max, self.by.scale, 1e-30)?;
        let step = b.binary_with(Binary::Mul, step, factor)?;
        let (mut x, dtype) = (c.x()?, if self.highest <= i8::MAX.into() { DType::I8 } else { DType::I16 });
        let step = b.lined_up(step, x, self.by.axis)?;
        if dtype.levels() != Some((lowest as i32, self.highest as i32)) {
            let low = b.binary_with(Binary::Mul, step, lowest as f64)?;
            let high = b.binary_with(Binary::Mul, step, self.highest as f64)?;
            x = match [low, high].map(|bound| b.graph.scalar_value(bound)) {
                [Some(low), Some(high)] => b.unary(Unary::Clip { low: low as f32, high: high as f32 }, x)?,
                _ => b.binary(Binary::Max, x, low).and_then(|x| b.binary(Binary::Min, x, high))?,
            };
        }
        b.quantize(x, Quantization { scale: step, ..self.by }, dtype)
    }

    fn round(self, b: &mut Builder, c: &Call) -> Result<ValueId> {
        let levels = self.quantize(b, c, 1)?;
        b.dequantize(levels, self.by)
    }
}

fn require_inference(c: &Call) -> Result<()> {
    if c.flag("is_test", true)? { Ok(()) } else { Err(unsupported("is_test", false)) }
}

fn linear_grid(b: &mut Builder, c: &Call) -> Result<Grid> {
    // Paddle's own tool writes a channel's scales as a row.
    let scale = b.reshape_inferring(c.input("Scale")?, &[Dim::Fixed(-1)], false)?;
    Grid::new(b, c, scale, c.int("quant_axis", 0)?)
}

fn quantize_linear(b: &mut Builder, c: &Call) -> Result<ValueId> {
    if c.flag("only_observer", false)? {
        return c.x();
    }
    require_inference(c)?;
    let levels = linear_grid(b, c)?.quantize(b, c, 0)?;
    b.cast(levels, DType::F32)
}

fn dequantize_linear(b: &mut Builder, c: &Call) -> Result<ValueId> {
    let x = c.x()?;
    if c.flag("only_observer", false)? {
        return b.cast(x, b.dtype(c.input("Scale")?));
    }
    let by = linear_grid(b, c)?.by;
    if let Some(levels) = as_integers(b, x)? {
        return b.dequantize(levels, by);
    }
    let (x, step) = (b.cast(x, b.dtype(by.scale))?, b.lined_up(by.scale, x, by.axis)?);
    b.binary(Binary::Mul, x, step)
}

/// The same levels in an integer type, if they are known to fit one.
fn as_integers(b: &mut Builder, x: ValueId) -> Result<Option<ValueId>> {
    let cast = b.graph.producer(x).filter(|node| node.op == Op::Cast(DType::F32));
    let source = cast.map_or(x, |node| node.inputs[0]);
    if b.dtype(source).levels().is_some() {
        return Ok(Some(source));
    }
    let Some(Ok(values)) = b.graph[x].constant.as_ref().map(Tensor::as_slice::<f32>) else { return Ok(None) };
    let levels: Vec<i8> = values.iter().map(|&value| value as i8).collect();
    if levels.iter().zip(values).any(|(&level, &value)| f32::from(level) != value) {
        return Ok(None);
    }
    let shape: Vec<usize> = b.shape(x).iter().filter_map(|size| size.size()).collect();
    b.constant(Tensor::from_slice(&shape, &levels)?).map(Some)
}

/// Rounds by the largest magnitude of the tensor, or with an axis that is not negative, of each of its slices.
fn round_to_fit(b: &mut Builder, c: &Call, axis: i64) -> Result<ValueId> {
    let (x, rank) = (c.x()?, b.rank(c.x()?));
    let kept = (axis >= 0).then(|| lower::axis(axis, rank)).transpose()?;
    let reduced: Vec<usize> = (0..rank).filter(|&other| Some(other) != kept).collect();
    let magnitudes = b.unary(Unary::Abs, x)?;
    let scale = b.reduce(ReduceKind::Max, magnitudes, &reduced, true)?;
    Grid::new(b, c, scale, axis)?.round(b, c)
}

fn round_to_scale(b: &mut Builder, c: &Call) -> Result<ValueId> {
    require_inference(c)?;
    Grid::new(b, c, c.input("InScale")?, -1)?.round(b, c)
}
