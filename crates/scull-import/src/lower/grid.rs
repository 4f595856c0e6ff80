//! Sampling an image at positions that are data, as gathers of whole pixels.

use scull_ir::{DType, Dim, Relation, Result, Shape, Unary, ValueId, bail, ensure};

use super::{Builder, Layout, Padding, Term, Window, term};

#[derive(Clone, Copy, PartialEq)]
enum Filter {
    Nearest,
    Linear,
    Cubic,
}

/// What lies outside the image.
#[derive(Clone, Copy, PartialEq)]
enum Outside {
    Zeros,
    Border,
    /// Its mirror image, about the centres of the outer pixels or else about their edges.
    Reflection {
        about_centres: bool,
    },
}

/// One of the cells that a position reads along one axis.
struct Tap {
    /// Always inside the image.
    index: ValueId,
    weight: ValueId,
}

/// The coefficient of Keys's cubic in every framework's grid sampler.
const CUBIC: f64 = -0.75;

impl Builder {
    /// Samples an image `[N, C, spatial..]` at `grid [N, spatial.., (x, y, ..)]`, where -1 and 1 are the image's edges,
    /// or with `align_corners` the centres of its outer pixels. Both formats name the modes alike.
    pub fn grid_sample(
        &mut self,
        x: ValueId,
        grid: ValueId,
        mode: &str,
        padding: &str,
        align_corners: bool,
    ) -> Result<ValueId> {
        let filter = match mode {
            "nearest" => Filter::Nearest,
            "linear" | "bilinear" => Filter::Linear,
            "cubic" | "bicubic" => Filter::Cubic,
            _ => bail!(Unsupported, "mode = {mode} is not supported"),
        };
        let outside = match padding {
            "zeros" => Outside::Zeros,
            "border" => Outside::Border,
            "reflection" => Outside::Reflection { about_centres: align_corners },
            _ => bail!(Unsupported, "padding_mode = {padding} is not supported"),
        };
        let (sizes, grid_shape) = (self.sampled_sizes(x)?, self.shape(grid));
        let (batch, last) = (self.shape(x)[0], sizes.len() + 1);
        ensure!(grid_shape.len() == last + 1, Model, "expected a grid of rank {}", last + 1);
        self.graph.require(batch, Relation::Equal, grid_shape[0], "batch sizes")?;
        self.graph.require(grid_shape[last], Relation::Equal, sizes.len().into(), "the numbers of coordinates")?;
        let (grid, mut taps) = (self.cast(grid, self.dtype(x))?, Vec::new());
        for (axis, &size) in sizes.iter().enumerate() {
            let fraction = term(self.pick(grid, last, (sizes.len() - 1 - axis).into())?) * 0.5 + 0.5;
            let gaps = self.graph.dims.sub(size, Dim::ONE);
            let position = self.compute(if align_corners { fraction * gaps } else { fraction * size - 0.5 })?;
            taps.push(self.taps(position, size, filter, outside)?);
        }
        let (pixels, images) = (self.move_axis(x, 1, last)?, self.positions(DType::I64, batch, 0, last)?);
        let pixels = self.flatten(pixels, 0, last)?;
        let samples = self.blend(pixels, images, None, &sizes, &taps)?;
        self.move_axis(samples, last, 1)
    }

    /// The grid for [`Self::grid_sample`] that `theta [N, axes, axes + 1]` maps an image of these sizes to.
    pub fn affine_grid(&mut self, theta: ValueId, sizes: &[Dim], align_corners: bool) -> Result<ValueId> {
        let (&[batch, rows, columns], axes) = (&self.shape(theta)[..], sizes.len()) else {
            bail!(Model, "expected a transform of rank 3, found {}", self.rank(theta));
        };
        ensure!(matches!(axes, 2 | 3), Model, "expected 2 or 3 spatial sizes, found {axes}");
        self.graph.require(rows, Relation::Equal, axes.into(), "a transform's rows and the spatial axes")?;
        self.graph.require(columns, Relation::Equal, (axes + 1).into(), "a transform's columns")?;
        let column = |b: &mut Self, index: usize| {
            let column = b.pick(theta, 2, index.into())?;
            b.reshape(column, [vec![batch], vec![Dim::ONE; axes], vec![axes.into()]].concat())
        };
        let mut grid = term(column(self, axes)?);
        for (axis, &size) in sizes.iter().enumerate() {
            let doubled = term(self.positions(self.dtype(theta), size, axis + 1, axes + 2)?) * 2.0;
            let gaps = self.graph.dims.sub(size, Dim::ONE);
            let span =
                if align_corners { doubled / self.graph.dims.max(gaps, Dim::ONE) } else { (doubled + 1.0) / size };
            grid = grid + (span - 1.0) * column(self, axes - 1 - axis)?;
        }
        self.compute(grid)
    }

    /// A convolution of `x [N, C, spatial..]` whose taps are moved by `offsets [N, fields * taps * axes, output..]` and
    /// scaled by `mask [N, fields * taps, output..]`. Each of the `fields` serves a run of channels.
    pub fn deformable_conv(
        &mut self,
        [x, weight, offsets]: [ValueId; 3],
        mask: Option<ValueId>,
        window: &Window,
        groups: i64,
        fields: i64,
    ) -> Result<ValueId> {
        let (sizes, filter) = (self.sampled_sizes(x)?, self.filter_sizes(weight)?);
        let (&[batch, channels, ..], axes) = (&self.shape(x)[..], sizes.len()) else { bail!(Model, "no channels") };
        let Padding::Explicit(pads) = &window.padding else { bail!(Unsupported, "the padding must be explicit") };
        // The plain convolution checks the window and the channels, and gives the output's sizes. Nothing reads it.
        let plain = self.conv(x, weight, window, groups)?;
        let output = self.spatial_sizes(plain, Layout::ChannelsFirst)?;
        ensure!(fields > 0, Model, "the number of offset groups must be positive");
        let (fields, kernel) = (Dim::Fixed(fields), super::fixed(&filter[2..]));

        // Positions have the axes `[N, output.., kernel.., fields]`.
        let rank = 2 * axes + 2;
        let spread = |b: &mut Self, values: ValueId, width: usize| {
            let channels = [&[fields], &kernel[..], &[width.into()]].concat();
            let expected = [&[batch, b.graph.dims.product(&channels)], &output[..]].concat();
            ensure!(b.rank(values) == expected.len(), Model, "expected offsets and a mask of rank {}", expected.len());
            for (found, expected) in b.shape(values).into_iter().zip(expected) {
                b.graph.require(found, Relation::Equal, expected, "the sizes of the offsets or the mask")?;
            }
            let values = b.reshape(values, [&[batch], &channels[..], &output[..]].concat())?;
            let order = [0].into_iter().chain(axes + 3..=rank).chain(2..axes + 2).chain([1, axes + 2]);
            b.transpose(values, &order.collect::<Vec<_>>())
        };
        let (offsets, mut taps) = (spread(self, offsets, axes)?, Vec::new());
        for axis in 0..axes {
            let cells = term(self.positions(self.dtype(x), output[axis], axis + 1, rank)?);
            let reach = term(self.positions(self.dtype(x), kernel[axis], axes + axis + 1, rank)?);
            let unmoved = cells * window.strides[axis] as f64 + reach * window.dilations[axis] as f64;
            let position = unmoved - pads[axis].0 as f64 + self.pick(offsets, rank, axis.into())?;
            let position = self.compute(position)?;
            taps.push(self.taps(position, sizes[axis], Filter::Linear, Outside::Zeros)?);
        }
        let mask = mask.map(|mask| spread(self, mask, 1).and_then(|mask| self.squeeze(mask, &[rank]))).transpose()?;

        let depth = self.graph.dims.floor_div(channels, fields);
        let pixels = self.reshape(x, [&[batch, fields, depth], &sizes[..]].concat())?;
        let pixels = self.move_axis(pixels, 2, axes + 2)?;
        let pixels = self.flatten(pixels, 0, axes + 2)?;
        let planes = term(self.positions(DType::I64, batch, 0, rank)?) * fields;
        let planes = planes + self.positions(DType::I64, fields, rank - 1, rank)?;
        let planes = self.compute(planes)?;
        let samples = self.blend(pixels, planes, mask, &sizes, &taps)?;
        self.mix_samples(samples, weight, [&[batch], &output[..]].concat(), groups)
    }

    /// Applies a convolution's weights to the samples `[cells.., taps, channels]` of its windows, as a pointwise one.
    fn mix_samples(&mut self, samples: ValueId, weight: ValueId, cells: Shape, groups: i64) -> Result<ValueId> {
        let (filter, rank) = (self.shape(weight), cells.len());
        let taps = self.graph.dims.product(&filter[2..]);
        let samples = self.reshape(samples, [&cells[..], &[taps, Dim::Fixed(groups), filter[1]]].concat())?;
        let samples = self.move_axis(samples, rank + 1, rank)?;
        let samples = self.flatten(samples, rank, rank + 3)?;
        let weight = self.move_axis(weight, 1, rank)?;
        let weight = self.as_matrix(weight, 1)?;
        let (weight, ones) = (self.align(weight, 0, rank + 1)?, vec![1; rank - 1]);
        let padding = Padding::Explicit(vec![(0, 0); rank - 1]);
        let window = Window { layout: Layout::ChannelsLast, strides: ones.clone(), dilations: ones, padding };
        let y = self.conv(samples, weight, &window, groups)?;
        self.move_axis(y, rank, 1)
    }

    /// The taps multiply with each axis, so the number of axes is bounded.
    fn sampled_sizes(&self, x: ValueId) -> Result<Shape> {
        let sizes = self.spatial_sizes(x, Layout::ChannelsFirst)?;
        ensure!(sizes.len() <= 3, Unsupported, "only images with up to three spatial axes can be sampled");
        Ok(sizes)
    }

    /// The weighted sum of the rows of `pixels` that the taps of the remaining axes reach from the rows `outer`.
    fn blend(
        &mut self,
        pixels: ValueId,
        outer: ValueId,
        weight: Option<ValueId>,
        sizes: &[Dim],
        taps: &[Vec<Tap>],
    ) -> Result<ValueId> {
        let mut sum: Option<Term> = None;
        for tap in &taps[0] {
            let index = self.offset(outer, sizes[0], tap.index)?;
            let weight = self.compute(weight.map_or(term(tap.weight), |weight| term(weight) * tap.weight))?;
            let part = match taps.len() {
                1 => term(self.gather(pixels, index, 0)?) * self.unsqueeze(weight, &[-1])?,
                _ => term(self.blend(pixels, index, Some(weight), &sizes[1..], &taps[1..])?),
            };
            sum = Some(match sum {
                Some(sum) => sum + part,
                None => part,
            });
        }
        self.compute(sum.expect("every position has a tap"))
    }

    /// `position` is in pixels.
    fn taps(&mut self, position: ValueId, size: Dim, filter: Filter, outside: Outside) -> Result<Vec<Tap>> {
        let cell = self.unary(if filter == Filter::Nearest { Unary::Round } else { Unary::Floor }, position)?;
        let past = self.compute(term(position) - cell)?;
        let short = self.affine(past, -1.0, 1.0)?;
        let near = |d: ValueId| (term(d) * (CUBIC + 2.0) - (CUBIC + 3.0)) * d * d + 1.0;
        let weights = match filter {
            Filter::Nearest => vec![(0.0, term(1.0).cast(self.dtype(position)))],
            Filter::Linear => vec![(0.0, term(short)), (1.0, term(past))],
            Filter::Cubic => {
                let far = |d: ValueId, rest: ValueId| term(d) * rest * rest * CUBIC;
                vec![(-1.0, far(past, short)), (0.0, near(past)), (1.0, near(short)), (2.0, far(short, past))]
            }
        };
        let last = self.graph.dims.sub(size, Dim::ONE);
        let tap = |(step, weight): (f64, Term)| {
            let mut cell = self.affine(cell, 1.0, step)?;
            if let Outside::Reflection { about_centres } = outside {
                let half = if about_centres { self.graph.dims.max(last, Dim::ONE) } else { size };
                let period = self.graph.dims.add(half, half);
                let phase = self.compute(term(cell) - (term(cell) / period).apply(Unary::Floor) * period)?;
                cell = self.compute(term(phase).min(term(period) - phase - f64::from(!about_centres)))?;
            }
            let inside = self.compute(term(cell).max(0.0).min(last))?;
            let weight = if outside == Outside::Zeros { term(inside).equals(cell).select(weight, 0.0) } else { weight };
            // Clamped again as an integer, since a half float cannot hold every index.
            let index = self.compute(term(inside).cast(DType::I64).min(last))?;
            Ok(Tap { index, weight: self.compute(weight)? })
        };
        weights.into_iter().map(tap).collect()
    }
}
