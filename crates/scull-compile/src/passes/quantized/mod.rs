//! Quantised models. Importers spell them as float operators between `Dequantize` and `Quantize`.
//!
//! For a backend that multiplies integers, `products` first turns those that it can into `QuantizedProduct`, and
//! `tables` the activations between them into `Lookup`. For every backend, `floats` then turns what is left into floats.

mod floats;
mod products;
mod sums;
mod tables;
#[cfg(test)]
mod tests;

use scull_ir::{Dim, Graph, Node, Op, Result, Rounding, ValueId};

pub(super) use floats::{expand_conversions, fold_dequantized};
pub(super) use products::{form_integer_products, fuse_requantization};
pub(super) use sums::scale_operands;
pub(super) use tables::tabulate;

use super::rewriter::Rewriter;

/// How many views or pools in a row a rule looks through.
const MAX_STEPS: usize = 8;

/// The inputs of a `Quantize` or a `Dequantize`.
#[derive(Clone, Copy)]
struct Conversion {
    x: ValueId,
    scale: ValueId,
    zero: ValueId,
}

impl Conversion {
    fn of(node: &Node) -> Self {
        Self { x: node.inputs[0], scale: node.inputs[1], zero: node.inputs[2] }
    }

    fn add(self, r: &mut Rewriter, op: Op) -> Result<ValueId> {
        r.add(op, &[self.x, self.scale, self.zero])
    }

    fn is_per_tensor(self, r: &Rewriter) -> bool {
        is_single(r, self.scale) && is_single(r, self.zero)
    }

    /// The scale and the zero point, if each is one constant and the scale keeps values in order.
    fn numbers(self, r: &Rewriter) -> Option<(f64, f64)> {
        let scale = r.graph.scalar_value(self.scale).filter(|&scale| (scale as f32).is_normal() && scale > 0.0)?;
        Some((scale, r.graph.scalar_value(self.zero)?))
    }

    /// The same conversion, which must be per tensor, of another value.
    fn applied_to(self, r: &mut Rewriter, x: ValueId) -> Result<Self> {
        let ones = vec![Dim::ONE; r.graph.rank(x)];
        Ok(Self { x, scale: r.reshape(self.scale, ones.clone())?, zero: r.reshape(self.zero, ones)? })
    }
}

/// What a value was before it was quantised to 8 bits and back, for its only reader. Any other value is given back.
pub(super) fn rounding_of(r: &Rewriter, value: ValueId) -> (ValueId, Option<Rounding>) {
    let made_by =
        |op: Op, value| r.graph.producer(value).filter(|node| node.op == op && r.is_sole(value)).map(Conversion::of);
    let find = || {
        let back = made_by(Op::Dequantize, value)?;
        let (forth, dtype) = (made_by(Op::Quantize, back.x)?, r.graph[back.x].dtype);
        let (step, zero) = back.numbers(r).filter(|&numbers| forth.numbers(r) == Some(numbers) && dtype.is_byte())?;
        let [low, high] = <[i32; 2]>::from(dtype.levels()?).map(|level| (f64::from(level) - zero) as f32);
        let suits = (step as f32).recip().is_normal() && r.is_f32(value) && r.shape(forth.x) == r.shape(value);
        suits.then_some((forth.x, Some(Rounding { step: step as f32, low, high })))
    };
    find().unwrap_or((value, None))
}

fn is_single(r: &Rewriter, value: ValueId) -> bool {
    r.shape(value).iter().all(|&size| size == Dim::ONE)
}

/// Whether a value has size 1 along every axis but this one.
fn is_along(r: &Rewriter, value: ValueId, axis: usize) -> bool {
    r.shape(value).iter().enumerate().all(|(other, &size)| other == axis || size == Dim::ONE)
}

/// Lets the passes cost nothing on a float model.
fn has_conversions(graph: &Graph) -> bool {
    graph.nodes().iter().any(|node| matches!(node.op, Op::Quantize | Op::Dequantize))
}

/// Whether 8-bit tensors are worth keeping.
fn has_integer_products(graph: &Graph) -> bool {
    graph.nodes().iter().any(|node| matches!(node.op, Op::QuantizedProduct(_)))
}

/// The `Dequantize` that would give a value, if it is one's result or a view of that.
fn dequantized(r: &mut Rewriter, value: ValueId, steps: usize) -> Result<Option<Conversion>> {
    let Some(node) = r.graph.producer(value).cloned() else { return Ok(None) };
    match &node.op {
        Op::Dequantize => return Ok((r.shape(node.inputs[0]) == r.shape(value)).then(|| Conversion::of(&node))),
        Op::Transpose(_) | Op::Reshape(_) | Op::Slice(_) if steps > 0 => {}
        _ => return Ok(None),
    }
    let Some(inner) = dequantized(r, node.inputs[0], steps - 1)? else { return Ok(None) };
    if inner.is_per_tensor(r) {
        let x = r.add(node.op, &[inner.x])?;
        return inner.applied_to(r, x).map(Some);
    }
    let Op::Transpose(axes) = &node.op else { return Ok(None) };
    let [x, scale, zero] = [inner.x, inner.scale, inner.zero].map(|input| r.transpose(input, axes));
    Ok(Some(Conversion { x: x?, scale: scale?, zero: zero? }))
}
