//! Convolution, pooling and resizing. The IR's are channels-last, so each is wrapped in transposes that later cancel.

use scull_ir::{
    Conv, DType, Dim, Mapping, Op, PadMode, Pool, PoolKind, ReduceKind, Relation, Resize, Result, Sampling, Shape,
    ValueId,
};
use scull_ir::{bail, ensure};

use super::{Bounds, Builder};

#[derive(Clone, Copy, PartialEq)]
pub enum Layout {
    ChannelsFirst,
    ChannelsLast,
}

impl Layout {
    pub fn channel_axis(self, rank: usize) -> usize {
        if self == Self::ChannelsFirst { 1 } else { rank.saturating_sub(1) }
    }
}

pub enum Padding {
    /// Before and after each spatial axis.
    Explicit(Vec<(i64, i64)>),
    /// Whatever gives `ceil(size / stride)` outputs.
    Same { odd_cell_first: bool },
}

/// One entry per spatial axis in each list.
pub struct Window {
    pub layout: Layout,
    pub strides: Vec<i64>,
    pub dilations: Vec<i64>,
    pub padding: Padding,
}

/// What a pool does with a last window that does not fit.
#[derive(Clone, Copy, PartialEq)]
pub enum Rounding {
    Drop,
    Keep,
    /// Keeps it unless it starts past the input.
    KeepIfInside,
}

/// Which taps an average counts.
#[derive(Clone, Copy, PartialEq)]
pub enum Divisor {
    Inside,
    Padded,
    /// As if each axis were padded at its end by what it has at its start, which is how Paddle counts.
    PaddedAsAtStart,
    /// Even those of a last window that hang over the padding.
    Whole,
}

/// Which of the sizes that a transposed convolution could give is meant.
pub enum TransposedSize {
    /// The smallest, plus these many cells at the end.
    Extra(Vec<i64>),
    /// This size, reached by adding cells at the end.
    Extended(Shape),
    /// This size, reached by taking the `extra` cells and then cropping both ends evenly.
    Cropped { output: Shape, extra: Vec<i64>, odd_cell_first: bool },
}

/// A window whose numbers were checked.
pub(super) struct Geometry {
    pub strides: Vec<usize>,
    pub dilations: Vec<usize>,
    /// The distance from a window's first tap to just past its last.
    pub reach: Vec<Dim>,
    pub pads: Vec<(Dim, Dim)>,
}

fn counts(values: &[i64], axes: usize, role: &str) -> Result<Vec<usize>> {
    let valid = values.len() == axes && values.iter().all(|value| (1..1 << 20).contains(value));
    ensure!(valid, Model, "expected {axes} {role} between 1 and 2^20, found {values:?}");
    Ok(values.iter().map(|&value| value as usize).collect())
}

impl Builder {
    /// The sizes of an image's spatial axes.
    pub fn spatial_sizes(&self, x: ValueId, layout: Layout) -> Result<Shape> {
        let shape = &self.graph[x].shape;
        ensure!(shape.len() >= 3, Model, "expected an image of rank 3 or more, found {}", shape.len());
        Ok(if layout == Layout::ChannelsFirst { &shape[2..] } else { &shape[1..shape.len() - 1] }.to_vec())
    }

    fn on_image(&mut self, op: Op, layout: Layout, x: ValueId, weight: Option<ValueId>) -> Result<ValueId> {
        let (channels, last) = (layout.channel_axis(self.rank(x)), self.rank(x) - 1);
        let x = self.move_axis(x, channels, last)?;
        let y = self.add(op, &[x].into_iter().chain(weight).collect::<Vec<_>>())?;
        self.move_axis(y, last, channels)
    }

    pub(super) fn geometry(&mut self, window: &Window, sizes: &[Dim], kernel: &[i64]) -> Result<Geometry> {
        let axes = sizes.len();
        let (strides, dilations) =
            (counts(&window.strides, axes, "strides")?, counts(&window.dilations, axes, "dilations")?);
        let taps = counts(kernel, axes, "window sizes")?;
        let reach: Vec<Dim> = taps.iter().zip(&dilations).map(|(taps, gap)| ((taps - 1) * gap + 1).into()).collect();
        let pads = match &window.padding {
            Padding::Explicit(pads) => {
                let sane =
                    pads.iter().all(|&(before, after)| before.unsigned_abs().max(after.unsigned_abs()) < 1 << 20);
                ensure!(pads.len() == axes && sane, Model, "expected pads below 2^20 for {axes} axes, found {pads:?}");
                pads.iter().map(|&(before, after)| (Dim::Fixed(before), Dim::Fixed(after))).collect()
            }
            &Padding::Same { odd_cell_first } => {
                let pads = |axis: usize| {
                    let (dims, stride) = (&mut self.graph.dims, Dim::from(strides[axis]));
                    let outputs = dims.ceil_div(sizes[axis], stride);
                    let covered = self.covered(outputs, stride, reach[axis]);
                    let total = self.graph.dims.sub(covered, sizes[axis]);
                    let total = self.graph.dims.max(total, Dim::ZERO);
                    self.halves(total, odd_cell_first)
                };
                (0..axes).map(pads).collect()
            }
        };
        Ok(Geometry { strides, dilations, reach, pads })
    }

    /// The cells that `count` windows span.
    pub(super) fn covered(&mut self, count: Dim, stride: Dim, reach: Dim) -> Dim {
        let steps = self.graph.dims.sub(count, Dim::ONE);
        let span = self.graph.dims.mul(steps, stride);
        self.graph.dims.add(span, reach)
    }

    fn halves(&mut self, total: Dim, odd_cell_first: bool) -> (Dim, Dim) {
        let smaller = self.graph.dims.floor_div(total, Dim::Fixed(2));
        let larger = self.graph.dims.sub(total, smaller);
        if odd_cell_first { (larger, smaller) } else { (smaller, larger) }
    }

    /// The fixed sizes of a convolution's weights.
    pub fn filter_sizes(&self, weight: ValueId) -> Result<Vec<i64>> {
        match super::known(&self.graph[weight].shape) {
            Some(sizes) if sizes.len() >= 3 => Ok(sizes),
            Some(sizes) => bail!(Model, "expected weights of rank 3 or more, found {}", sizes.len()),
            None => bail!(Unsupported, "a convolution's weights must have a fixed shape"),
        }
    }

    /// `likely` is the first guess at the first two sizes.
    fn with_fixed_shape(&mut self, weight: ValueId, likely: [i64; 2]) -> Result<ValueId> {
        let mut shape = self.shape(weight);
        for (size, likely) in shape.iter_mut().zip(likely.into_iter().chain(std::iter::repeat(1))) {
            *size = Dim::Fixed(self.guess(*size, [likely, 3], "the shape of its weights")?);
        }
        self.reshape(weight, shape)
    }

    /// For filters whose number changes from run to run, as where a detector makes one for each object.
    fn conv_by_product(&mut self, x: ValueId, weight: ValueId, window: &Window) -> Result<ValueId> {
        const MAX_TAPS: usize = 1024;
        let (sizes, shape) = (self.spatial_sizes(x, window.layout)?, self.shape(weight));
        ensure!(shape.len() == sizes.len() + 2, Model, "expected weights of rank {}", sizes.len() + 2);
        let taps = shape[2..].iter().map(|&size| self.guess(size, [1, 3], "the shape of its weights"));
        let taps = taps.collect::<Result<Vec<_>>>()?;
        let Geometry { strides, dilations, reach, pads } = self.geometry(window, &sizes, &taps)?;
        let count = taps.iter().fold(1usize, |count, &own| count.saturating_mul(own as usize));
        ensure!(count <= MAX_TAPS, Unsupported, "a varying number of filters may have at most {MAX_TAPS} taps");
        let (channels, last, none) = (window.layout.channel_axis(shape.len()), shape.len() - 1, (Dim::ZERO, Dim::ZERO));
        let x = self.move_axis(x, channels, last)?;
        let mut parts = vec![self.pad(x, &[&[none], &pads[..], &[none]].concat(), PadMode::Constant(0.0))?];
        for (axis, &length) in self.shape(parts[0])[1..last].iter().enumerate() {
            self.graph.require(length, Relation::AtLeast, reach[axis], "the padded image's size")?;
            let dims = &mut self.graph.dims;
            let beyond = dims.sub(length, reach[axis]);
            let bounds = (0..taps[axis] as usize).map(|tap| {
                let start = tap * dilations[axis];
                Bounds {
                    axis: axis + 1,
                    start: start.into(),
                    end: dims.add(beyond, (start + 1).into()),
                    step: strides[axis] as i64,
                }
            });
            let bounds: Vec<Bounds> = bounds.collect();
            let pairs = parts.iter().flat_map(|&part| bounds.iter().map(move |&bounds| (part, bounds)));
            parts = pairs.map(|(part, bounds)| self.slice(part, &[bounds])).collect::<Result<_>>()?;
        }
        let (patches, weight) = (self.concat(&parts, -1)?, self.move_axis(weight, 1, last)?);
        let weight = self.as_matrix(weight, 1).and_then(|rows| self.transpose(rows, &[1, 0]))?;
        let y = self.matmul(patches, weight)?;
        self.move_axis(y, last, channels)
    }

    /// The weights are `[out, in / groups, kernel..]`.
    pub fn conv(&mut self, x: ValueId, weight: ValueId, window: &Window, groups: i64) -> Result<ValueId> {
        if groups == 1 && self.shape(weight).first().is_some_and(|filters| filters.fixed().is_none()) {
            return self.conv_by_product(x, weight, window);
        }
        let channels = self.shape(x).get(window.layout.channel_axis(self.rank(x).max(1))).and_then(|size| size.fixed());
        let weight = self.with_fixed_shape(weight, [groups, channels.unwrap_or(groups) / groups.max(1)])?;
        let (sizes, filter) = (self.spatial_sizes(x, window.layout)?, self.filter_sizes(weight)?);
        let Geometry { strides, dilations, pads, .. } = self.geometry(window, &sizes, &filter[2..])?;
        let conv = Conv { strides, dilations, pads, groups: counts(&[groups], 1, "group count")?[0] };
        let weight = self.move_axis(weight, 1, filter.len() - 1)?;
        self.on_image(Op::Conv(conv), window.layout, x, Some(weight))
    }

    /// The weights are `[in, out / groups, kernel..]`.
    pub fn conv_transpose(
        &mut self,
        x: ValueId,
        weight: ValueId,
        window: &Window,
        groups: i64,
        size: &TransposedSize,
    ) -> Result<ValueId> {
        let channels = self.shape(x).get(window.layout.channel_axis(self.rank(x).max(1))).and_then(|size| size.fixed());
        let weight = self.with_fixed_shape(weight, [channels.unwrap_or(groups), 1])?;
        let (sizes, filter) = (self.spatial_sizes(x, window.layout)?, self.filter_sizes(weight)?);
        let Geometry { strides, dilations, reach, mut pads } = self.geometry(window, &sizes, &filter[2..])?;
        let given = match size {
            TransposedSize::Extra(extra) => [extra.len(); 2],
            TransposedSize::Extended(output) => [output.len(); 2],
            TransposedSize::Cropped { output, extra, .. } => [output.len(), extra.len()],
        };
        ensure!(given == [sizes.len(); 2], Model, "expected an output size or padding for {} axes", sizes.len());
        for (axis, (before, after)) in pads.iter_mut().enumerate() {
            let full = self.covered(sizes[axis], strides[axis].into(), reach[axis]);
            let dims = &mut self.graph.dims;
            match size {
                TransposedSize::Extra(extra) => *after = dims.sub(*after, Dim::Fixed(extra[axis])),
                TransposedSize::Extended(output) => {
                    let end = dims.add(*before, output[axis]);
                    *after = dims.sub(full, end);
                }
                TransposedSize::Cropped { output, extra, odd_cell_first } => {
                    let surplus = dims.sub(full, output[axis]);
                    let total = dims.add(surplus, Dim::Fixed(extra[axis]));
                    let total = dims.max(total, Dim::ZERO);
                    *before = self.halves(total, *odd_cell_first).0;
                    *after = self.graph.dims.sub(surplus, *before);
                }
            }
        }
        let group_count = counts(&[groups], 1, "group count")?[0];
        ensure!(filter[0] % groups == 0, Model, "{} channels cannot form {groups} groups", filter[0]);
        let weight = if groups == 1 {
            self.move_axis(weight, 0, filter.len() - 1)?
        } else {
            let grouped =
                self.reshape(weight, super::fixed(&[&[groups, filter[0] / groups], &filter[1..]].concat()))?;
            let grouped = self.move_axis(grouped, 1, filter.len())?;
            self.flatten(grouped, 0, 2)?
        };
        let conv = Conv { strides, dilations, pads, groups: group_count };
        self.on_image(Op::ConvTranspose(conv), window.layout, x, Some(weight))
    }

    pub fn pool(
        &mut self,
        x: ValueId,
        (kind, divisor): (PoolKind, Divisor),
        kernel: &[i64],
        window: &Window,
        rounding: Rounding,
    ) -> Result<ValueId> {
        let sizes = self.spatial_sizes(x, window.layout)?;
        let Geometry { strides, dilations, reach, mut pads } = self.geometry(window, &sizes, kernel)?;
        let mut output = Shape::new();
        for (axis, &size) in sizes.iter().enumerate() {
            let (dims, slack) = (&mut self.graph.dims, Dim::from(strides[axis] - 1));
            // There are `(size - lost) / stride + 1` windows.
            let padding = dims.add(pads[axis].0, pads[axis].1);
            let mut lost = dims.sub(reach[axis], padding);
            if rounding != Rounding::Drop {
                lost = dims.sub(lost, slack);
            }
            if rounding == Rounding::KeepIfInside {
                let least = dims.sub(Dim::ONE, pads[axis].0);
                lost = dims.max(lost, least);
            }
            let mut span = dims.sub(size, lost);
            let mut needed = lost;
            // The division truncates in Paddle and ONNX Runtime, so a window slightly larger than the image is valid.
            if !dims.is_at_least(Dim::ONE, lost) && slack != Dim::ZERO {
                (span, needed) = (dims.max(span, Dim::ZERO), dims.sub(lost, slack));
            }
            let steps = dims.floor_div(span, strides[axis].into());
            output.push(dims.add(steps, Dim::ONE));
            self.graph.require(size, Relation::AtLeast, needed, "the image size")?;
        }
        if divisor == Divisor::PaddedAsAtStart {
            pads.iter_mut().for_each(|(before, after)| *after = *before);
        }
        if divisor == Divisor::Whole {
            for ((_, after), &stride) in pads.iter_mut().zip(&strides) {
                *after = self.graph.dims.add(*after, (stride - 1).into());
            }
        }
        let (kernel, count_padding) = (kernel.iter().map(|&taps| taps as usize).collect(), divisor != Divisor::Inside);
        let pool = Pool { kind, kernel, strides, dilations, pads, count_padding, output };
        self.on_image(Op::Pool(pool), window.layout, x, None)
    }

    pub fn global_pool(&mut self, x: ValueId, kind: PoolKind, layout: Layout) -> Result<ValueId> {
        let first = if layout == Layout::ChannelsFirst { 2 } else { 1 };
        let end = first + self.spatial_sizes(x, layout)?.len();
        let kind = if kind == PoolKind::Max { ReduceKind::Max } else { ReduceKind::Mean };
        self.add(Op::Reduce { kind, first, end }, &[x])
    }

    pub fn adaptive_pool(&mut self, x: ValueId, kind: PoolKind, layout: Layout, output: Shape) -> Result<ValueId> {
        if output == vec![Dim::ONE; self.spatial_sizes(x, layout)?.len()] {
            return self.global_pool(x, kind, layout);
        }
        self.on_image(Op::AdaptivePool { kind, output }, layout, x, None)
    }

    /// Each spatial axis has its mapping, its output size, and the scale or step that the model gave, if any.
    pub fn resize(
        &mut self,
        x: ValueId,
        layout: Layout,
        (sampling, mappings): (Sampling, Vec<Mapping>),
        targets: &[(Dim, Option<f32>)],
    ) -> Result<ValueId> {
        let axes = self.spatial_sizes(x, layout)?.len();
        ensure!(targets.len() == axes, Model, "expected {axes} output sizes, found {}", targets.len());
        let (output, scales) = targets.iter().copied().unzip();
        self.on_image(Op::Resize(Resize { sampling, mappings, output, scales }), layout, x, None)
    }

    /// The size that a scale gives, multiplied in this float type.
    pub fn scaled_size(&mut self, size: Dim, scale: f64, dtype: DType) -> Result<Dim> {
        ensure!(scale > 0.0 && scale < 1e6, Model, "a scale must be between 0 and a million, found {scale}");
        let dims = &mut self.graph.dims;
        Ok(if dtype == DType::F64 { dims.wide_scale(size, scale) } else { dims.scale(size, scale as f32) })
    }
}
