//! Quantising and dequantising. Every other quantised operator is a float one between these.

use scull_ir::{Binary, DType, Dim, Op, ReduceKind, Relation, Result, Unary, ValueId, ensure};

use super::Builder;

/// A scale and a zero point. Each has one element, or is a vector along `axis`, or broadcasts as it is.
#[derive(Clone, Copy)]
pub struct Quantization {
    pub scale: ValueId,
    /// Absent means 0.
    pub zero: Option<ValueId>,
    /// May count from the end.
    pub axis: i64,
}

#[derive(Clone, Copy)]
pub struct Blocked {
    pub levels: ValueId,
    pub by: Quantization,
    /// Of a block.
    pub size: usize,
    pub bits: usize,
}

impl Builder {
    /// `dtype` is the result's, unless a zero point says it.
    pub fn quantize(&mut self, x: ValueId, mut by: Quantization, dtype: DType) -> Result<ValueId> {
        let x = self.cast(x, DType::F32)?;
        by.scale = self.cast(by.scale, DType::F32)?;
        self.convert(Op::Quantize, x, by, dtype)
    }

    pub fn dequantize(&mut self, x: ValueId, by: Quantization) -> Result<ValueId> {
        self.convert(Op::Dequantize, x, by, self.dtype(x))
    }

    fn convert(&mut self, op: Op, x: ValueId, by: Quantization, dtype: DType) -> Result<ValueId> {
        let zero = by.zero.map_or_else(|| self.scalar(dtype, 0.0), Ok)?;
        let (scale, zero) = (self.lined_up(by.scale, x, by.axis)?, self.lined_up(zero, x, by.axis)?);
        self.add(op, &[x, scale, zero])
    }

    /// A scale or a zero point at the rank of the tensor that it belongs to.
    pub fn lined_up(&mut self, parameter: ValueId, x: ValueId, axis: i64) -> Result<ValueId> {
        let (own, mut shape) = (self.shape(parameter), self.shape(x));
        let parameter = match own.len() {
            _ if own.iter().all(|&size| size == Dim::ONE) => {
                return self.reshape(parameter, vec![Dim::ONE; shape.len()]);
            }
            1 => self.align(parameter, super::axis(axis, shape.len())?, shape.len())?,
            _ => self.align(parameter, shape.len().saturating_sub(own.len()), shape.len())?,
        };
        for (size, own) in shape.iter_mut().zip(self.shape(parameter)) {
            let fits = own.fixed().zip(size.fixed()).is_none_or(|(own, size)| own == 1 || own == size);
            ensure!(fits, Model, "the scale or zero point does not have the size of its tensor's axis");
            *size = if own == Dim::ONE { own } else { *size };
        }
        // A size that is not known yet may still be 1.
        if self.shape(parameter) == shape { Ok(parameter) } else { self.add(Op::Expand(shape), &[parameter]) }
    }

    /// Converts with parameters of `x`'s rank, each element of which serves `block` neighbours along the axis.
    pub fn in_blocks(
        &mut self,
        x: ValueId,
        by: Quantization,
        block: i64,
        convert: impl FnOnce(&mut Self, ValueId, Quantization) -> Result<ValueId>,
    ) -> Result<ValueId> {
        let (shape, axis) = (self.shape(x), super::axis(by.axis, self.rank(x))?);
        ensure!((1..1 << 31).contains(&block), Model, "expected a block size below 2^31, found {block}");
        let blocks = self.graph.dims.ceil_div(shape[axis], Dim::Fixed(block));
        let is_even = self.graph.dims.mul(blocks, Dim::Fixed(block)) == shape[axis];
        let mut spread = |parameter: ValueId| {
            ensure!(self.rank(parameter) == shape.len(), Model, "a blocked scale must have its tensor's rank");
            self.graph.require(self.shape(parameter)[axis], Relation::Equal, blocks, "the numbers of blocks")?;
            if is_even {
                return self.unsqueeze(parameter, &[axis as i64 + 1]);
            }
            let positions = self.add(Op::Iota(shape[axis]), &[])?;
            let owners = self.binary_with(Binary::Div, positions, block as f64)?;
            self.gather(parameter, owners, axis)
        };
        let by = Quantization { scale: spread(by.scale)?, zero: by.zero.map(spread).transpose()?, ..by };
        if !is_even {
            return convert(self, x, by);
        }
        let split = self.reshape(x, [&shape[..axis], &[blocks, Dim::Fixed(block)], &shape[axis + 1..]].concat())?;
        let converted = convert(self, split, by)?;
        self.reshape(converted, shape)
    }

    /// The scalars that spread a tensor's range, with 0 in it, over u8. A tensor of zeros gets a scale of 1.
    pub fn fitted_quantization(&mut self, x: ValueId) -> Result<Quantization> {
        let axes: Vec<usize> = (0..self.rank(x)).collect();
        let least = self.reduce(ReduceKind::Min, x, &axes, true)?;
        let below = self.compose(&[Unary::Neg, Unary::Relu], least)?;
        let greatest = self.reduce(ReduceKind::Max, x, &axes, true)?;
        let above = self.unary(Unary::Relu, greatest)?;
        let range = self.binary(Binary::Add, above, below)?;
        let is_flat = self.binary_with(Binary::Equal, range, 0.0)?;
        let (one, steps) = (self.scalar(DType::F32, 1.0)?, self.scalar(DType::F32, 255.0)?);
        // A constant divisor would become a product with its reciprocal, and the last bit decides ties.
        let (range, steps) = (self.select(is_flat, one, range)?, self.select(is_flat, one, steps)?);
        let scale = self.binary(Binary::Div, range, steps)?;
        let zero = self.quantize(below, Quantization { scale, zero: None, axis: 0 }, DType::U8)?;
        let (scale, zero) = (self.reshape(scale, Vec::new())?, self.reshape(zero, Vec::new())?);
        Ok(Quantization { scale, zero: Some(zero), axis: 0 })
    }
}
