//! Turns products of dequantised tensors into integer products, and keeps the tensors between them in 8 bits.

use std::sync::Arc;

use scull_ir::{
    Binary, Body, DType, Dim, Float8, Graph, Node, Op, PoolKind, QuantizedProduct, Result, Store, Tensor, Unary,
    ValueId,
};

use super::sums::{Sums, exact_sums};
use super::{Conversion, MAX_STEPS, dequantized, has_conversions, is_along, scale_operands};
use crate::backend::Integers;
use crate::passes::rewriter::{Rewriter, rewrite, rewrite_nodes};

/// Runs before all other passes, on nested graphs too.
pub(in crate::passes) fn form_integer_products(graph: Graph, integers: Integers) -> Result<Graph> {
    if integers == Integers::None || !is_quantized(&graph) {
        return Ok(graph);
    }
    rewrite_nodes(scale_operands(graph)?, |r, mut node| {
        for body in node.op.bodies_mut() {
            *body = Body(Arc::new(form_integer_products(Graph::clone(&body.0), integers)?));
        }
        let Some(value) = replacement(r, &node, integers)? else { return r.keep(node) };
        let replaced = match node.op {
            Op::Conv(_) | Op::MatMul => Some(node.inputs[1]),
            Op::Cast(_) => behind_transposes(r, node.inputs[0]).and_then(|sums| Some(r.made_by(sums)?.1[1])),
            _ => None,
        };
        replaced.inspect(|&weights| release_copied_levels(r, weights, value));
        Ok(vec![value])
    })
}

/// Frees the levels behind dequantised weights, if nothing else reads them and the integer product has a copy.
fn release_copied_levels(r: &mut Rewriter, weights: ValueId, product: ValueId) {
    let product = r.transposed(product).map_or(product, |(source, _)| source);
    if let Some((Op::Dequantize, &[levels, ..])) = behind_transposes(r, weights).and_then(|own| r.made_by(own))
        && r.made_by(product).is_some_and(|(_, inputs)| !inputs.contains(&levels))
    {
        r.release_if_sole(levels);
    }
}

/// `None` if anything on the way has another reader.
fn behind_transposes(r: &Rewriter, value: ValueId) -> Option<ValueId> {
    let source = r.transposed(value).map_or(value, |(source, _)| source);
    (r.is_sole(value) && r.is_sole(source)).then_some(source)
}

fn is_quantized(graph: &Graph) -> bool {
    has_conversions(graph) || graph.nodes().iter().flat_map(|node| node.op.bodies()).any(|body| is_quantized(&body.0))
}

fn replacement(r: &mut Rewriter, node: &Node, integers: Integers) -> Result<Option<ValueId>> {
    match node.op {
        // The kernels merge the scales and shifts that follow a product.
        Op::Conv(_) | Op::MatMul if r.is_f32(node.inputs[0]) && !r.is_sensitive => {
            let Some(x) = dequantized(r, node.inputs[0], MAX_STEPS)? else { return Ok(None) };
            let Some(weights) = dequantized(r, node.inputs[1], MAX_STEPS)? else { return Ok(None) };
            let is_grouped = matches!(&node.op, Op::Conv(conv) if conv.groups > 1);
            let weights = match integers {
                Integers::All => Some(weights),
                _ if is_grouped || x.numbers(r).is_none() => None,
                Integers::StaticAndFloat8 if r.is_f32(x.x) => return float8_product(r, &node.op, [x, weights]),
                _ => centred(r, weights)?,
            };
            weights.map_or(Ok(None), |weights| integer_product(r, &node.op, [x, weights], (Store::Float, false)))
        }
        Op::Cast(DType::I32) if integers == Integers::All => {
            let Some(Sums { product, operands: [x, weights], axes }) = exact_sums(r, node.inputs[0])? else {
                return Ok(None);
            };
            let x = Conversion { scale: r.add(Op::Cast(DType::F32), &[x.scale])?, ..x };
            let sums = integer_product(r, &product.op, [x, weights], (Store::Sums, false))?;
            sums.map(|sums| r.transpose(sums, &axes)).transpose()
        }
        Op::Quantize if Conversion::of(node).numbers(r).is_some() && r.graph[node.inputs[2]].dtype.is_byte() => {
            quantized_early(r, Conversion::of(node), MAX_STEPS).map(Some)
        }
        // A table of embeddings stays in 8 bits.
        Op::Gather { .. } => match dequantized(r, node.inputs[0], 0)?.filter(|table| table.is_per_tensor(r)) {
            Some(table) => {
                let rows = r.add(node.op.clone(), &[table.x, node.inputs[1]])?;
                table.applied_to(r, rows)?.add(r, Op::Dequantize).map(Some)
            }
            None => Ok(None),
        },
        _ => Ok(None),
    }
}

/// The same constants as i8 with no zero point, if they fit.
fn centred(r: &mut Rewriter, weights: Conversion) -> Result<Option<Conversion>> {
    let [Some(levels), Some(zeros)] = [weights.x, weights.zero].map(|id| r.graph[id].constant.clone()) else {
        return Ok(None);
    };
    if !levels.dtype().is_byte() {
        return Ok(None);
    }
    let (zeros, shape) = (zeros.to_i64(), levels.shape());
    if levels.dtype() == DType::I8 && zeros.iter().all(|&zero| zero == 0) {
        return Ok(Some(weights));
    }
    let Some(axis) = (0..shape.len()).find(|&axis| is_along(r, weights.zero, axis)) else {
        return Ok(None);
    };
    let (run, is_signed) = (shape[axis + 1..].iter().product::<usize>().max(1), levels.dtype() == DType::I8);
    let level = |byte: u8| if is_signed { i64::from(byte.cast_signed()) } else { byte.into() };
    let runs = levels.bytes().chunks(run).zip(zeros.iter().cycle());
    let centred = runs.flat_map(|(bytes, zero)| bytes.iter().map(move |&byte| i8::try_from(level(byte) - zero).ok()));
    let make =
        |_: &mut Rewriter| centred.collect::<Option<Vec<i8>>>().map(|own| Tensor::from_slice(shape, &own)).transpose();
    let Some(x) = r.derive(&Op::Cast(DType::I8), &[weights.x, weights.zero], make)? else { return Ok(None) };
    Ok(Some(Conversion { x, zero: r.graph.constant(Tensor::zeros(DType::I8, &vec![1; shape.len()])?), ..weights }))
}

/// The product of the codes, if both operands hold values of e4m3.
fn float8_product(r: &mut Rewriter, op: &Op, [x, w]: [Conversion; 2]) -> Result<Option<ValueId>> {
    let is_zero =
        |zero: ValueId| r.graph[zero].constant.as_ref().is_some_and(|own| own.to_f64().iter().all(|&zero| zero == 0.0));
    let weights = r.graph[w.x].constant.clone().filter(|_| r.is_f32(w.x) && is_zero(x.zero) && is_zero(w.zero));
    let Some((weights, codes_of_x)) = weights.zip(encoded(r, x.x, MAX_STEPS)?) else { return Ok(None) };
    let exact_code = |&value: &f32| (Float8::E4M3.round(value) == value).then(|| Float8::E4M3.encode(value));
    let make = |_: &mut Rewriter| {
        let codes: Option<Vec<u8>> = weights.as_slice()?.iter().map(exact_code).collect();
        codes.map(|codes| Tensor::from_slice(weights.shape(), &codes)).transpose()
    };
    let Some(codes) = r.derive(&Op::EncodeF8 { scale: 1.0 }, &[w.x], make)? else { return Ok(None) };
    let zero = r.graph.constant(Tensor::zeros(DType::U8, &vec![1; r.graph.rank(x.x)])?);
    let x = Conversion { x: codes_of_x, zero, ..x };
    integer_product(r, op, [x, Conversion { x: codes, ..w }], (Store::Float, true))
}

/// The codes of a value that was rounded to e4m3, or of a view of that.
fn encoded(r: &mut Rewriter, value: ValueId, steps: usize) -> Result<Option<ValueId>> {
    let Some(Node { op, inputs, .. }) = r.graph.producer(value).cloned() else { return Ok(None) };
    match op {
        Op::Unary(Unary::RoundToF8(Float8::E4M3)) => {
            let divided = r.with_scalar(inputs[0], Binary::Div).filter(|&(x, _)| r.shape(x) == r.shape(value));
            let (x, scale) = divided.map_or((inputs[0], 1.0), |(x, scale)| (x, scale as f32));
            r.add(Op::EncodeF8 { scale }, &[x]).map(Some)
        }
        Op::Transpose(_) | Op::Reshape(_) | Op::Slice(_) if steps > 0 => {
            encoded(r, inputs[0], steps - 1)?.map(|codes| r.add(op, &[codes])).transpose()
        }
        _ => Ok(None),
    }
}

fn is_depthwise(weights: &[Dim], groups: usize) -> bool {
    matches!(weights, &[filters, .., Dim::ONE] if filters == groups.into())
}

fn integer_product(
    r: &mut Rewriter,
    op: &Op,
    [x, w]: [Conversion; 2],
    (store, is_float8): (Store, bool),
) -> Result<Option<ValueId>> {
    let (conv, column_axis) = match op {
        Op::Conv(conv) if conv.groups == 1 || is_depthwise(r.shape(w.x), conv.groups) => (Some(conv.clone()), 0),
        Op::MatMul if r.graph.rank(w.x) == 2 => (None, 1),
        _ => return Ok(None),
    };
    let [Some(weights), Some(scales), Some(zeros)] = [w.x, w.scale, w.zero].map(|id| r.graph[id].constant.clone())
    else {
        return Ok(None);
    };
    let columns = weights.shape()[column_axis];
    let fits = (1..=QuantizedProduct::MAX_DEPTH).contains(&(weights.len() / columns.max(1)))
        && weights.dtype().is_byte()
        && r.graph[x.x].dtype.is_byte()
        && x.is_per_tensor(r)
        && is_along(r, w.scale, column_axis)
        && is_along(r, w.zero, column_axis);
    if !fits {
        return Ok(None);
    }
    let scales = scales.to_f64().iter().cycle().take(columns).map(|&scale| scale as f32).collect();
    let zeros = zeros.to_i64().iter().cycle().take(columns).map(|&zero| zero as i32).collect();
    let weights = if conv.is_some() { w.x } else { r.transpose(w.x, &[1, 0])? };
    let product = QuantizedProduct { conv, scales, zeros, store, is_float8 };
    r.add(Op::QuantizedProduct(product), &[x.x, weights, x.scale, x.zero]).map(Some)
}

/// Quantises before the operators that only move or pick elements, where it may undo a `Dequantize` or join a product.
fn quantized_early(r: &mut Rewriter, conversion: Conversion, steps: usize) -> Result<ValueId> {
    let Some(source) = r.graph.producer(conversion.x).cloned() else { return conversion.add(r, Op::Quantize) };
    let only_picks = match &source.op {
        Op::Dequantize => {
            let earlier = Conversion::of(&source);
            let same_type = r.graph[earlier.zero].dtype == r.graph[conversion.zero].dtype;
            if same_type && earlier.numbers(r) == conversion.numbers(r) {
                return Ok(earlier.x);
            }
            false
        }
        Op::Pool(pool) => pool.kind == PoolKind::Max,
        op => matches!(op, Op::Transpose(_) | Op::Reshape(_) | Op::Concat { .. }),
    };
    if !only_picks || steps == 0 || !r.is_sole(conversion.x) {
        return conversion.add(r, Op::Quantize);
    }
    let mut inputs = Vec::new();
    for &input in &source.inputs {
        let earlier = conversion.applied_to(r, input)?;
        inputs.push(quantized_early(r, earlier, steps - 1)?);
    }
    r.add(source.op, &inputs)
}

/// Lets an integer product quantise its own result. Runs last, once the work in between is the product's epilogue.
pub(in crate::passes) fn fuse_requantization(graph: Graph) -> Result<Graph> {
    if !has_conversions(&graph) {
        return Ok(graph);
    }
    rewrite(graph, |r, node| {
        if node.op != Op::Quantize || !r.is_sole(node.inputs[0]) {
            return Ok(None);
        }
        let conversion = Conversion::of(node);
        let (Some(Node { op: Op::QuantizedProduct(product), inputs, epilogue, operands, origin, .. }), Some(numbers)) =
            (r.graph.producer(conversion.x).cloned(), conversion.numbers(r))
        else {
            return Ok(None);
        };
        let dtype = r.graph[conversion.zero].dtype;
        let store = Store::Quantized { dtype, scale: numbers.0 as f32, zero: numbers.1 as i32 };
        r.graph.origin = origin;
        let op = Op::QuantizedProduct(QuantizedProduct { store, ..product });
        Ok(r.graph.add_node(op, &inputs, epilogue, &operands)?.pop())
    })
}
