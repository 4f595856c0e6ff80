//! 3x3 convolution by Winograd's F(4x4, 3x3): transform tiles of the input, do 36 matrix products, transform back.
//!
//! A larger kernel is cut into pieces of 3x3, padded with zeros. Each piece sees a shifted tile, and counts as more input
//! channels. With a dilation, a tile's pixels lie that far apart, and neighbouring tiles interleave.
//!
//! A kernel of one line, as a 1-D convolution's is, gets tiles of one line, and six products.
//!
//! A tile that the [`guard`](super::guard) refuses is computed again directly.

mod deferred;
mod staged;

use std::iter::StepBy;
use std::ops::Range;
use std::sync::Arc;

use scull_compile::schedule::View;
use scull_ir::{Conv, DType, Result, Tensor};

pub(super) use self::deferred::Deferred;
use super::geometry::{Axis, Geometry};
use super::guard::{is_even, runs};
use super::{Site, conv};
use crate::kernels::Rows;
use crate::kernels::product::{Destination, Left, Panels, Right, multiply};
use crate::kernels::tile::LINE;
use crate::kernels::winograd::OutputTile;
use crate::system::memory::{WeightStore, Weights};
use crate::task::epilogue::Output;
use crate::task::{Area, Extent, Lines, Matrix, Scratch, Task, Worker, blocks, fetch_cost, segments};

const LEAST_PIXELS: usize = 32;

/// Beyond this, too much of the tiles at the edges lies outside the image.
const MAX_DILATION: usize = 4;

/// For a kernel of one line: that limit, the least channels on both sides, and the most weights.
const MAX_LINE_DILATION: usize = 16;
const LEAST_LINE_CHANNELS: usize = 48;
const MOST_LINE_WEIGHTS: usize = 1 << 18;

/// The outputs of a tile along an axis with so many taps.
fn side(kernel: usize) -> usize {
    if kernel == 1 { 1 } else { 4 }
}

/// The values in a transformed tile.
fn positions(is_line: bool) -> usize {
    if is_line { 6 } else { 36 }
}

/// The filters, lines, columns and channels of 1-D or 2-D weights.
fn sizes(weights: &[usize]) -> [usize; 4] {
    let [filters, .., width, channels] = *weights else { unreachable!("a convolution has a kernel") };
    [filters, weights[1..weights.len() - 2].iter().product(), width, channels]
}

/// With few channels the transforms cost more than they save. With very many, reading four times the weights does,
/// if the image has shrunk far.
pub(super) fn pays(conv: &Conv, weights: &[usize], output: &View, shrinkage: usize) -> bool {
    let [filters, height, width, channels] = sizes(weights);
    if weights.len() > 4 || conv.groups > 1 || conv.strides.iter().any(|&stride| stride > 1) {
        return false;
    } else if height == 1 {
        let (dilation, length) = (conv.dilations[weights.len() - 3], output.shape[weights.len() - 2].size());
        return (width == 3 || width >= 5)
            && dilation <= MAX_LINE_DILATION
            && length.is_none_or(|length| length >= 12 * dilation)
            && filters.min(channels) >= LEAST_LINE_CHANNELS
            && filters * width * channels <= MOST_LINE_WEIGHTS;
    }
    let (pieces, dilation) = (height.div_ceil(3) * width.div_ceil(3), conv.dilations[0].max(conv.dilations[1]));
    let is_thin = output.shape[1..3].iter().any(|size| size.size().is_some_and(|size| size < 3 * dilation));
    let fills_pieces = height.min(width) >= 3 && height * width * 5 >= pieces * 9 * 3;
    let least_channels = if (height, width, dilation) == (3, 3, 1) { 16 } else { 32 };
    let most_pairs = if shrinkage <= 256 { 512 * 512 } else { 256 * 256 };
    dilation <= MAX_DILATION
        && !is_thin
        && fills_pieces
        && filters.min(channels) >= least_channels
        && filters * channels * pieces <= most_pairs
}

/// Whether an image that has shrunk so far is usually small, and the weights are many.
pub(super) fn defers(weights: &[usize], shrinkage: usize) -> bool {
    shrinkage > 256 && weights.iter().product::<usize>() >= 1 << 15
}

/// About the time of the method over that of the plain product. A small image waits on the weights.
pub(super) fn relative_cost(weights: &[usize], shrinkage: usize) -> f32 {
    if sizes(weights)[1] == 1 || shrinkage >= 256 { 0.55 } else { 0.33 }
}

/// Filters are split into sets of two panels. Each set has a packed matrix for every position, one after another.
pub(super) struct Filters {
    /// The filters as if they were one matrix.
    whole: Panels,
    channels: usize,
    /// Whether the kernel has only one line.
    is_line: bool,
    zeros: Weights,
    packed: Weights,
    gains: Vec<f32>,
    direct: Arc<conv::Filters>,
}

/// The weights as `[filters, 3 or 1, 3, pieces * channels]`.
fn in_pieces(weights: &Tensor) -> Result<Tensor> {
    let [count, height, width, channels] = sizes(weights.shape());
    let lines = height.min(3);
    let (across, pieces) = (width.div_ceil(3), height.div_ceil(3) * width.div_ceil(3));
    if pieces == 1 {
        return weights.reshaped(&[count, lines, 3, channels]);
    }
    let mut cut = Tensor::zeroed_weights(DType::F32, &[count, lines, 3, pieces * channels])?;
    let values = cut.as_slice_mut::<f32>()?;
    for (index, tap) in weights.as_slice::<f32>()?.chunks_exact(channels).enumerate() {
        let (filter, y, x) = (index / width / height, index / width % height, index % width);
        let place = (filter * lines * 3 + y % 3 * 3 + x % 3) * pieces + y / 3 * across + x / 3;
        values[place * channels..][..channels].copy_from_slice(tap);
    }
    Ok(cut)
}

/// The first output of a tile along an axis. It may lie beyond the image.
fn origin(axis: &Axis, tile: usize) -> usize {
    let side = side(axis.kernel);
    if axis.dilation == 1 { side * tile } else { tile / axis.dilation * side * axis.dilation + tile % axis.dilation }
}

/// The outputs of a tile along an axis that lie inside the image.
fn outputs(axis: &Axis, tile: usize) -> StepBy<Range<usize>> {
    let first = origin(axis, tile);
    (first..axis.output.min(first + side(axis.kernel) * axis.dilation)).step_by(axis.dilation)
}

/// The tiles down and across an image.
fn tiles_of(geometry: &Geometry) -> [usize; 2] {
    [1, 2]
        .map(|axis| geometry.axes[axis])
        .map(|axis| axis.output.div_ceil(side(axis.kernel) * axis.dilation) * axis.dilation)
}

impl Filters {
    pub fn new(weights: &Tensor, direct: Arc<conv::Filters>, gains: Vec<f32>, store: &WeightStore) -> Result<Self> {
        let kernels = direct.layout.kernels;
        let (channels, weights) = (sizes(weights.shape())[3], &in_pieces(weights)?);
        let [count, lines, _, depth] = sizes(weights.shape());
        let (area, is_line) = (3 * lines, lines == 1);
        let whole = Panels::new(kernels, depth, count);
        let zeros = store.take(channels.max(whole.padded_columns()))?;
        let positions = positions(is_line);
        let mut filters =
            Self { whole, channels, is_line, zeros, packed: store.take(positions * whole.len())?, gains, direct };
        let mut taps = Vec::new();
        for set in 0..filters.sets() {
            let (columns, layout) = filters.set(set);
            let from = &weights.as_slice::<f32>()?[columns.start * area * depth..columns.end * area * depth];
            let to = &mut filters.packed.values_mut()[positions * columns.start * depth..][..positions * layout.len()];
            taps.resize(area * layout.len(), 0.0);
            // SAFETY: each tap is a matrix within `from`, and `taps` and `to` have a layout for each tap and position.
            unsafe {
                for (tap, packed) in taps.chunks_exact_mut(layout.len()).enumerate() {
                    layout.pack(from[tap * depth..].as_ptr(), [1, area * depth], packed.as_mut_ptr());
                }
                let [from, to] = [taps.as_mut_ptr(), to.as_mut_ptr()].map(|start| Rows::new(start, layout.len()));
                (kernels.transform_weights)(from, layout.len(), is_line, to);
            }
        }
        Ok(filters)
    }

    fn sets(&self) -> usize {
        self.whole.count.div_ceil(2)
    }

    fn set(&self, set: usize) -> (Range<usize>, Panels) {
        let columns = self.whole.columns_of(2 * set..2 * set + 2);
        (columns.clone(), Panels::new(self.whole.kernels, self.whole.depth, columns.len()))
    }
}

/// Units are tiles of outputs, and slices are sets of filters.
struct Winograd {
    filters: Arc<Filters>,
    geometry: Geometry,
    input: Matrix,
    output: Output,
    tiles: [usize; 2],
    /// Tiles to transform at a time.
    block: usize,
    table: Area,
    transformed: Planes,
    products: Planes,
    /// For each input line under a row of tiles, its pixels' energies. Then a line of their sums, and one of the least sums.
    energies: Area,
    direct: conv::Convolution,
}

#[derive(Clone, Copy)]
enum Home {
    /// For a block of tiles, and one set of filters.
    Scratch(Area),
    /// For all of both.
    Buffer(usize),
}

/// A matrix for each position, with a row for each tile.
#[derive(Clone, Copy)]
struct Planes {
    home: Home,
    pitch: usize,
    plane: usize,
}

impl Planes {
    fn new(tiles: usize, pitch: usize, reserve: impl FnOnce(usize) -> Home) -> Self {
        // An odd number of cache lines, so that a tile's rows fall in different cache sets.
        let plane = ((tiles * pitch).div_ceil(LINE) | 1) * LINE;
        Self { home: reserve(plane), pitch, plane }
    }

    /// A row for each position, of a block's first tile and a set's first column.
    fn of_block(&self, worker: &Worker, tile: usize, column: usize) -> Rows {
        match self.home {
            Home::Scratch(area) => Rows::new(worker.scratch(area), self.plane),
            Home::Buffer(buffer) => {
                worker.rows(Matrix { buffer, offset: tile * self.pitch + column, pitch: self.plane }, 0)
            }
        }
    }

    /// A row for each tile.
    fn of_position(&self, block: Rows, position: usize) -> Rows {
        Rows::new(block.at(position, 0), self.pitch)
    }
}

impl Filters {
    /// A few pixels wait on the weights, of which the direct method has a quarter.
    pub fn task(self: &Arc<Self>, site: &Site, conv: &Conv) -> Box<dyn Task> {
        if site.output().rows < LEAST_PIXELS {
            return Box::new(conv::Convolution::new(site, Some(conv), &self.direct));
        }
        Box::new(Winograd::new(site, conv, self, None))
    }
}

impl Winograd {
    /// Given the sizes of the run's buffers, it adds two that hold its planes.
    fn new(site: &Site, conv: &Conv, filters: &Arc<Filters>, mut buffer_bytes: Option<&mut Vec<usize>>) -> Self {
        let (geometry, whole, mut scratch) = (Geometry::of_conv(site, conv), filters.whole, Scratch::default());
        // The transform writes whole vectors, which spill from each piece into the next.
        let lanes = whole.kernels.lanes;
        let channels =
            (whole.depth - filters.channels + filters.channels.next_multiple_of(lanes)).next_multiple_of(lanes);
        let widest = (0..filters.sets()).map(|set| filters.set(set).1.padded_columns()).max().unwrap_or(0);
        // The planes share the cache with the weights and the image. Fewer tiles would not reuse the weights enough.
        let fitting = site.machine.cache_bytes * 3 / 8 / (positions(filters.is_line) * 4 * (channels + widest));
        let least = if filters.is_line { 48 } else { 24 };
        let block = (fitting / 12 * 12).clamp(least, 2 * least);
        let longest = 4 * block + (geometry.axes[2].kernel + 8) * geometry.axes[2].dilation;
        let (tiles, positions) = (tiles_of(&geometry), positions(filters.is_line));
        let [rows, widest] = match buffer_bytes {
            Some(_) => [geometry.images * tiles[0] * tiles[1], whole.padded_columns()],
            None => [block, widest],
        };
        let table = scratch.reserve::<*const f32>(&[rows]);
        let [transformed, products] = [channels, widest].map(|pitch| {
            Planes::new(rows, pitch, |plane| match &mut buffer_bytes {
                Some(sizes) => {
                    sizes.push(4 * positions * plane);
                    Home::Buffer(sizes.len() - 1)
                }
                None => Home::Scratch(scratch.reserve::<f32>(&[positions, plane])),
            })
        });
        Self {
            filters: Arc::clone(filters),
            geometry,
            input: site.input(0),
            output: site.output(),
            tiles,
            block,
            table,
            transformed,
            products,
            energies: scratch.reserve::<f32>(&[geometry.axes[1].kernel + 5, longest]),
            direct: conv::Convolution::after(site, Some(conv), &filters.direct, scratch),
        }
    }

    unsafe fn transform_inputs(&self, worker: &Worker, tiles: Range<usize>) {
        let ([_, height, width], zeros) = (&self.geometry.axes, self.filters.zeros.start());
        let (tall, span) = (height.kernel + side(height.kernel) - 1, positions(self.filters.is_line) / 6);
        let (channels, pieces_across, mut done) = (self.filters.channels, width.kernel.div_ceil(3), 0);
        let block = self.transformed.of_block(worker, tiles.start, 0);
        for (row, across) in segments(tiles, self.tiles[1]) {
            let (image, y) = (row / self.tiles[0], origin(height, row % self.tiles[0]));
            for piece in 0..height.kernel.div_ceil(3) * pieces_across {
                let (top, left) = (piece / pieces_across * 3, piece % pieces_across * 3);
                // Lines under no real tap are left out, since a band does not keep them.
                let source = |tap| height.source(y, top + tap).filter(|_| top + tap < tall);
                // So are such columns, which the guard does not look at.
                let column = |x, tap| width.source(x, left + tap).filter(|_| left + tap < width.kernel + 3);
                let line = |tap| source(tap).map(|y| worker.rows(self.input, self.geometry.first_row(image, 0, y)));
                let lines: [_; 6] = std::array::from_fn(line);
                for (index, x) in across.clone().map(|tile| origin(width, tile)).enumerate() {
                    let mut pixels = [[zeros; 6]; 6];
                    for (tap, x) in (0..6).filter_map(|tap| Some((tap, column(x, tap)?))) {
                        for (pixels, line) in pixels[..span].iter_mut().zip(lines) {
                            pixels[tap] = line.map_or(zeros, |line| line.at(x, 0));
                        }
                    }
                    let transformed = block.skip(0, (done + index) * self.transformed.pitch + piece * channels);
                    // SAFETY: each pointer is a pixel or the zeros, and the block has room for this tile.
                    unsafe { (worker.kernels.transform_input)(&pixels[..span], channels, transformed) };
                }
            }
            done += across.len();
        }
    }

    /// The first `count` rows of the transformed tiles.
    unsafe fn left(&self, worker: &Worker, count: usize) -> Left {
        let rows = self.transformed.of_position(self.transformed.of_block(worker, 0, 0), 0);
        // SAFETY: the table has room for as many tiles as the planes.
        unsafe { Left::plain(worker.scratch(self.table), rows, count) }
    }

    unsafe fn multiply(&self, worker: &Worker, left: Left, set: usize, position: usize) {
        let (filters, (columns, layout)) = (&*self.filters, self.filters.set(set));
        let offset = positions(filters.is_line) * columns.start * layout.depth + position * layout.len();
        let left = Left { offset: position * self.transformed.plane, ..left };
        let to =
            Destination::plain(self.products.of_position(self.products.of_block(worker, 0, columns.start), position));
        // Whole vectors: the padding is zero, and partial stores are slow.
        let layout = Panels { columns: layout.padded_columns(), ..layout };
        // SAFETY: each set has a packed matrix for every position, and the planes have room for padded columns.
        unsafe {
            let packed = filters.packed.start().add(offset);
            multiply(left, &Right { layout, packed, panels: 0..layout.count, cold: true }, &to, &worker.lookahead);
        }
    }

    unsafe fn guard(&self, worker: &Worker, tiles: Range<usize>, sets: &Range<usize>) {
        let columns = self.filters.whole.columns_of(2 * sets.start..2 * sets.end);
        // SAFETY: the caller's promise.
        segments(tiles, self.tiles[1]).for_each(|tiles| unsafe { self.redo_uneven(worker, tiles, columns.clone()) });
    }

    unsafe fn transform_outputs(&self, worker: &Worker, tiles: Range<usize>, columns: Range<usize>) {
        let ([_, height, width], mut done) = (&self.geometry.axes, 0);
        let block = self.products.of_block(worker, tiles.start, columns.start);
        for (row, across) in segments(tiles, self.tiles[1]) {
            let (image, ys) = (row / self.tiles[0], outputs(height, row % self.tiles[0]));
            let first_rows = ys.map(|y| (image * height.output + y) * width.output);
            let destination = |line: usize| {
                let row = first_rows.clone().take(line + 1).next_back().unwrap_or(0);
                self.output.destination(worker, row).skip_columns(columns.start)
            };
            let lines: [_; 4] = std::array::from_fn(destination);
            for (index, xs) in across.clone().map(|tile| outputs(width, tile)).enumerate() {
                let Some(x) = xs.clone().next().filter(|_| first_rows.len() > 0) else { continue };
                let spaced = |rows: Rows| Rows::new(rows.at(x, 0), rows.pitch * width.dilation);
                let tile = OutputTile {
                    is_line: self.filters.is_line,
                    products: block.skip(0, (done + index) * self.products.pitch),
                    channels: columns.len(),
                    bias: lines[0].bias.unwrap_or(self.filters.zeros.start()),
                    residual: lines[0].residual.map(|_| lines.map(|line| spaced(line.residual.unwrap_or(line.output)))),
                    activation: lines[0].activation,
                    lines: lines.map(|line| spaced(line.output)),
                    height: first_rows.len(),
                    width: xs.len(),
                };
                // SAFETY: the tile is clipped to the image, and the bias has a vector to spare.
                unsafe { (worker.kernels.transform_output)(&tile) };
            }
            for row in first_rows.filter(|_| self.output.has_program()) {
                // SAFETY: these are the pixels just stored.
                unsafe { self.finish(worker, row, across.clone(), &columns) };
            }
            done += across.len();
        }
    }

    /// Computes again, directly, those tiles of a row that the guard refuses.
    unsafe fn redo_uneven(&self, worker: &Worker, (row, tiles): (usize, Range<usize>), columns: Range<usize>) {
        let [_, height, width] = &self.geometry.axes;
        let (image, ys) = (row / self.tiles[0], outputs(height, row % self.tiles[0]));
        let Some(y) = ys.clone().next() else { return };
        let tall = height.kernel + side(height.kernel) - 1;
        // The tiles read `length` columns from that of this output's first tap on.
        let first = origin(width, tiles.start);
        let length = origin(width, tiles.end - 1) - first + (width.kernel + 2) * width.dilation + 1;
        let start = width.position(first, 0);
        let inside = (-start).clamp(0, length as isize) as usize
            ..(width.input as isize - start).clamp(0, length as isize) as usize;
        // SAFETY: the area was sized for a block of tiles.
        let energies = unsafe { worker.scratch_slice::<f32>(self.energies, (tall + 2) * length) };
        energies.fill(0.0);
        let (lines, rest) = energies.split_at_mut(tall * length);
        for (tap, line) in lines.chunks_exact_mut(length).enumerate() {
            if let Some(y) = height.source(y, tap).filter(|_| !inside.is_empty()) {
                let pixels =
                    worker.rows(self.input, self.geometry.first_row(image, 0, y)).skip(start.max(0) as usize, 0);
                // SAFETY: these pixels lie inside the line.
                unsafe { (worker.kernels.energies)(pixels, &self.filters.gains, &mut line[inside.clone()]) };
            }
        }
        // In each column: the energy under the whole tile, and the least under any one of its lines of outputs.
        let (sums, least) = rest.split_at_mut(length);
        let add_up = |taps: Range<usize>, sums: &mut [f32]| {
            sums.fill(0.0);
            for line in lines[taps.start * length..taps.end * length].chunks_exact(length) {
                sums.iter_mut().zip(line).for_each(|(sum, energy)| *sum += energy);
            }
        };
        least.fill(f32::INFINITY);
        for line in 0..ys.len() {
            add_up(line..line + height.kernel, sums);
            least.iter_mut().zip(&*sums).for_each(|(least, &sum)| *least = if sum < *least { sum } else { *least });
        }
        add_up(0..tall, sums);
        let across =
            |line: &[f32], x: usize, taps: usize| (0..taps).map(|tap| line[x - first + tap * width.dilation]).sum();
        let fails = |index: usize| {
            let mixed = across(sums, origin(width, tiles.start + index), width.kernel + 3);
            !outputs(width, tiles.start + index).all(|x| is_even(across(least, x, width.kernel), mixed))
        };
        for run in runs(tiles.len(), fails).map(|run| tiles.start + run.start..tiles.start + run.end) {
            for row in ys.clone().map(|y| (image * height.output + y) * width.output) {
                // SAFETY: these pixels belong to this call's tiles.
                let redo = |xs: Range<usize>| unsafe {
                    self.direct.redo(row + xs.start..row + xs.end, columns.clone(), worker)
                };
                self.stretches(run.clone()).filter(|xs| !xs.is_empty()).for_each(redo);
            }
        }
    }

    /// The pixels that some tiles make in a line. Each `dilation` tiles fill a stretch of it. Of a stretch that is cut, the
    /// pixels come one by one.
    fn stretches(&self, tiles: Range<usize>) -> impl Iterator<Item = Range<usize>> {
        let width = &self.geometry.axes[2];
        let start = tiles.start.next_multiple_of(width.dilation).min(tiles.end);
        let end = (tiles.end - tiles.end % width.dilation).max(start);
        let single = (tiles.start..start).chain(end..tiles.end).flat_map(|tile| outputs(width, tile));
        std::iter::once(width.output.min(4 * start)..width.output.min(4 * end)).chain(single.map(|x| x..x + 1))
    }

    /// Runs the epilogue's program over some tiles' pixels in the line that starts at `row`.
    unsafe fn finish(&self, worker: &Worker, row: usize, tiles: Range<usize>, columns: &Range<usize>) {
        for xs in self.stretches(tiles) {
            // SAFETY: the caller's promise.
            unsafe { self.output.finish(worker, row + xs.start..row + xs.end, columns.clone()) };
        }
    }
}

impl Task for Winograd {
    fn extent(&self) -> Extent {
        let positions = positions(self.filters.is_line);
        let (whole, units) = (&self.filters.whole, self.geometry.images * self.tiles[0] * self.tiles[1]);
        Extent {
            units,
            unit_multiple: 4,
            slices: self.filters.sets(),
            unit_setup: 10 * positions * whole.depth / whole.kernels.lanes,
            slices_setup: fetch_cost(positions * whole.len()),
            cost: positions * whole.len() / whole.kernels.lanes,
            kept_units: self.block,
            scatter_cost: 0,
            scratch_bytes: self.direct.scratch_bytes(),
        }
    }

    unsafe fn run(&self, units: Range<usize>, slices: Range<usize>, worker: &Worker) {
        let (filters, _mode) = (&*self.filters, self.output.kernel_mode());
        for tiles in blocks(units, self.block, 2) {
            // SAFETY: the caller's promise; the planes and the table were sized for a block.
            unsafe {
                if !worker.has_units {
                    self.transform_inputs(worker, tiles.clone());
                }
                let left = self.left(worker, tiles.len());
                for set in slices.clone() {
                    (0..positions(filters.is_line)).for_each(|position| self.multiply(worker, left, set, position));
                    self.transform_outputs(worker, tiles.clone(), filters.set(set).0);
                }
                self.guard(worker, tiles, &slices);
            }
        }
    }

    fn lines(&self) -> Option<Lines> {
        let Axis { kernel, dilation, .. } = self.geometry.axes[1];
        Some(Lines {
            group: side(kernel) * dilation,
            units_per_group: dilation * self.tiles[1],
            windowed: true,
            weight_bytes: self.filters.packed.bytes(),
            least_units: self.block,
        })
    }

    /// Every line of a tile depends on all of its input lines, if only through rounding.
    fn reach(&self, line: isize) -> Range<isize> {
        let height = &self.geometry.axes[1];
        let side = side(height.kernel);
        let start = line - line.rem_euclid((side * height.dilation) as isize) - height.padding;
        start..start + ((height.kernel + side - 1) * height.dilation) as isize
    }

    fn method(&self) -> Option<&'static str> {
        Some("winograd")
    }
}
