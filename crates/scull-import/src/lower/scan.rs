//! Loops that step along sequences, and collect values from every step.

use scull_ir::{Binary, DType, Relation, Result, Shape, ValueId, bail};

use super::Builder;

/// Lowers a step from the states, one element of each sequence, and the captured values. Gives the next states, and
/// then the values to collect.
type Step<'a> = &'a mut dyn FnMut(&mut Builder, &[ValueId], &[ValueId], &[ValueId]) -> Result<Vec<ValueId>>;

impl Builder {
    /// Steps along the first axis of the sequences. Gives the last states, and then the `count` collected values.
    pub fn scan(
        &mut self,
        (states, count): (&[ValueId], usize),
        sequences: &[ValueId],
        captured: &[ValueId],
        lower: Step,
    ) -> Result<Vec<ValueId>> {
        let lengths: Option<Shape> = sequences.iter().map(|&sequence| self.shape(sequence).first().copied()).collect();
        let Some(&[length, ref others @ ..]) = lengths.as_deref() else {
            bail!(Model, "a scan needs sequences of rank 1 or more");
        };
        for &other in others {
            self.graph.require(length, Relation::Equal, other, "the lengths of scanned sequences")?;
        }
        let (start, limit) = (self.scalar(DType::I64, 0.0)?, self.number(DType::I64, length)?);
        let (first, carried) = (self.binary(Binary::Less, start, limit)?, [&[start], states].concat());
        let outer = [&[limit], sequences, captured].concat();
        let results = self.repeat_collecting(first, (&carried, count), &outer, &mut |b, carried, outer| {
            let (sequences, captured) = outer[1..].split_at(sequences.len());
            let elements = sequences.iter().map(|&sequence| b.gather(sequence, carried[0], 0));
            let elements = elements.collect::<Result<Vec<_>>>()?;
            let (results, trips) = (lower(b, &carried[1..], &elements, captured)?, b.affine(carried[0], 1.0, 1.0)?);
            Ok([vec![b.binary(Binary::Less, trips, outer[0])?, trips], results].concat())
        })?;
        // The length is known without reading it back.
        let named = |(index, &value): (usize, &ValueId)| match index < states.len() {
            true => Ok(value),
            false => self.reshape(value, [&[length], &self.shape(value)[1..]].concat()),
        };
        results[1..].iter().enumerate().map(named).collect()
    }
}
