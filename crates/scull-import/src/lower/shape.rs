//! Operators that rearrange, repeat or join whole tensors.

use scull_ir::{DType, Dim, Op, PadMode, Range, Relation, Result, Shape, ValueId, bail, ensure};

use super::Builder;

impl Builder {
    /// A reshape in which one -1 is inferred and, if `zero_copies`, 0 keeps the input's size on that axis.
    pub fn reshape_inferring(&mut self, x: ValueId, target: &[Dim], zero_copies: bool) -> Result<ValueId> {
        let input = self.shape(x);
        scull_ir::Limit::Rank.check(target.len())?;
        // Each axis as (1 if it is inferred, its size or else 1).
        let mut parts = Vec::new();
        for (axis, &size) in target.iter().enumerate() {
            parts.push(match (size, input.get(axis)) {
                (Dim::Fixed(-1), _) => (Dim::ONE, Dim::ONE),
                (Dim::ZERO, Some(&kept)) if zero_copies => (Dim::ZERO, kept),
                (Dim::ZERO, None) if zero_copies => bail!(Model, "the input has no axis {axis} to copy"),
                _ if size.fixed().is_some() || self.graph.dims.is_nonnegative(size) => (Dim::ZERO, size),
                (_, kept) => {
                    let (inferred, zero) = (self.is_equal(size, Dim::Fixed(-1)), self.is_equal(size, Dim::ZERO));
                    let size = kept.filter(|_| zero_copies).map_or(size, |&kept| self.choose(zero, kept, size));
                    (inferred, self.choose(inferred, Dim::ONE, size))
                }
            });
        }
        let (inferred, mut shape): (Vec<Dim>, Shape) = parts.into_iter().unzip();
        ensure!(inferred.iter().filter(|&&flag| flag == Dim::ONE).count() <= 1, Model, "only one size can be -1");
        if inferred.iter().any(|&flag| flag != Dim::ZERO) {
            let dims = &mut self.graph.dims;
            let (total, given) = (dims.product(&input), dims.product(&shape));
            let rest = dims.share(total, given);
            shape = shape.into_iter().zip(inferred).map(|(size, flag)| self.choose(flag, rest, size)).collect();
        }
        self.reshape(x, shape)
    }

    /// Merges the axes `first..end` into one.
    pub fn flatten(&mut self, x: ValueId, first: usize, end: usize) -> Result<ValueId> {
        let shape = self.shape(x);
        ensure!(first <= end && end <= shape.len(), Model, "cannot flatten axes {first}..{end}");
        let merged = self.graph.dims.product(&shape[first..end]);
        self.reshape(x, [&shape[..first], &[merged], &shape[end..]].concat())
    }

    /// A matrix whose columns are the axes from `axis` on.
    pub fn as_matrix(&mut self, x: ValueId, axis: usize) -> Result<ValueId> {
        let shape = self.shape(x);
        ensure!(axis <= shape.len(), Model, "axis {axis} is outside a tensor of rank {}", shape.len());
        let sizes = [&shape[..axis], &shape[axis..]].map(|part| self.graph.dims.product(part));
        self.reshape(x, sizes.to_vec())
    }

    /// Drops axes, each of which must have size 1.
    pub fn squeeze(&mut self, x: ValueId, axes: &[usize]) -> Result<ValueId> {
        let mut shape = Shape::new();
        for (axis, size) in self.shape(x).into_iter().enumerate() {
            if axes.contains(&axis) {
                self.graph.require(size, Relation::Equal, Dim::ONE, "the sizes of a squeezed axis")?;
            } else {
                shape.push(size);
            }
        }
        self.reshape(x, shape)
    }

    /// Drops every axis of size 1.
    pub fn squeeze_ones(&mut self, x: ValueId) -> Result<ValueId> {
        let mut ones = Vec::new();
        for (axis, size) in self.shape(x).into_iter().enumerate() {
            let is_one = self.is_equal(size, Dim::ONE);
            ones.extend((self.guess(is_one, [0, 1], "its result's rank")? == 1).then_some(axis));
        }
        self.squeeze(x, &ones)
    }

    /// Inserts axes of size 1 at these positions of the result.
    pub fn unsqueeze(&mut self, x: ValueId, positions: &[i64]) -> Result<ValueId> {
        let mut shape = self.shape(x);
        let mut positions = super::axes(positions, shape.len() + positions.len())?;
        positions.sort();
        positions.into_iter().for_each(|axis| shape.insert(axis, Dim::ONE));
        self.reshape(x, shape)
    }

    pub fn move_axis(&mut self, x: ValueId, from: usize, to: usize) -> Result<ValueId> {
        let rank = self.rank(x);
        ensure!(from.max(to) < rank, Model, "axis {} is outside a tensor of rank {rank}", from.max(to));
        let mut order: Vec<usize> = (0..rank).filter(|&axis| axis != from).collect();
        order.insert(to, from);
        self.transpose(x, &order)
    }

    /// Lines a value's axes up with those of a tensor of rank `rank`, from `axis` on.
    pub fn align(&mut self, x: ValueId, axis: usize, rank: usize) -> Result<ValueId> {
        let own = self.shape(x);
        ensure!(axis + own.len() <= rank, Model, "rank {} does not fit in rank {rank} from axis {axis}", own.len());
        let mut shape = [vec![Dim::ONE; axis], own].concat();
        shape.resize(rank, Dim::ONE);
        self.reshape(x, shape)
    }

    /// Broadcasts a value to exactly this shape.
    pub fn expand(&mut self, x: ValueId, shape: Shape) -> Result<ValueId> {
        let x = self.raise_rank(x, shape.len())?;
        if self.graph[x].shape == shape { Ok(x) } else { self.add(Op::Expand(shape), &[x]) }
    }

    /// A tensor filled with a value of one element.
    pub fn fill(&mut self, value: ValueId, shape: Shape) -> Result<ValueId> {
        let scalar = self.reshape(value, Shape::new())?;
        self.expand(scalar, shape)
    }

    pub fn tile(&mut self, x: ValueId, repeats: &[Dim]) -> Result<ValueId> {
        let input = self.shape(x);
        ensure!(repeats.len() == input.len(), Model, "expected {} repeats, found {}", input.len(), repeats.len());
        let (mut spaced, mut repeated, mut merged) = (Shape::new(), Shape::new(), Shape::new());
        for (&size, &count) in input.iter().zip(repeats) {
            if count != Dim::ONE {
                spaced.push(Dim::ONE);
                repeated.push(count);
            }
            if count == Dim::ONE || size != Dim::ONE {
                spaced.push(size);
                repeated.push(size);
            }
            merged.push(self.graph.dims.mul(size, count));
        }
        let x = self.reshape(x, spaced)?;
        let x = self.expand(x, repeated)?;
        self.reshape(x, merged)
    }

    /// Repeats every element of an axis in place.
    pub fn repeat_each(&mut self, x: ValueId, axis: usize, count: Dim) -> Result<ValueId> {
        if count == Dim::ONE {
            return Ok(x);
        }
        let spaced = self.unsqueeze(x, &[axis as i64 + 1])?;
        let mut shape = self.shape(spaced);
        shape[axis + 1] = count;
        let repeated = self.expand(spaced, shape)?;
        self.flatten(repeated, axis, axis + 2)
    }

    pub fn concat(&mut self, parts: &[ValueId], axis: i64) -> Result<ValueId> {
        let Some(&first) = parts.first() else { bail!(Model, "there is nothing to join") };
        let axis = super::axis(axis, self.rank(first))?;
        let mut parts = parts.to_vec();
        parts.retain(|&part| self.graph[part].shape.get(axis) != Some(&Dim::ZERO));
        match parts[..] {
            [] => Ok(first),
            [only] => Ok(only),
            _ => self.add(Op::Concat { axis }, &parts),
        }
    }

    /// Negative amounts crop: before padding that copies elements, and after padding with a constant.
    pub fn pad(&mut self, mut x: ValueId, amounts: &[(Dim, Dim)], mode: PadMode) -> Result<ValueId> {
        let rank = self.rank(x);
        ensure!(amounts.len() == rank, Model, "expected pads for {rank} axes, found {}", amounts.len());
        let crop_first = !matches!(mode, PadMode::Constant(_));
        if crop_first {
            x = self.crop(x, amounts)?;
        }
        let dims = &mut self.graph.dims;
        let added = |&(before, after): &(Dim, Dim)| (dims.max(before, Dim::ZERO), dims.max(after, Dim::ZERO));
        let pads: Vec<_> = amounts.iter().map(added).collect();
        if pads.iter().any(|&pair| pair != (Dim::ZERO, Dim::ZERO)) {
            x = self.add(Op::Pad { pads, mode }, &[x])?;
        }
        if crop_first { Ok(x) } else { self.crop(x, amounts) }
    }

    /// [`Builder::pad`], with what lies at each axis's other end.
    pub fn pad_around(&mut self, x: ValueId, amounts: &[(Dim, Dim)]) -> Result<ValueId> {
        let mut x = self.crop(x, amounts)?;
        for (axis, (size, &(before, after))) in self.shape(x).into_iter().zip(amounts).enumerate() {
            let [before, after] = [before, after].map(|amount| self.graph.dims.max(amount, Dim::ZERO));
            let added = self.graph.dims.add(before, after);
            if added != Dim::ZERO {
                let length = self.graph.dims.add(size, added);
                let (cells, first) = (self.counting(DType::I64, length)?, self.number(DType::I64, before)?);
                let (cells, size) = (self.binary(scull_ir::Binary::Sub, cells, first)?, self.number(DType::I64, size)?);
                let sources = self.floor_mod(cells, size)?;
                x = self.gather(x, sources, axis)?;
            }
        }
        Ok(x)
    }

    /// Applies the negative ones among a pad's amounts.
    fn crop(&mut self, x: ValueId, amounts: &[(Dim, Dim)]) -> Result<ValueId> {
        let shape = self.shape(x);
        let range = |(size, &(before, after)): (Dim, &(Dim, Dim))| {
            let dims = &mut self.graph.dims;
            let (before, after) = (dims.min(before, Dim::ZERO), dims.min(after, Dim::ZERO));
            let change = dims.add(before, after);
            Range { start: dims.sub(Dim::ZERO, before), step: 1, length: dims.add(size, change) }
        };
        let ranges = shape.into_iter().zip(amounts).map(range).collect();
        self.take_ranges(x, ranges)
    }

    /// Moves blocks of channels of an NCHW image into its height and width. `channel_first` says that the output's
    /// channel varies slowest among the input's channels.
    pub fn depth_to_space(&mut self, x: ValueId, block: i64, channel_first: bool) -> Result<ValueId> {
        let ([batch, depth, height, width], block) = (self.image_sizes(x)?, positive(block)?);
        let area = self.graph.dims.mul(block, block);
        let channels = self.graph.dims.floor_div(depth, area);
        let (parts, order) = match channel_first {
            true => ([batch, channels, block, block, height, width], [0, 1, 4, 2, 5, 3]),
            false => ([batch, block, block, channels, height, width], [0, 3, 4, 1, 5, 2]),
        };
        let x = self.reshape(x, parts.to_vec())?;
        let x = self.transpose(x, &order)?;
        let [height, width] = [height, width].map(|size| self.graph.dims.mul(size, block));
        self.reshape(x, vec![batch, channels, height, width])
    }

    /// The inverse of [`Builder::depth_to_space`].
    pub fn space_to_depth(&mut self, x: ValueId, block: i64, channel_first: bool) -> Result<ValueId> {
        let ([batch, channels, height, width], block) = (self.image_sizes(x)?, positive(block)?);
        let [height, width] = [height, width].map(|size| self.graph.dims.floor_div(size, block));
        let x = self.reshape(x, vec![batch, channels, height, block, width, block])?;
        let x = self.transpose(x, if channel_first { &[0, 1, 3, 5, 2, 4] } else { &[0, 3, 5, 1, 2, 4] })?;
        let depth = self.graph.dims.product(&[channels, block, block]);
        self.reshape(x, vec![batch, depth, height, width])
    }

    pub fn image_sizes(&self, x: ValueId) -> Result<[Dim; 4]> {
        let Ok(sizes) = self.shape(x).try_into() else { bail!(Model, "expected rank 4, found {}", self.rank(x)) };
        Ok(sizes)
    }

    /// The number of elements, as an i64 scalar.
    pub fn element_count(&mut self, x: ValueId) -> Result<ValueId> {
        let shape = self.shape(x);
        let count = self.graph.dims.product(&shape);
        self.number(DType::I64, count)
    }
}

fn positive(block: i64) -> Result<Dim> {
    ensure!(block > 0, Model, "the block size must be positive, found {block}");
    Ok(Dim::Fixed(block))
}
