//! The types of the operators of quantised models.

use super::{Type, replaced};
use crate::{DType, Dim, Graph, Op, QuantizedProduct, Relation, Result, Store, bail, ensure};

impl Graph {
    /// For `Quantize` and `Dequantize`.
    pub(super) fn conversion_type(&mut self, op: &Op, [x, scale, zero]: [&Type; 3]) -> Result<Type> {
        let shape = self.elementwise_shape(&x.1, &scale.1)?;
        let shape = self.elementwise_shape(&shape, &zero.1)?;
        if *op == Op::Quantize {
            let fits = x.0 == DType::F32 && scale.0 == DType::F32 && zero.0.levels().is_some();
            ensure!(fits, Unsupported, "quantising {} to {} by a scale in {} is not supported", x.0, zero.0, scale.0);
            return Ok((zero.0, shape));
        }
        ensure!(
            x.0 == DType::F32 || (x.0.is_integer() && x.0.size() <= 4),
            Unsupported,
            "dequantising {} is not supported",
            x.0
        );
        ensure!(zero.0 == x.0, Model, "the zero point must be {}, found {}", x.0, zero.0);
        ensure!(scale.0.is_float(), Model, "the scale must be a float, found {}", scale.0);
        Ok((scale.0, shape))
    }

    pub(super) fn quantized_product_type(&mut self, product: &QuantizedProduct, inputs: &[Type]) -> Result<Type> {
        let [x, weights, scale, zero] = inputs else { bail!(Model, "a quantised product needs 4 operands") };
        let typed = x.0.is_byte() && weights.0.is_byte() && scale.0 == DType::F32 && zero.0 == x.0;
        let single = scale.1.iter().chain(&zero.1).all(|&size| size == Dim::ONE);
        ensure!(typed && single, Model, "a quantised product needs 8-bit operands, and one scale and zero point");
        let shape = match (&product.conv, &x.1[..], &weights.1[..]) {
            (Some(conv), _, &[filters, .., channels])
                if conv.groups == 1 || (filters == conv.groups.into() && channels == Dim::ONE) =>
            {
                self.conv_shape(conv, false, &x.1, &weights.1)?
            }
            (None, [.., depth], &[columns, weights_depth]) => {
                self.require(*depth, Relation::Equal, weights_depth, "the inner sizes of a matrix product")?;
                replaced(&x.1, x.1.len() - 1, &[columns])
            }
            _ => bail!(Model, "a quantised product cannot have these ranks or groups"),
        };
        let depth = self.dims.product(&weights.1[1..]).size().unwrap_or(0);
        let described = weights.1[0] == product.scales.len().into() && weights.1[0] == product.zeros.len().into();
        let fits = described && (1..=QuantizedProduct::MAX_DEPTH).contains(&depth);
        ensure!(fits, Model, "a quantised product's weights have the wrong shape");
        let dtype = match product.store {
            Store::Float => DType::F32,
            Store::Quantized { dtype, .. } if dtype.is_byte() => dtype,
            Store::Quantized { dtype, .. } => bail!(Model, "a quantised product cannot give {dtype}"),
            Store::Sums => DType::I32,
        };
        Ok((dtype, shape))
    }
}

pub(super) fn lookup_type(table: &Type, x: &Type) -> Result<Type> {
    let fits = table.0.is_byte() && table.1 == [256.into()] && x.0.is_byte();
    ensure!(fits, Model, "a lookup needs 8-bit operands and a table of 256");
    Ok((table.0, x.1.clone()))
}
