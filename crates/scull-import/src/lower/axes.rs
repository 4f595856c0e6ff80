//! Operators whose axes or steps are data. The rank stays fixed, and each axis's size becomes arithmetic on whether the
//! list names it.

use scull_ir::{Binary, DType, Dim, Limit, Relation, Result, Shape, ValueId, ensure};

use super::Builder;

/// Bounds are clamped to this, which is beyond any size, so that sums of them cannot overflow.
const FAR: i64 = 1 << 48;

/// Reduces a value over these axes, which stay as size 1.
type Reduce<'a> = &'a dyn Fn(&mut Builder, ValueId, &[usize]) -> Result<ValueId>;

impl Builder {
    /// For each listed axis, and for each axis of the tensor, 1 if they are the same and otherwise 0.
    fn axis_matches(&mut self, listed: &[Dim], rank: usize) -> Result<Vec<Vec<Dim>>> {
        Limit::Rank.check(rank)?;
        ensure!(listed.len() <= rank, Model, "a tensor of rank {rank} has no {} axes", listed.len());
        let mut matches = Vec::new();
        for &index in listed {
            let position = self.position(index, rank.into());
            self.graph.require(position, Relation::AtLeast, Dim::ZERO, "an axis, counted from the start,")?;
            self.graph.require((rank - 1).into(), Relation::AtLeast, position, "the last axis")?;
            matches.push((0..rank).map(|axis| self.is_equal(position, axis.into())).collect());
        }
        Ok(matches)
    }

    /// Per axis of the tensor, the value that is listed with it, or else `otherwise`.
    pub fn per_axis(&mut self, listed: &[Dim], values: &[Dim], rank: usize, otherwise: Dim) -> Result<Vec<Dim>> {
        ensure!(values.len() == listed.len(), Model, "expected {} values, found {}", listed.len(), values.len());
        let (mut spread, mut mentions) = (vec![otherwise; rank], vec![Dim::ZERO; rank]);
        for (matches, &value) in self.axis_matches(listed, rank)?.into_iter().zip(values) {
            for (axis, named) in matches.into_iter().enumerate() {
                spread[axis] = self.choose(named, value, spread[axis]);
                mentions[axis] = self.graph.dims.add(mentions[axis], named);
                self.graph.require(Dim::ONE, Relation::AtLeast, mentions[axis], "the times an axis may be listed")?;
            }
        }
        Ok(spread)
    }

    fn axis_flags(&mut self, listed: &[Dim], rank: usize) -> Result<Vec<Dim>> {
        self.per_axis(listed, &vec![Dim::ONE; listed.len()], rank, Dim::ZERO)
    }

    /// For each axis, how many before it are not flagged.
    fn unflagged_before(&mut self, flags: &[Dim]) -> Vec<Dim> {
        let mut flagged = Dim::ZERO;
        let count = |(axis, &flag): (usize, &Dim)| {
            let before = self.graph.dims.sub(axis.into(), flagged);
            flagged = self.graph.dims.add(flagged, flag);
            before
        };
        flags.iter().enumerate().map(count).collect()
    }

    /// The first `rank` sizes that are not flagged.
    fn unflagged(&mut self, shape: &[Dim], flags: &[Dim], rank: usize) -> Shape {
        let mut kept = vec![Dim::ZERO; rank];
        for ((place, &size), &flag) in self.unflagged_before(flags).into_iter().zip(shape).zip(flags) {
            for (axis, slot) in kept.iter_mut().enumerate() {
                let (here, size) = (self.is_equal(place, axis.into()), self.choose(flag, *slot, size));
                *slot = self.choose(here, size, *slot);
            }
        }
        kept
    }

    pub fn squeeze_listed(&mut self, x: ValueId, listed: &[Dim]) -> Result<ValueId> {
        let shape = self.shape(x);
        let flags = self.axis_flags(listed, shape.len())?;
        for (&flag, &size) in flags.iter().zip(&shape) {
            let dropped = self.choose(flag, size, Dim::ONE);
            self.graph.require(dropped, Relation::Equal, Dim::ONE, "the sizes of a squeezed axis")?;
        }
        let kept = self.unflagged(&shape, &flags, shape.len() - listed.len());
        self.reshape(x, kept)
    }

    pub fn unsqueeze_listed(&mut self, x: ValueId, listed: &[Dim]) -> Result<ValueId> {
        let own = self.shape(x);
        let flags = self.axis_flags(listed, own.len() + listed.len())?;
        let mut shape = Shape::new();
        for (source, flag) in self.unflagged_before(&flags).into_iter().zip(flags) {
            let mut size = Dim::ONE;
            for (axis, &candidate) in own.iter().enumerate() {
                let here = self.is_equal(source, axis.into());
                size = self.choose(here, candidate, size);
            }
            shape.push(self.choose(flag, Dim::ONE, size));
        }
        self.reshape(x, shape)
    }

    /// Splits every axis into a part that stays and a part that `reduce` gets to reduce, one of which has size 1.
    pub fn reduce_listed(&mut self, x: ValueId, listed: &[Dim], keep: bool, reduce: Reduce) -> Result<ValueId> {
        let shape = self.shape(x);
        let flags = self.axis_flags(listed, shape.len())?;
        let (mut kept, mut split) = (Shape::new(), Shape::new());
        for (&flag, &size) in flags.iter().zip(&shape) {
            let parts = [self.choose(flag, Dim::ONE, size), self.choose(flag, size, Dim::ONE)];
            kept.push(parts[0]);
            split.extend(parts);
        }
        let split = self.reshape(x, split)?;
        let reduced = reduce(self, split, &(0..shape.len()).map(|axis| 2 * axis + 1).collect::<Vec<_>>())?;
        let kept = if keep { kept } else { self.unflagged(&shape, &flags, shape.len() - listed.len()) };
        self.reshape(reduced, kept)
    }

    /// The sizes `[before, along, after]` that put a listed axis of this shape in the middle.
    pub fn around_listed(&mut self, shape: &[Dim], listed: Dim) -> Result<[Dim; 3]> {
        let (mut sizes, flags) = ([Dim::ONE; 3], self.axis_flags(&[listed], shape.len())?);
        for (axis, flag) in flags.into_iter().enumerate() {
            for (size, part) in sizes.iter_mut().zip([&shape[..axis], &shape[axis..=axis], &shape[axis + 1..]]) {
                let product = self.graph.dims.product(part);
                *size = self.choose(flag, product, *size);
            }
        }
        Ok(sizes)
    }

    /// [`Builder::slice`], as a gather along every axis.
    pub fn slice_listed(&mut self, mut x: ValueId, listed: &[Dim], bounds: [&[Dim]; 3]) -> Result<ValueId> {
        let mut spread = |values: &[Dim], otherwise| {
            let values: Vec<Dim> = values.iter().map(|&value| self.clamped(value, -FAR, Dim::Fixed(FAR))).collect();
            self.per_axis(listed, &values, self.rank(x), Dim::Fixed(otherwise))
        };
        let (starts, ends, steps) = (spread(bounds[0], 0)?, spread(bounds[1], FAR)?, spread(bounds[2], 1)?);
        for (axis, size) in self.shape(x).into_iter().enumerate() {
            let (backwards, (stride, sign)) = (self.is_less(steps[axis], Dim::ZERO), self.magnitude(steps[axis]));
            self.graph.require(stride, Relation::AtLeast, Dim::ONE, "the length of a slice's step")?;
            let (start, end) = (self.position(starts[axis], size), self.position(ends[axis], size));
            let dims = &mut self.graph.dims;
            let (low, high) = (dims.sub(Dim::ZERO, backwards), dims.sub(size, backwards));
            let (end, stride) = (dims.max(end, low), dims.max(stride, Dim::ONE));
            let (start, end) = (self.clamped(start, 0, high), self.graph.dims.min(end, high));
            let dims = &mut self.graph.dims;
            let span = dims.sub(end, start);
            let span = dims.mul(span, sign);
            let span = dims.max(span, Dim::ZERO);
            let length = dims.ceil_div(span, stride);
            let (counts, start) = (self.counting(DType::I64, length)?, self.number(DType::I64, start)?);
            let step = self.number(DType::I64, steps[axis])?;
            let offsets = self.binary(Binary::Mul, counts, step)?;
            let indices = self.binary(Binary::Add, offsets, start)?;
            x = self.gather(x, indices, axis)?;
        }
        Ok(x)
    }

    fn clamped(&mut self, value: Dim, low: i64, high: Dim) -> Dim {
        let raised = self.graph.dims.max(value, Dim::Fixed(low));
        self.graph.dims.min(raised, high)
    }
}
