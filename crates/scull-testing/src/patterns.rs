//! Functions spelled out in primitives, as exporters write them. Each can be spoilt in small ways, so that a pass which
//! matches too eagerly gives a wrong answer.

use std::f64::consts::{PI, SQRT_2};

use scull_ir::{Attention, Binary, DType, Op, ReduceKind, Unary, ValueId, ZeroedRows};

use crate::builder::{Builder, Fill, fixed};

impl Builder {
    pub fn spoils(&self) -> bool {
        self.chance(self.spoiling.get())
    }

    /// `x`, which may have gained another consumer or become an output.
    pub fn spoilt(&self, x: ValueId) -> ValueId {
        if self.spoils() {
            self.output(if self.chance(0.5) { x } else { self.unary(Unary::Neg, x) });
        }
        x
    }

    /// `number`, or one that is a few percent off.
    fn near(&self, number: f64) -> f64 {
        if self.spoils() { number * self.pick(&[0.97, 1.02]) } else { number }
    }

    /// `x`, or another tensor where a pattern needs the same one twice.
    fn again(&self, x: ValueId) -> ValueId {
        if self.spoils() { self.input_like(x) } else { x }
    }

    /// `x / divisor`, as a division or a product.
    fn over(&self, x: ValueId, divisor: f64) -> ValueId {
        let divisor = self.near(divisor);
        if self.chance(0.5) {
            self.with(Binary::Div, x, divisor)
        } else {
            self.mul(x, self.scalar(self.float, 1.0 / divisor))
        }
    }

    fn plus(&self, x: ValueId, number: f64) -> ValueId {
        self.add(x, self.scalar(self.float, self.near(number)))
    }

    /// `x * gate / divisor`, in any order of operations.
    fn gated(&self, x: ValueId, gate: ValueId, divisor: f64) -> ValueId {
        let (x, gate) = (self.again(x), self.spoilt(gate));
        match self.between(0..=2) {
            0 => self.over(self.spoilt(self.mul(x, gate)), divisor),
            1 => self.mul(x, self.over(gate, divisor)),
            _ => self.mul(self.over(x, divisor), gate),
        }
    }

    fn squared(&self, x: ValueId) -> ValueId {
        if self.chance(0.5) { self.with(Binary::Pow, x, 2.0) } else { self.mul(x, x) }
    }

    pub fn spelled_hard_swish(&self, x: ValueId) -> ValueId {
        if self.chance(0.4) {
            let gate = Unary::HardSigmoid { slope: self.near(1.0 / 6.0) as f32, offset: self.near(0.5) as f32 };
            return self.mul(self.again(x), self.spoilt(self.unary(gate, x)));
        }
        // The wrong upper bound is one that the values reach.
        let clip = Unary::Clip { low: 0.0, high: if self.spoils() { 4.0 } else { 6.0 } };
        self.gated(x, self.unary(clip, self.spoilt(self.plus(x, 3.0))), 6.0)
    }

    pub fn spelled_swish(&self, x: ValueId) -> ValueId {
        let inner = if self.chance(0.3) { self.with(Binary::Mul, x, self.near(1.0)) } else { x };
        self.mul(self.again(x), self.spoilt(self.unary(Unary::Sigmoid, inner)))
    }

    pub fn spelled_gelu(&self, x: ValueId) -> ValueId {
        let curve = self.unary(if self.spoils() { Unary::Tanh } else { Unary::Erf }, self.over(x, SQRT_2));
        self.gated(x, self.plus(self.spoilt(curve), 1.0), 2.0)
    }

    pub fn spelled_gelu_tanh(&self, x: ValueId) -> ValueId {
        let cube = if self.chance(0.5) { self.with(Binary::Pow, x, 3.0) } else { self.mul(self.mul(x, x), x) };
        let inner = self.add(x, self.with(Binary::Mul, cube, self.near(0.044715)));
        let curve = self.unary(Unary::Tanh, self.with(Binary::Mul, inner, self.near((2.0 / PI).sqrt())));
        self.gated(x, self.plus(self.spoilt(curve), 1.0), 2.0)
    }

    pub fn spelled_activation(&self, x: ValueId) -> ValueId {
        self.pick::<fn(&Self, ValueId) -> ValueId>(&[
            Self::spelled_hard_swish,
            Self::spelled_swish,
            Self::spelled_gelu,
            Self::spelled_gelu_tanh,
        ])(self, x)
    }

    /// Layer normalisation along any axis but the first.
    pub fn spelled_norm(&self, x: ValueId, axis: usize) -> ValueId {
        let mean_axis = if self.spoils() { self.between(1..=self.rank(x) - 1) } else { axis };
        let mean = self.spoilt(self.reduce(ReduceKind::Mean, x, mean_axis, mean_axis + 1));
        let centred = self.spoilt(self.binary(Binary::Sub, self.again(x), mean));
        // Some exporters subtract the mean twice over, once for each use.
        let numerator = if self.chance(0.2) { self.binary(Binary::Sub, x, mean) } else { centred };
        self.over_root_mean_square(numerator, if self.spoils() { x } else { centred }, axis)
    }

    pub fn spelled_rms_norm(&self, x: ValueId, axis: usize) -> ValueId {
        self.over_root_mean_square(self.again(x), x, axis)
    }

    fn over_root_mean_square(&self, numerator: ValueId, x: ValueId, axis: usize) -> ValueId {
        let kind = if self.spoils() { ReduceKind::Max } else { ReduceKind::Mean };
        let variance = self.spoilt(self.reduce(kind, self.squared(x), axis, axis + 1));
        let spread = if self.spoils() {
            self.plus(self.unary(Unary::Sqrt, variance), 0.05)
        } else {
            self.unary(Unary::Sqrt, self.plus(variance, self.pick(&[1e-3, 0.05])))
        };
        if self.chance(0.7) {
            self.binary(Binary::Div, numerator, spread)
        } else {
            self.mul(numerator, self.unary(Unary::Reciprocal, spread))
        }
    }

    /// Attention on `[B, S, H, D]` operands, from products and a softmax. `guard` turns NaN weights into zeros.
    pub fn spelled_attention(&self, [q, k, v]: [ValueId; 3], mask: Option<ValueId>, guard: bool) -> ValueId {
        let root = (self.length(q, 3) as f64).sqrt();
        let [q, v] = [q, v].map(|x| self.transpose(x, &[0, 2, 1, 3]));
        let k = if self.chance(0.5) {
            self.transpose(k, &[0, 2, 3, 1])
        } else {
            self.transpose(self.transpose(k, &[0, 2, 1, 3]), &[0, 1, 3, 2])
        };
        // Some models merge the heads with the batch, and part them again to add a mask.
        let (heads, merges) = (self.length(q, 1), self.chance(0.3));
        let merged = |x| if merges { self.merged(x, 0, 2) } else { x };
        let batch = self.shape(q)[0];
        let parted =
            |x| if merges { self.reshape(x, &[&[batch, heads.into()], &self.shape(x)[1..]].concat()) } else { x };
        let [q, k, v] = [q, k, v].map(merged);
        let mut scores = self.spoilt(match self.between(0..=2) {
            0 => self.over(self.spoilt(self.matmul(q, k)), root),
            1 => self.matmul(self.over(q, root), k),
            _ => self.matmul(self.over(q, root.sqrt()), self.over(k, root.sqrt())),
        });
        if let Some(mask) = mask {
            scores = merged(self.add(parted(scores), mask));
        }
        if self.spoils() {
            scores = self.with(Binary::Mul, scores, 0.8);
        }
        let axis = self.rank(scores) - if mask.is_none() && self.spoils() { 2 } else { 1 };
        let mut weights = self.spoilt(self.softmax(scores, axis));
        if guard {
            let stand_in = self.scalar(self.float, if self.spoils() { 0.125 } else { 0.0 });
            weights = self.select(self.unary(Unary::IsNan, weights), stand_in, weights);
        }
        self.transpose(parted(self.matmul(weights, v)), &[0, 2, 1, 3])
    }

    pub fn attention(&self, operands: [ValueId; 3], mask: Option<ValueId>, causal: bool, guard: bool) -> ValueId {
        let scale = 1.0 / (self.length(operands[0], 3) as f32).sqrt();
        let inputs: Vec<ValueId> = operands.into_iter().chain(mask).collect();
        let zeroed = if guard { ZeroedRows::Masked } else { ZeroedRows::None };
        self.node(Op::Attention(Attention::new(scale, causal, zeroed)), &inputs)
    }

    /// An additive `[B, 1, 1, S]` mask, made as BERT makes it from integer flags. The first key is never hidden.
    pub fn padding_mask(&self, x: ValueId) -> ValueId {
        let flags = Fill::Pattern(|offset, keys| f64::from(offset % keys == 0 || offset % 7 < 5));
        let flags = self.typed_input(
            DType::I64,
            &[self.stretched(self.batch), fixed(1), fixed(1), self.stretched(self.sizes(x)[1])],
            flags,
        );
        let hidden = self.binary(Binary::Sub, self.scalar(self.float, 1.0), self.cast(flags, self.float));
        self.with(Binary::Mul, hidden, self.pick(&[-10000.0, f32::MIN.into()]))
    }

    /// Queries, keys and values from a `[B, S, W]` sequence: three products, or slices of one.
    pub fn projections(&self, x: ValueId, heads: usize, size: usize) -> [ValueId; 3] {
        let (width, shape) = (heads * size, self.shape(x));
        match self.between(0..=2) {
            0 => [(); 3].map(|()| self.split(self.spoilt(self.linear(x, width)), 2, heads)),
            1 => {
                let packed = self.linear(x, 3 * width);
                [0, 1, 2].map(|index| self.split(self.part(packed, 2, index * width, width), 2, heads))
            }
            _ => {
                let packed = self.split(self.split(self.linear(x, 3 * width), 2, 3), 3, heads);
                let packed = self.transpose(packed, &[2, 0, 3, 1, 4]);
                [0, 1, 2].map(|index| {
                    let part =
                        self.reshape(self.part(packed, 0, index, 1), &[shape[0], heads.into(), shape[1], size.into()]);
                    self.transpose(part, &[0, 2, 1, 3])
                })
            }
        }
    }

    /// From `[B, S, W]` to the same shape.
    pub fn self_attention(&self, x: ValueId, heads: usize, size: usize) -> ValueId {
        let mask = self.chance(0.4).then(|| self.padding_mask(x));
        let attended = self.spelled_attention(self.projections(x, heads, size), mask, self.chance(0.2));
        self.linear(self.merged(attended, 2, 4), self.length(x, 2))
    }
}
