//! Layer, group, batch and local response norms.

use scull_ir::{Binary, Dim, NormKind, Op, PoolKind, Result, Unary, ValueId, ensure};

use super::{Builder, Divisor, Layout, Padding, Rounding, Window};

impl Builder {
    /// Normalises over all axes from `axis` on.
    pub fn normalise(&mut self, kind: NormKind, x: ValueId, axis: usize, epsilon: f64) -> Result<ValueId> {
        let shape = self.shape(x);
        let rows = self.flatten(x, axis, shape.len())?;
        let rows = self.add(Op::Norm { kind, epsilon: epsilon as f32 }, &[rows])?;
        self.reshape(rows, shape)
    }

    /// Normalises each of `groups` runs of channels of `[N, C, ..]` over all its elements.
    pub fn group_norm(&mut self, x: ValueId, groups: Dim, epsilon: f64) -> Result<ValueId> {
        let shape = self.shape(x);
        ensure!(shape.len() >= 2, Model, "expected rank 2 or more, found {}", shape.len());
        ensure!(groups.fixed().is_none_or(|groups| groups > 0), Model, "the number of groups must be positive");
        let members = self.graph.dims.floor_div(shape[1], groups);
        let grouped = self.reshape(x, [&[shape[0], groups, members], &shape[2..]].concat())?;
        let grouped = self.normalise(NormKind::Layer, grouped, 2, epsilon)?;
        self.reshape(grouped, shape)
    }

    /// `x * scale + bias`, where both line up with `x` from `axis` on.
    pub fn scale_and_shift(&mut self, mut x: ValueId, axis: usize, operands: [Option<ValueId>; 2]) -> Result<ValueId> {
        for (function, operand) in [Binary::Mul, Binary::Add].into_iter().zip(operands) {
            if let Some(operand) = operand {
                let operand = self.cast(operand, self.dtype(x))?;
                let operand = self.align(operand, axis, self.rank(x))?;
                x = self.binary(function, x, operand)?;
            }
        }
        Ok(x)
    }

    /// Batch norm by stored `[mean, variance]` and optional `[scale, bias]`, as one multiplication and one addition.
    pub fn batch_norm(
        &mut self,
        x: ValueId,
        axis: usize,
        [mean, variance]: [ValueId; 2],
        [scale, bias]: [Option<ValueId>; 2],
        epsilon: f64,
    ) -> Result<ValueId> {
        let variance = self.binary_with(Binary::Add, variance, epsilon)?;
        let deviation = self.unary(Unary::Sqrt, variance)?;
        let factor = match scale {
            Some(scale) => self.binary(Binary::Div, scale, deviation)?,
            None => self.unary(Unary::Reciprocal, deviation)?,
        };
        let centre = self.binary(Binary::Mul, mean, factor)?;
        let offset = match bias {
            Some(bias) => self.binary(Binary::Sub, bias, centre)?,
            None => self.unary(Unary::Neg, centre)?,
        };
        self.scale_and_shift(x, axis, [Some(factor), Some(offset)])
    }

    /// `x / (scale * mean + bias) ^ power`, with the mean of the squares of `size` neighbouring channels of `[N, C, ..]`.
    pub fn local_response_norm(&mut self, x: ValueId, size: i64, [scale, bias, power]: [f64; 3]) -> Result<ValueId> {
        ensure!(size > 0, Model, "the number of neighbouring channels must be positive, found {size}");
        // The mean is a pool, in an image whose rows are the channels.
        let squares = self.binary(Binary::Mul, x, x)?;
        let rows = self.flatten(squares, 2, self.rank(x))?;
        let padding = Padding::Explicit(vec![((size - 1) / 2, size / 2)]);
        let window = Window { layout: Layout::ChannelsLast, strides: vec![1], dilations: vec![1], padding };
        let means = self.pool(rows, (PoolKind::Average, Divisor::Padded), &[size], &window, Rounding::Drop)?;
        let means = self.reshape(means, self.shape(x))?;
        let base = self.affine(means, scale, bias)?;
        let divisor = self.binary_with(Binary::Pow, base, power)?;
        self.binary(Binary::Div, x, divisor)
    }
}
