//! f16 and bf16 in a model. They are computed in f32, but a cast that the model asks for does round.

use scull_ir::{DType, Op, Result, Unary, ValueId};

use super::{Builder, computed_type};

impl Builder {
    /// An input or a constant in the type that it is computed in.
    pub(super) fn widened(&mut self, stored: ValueId) -> Result<ValueId> {
        let dtype = self.dtype(stored);
        let value = self.cast(stored, computed_type(dtype))?;
        self.halves.extend((value != stored).then_some((value, dtype)));
        Ok(value)
    }

    /// The type that the model gives a value.
    pub fn declared_type(&self, value: ValueId) -> DType {
        self.halves.get(&value).copied().unwrap_or(self.dtype(value))
    }

    /// An operator's float results have the type of its first float input, unless it states their types.
    pub fn inherit_half(&mut self, mut inputs: impl Iterator<Item = ValueId>, results: &[ValueId]) {
        let first = (!self.halves.is_empty()).then(|| inputs.find(|&input| self.dtype(input).is_float())).flatten();
        let Some(&half) = first.and_then(|input| self.halves.get(&input)) else { return };
        self.halves
            .extend(results.iter().filter(|&&result| self.graph[result].dtype == DType::F32).map(|&id| (id, half)));
    }

    /// The model's own cast. One to the type that a value has does nothing.
    pub fn cast_as_declared(&mut self, x: ValueId, dtype: DType) -> Result<ValueId> {
        if self.declared_type(x) == dtype {
            return Ok(x);
        }
        let value = self.cast(x, computed_type(dtype))?;
        let rounding = match dtype {
            DType::F16 => Unary::RoundToF16,
            DType::BF16 => Unary::RoundToBf16,
            // The two need values of their own. The node is simplified away.
            _ if self.halves.contains_key(&value) => return self.add(Op::Cast(dtype), &[value]),
            _ => return Ok(value),
        };
        let rounded = if self.dtype(x) == DType::Bool { value } else { self.unary(rounding, value)? };
        self.halves.insert(rounded, dtype);
        Ok(rounded)
    }

    /// The left side of a matrix product. In halves, rounding attention's weights is part of the product's own error, and
    /// would keep the two from fusing.
    pub(super) fn unrounded_weights(&self, x: ValueId) -> ValueId {
        let source = |value, ops: &[Op]| {
            self.graph.producer(value).filter(|node| ops.contains(&node.op)).map(|node| node.inputs[0])
        };
        let weights = source(x, &[Unary::RoundToF16, Unary::RoundToBf16].map(Op::Unary));
        weights.filter(|&weights| source(weights, &[Op::Softmax]).is_some()).unwrap_or(x)
    }
}
