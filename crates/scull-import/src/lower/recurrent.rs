//! One direction of a recurrent layer, over sequences that may be shorter than their tensor.

use scull_ir::{Binary, DType, Dim, Op, Recurrent, Result, ValueId, bail};

use super::Builder;

/// The operands are those of [`Op::Recurrent`].
#[derive(Clone, Copy)]
pub struct Layer {
    pub recurrent: Recurrent,
    pub weights: ValueId,
    pub vector: Option<ValueId>,
    /// Zeros if absent.
    pub state: Option<ValueId>,
    /// Integers `[B]`. If absent, every sequence fills its tensor.
    pub lengths: Option<ValueId>,
    /// Whether each sequence is walked from its own end.
    pub reverse: bool,
}

impl Builder {
    /// Takes the gates' inputs `[T, B, G * H]`. Gives the states `[T, B, S * H]`, which are zero past a length, and
    /// the state `[B, S * H]` after each sequence's last step, which for an empty one is the first state.
    pub fn recurrent(&mut self, x: ValueId, layer: Layer) -> Result<[ValueId; 2]> {
        let (&[steps, batch, _], &[size, _]) = (&self.shape(x)[..], &self.shape(layer.weights)[..]) else {
            bail!(Model, "a recurrent layer needs inputs of rank 3 and weights of rank 2");
        };
        let width = self.graph.dims.mul(size, layer.recurrent.cell.widths()[1].into());
        let zero = self.scalar(self.dtype(x), 0.0)?;
        let first = self.expand(layer.state.unwrap_or(zero), vec![batch, width])?;
        let walk = |b: &mut Self, x| {
            let inputs: Vec<ValueId> = [x, layer.weights, first].into_iter().chain(layer.vector).collect();
            b.add(Op::Recurrent(layer.recurrent), &inputs)
        };
        let Some(lengths) = layer.lengths else {
            let flipped: &[usize] = if layer.reverse { &[0] } else { &[] };
            let x = self.flip(x, flipped)?;
            let states = walk(self, x)?;
            return Ok([self.flip(states, flipped)?, self.pick(states, 0, Dim::Fixed(-1))?]);
        };

        let lengths = self.cast(lengths, DType::I64)?;
        let lengths = self.reshape(lengths, vec![batch])?;
        let (times, ends) = (self.add(Op::Iota(steps), &[])?, self.binary_with(Binary::Sub, lengths, 1.0)?);
        let times = self.align(times, 0, 2)?;
        let inside = self.binary(Binary::Less, times, lengths)?;
        let mirrored = self.binary(Binary::Sub, ends, times)?;
        let mirrored = self.select(inside, mirrored, times)?;
        let turn = |b: &mut Self, x| if layer.reverse { b.at_times(x, mirrored) } else { Ok(x) };
        let x = turn(self, x)?;
        let states = walk(self, x)?;
        let (last, empty) = (self.at_times(states, ends)?, self.binary_with(Binary::Less, ends, 0.0)?);
        let (states, inside, empty) = (turn(self, states)?, self.align(inside, 0, 3)?, self.align(empty, 0, 2)?);
        Ok([self.select(inside, states, zero)?, self.select(empty, first, last)?])
    }

    /// From `x [T, B, C]`, each sequence's rows at the times `[.., B]`, which may count from the end.
    fn at_times(&mut self, x: ValueId, times: ValueId) -> Result<ValueId> {
        let batch = self.shape(x)[1];
        let (rows, sequences) = (self.flatten(x, 0, 2)?, self.add(Op::Iota(batch), &[])?);
        let offsets = self.offset(times, batch, sequences)?;
        self.add(Op::Gather { axis: 0 }, &[rows, offsets])
    }
}
