//! Loops that collect a value from every trip.

use scull_ir::{Binary, DType, Dim, Result, Shape, ValueId, bail, ensure};

use super::Builder;

/// Lowers a trip from the carried and the captured values. Gives the next condition, the next carried values, and then
/// the values to collect.
type Trip<'a> = &'a mut dyn FnMut(&mut Builder, &[ValueId], &[ValueId]) -> Result<Vec<ValueId>>;

/// Lowers a step from the states, one element of each sequence, and the captured values. Gives the next states, and
/// then the values to collect.
type Step<'a> = &'a mut dyn FnMut(&mut Builder, &[ValueId], &[ValueId], &[ValueId]) -> Result<Vec<ValueId>>;

impl Builder {
    /// As [`Builder::repeat`]. Gives the carried values, and then the `count` collected ones, stacked along a new
    /// first axis. `carried` starts with the number of trips made, an i64 scalar.
    ///
    /// Each collection is carried as a vector that grows, with the shape of what was last added to it.
    pub fn repeat_collecting(
        &mut self,
        condition: ValueId,
        (carried, count): (&[ValueId], usize),
        captured: &[ValueId],
        lower: Trip,
    ) -> Result<Vec<ValueId>> {
        if count == 0 {
            return self.repeat(condition, carried, captured, lower);
        }
        let (own, kinds) = (carried.len(), self.collected_kinds(carried, captured, lower)?);
        ensure!(kinds.len() == count, Model, "expected {count} values to collect, found {}", kinds.len());
        let mut all = carried.to_vec();
        for (dtype, shape) in &kinds {
            let no_trips = shape.iter().map(|size| size.fixed().map_or(Dim::ZERO, Dim::Fixed)).collect();
            all.extend([
                self.tensor_of(*dtype, &[0], Vec::new())?,
                self.tensor_of(DType::I64, &[shape.len()], no_trips)?,
            ]);
        }
        let results = self.repeat(condition, &all, captured, &mut |b, all, captured| {
            let mut next = lower(b, &all[..own], captured)?;
            for (value, collection) in next.split_off(own + 1).into_iter().zip(all[own..].chunks(2)) {
                let (shape, flat) = (b.shape(value), b.flatten(value, 0, b.rank(value))?);
                next.extend([b.concat(&[collection[0], flat], 0)?, b.shape_tensor(&shape, DType::I64)?]);
            }
            Ok(next)
        })?;
        let (trips, mut stacked) = (self.size(results[0])?, results[..own].to_vec());
        for ((_, known), collection) in kinds.iter().zip(results[own..].chunks(2)) {
            let mut shape = known.clone();
            if known.iter().any(|size| size.fixed().is_none()) {
                let read = self.sizes(collection[1])?;
                shape
                    .iter_mut()
                    .zip(read)
                    .filter(|(size, _)| size.fixed().is_none())
                    .for_each(|(size, read)| *size = read);
            }
            stacked.push(self.reshape(collection[0], [vec![trips], shape].concat())?);
        }
        Ok(stacked)
    }

    /// The types of what a loop collects, learnt by lowering it into a graph that is thrown away. Only the fixed sizes
    /// of their shapes mean anything.
    fn collected_kinds(
        &mut self,
        carried: &[ValueId],
        captured: &[ValueId],
        lower: Trip,
    ) -> Result<Vec<(DType, Shape)>> {
        let mut trial = Self { depth: self.depth, nodes: self.nodes, ..Self::new(self.graph.broadcasting) };
        trial.graph.origin = self.graph.origin.clone();
        let mut stand_ins = Vec::new();
        for (index, &value) in carried.iter().chain(captured).enumerate() {
            let sizes: Vec<i64> = self.shape(value).iter().map(|size| size.fixed().unwrap_or(-1)).collect();
            stand_ins.push(match &self.graph[value].constant {
                Some(tensor) => trial.graph.constant(tensor.clone()),
                None => trial.input(&index.to_string(), self.dtype(value), &sizes)?,
            });
        }
        let (mut kinds, condition, own) = (Vec::new(), trial.scalar(DType::Bool, 1.0)?, carried.len());
        trial.repeat(condition, &stand_ins[..own], &stand_ins[own..], &mut |b, carried, captured| {
            let mut next = lower(b, carried, captured)?;
            ensure!(next.len() > own, Model, "the loop's body gives too few results");
            kinds = next.split_off(own + 1).into_iter().map(|value| (b.dtype(value), b.shape(value))).collect();
            Ok(next)
        })?;
        self.nodes = trial.nodes;
        Ok(kinds)
    }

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
            self.graph.require(length, scull_ir::Relation::Equal, other, "the lengths of scanned sequences")?;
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
