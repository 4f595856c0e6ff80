//! Quantised operators, of the standard and of ONNX Runtime's tools.

use scull_ir::{Binary, DType, Dim, PoolKind, Result, Unary, ValueId, ensure};

use super::Lowering::{Many, One};
use super::call::unsupported;
use super::{Call, Table, float8, fused, fused_attention, network, spatial, tensor};
use crate::lower::{self, Builder, Layout, Quantization};

pub const OPERATORS: Table = &[
    ("ConvInteger", One(conv_integer)),
    ("DequantizeLinear", One(dequantize_linear)),
    ("DynamicQuantizeLinear", Many(dynamic_quantize_linear)),
    ("MatMulInteger", One(matmul_integer)),
    ("QLinearConv", One(|b, c| conv(b, c, Layout::ChannelsFirst))),
    ("QLinearMatMul", One(matmul)),
    ("QuantizeLinear", One(quantize_linear)),
    ("com.microsoft.DequantizeLinear", One(dequantize_linear)),
    ("com.microsoft.DynamicQuantizeMatMul", One(dynamic_matmul)),
    ("com.microsoft.MatMulIntegerToFloat", One(matmul_to_float)),
    ("com.microsoft.QAttention", Many(attention)),
    ("com.microsoft.QEmbedLayerNormalization", Many(embed_and_normalise)),
    ("com.microsoft.QGemm", One(gemm)),
    ("com.microsoft.QLinearAdd", One(|b, c| binary(b, c, Binary::Add))),
    ("com.microsoft.QLinearAveragePool", One(average_pool)),
    ("com.microsoft.QLinearConcat", One(concat)),
    ("com.microsoft.QLinearConv", One(|b, c| conv(b, c, layout(c)?))),
    ("com.microsoft.QLinearGlobalAveragePool", One(global_average_pool)),
    ("com.microsoft.QLinearLeakyRelu", One(leaky_relu)),
    ("com.microsoft.QLinearMul", One(|b, c| binary(b, c, Binary::Mul))),
    ("com.microsoft.QLinearSigmoid", One(|b, c| unary(b, c, |b, x| b.unary(Unary::Sigmoid, x)))),
    ("com.microsoft.QLinearSoftmax", One(softmax)),
    ("com.microsoft.QLinearWhere", One(select)),
    ("com.microsoft.QuantizeLinear", One(quantize_linear)),
];

/// Where the parameters of a product's operands may vary.
const ROWS: i64 = -2;
const COLUMNS: i64 = -1;
const FILTERS: i64 = 0;

fn parameters(c: &Call, scale: usize, zero: usize, axis: i64) -> Result<Quantization> {
    Ok(Quantization { scale: c.input(scale)?, zero: c.optional(zero), axis })
}

/// The input `first`, by the scale and the zero point that follow it.
fn operand(b: &mut Builder, c: &Call, first: usize, axis: i64) -> Result<ValueId> {
    b.dequantize(c.input(first)?, parameters(c, first + 1, first + 2, axis)?)
}

/// Quantises by the input `scale` and the zero point that follows it. Without one, the type is the first input's.
fn result(b: &mut Builder, c: &Call, y: ValueId, scale: usize) -> Result<ValueId> {
    b.quantize(y, parameters(c, scale, scale + 1, ROWS)?, b.dtype(c.input(0)?))
}

fn optional_type(c: &Call, name: &str) -> Result<Option<DType>> {
    c.optional_int(name)?.filter(|&code| code != 0).map(tensor::dtype).transpose()
}

fn conversion(
    b: &mut Builder,
    c: &Call,
    convert: impl FnOnce(&mut Builder, ValueId, Quantization) -> Result<ValueId>,
) -> Result<ValueId> {
    let (x, by) = (c.input(0)?, parameters(c, 1, 2, c.int("axis", 1)?)?);
    match c.int("block_size", 0)? {
        0 => convert(b, x, by),
        block => b.in_blocks(x, by, block, convert),
    }
}

fn quantize_linear(b: &mut Builder, c: &Call) -> Result<ValueId> {
    if let Some(precision) = optional_type(c, "precision")?.filter(|&dtype| dtype != DType::F32) {
        return Err(unsupported("precision", precision));
    }
    if let Some(format) = float8::format(c.int("output_dtype", 0)?).or(float8::of_input(b, c, 2)) {
        return conversion(b, c, |b, x, by| float8::quantize(b, c, x, by, format));
    }
    // It concerns only 8-bit floats.
    c.ignore(&["saturate"]);
    let (stated, implied) = (optional_type(c, "output_dtype")?, c.optional(2).map(|zero| b.dtype(zero)));
    let dtype = stated.or(implied).unwrap_or(DType::U8);
    ensure!(implied.is_none_or(|implied| implied == dtype), Model, "the zero point must be {dtype}");
    conversion(b, c, |b, x, by| b.quantize(x, by, dtype))
}

fn dequantize_linear(b: &mut Builder, c: &Call) -> Result<ValueId> {
    if let Some(dtype) = optional_type(c, "output_dtype")?.filter(|&dtype| lower::computed_type(dtype) != DType::F32) {
        return Err(unsupported("output_dtype", dtype));
    }
    // Floats can be levels only where a model has 8-bit ones.
    let dtype = b.dtype(c.input(0)?);
    ensure!(dtype.is_integer() || !c.importer.float8.is_empty(), Unsupported, "dequantising {dtype} is not supported");
    let result = conversion(b, c, Builder::dequantize)?;
    if let Ok(size @ 1..) = usize::try_from(c.int("block_size", 0)?)
        && dtype.is_integer()
    {
        let bits = if c.importer.four_bit.contains(&*c.node.inputs[0]) { 4 } else { 8 };
        let by = parameters(c, 1, 2, c.int("axis", 1)?)?;
        b.blocked.insert(result, lower::Blocked { levels: c.input(0)?, by, size, bits });
    }
    Ok(result)
}

fn dynamic_quantize_linear(b: &mut Builder, c: &Call) -> Result<Vec<ValueId>> {
    let by = b.fitted_quantization(c.input(0)?)?;
    Ok([b.quantize(c.input(0)?, by, DType::U8)?, by.scale].into_iter().chain(by.zero).collect())
}

/// The input `index` less its zero point, in f64, where sums of products are exact.
fn centred(b: &mut Builder, c: &Call, index: usize, axis: i64) -> Result<ValueId> {
    let scale = b.scalar(DType::F64, 1.0)?;
    b.dequantize(c.input(index)?, Quantization { scale, zero: c.optional(index + 2), axis })
}

fn conv_integer(b: &mut Builder, c: &Call) -> Result<ValueId> {
    let inputs = vec![Some(centred(b, c, 0, 1)?), Some(centred(b, c, 1, FILTERS)?)];
    let sums = spatial::conv(b, &c.with_inputs(inputs))?;
    b.cast(sums, DType::I32)
}

fn matmul_integer(b: &mut Builder, c: &Call) -> Result<ValueId> {
    let (left, right) = (centred(b, c, 0, ROWS)?, centred(b, c, 1, COLUMNS)?);
    let sums = b.matmul(left, right)?;
    b.cast(sums, DType::I32)
}

/// An i32 bias, which is in the units of the sums: the product of the inputs 1 and 4.
fn bias(b: &mut Builder, c: &Call, index: usize) -> Result<Option<ValueId>> {
    let Some(bias) = c.optional(index) else { return Ok(None) };
    let scale = b.binary(Binary::Mul, c.input(1)?, c.input(4)?)?;
    let bias = b.cast(bias, b.dtype(scale))?;
    b.binary(Binary::Mul, bias, scale).map(Some)
}

fn plus(b: &mut Builder, y: ValueId, bias: Option<ValueId>) -> Result<ValueId> {
    bias.map_or(Ok(y), |bias| b.binary(Binary::Add, y, bias))
}

fn layout(c: &Call) -> Result<Layout> {
    Ok(if c.flag("channels_last", false)? { Layout::ChannelsLast } else { Layout::ChannelsFirst })
}

/// Applies a channels-first lowering to an image in either layout.
fn on_image(
    b: &mut Builder,
    x: ValueId,
    layout: Layout,
    lower: impl FnOnce(&mut Builder, ValueId) -> Result<ValueId>,
) -> Result<ValueId> {
    let channels = layout.channel_axis(b.spatial_sizes(x, layout)?.len() + 2);
    let x = b.move_axis(x, channels, 1)?;
    let y = lower(b, x)?;
    b.move_axis(y, 1, channels)
}

fn conv(b: &mut Builder, c: &Call, layout: Layout) -> Result<ValueId> {
    let (x, weights, bias) = (operand(b, c, 0, 1)?, operand(b, c, 3, FILTERS)?, bias(b, c, 8)?);
    let y = on_image(b, x, layout, |b, x| spatial::conv(b, &c.with_inputs(vec![Some(x), Some(weights), bias])))?;
    result(b, c, y, 6)
}

fn matmul(b: &mut Builder, c: &Call) -> Result<ValueId> {
    let (left, right) = (operand(b, c, 0, ROWS)?, operand(b, c, 3, COLUMNS)?);
    let y = b.matmul(left, right)?;
    result(b, c, y, 6)
}

fn gemm(b: &mut Builder, c: &Call) -> Result<ValueId> {
    let transposed = [c.flag("transA", false)?, c.flag("transB", false)?];
    let (left, right) = (operand(b, c, 0, ROWS)?, operand(b, c, 3, if transposed[1] { ROWS } else { COLUMNS })?);
    ensure!(b.rank(left) == 2 && b.rank(right) == 2, Model, "the operands must be matrices");
    let (left, right) = (b.matrix_transposed(left, transposed[0])?, b.matrix_transposed(right, transposed[1])?);
    let (product, bias) = (b.matmul(left, right)?, bias(b, c, 6)?);
    let y = plus(b, product, bias)?;
    let y = b.affine(y, c.float("alpha", 1.0)?, 0.0)?;
    if c.optional(7).is_some() { result(b, c, y, 7) } else { Ok(y) }
}

fn dynamic_matmul(b: &mut Builder, c: &Call) -> Result<ValueId> {
    let by = b.fitted_quantization(c.input(0)?)?;
    let levels = b.quantize(c.input(0)?, by, DType::U8)?;
    let (left, right) = (b.dequantize(levels, by)?, operand(b, c, 1, COLUMNS)?);
    let y = b.matmul(left, right)?;
    plus(b, y, c.optional(4))
}

fn matmul_to_float(b: &mut Builder, c: &Call) -> Result<ValueId> {
    // The two scales only multiply each other, so ONNX Runtime's optimiser may write them in either order.
    let is_single = |index| c.input(index).map(|scale| b.shape(scale).iter().all(|&size| size == Dim::ONE));
    let scales = if !is_single(2)? && is_single(3)? && b.rank(c.input(2)?) == 1 { [3, 2] } else { [2, 3] };
    let left = b.dequantize(c.input(0)?, parameters(c, scales[0], 4, ROWS)?)?;
    let right = b.dequantize(c.input(1)?, parameters(c, scales[1], 5, COLUMNS)?)?;
    let y = b.matmul(left, right)?;
    plus(b, y, c.optional(6))
}

fn attention(b: &mut Builder, c: &Call) -> Result<Vec<ValueId>> {
    let x = b.dequantize(c.input(0)?, parameters(c, 3, 6, ROWS)?)?;
    let weights = b.dequantize(c.input(1)?, parameters(c, 4, 7, COLUMNS)?)?;
    let inputs = vec![Some(x), Some(weights), c.optional(2), c.optional(5), c.optional(8)];
    fused_attention::self_attention(b, &c.with_inputs(inputs))
}

/// The inputs 2 to 6 are quantised. Their scales start at 8, and their zero points at 13.
fn embed_and_normalise(b: &mut Builder, c: &Call) -> Result<Vec<ValueId>> {
    let mut inputs: Vec<_> = (0..8).map(|index| c.optional(index)).collect();
    for (index, input) in inputs.iter_mut().enumerate().take(7).skip(2) {
        *input =
            input.map(|levels| b.dequantize(levels, parameters(c, index + 6, index + 11, COLUMNS)?)).transpose()?;
    }
    fused::embed_and_normalise(b, &c.with_inputs(inputs))
}

fn unary(b: &mut Builder, c: &Call, lower: impl FnOnce(&mut Builder, ValueId) -> Result<ValueId>) -> Result<ValueId> {
    let x = operand(b, c, 0, 1)?;
    let y = lower(b, x)?;
    result(b, c, y, 3)
}

fn leaky_relu(b: &mut Builder, c: &Call) -> Result<ValueId> {
    unary(b, c, |b, x| b.unary(Unary::LeakyRelu { slope: c.float("alpha", 0.01)? as f32 }, x))
}

fn average_pool(b: &mut Builder, c: &Call) -> Result<ValueId> {
    let pool = |b: &mut Builder, x| spatial::pool(b, &c.with_inputs(vec![Some(x)]), PoolKind::Average);
    unary(b, c, |b, x| on_image(b, x, layout(c)?, pool))
}

fn global_average_pool(b: &mut Builder, c: &Call) -> Result<ValueId> {
    unary(b, c, |b, x| b.global_pool(x, PoolKind::Average, layout(c)?))
}

fn softmax(b: &mut Builder, c: &Call) -> Result<ValueId> {
    unary(b, c, |b, x| {
        let (axis, is_old) = (c.axis(b, -1)?, c.required_int("opset")? < 13);
        if is_old { network::over_last_axes(b, x, axis, Builder::softmax) } else { b.softmax(x, axis) }
    })
}

fn binary(b: &mut Builder, c: &Call, function: Binary) -> Result<ValueId> {
    let (left, right) = (operand(b, c, 0, 1)?, operand(b, c, 3, 1)?);
    let y = b.binary(function, left, right)?;
    result(b, c, y, 6)
}

fn select(b: &mut Builder, c: &Call) -> Result<ValueId> {
    let (yes, no) = (operand(b, c, 1, 1)?, operand(b, c, 4, 1)?);
    let y = b.select(c.input(0)?, yes, no)?;
    b.quantize(y, parameters(c, 7, 8, 1)?, b.dtype(c.input(1)?))
}

fn concat(b: &mut Builder, c: &Call) -> Result<ValueId> {
    let firsts = (2..2 + c.inputs(2)?.len()).step_by(3);
    let parts = firsts.map(|first| operand(b, c, first, 1)).collect::<Result<Vec<_>>>()?;
    let y = b.concat(&parts, c.required_int("axis")?)?;
    b.quantize(y, parameters(c, 0, 1, 1)?, b.dtype(c.input(2)?))
}
