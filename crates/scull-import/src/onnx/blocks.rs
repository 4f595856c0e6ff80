//! Weights of 2, 4 or 8 bits with a scale for each block, as ONNX Runtime's quantisers write them.

use std::collections::HashSet;

use scull_ir::{Binary, DType, Dim, Result, Tensor, ValueId, bail, ensure};

use super::Lowering::One;
use super::call::unsupported;
use super::{Call, Table, proto, tensor};
use crate::lower::{self, Builder, Quantization, term};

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
    let (levels, scales) = (unpacked(b, c.input(1)?, bits)?, by_column(b, c.input(2)?)?);
    let (levels, blocks) = (by_column(b, levels)?, b.shape(scales)[1]);
    let levels = b.take_range(levels, 1, Dim::ZERO, depth)?;
    let zeros = match c.optional(3) {
        Some(zeros) if b.dtype(zeros).is_float() => by_column(b, zeros)?,
        Some(zeros) => {
            let rows = unpacked(b, zeros, bits).and_then(|zeros| by_column(b, zeros))?;
            b.take_range(rows, 1, Dim::ZERO, blocks)?
        }
        None => middle_levels(b, bits, scales)?,
    };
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
    c.optional(5).map_or(Ok(y), |bias| b.binary(Binary::Add, y, bias))
}

/// The zero points of packed bytes that state none.
fn middle_levels(b: &mut Builder, bits: u32, scales: ValueId) -> Result<ValueId> {
    let middle = b.scalar(DType::U8, f64::from(1 << (bits - 1)))?;
    b.fill(middle, b.shape(scales))
}

/// The table has a 4-bit type, or is bytes that are packed along its last axis.
fn gather(b: &mut Builder, c: &Call) -> Result<ValueId> {
    let (mut levels, scale, mut zero, bits) = (c.input(0)?, c.input(2)?, c.optional(3), bits(c)?);
    let (axis, block) = (c.int("quantize_axis", 1)?, c.int("block_size", 128)?);
    if !c.node.inputs.first().is_some_and(|name| c.importer.four_bit.contains(name.as_str())) {
        levels = unpacked(b, levels, bits)?;
        let Some(&blocks) = b.shape(scale).last() else { bail!(Model, "a blocked scale must have its tensor's rank") };
        zero = Some(match zero {
            Some(zeros) => {
                unpacked(b, zeros, bits).and_then(|all| b.take_range(all, b.rank(all) - 1, Dim::ZERO, blocks))?
            }
            None => middle_levels(b, bits, scale)?,
        });
    }
    let table = b.in_blocks(levels, Quantization { scale, zero, axis }, block, Builder::dequantize)?;
    b.gather(table, c.input(1)?, lower::axis(c.int("gather_axis", 0)?, b.rank(table))?)
}
