//! 8-bit floats. Inside a graph they are f32 values that have been rounded, as halves are.

use std::collections::HashMap;

use scull_ir::{Binary, DType, Float8, Result, Unary, ValueId, ensure};

use super::{Call, proto};
use crate::lower::{Builder, Quantization};

pub fn format(code: i64) -> Option<Float8> {
    match code {
        17 => Some(Float8::E4M3),
        19 => Some(Float8::E5M2),
        _ => None,
    }
}

/// By name: the initializers, constants and conversions that have such a type, which a zero point passes on.
pub fn by_name<'a>(graph: &'a proto::Graph, nodes: &[&'a proto::Node]) -> HashMap<&'a str, Float8> {
    let stored = graph.tensors().into_iter().map(|tensor| (&tensor.name, tensor.data_type.into()));
    let made = nodes.iter().filter_map(|node| {
        let code = node.attributes.iter().find_map(|attribute| match (&*node.op_type, &*attribute.name) {
            ("Constant", "value") => Some(attribute.tensor.as_ref()?.data_type.into()),
            ("Cast", "to") | ("QuantizeLinear", "output_dtype") => Some(attribute.int),
            _ => None,
        });
        node.outputs.first().zip(code)
    });
    stored.chain(made).filter_map(|(name, code)| Some((name.as_str(), format(code)?))).collect()
}

/// The type that an input has, if it is one of these.
pub fn of_input(b: &Builder, c: &Call, index: usize) -> Option<Float8> {
    c.optional(index).filter(|&input| b.dtype(input) == DType::F32)?;
    c.importer.float8.get(&*c.node.inputs[index]).copied()
}

pub fn cast(b: &mut Builder, c: &Call, x: ValueId, format: Float8) -> Result<ValueId> {
    c.ignore(&["round_mode"]);
    ensure!(c.flag("saturate", true)?, Unsupported, "saturate = 0 is not supported");
    let x = b.cast(x, DType::F32)?;
    b.unary(Unary::RoundToF8(format), x)
}

pub fn quantize(b: &mut Builder, c: &Call, x: ValueId, by: Quantization, format: Float8) -> Result<ValueId> {
    let is_zero =
        |zero: ValueId| b.graph[zero].constant.as_ref().is_some_and(|own| own.to_f64().iter().all(|&zero| zero == 0.0));
    ensure!(by.zero.is_none_or(is_zero), Unsupported, "the zero point of 8-bit floats must be a constant 0");
    let (x, scale) = (b.cast(x, DType::F32)?, b.cast(by.scale, DType::F32)?);
    let scale = b.lined_up(scale, x, by.axis)?;
    let steps = b.binary(Binary::Div, x, scale)?;
    cast(b, c, steps, format)
}
