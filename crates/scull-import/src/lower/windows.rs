//! Operators that need to know which cells each window covers: a max pool's indices, and windows added back into an
//! image. Images are `[N, C, spatial..]`.

use scull_ir::Binary::{Add, And, Equal, Less, LessOrEqual, Mul, Or};
use scull_ir::{DType, Dim, ReduceKind, Relation, Result, Shape, Unary, ValueId, bail, ensure};

use super::spatial::Geometry;
use super::{Builder, Layout, Window, term};

impl Builder {
    /// The i64 cells `[windows, taps]` along one axis.
    pub fn window_cells(&mut self, counts: [Dim; 2], steps: [Dim; 2], first: Dim) -> Result<ValueId> {
        let mut cells = self.number(DType::I64, first)?;
        for axis in 0..2 {
            let (indices, step) = (self.counting(DType::I64, counts[axis])?, self.number(DType::I64, steps[axis])?);
            let offsets = self.binary(Mul, indices, step)?;
            let offsets = self.align(offsets, axis, 2)?;
            cells = self.binary(Add, cells, offsets)?;
        }
        Ok(cells)
    }

    /// For `[taps, windows]`, each flattened, the position in an image of these sizes, and whether there is one. The
    /// position is 0 where there is not.
    fn tap_positions(
        &mut self,
        sizes: &[Dim],
        windows: &[Dim],
        kernel: &[Dim],
        geometry: &Geometry,
    ) -> Result<[ValueId; 2]> {
        let (axes, zero) = (sizes.len(), self.scalar(DType::I64, 0.0)?);
        let (mut positions, mut inside) = (zero, self.scalar(DType::Bool, 1.0)?);
        for axis in 0..axes {
            let counts = [kernel[axis], windows[axis]];
            let first = self.graph.dims.sub(Dim::ZERO, geometry.pads[axis].0);
            let cells =
                self.window_cells(counts, [geometry.dilations[axis].into(), geometry.strides[axis].into()], first)?;
            let mut shape = vec![Dim::ONE; 2 * axes];
            [shape[axis], shape[axes + axis]] = counts;
            let (cells, size) = (self.reshape(cells, shape)?, self.number(DType::I64, sizes[axis])?);
            for bound in [self.binary(LessOrEqual, zero, cells)?, self.binary(Less, cells, size)?] {
                inside = self.binary(And, inside, bound)?;
            }
            positions = self.offset(positions, sizes[axis], cells)?;
        }
        let positions = self.select(inside, positions, zero)?;
        Ok([self.as_matrix(positions, axes)?, self.as_matrix(inside, axes)?])
    }

    /// Where in its own channel each of a max pool's `peaks` first occurs, counted through the spatial axes.
    pub fn peak_positions(&mut self, x: ValueId, peaks: ValueId, kernel: &[i64], window: &Window) -> Result<ValueId> {
        let (sizes, shape) = (self.spatial_sizes(x, Layout::ChannelsFirst)?, self.shape(peaks));
        let geometry = self.geometry(window, &sizes, kernel)?;
        let taps = self.tap_positions(&sizes, &shape[2..], &super::fixed(kernel), &geometry)?;
        self.first_peaks(x, peaks, taps)
    }

    /// The same for an adaptive pool. A window that is narrower than the widest repeats its last cell.
    pub fn adaptive_peak_positions(&mut self, x: ValueId, peaks: ValueId) -> Result<ValueId> {
        let (sizes, shape) = (self.spatial_sizes(x, Layout::ChannelsFirst)?, self.shape(peaks));
        let (axes, mut positions) = (sizes.len(), self.scalar(DType::I64, 0.0)?);
        for (axis, (&size, &count)) in sizes.iter().zip(&shape[2..]).enumerate() {
            let even = self.graph.dims.ceil_div(size, count);
            let widest = self.graph.dims.add(even, Dim::ONE);
            let taps = self.positions(DType::I64, widest, axis, 2 * axes)?;
            let windows = self.positions(DType::I64, count, axes + axis, 2 * axes)?;
            let last = ((term(windows) + 1.0) * size - 1.0) / count;
            let cells = self.compute((term(windows) * size / count + taps).min(last))?;
            positions = self.offset(positions, size, cells)?;
        }
        let taps = [self.as_matrix(positions, axes)?, self.scalar(DType::Bool, 1.0)?];
        self.first_peaks(x, peaks, taps)
    }

    /// Graham's max pool, whose windows start at the multiples of a fraction, shifted by the f32 `draw` from 0 to 1. Along an axis whose
    /// `kernel` is 0 they do not overlap. Gives the peaks and their positions.
    pub fn fractional_pool(
        &mut self,
        x: ValueId,
        counts: &[i64],
        kernel: &[i64],
        draw: ValueId,
    ) -> Result<[ValueId; 2]> {
        let (sizes, shape) = (self.spatial_sizes(x, Layout::ChannelsFirst)?, self.shape(x));
        let (axes, mut positions) = (sizes.len(), self.scalar(DType::I64, 0.0)?);
        let fits = counts.len() == axes && kernel.len() == axes && counts.iter().all(|&count| count > 0);
        ensure!(fits && kernel.iter().all(|&taps| taps >= 0), Model, "expected a size and a kernel for each axis");
        for (axis, (&size, (&count, &taps))) in sizes.iter().zip(counts.iter().zip(kernel)).enumerate() {
            let least = Dim::Fixed((count - 1).saturating_add(taps.max(1)));
            self.graph.require(size, Relation::AtLeast, least, "the input of a fractional pool and its windows")?;
            let (length, even) = (self.number(DType::F32, size)?, self.graph.dims.ceil_div(size, Dim::Fixed(count)));
            let step = self.compute((term(length) - taps as f64) / (count - taps.min(1)).max(1) as f64)?;
            let base = self.compute((term(length).cast(DType::I64) / count as f64).cast(DType::F32))?;
            let most = ((term(base) + 2.0) / step - 1.0).min((term(length) + 1.0 - base) / step - (count - 1) as f64);
            let shift = if taps > 0 { draw } else { self.compute(most * draw)? };
            let windows = self.positions(DType::F32, Dim::Fixed(count), axes + axis, 2 * axes)?;
            let edge = |later: f64| {
                ((term(windows) + later + shift) * step).cast(DType::I64) - (term(shift) * step).cast(DType::I64)
            };
            let (widest, end) = match taps {
                0 => (self.graph.dims.add(even, Dim::ONE), edge(1.0)),
                _ => (Dim::Fixed(taps), edge(0.0) + taps as f64),
            };
            let offsets = self.positions(DType::I64, widest, axis, 2 * axes)?;
            let cells = self.compute((edge(0.0) + offsets).min(end.min(size) - 1.0).max(0.0))?;
            positions = self.offset(positions, size, cells)?;
        }
        let (positions, planes) = (self.as_matrix(positions, axes)?, self.flatten(x, 2, axes + 2)?);
        let peaks = self.gather(planes, positions, 2).and_then(|own| self.reduce(ReduceKind::Max, own, &[2], false))?;
        let (peaks, inside) =
            (self.reshape(peaks, [&shape[..2], &super::fixed(counts)].concat())?, self.scalar(DType::Bool, 1.0)?);
        Ok([peaks, self.first_peaks(x, peaks, [positions, inside])?])
    }

    /// Takes what [`Self::tap_positions`] gives.
    fn first_peaks(&mut self, x: ValueId, peaks: ValueId, [positions, inside]: [ValueId; 2]) -> Result<ValueId> {
        let shape = self.shape(peaks);
        let (planes, peaks) = (self.flatten(x, 2, shape.len())?, self.flatten(peaks, 2, shape.len())?);
        let (values, peaks) = (self.gather(planes, positions, 2)?, self.unsqueeze(peaks, &[2])?);
        let (equal, ordinary) = (self.binary(Equal, values, peaks)?, self.binary(Equal, values, values)?);
        let undefined = self.unary(Unary::Not, ordinary)?;
        let found = self.binary(Or, equal, undefined)?;
        let (found, beyond) = (self.binary(And, found, inside)?, self.number(DType::I64, self.shape(planes)[2])?);
        let candidates = self.select(found, positions, beyond)?;
        let first = self.reduce(ReduceKind::Min, candidates, &[2], false)?;
        self.reshape(first, shape)
    }

    /// The smallest shape that a pool would bring down to that of `x`.
    pub fn unpooled_shape(&mut self, x: ValueId, kernel: &[i64], window: &Window) -> Result<Shape> {
        let (mut shape, sizes) = (self.shape(x), self.spatial_sizes(x, Layout::ChannelsFirst)?);
        let Geometry { strides, reach, pads, .. } = self.geometry(window, &sizes, kernel)?;
        for (axis, size) in shape[2..].iter_mut().enumerate() {
            let covered = self.covered(*size, strides[axis].into(), reach[axis]);
            let padding = self.graph.dims.add(pads[axis].0, pads[axis].1);
            *size = self.graph.dims.sub(covered, padding);
        }
        Ok(shape)
    }

    /// Adds the windows `[N, C * taps, count]` into an image of these spatial sizes.
    pub fn add_windows(&mut self, x: ValueId, sizes: &[Dim], kernel: &[Dim], window: &Window) -> Result<ValueId> {
        ensure!(kernel.len() == sizes.len(), Model, "expected {} window sizes, found {}", sizes.len(), kernel.len());
        let [batch, depth, count] = self.shape(x)[..] else { bail!(Model, "expected rank 3, found {}", self.rank(x)) };
        let (geometry, mut windows) = (self.geometry(window, sizes, &vec![1; sizes.len()])?, Shape::new());
        for (axis, &size) in sizes.iter().enumerate() {
            let (before, after) = geometry.pads[axis];
            let reach = self.covered(kernel[axis], geometry.dilations[axis].into(), Dim::ONE);
            let dims = &mut self.graph.dims;
            let (padding, span) = (dims.add(before, after), dims.sub(size, reach));
            let span = dims.add(span, padding);
            let steps = dims.floor_div(span, geometry.strides[axis].into());
            windows.push(dims.add(steps, Dim::ONE));
        }
        let [positions, inside] = self.tap_positions(sizes, &windows, kernel, &geometry)?;
        let ([taps, expected], zero) =
            ([0, 1].map(|axis| self.shape(positions)[axis]), self.scalar(self.dtype(x), 0.0)?);
        self.graph.require(count, Relation::Equal, expected, "the numbers of windows")?;
        let (channels, area) = (self.graph.dims.floor_div(depth, taps), self.graph.dims.product(sizes));
        let values = self.reshape(x, vec![batch, channels, taps, expected])?;
        let values = self.select(inside, values, zero)?;
        let (updates, blank) = (self.transpose(values, &[2, 3, 0, 1])?, self.fill(zero, vec![area, batch, channels])?);
        let image = self.scatter_rows(blank, positions, updates, Some(Add))?;
        let image = self.move_axis(image, 0, 2)?;
        self.reshape(image, [&[batch, channels], sizes].concat())
    }
}
