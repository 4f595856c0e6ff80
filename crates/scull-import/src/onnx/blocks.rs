//! Weights of 2, 4 or 8 bits with a scale for each block, as ONNX Runtime's quantisers write them.

use std::collections::HashSet;

use scull_ir::{Binary, Blocks, DType, Dim, Op, PadMode, Result, Tensor, ValueId, bail, ensure};

use super::Lowering::One;
use super::call::unsupported;
use super::{Call, Table, proto, tensor};
use crate::lower::{self, Blocked, Builder, Quantization, term};

pub const OPERATORS: Table =
    &[("com.microsoft.GatherBlockQuantized", One(gather)), ("com.microsoft.MatMulNBits", One(matmul))];

/// The names of the 4-bit initializers. They are read as bytes, which is the same only where they are dequantised.
pub fn four_bit<'a>(graph: &'a proto::Graph, nodes: &[&proto::Node]) -> Result<HashSet<&'a str>> {
    let narrow: HashSet<&str> =
        graph.tensors().into_iter().filter(|own| own.is_4_bit()).map(|own| &*own.name).collect();
    let others = nodes.iter().filter(|node| !matches!(&*node.op_type, "DequantizeLinear" | "GatherBlockQuantized"));
    let results = nodes.iter().flat_map(|node| node.graphs()).chain([graph]).flat_map(|graph| &graph.outputs);
    let mut read = others.flat_map(|node| &node.inputs).chain(results.map(|result| &result.name));
    match read.find(|name| !name.is_empty() && narrow.contains(name.as_str())) {
        Some(name) => bail!(Unsupported, "'{name}' has 4 bits, which is supported only for what is dequantised"),
        None => Ok(narrow),
    }
}

fn bits(c: &Call) -> Result<u32> {
    match c.int("bits", 4)? {
        bits @ (2 | 4 | 8) => Ok(bits as u32),
        other => Err(unsupported("bits", other)),
    }
}

/// Constant bytes, with the last axis spread to one level each.
fn unpacked(b: &mut Builder, packed: ValueId, bits: u32) -> Result<ValueId> {
    let Some(stored) = b.graph[packed].constant.as_ref().filter(|own| own.dtype() == DType::U8) else {
        bail!(Unsupported, "packed weights must be constant bytes");
    };
    let mut shape = stored.shape().to_vec();
    let Some(last) = shape.last_mut() else { bail!(Model, "packed weights cannot be a scalar") };
    *last *= 8 / bits as usize;
    let levels: Vec<u8> = tensor::levels(stored.bytes(), bits).collect();
    b.constant(Tensor::from_slice(&shape, &levels)?)
}

/// The weights are stored `[N, blocks, bytes]`. Each row of packed zero points is filled to whole bytes.
fn matmul(b: &mut Builder, c: &Call) -> Result<ValueId> {
    // It allows less accuracy, and does not ask for it.
    c.ignore(&["accuracy_level"]);
    let (bits, [depth, columns, block]) = (bits(c)?, ["K", "N", "block_size"].map(|name| c.required_int(name)));
    let (depth, columns, block) = (Dim::Fixed(depth?), Dim::Fixed(columns?), block?);
    let by_column = |b: &mut Builder, x| b.reshape_inferring(x, &[columns, Dim::Fixed(-1)], false);
    ensure!((1..1 << 31).contains(&block), Model, "expected a block size below 2^31, found {block}");
    let scales = by_column(b, c.input(2)?)?;
    let blocks = b.shape(scales)[1];
    let zeros = match c.optional(3) {
        Some(zeros) if b.dtype(zeros).is_float() => by_column(b, zeros)?,
        Some(zeros) => {
            let rows = unpacked(b, zeros, bits).and_then(|zeros| by_column(b, zeros))?;
            b.take_range(rows, 1, Dim::ZERO, blocks)?
        }
        None => middle_levels(b, bits, scales)?,
    };
    let biased = |b: &mut Builder, y| c.optional(5).map_or(Ok(y), |bias| b.binary(Binary::Add, y, bias));
    if let (None, Some(depth), Some(levels)) = (c.optional(4), depth.size(), b.graph[c.input(1)?].constant.clone()) {
        let (form, zeros) = ([bits as usize, block as usize, depth], c.optional(3).map(|_| zeros));
        if let Some(y) = packed_product(b, c.input(0)?, form, levels.bytes(), (scales, zeros))? {
            return biased(b, y);
        }
    }
    let levels = unpacked(b, c.input(1)?, bits).and_then(|levels| by_column(b, levels))?;
    let levels = b.take_range(levels, 1, Dim::ZERO, depth)?;
    let weights = if c.optional(4).is_none() && !b.dtype(zeros).is_float() {
        b.in_blocks(levels, Quantization { scale: scales, zero: Some(zeros), axis: 1 }, block, Builder::dequantize)?
    } else {
        let places = b.counting(DType::I64, depth)?;
        let owners = c.optional(4).map_or_else(|| b.binary_with(Binary::Div, places, block as f64), Ok)?;
        let owners = b.take_range(owners, 0, Dim::ZERO, depth)?;
        let (scales, zeros) = (b.gather(scales, owners, 1)?, b.gather(zeros, owners, 1)?);
        b.compute((term(levels).cast(DType::F32) - term(zeros).cast(DType::F32)) * scales)?
    };
    let weights = b.transpose(weights, &[1, 0])?;
    let y = b.matmul(c.input(0)?, weights)?;
    biased(b, y)
}

/// The scales and zero points are `[N, blocks]`. `None` unless they are constants, and the blocks suit the kernels.
fn packed_product(
    b: &mut Builder,
    mut x: ValueId,
    [bits, size, depth]: [usize; 3],
    levels: &[u8],
    (scales, zeros): (ValueId, Option<ValueId>),
) -> Result<Option<ValueId>> {
    let form = Blocks { bits, size, depth: depth.next_multiple_of(Blocks::STEP), has_zeros: zeros.is_some() };
    let zeros = zeros.map(|zeros| b.cast(zeros, DType::F32)).transpose()?;
    let (Some(scales), Some(zeros)) = (b.evaluated(scales), zeros.map_or(Some(None), |own| b.evaluated(own).map(Some)))
    else {
        return Ok(None);
    };
    if !form.is_valid() || b.rank(x) == 0 || (b.dtype(x), scales.dtype()) != (DType::F32, DType::F32) {
        return Ok(None);
    }
    let weights = form.join(levels, scales.as_slice()?, zeros.as_ref().map_or(Ok(&[][..]), Tensor::as_slice)?)?;
    if form.depth > depth {
        let mut pads = vec![(Dim::ZERO, Dim::ZERO); b.rank(x) - 1];
        pads.push((Dim::ZERO, (form.depth - depth).into()));
        x = b.add(Op::Pad { pads, mode: PadMode::Constant(0.0) }, &[x])?;
    }
    let weights = b.graph.constant(weights);
    b.add(Op::BlockMatMul(form), &[x, weights]).map(Some)
}

/// Packs rows of one level to a byte, each filled up to `length`. Signed levels are raised by the middle one.
fn repacked(levels: &Tensor, bits: usize, length: usize) -> Result<Tensor> {
    let (count, raise) =
        (levels.shape()[levels.shape().len() - 1], u8::from(levels.dtype() == DType::I8) << (bits - 1));
    let mut packed = Tensor::zeroed_weights(DType::U8, &[levels.len() / count, length * bits / 8])?;
    for (row, to) in levels.bytes().chunks_exact(count).zip(packed.bytes_mut().chunks_exact_mut(length * bits / 8)) {
        row.iter().enumerate().for_each(|(k, level)| to[k * bits / 8] |= level.wrapping_add(raise) << (k * bits % 8));
    }
    Ok(packed)
}

/// The zero points of levels that [`repacked`] has raised.
fn raised(b: &mut Builder, by: Quantization, levels: DType, bits: usize) -> Result<ValueId> {
    let zero =
        by.zero.map_or_else(|| b.scalar(DType::F32, 0.0).and_then(|zero| b.fill(zero, b.shape(by.scale))), Ok)?;
    b.compute(term(zero).cast(DType::F32) + if levels == DType::I8 { f64::from(1 << (bits - 1)) } else { 0.0 })
}

/// A product whose right side is a `DequantizeLinear` in blocks along the depth.
pub fn dequantized_product(b: &mut Builder, c: &Call) -> Result<Option<ValueId>> {
    let Some(&Blocked { levels, by, size, bits }) = b.blocked.get(&c.input(1)?) else { return Ok(None) };
    let is_matrix = |own: &Tensor| own.dtype().is_byte() && own.shape().len() == 2 && !own.is_empty();
    let Some(levels) = b.graph[levels].constant.clone().filter(is_matrix) else { return Ok(None) };
    let depth = levels.shape()[0];
    if !matches!(by.axis, 0 | -2) || !size.is_multiple_of(Blocks::STEP) || size > 2 * depth + 256 {
        return Ok(None);
    }
    let packed = repacked(&levels.transposed(&[1, 0])?, bits, depth.next_multiple_of(size))?;
    let is_middle = by.zero.is_none() && levels.dtype() == DType::I8;
    let zeros = (!is_middle).then(|| raised(b, by, levels.dtype(), bits).and_then(|own| b.transpose(own, &[1, 0])));
    let parameters = (b.transpose(by.scale, &[1, 0])?, zeros.transpose()?);
    packed_product(b, c.input(0)?, [bits, size, depth], packed.bytes(), parameters)
}

/// The zero points of packed bytes that state none.
fn middle_levels(b: &mut Builder, bits: u32, scales: ValueId) -> Result<ValueId> {
    let middle = b.scalar(DType::U8, f64::from(1 << (bits - 1)))?;
    b.fill(middle, b.shape(scales))
}

/// The table has a 4-bit type, or is bytes that are packed along its last axis. Only the rows that are picked are unpacked.
fn gather(b: &mut Builder, c: &Call) -> Result<ValueId> {
    let (mut table, indices, scale, bits) = (c.input(0)?, c.input(1)?, c.input(2)?, bits(c)?);
    let (mut shape, block) = (b.shape(table), c.int("block_size", 128)?);
    let [picked, axis] =
        [("gather_axis", 0), ("quantize_axis", 1)].map(|(name, usual)| lower::axis(c.int(name, usual)?, shape.len()));
    let (picked, axis, last) = (picked?, axis?, shape.len() - 1);
    ensure!(b.rank(scale) == shape.len(), Model, "a blocked scale must have its tensor's rank");
    let mut by = Quantization { scale, zero: c.optional(3), axis: axis as i64 };
    let is_typed = c.node.inputs.first().is_some_and(|name| c.importer.four_bit.contains(name.as_str()));
    if !is_typed {
        let blocks = b.shape(scale)[last];
        by.zero = Some(match by.zero {
            Some(zeros) => {
                unpacked(b, zeros, bits).and_then(|all| b.take_range(all, b.rank(all) - 1, Dim::ZERO, blocks))?
            }
            None => middle_levels(b, bits, scale)?,
        });
        shape[last] = b.graph.dims.mul(shape[last], Dim::Fixed((8 / bits).into()));
    }
    let stored = b.graph[table].constant.clone().filter(|stored| !stored.is_empty());
    let Some(stored) = stored.filter(|_| picked != axis && picked != last) else {
        let levels = if is_typed { table } else { unpacked(b, table, bits)? };
        let whole = b.in_blocks(levels, by, block, Builder::dequantize)?;
        return b.gather(whole, indices, picked);
    };
    let bits = if is_typed { 4 } else { bits as usize };
    if is_typed {
        let bytes = stored.shape()[last].div_ceil(2);
        table =
            b.constant(repacked(&stored, bits, 2 * bytes)?.reshaped(&[&stored.shape()[..last], &[bytes]].concat())?)?;
        let zero = raised(b, by, stored.dtype(), bits)?;
        by.zero = Some(b.cast(zero, DType::U8)?);
    }
    let bytes = b.gather(table, indices, picked)?;
    let (mut spread, bytes) = (b.shape(bytes), b.unsqueeze(bytes, &[-1])?);
    let units: Vec<i32> = (0..8 / bits).map(|place| 1 << (place * bits)).collect();
    let (units, bytes) = (b.constant(Tensor::from_slice(&[units.len()], &units)?)?, b.cast(bytes, DType::I32)?);
    let shifted = b.binary(Binary::Div, bytes, units)?;
    let levels = b.binary_with(Binary::BitAnd, shifted, f64::from((1 << bits) - 1))?;
    let end = spread.len() - 1;
    spread[end] = b.graph.dims.mul(spread[end], (8 / bits).into());
    let levels = b.reshape(levels, spread).and_then(|levels| b.take_range(levels, end, Dim::ZERO, shape[last]))?;
    let (scale, zero) =
        (b.gather(scale, indices, picked)?, by.zero.map(|zero| b.gather(zero, indices, picked)).transpose()?);
    let zero = zero.map(|zero| b.cast(zero, DType::I32)).transpose()?;
    let axis = if axis < picked { axis as i64 } else { axis as i64 - shape.len() as i64 };
    b.in_blocks(levels, Quantization { scale, zero, axis }, block, Builder::dequantize)
}
