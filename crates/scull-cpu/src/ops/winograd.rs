//! 3x3 convolution by Winograd's F(4x4, 3x3): transform tiles of the input, do 36 matrix products, transform back.

use std::ops::Range;
use std::sync::Arc;

use scull_compile::schedule::View;
use scull_ir::{Conv, Result, Tensor};

use super::Site;
use super::geometry::Geometry;
use crate::epilogue::Output;
use crate::kernels::tile::LINE;
use crate::kernels::winograd::OutputTile;
use crate::kernels::{Kernels, Rows};
use crate::memory::{WeightStore, Weights};
use crate::product::{Destination, Left, Panels, Right, multiply};
use crate::task::{Area, Extent, Lines, Matrix, Scratch, Task, Worker, blocks, fetch_cost, segments};

const POSITIONS: usize = 36;

/// With few channels the transforms cost more than they save. With very many, reading four times the weights does,
/// if the image has shrunk far.
pub(super) fn pays(conv: &Conv, weights: &[usize], output: &View, shrinkage: usize) -> bool {
    let &[filters, 3, 3, channels] = weights else { return false };
    let is_plain = conv.groups == 1 && conv.strides == [1, 1] && conv.dilations == [1, 1];
    let is_thin = output.shape[1..3].iter().any(|size| size.size().is_some_and(|size| size < 3));
    let most_channels = if shrinkage <= 256 { 512 } else { 256 };
    is_plain && !is_thin && filters.min(channels) >= 16 && filters * channels <= most_channels * most_channels
}

/// Filters are split into sets of two panels. Each set has a packed matrix for every position, one after another.
pub(super) struct Filters {
    /// The filters as if they were one matrix.
    whole: Panels,
    zeros: Weights,
    packed: Weights,
}

impl Filters {
    pub fn new(weights: &Tensor, kernels: &'static Kernels, store: &WeightStore) -> Result<Self> {
        let (count, channels) = (weights.shape()[0], weights.shape()[3]);
        let whole = Panels::new(kernels, channels, count);
        let zeros = store.take(channels.max(whole.padded_columns()))?;
        let mut filters = Self { whole, zeros, packed: store.take(POSITIONS * whole.len())? };
        let mut taps = Vec::new();
        for set in 0..filters.sets() {
            let (columns, layout) = filters.set(set);
            let from = &weights.as_slice::<f32>()?[columns.start * 9 * channels..columns.end * 9 * channels];
            let to =
                &mut filters.packed.values_mut()[POSITIONS * columns.start * channels..][..POSITIONS * layout.len()];
            taps.resize(9 * layout.len(), 0.0);
            // SAFETY: each tap is a matrix within `from`, and `taps` and `to` have a layout for each tap and position.
            unsafe {
                for (tap, packed) in taps.chunks_exact_mut(layout.len()).enumerate() {
                    layout.pack(from[tap * channels..].as_ptr(), [1, 9 * channels], packed.as_mut_ptr());
                }
                let [from, to] = [taps.as_mut_ptr(), to.as_mut_ptr()].map(|start| Rows::new(start, layout.len()));
                (kernels.transform_weights)(from, layout.len(), to);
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

/// Units are tiles of 4x4 outputs, and slices are sets of filters.
pub(super) struct Winograd {
    filters: Arc<Filters>,
    geometry: Geometry,
    input: Matrix,
    output: Output,
    /// Tiles down and across an image.
    tiles: [usize; 2],
    /// Tiles to transform at a time.
    block: usize,
    table: Area,
    transformed: Planes,
    products: Planes,
    scratch: Scratch,
}

/// A matrix for each position, with a row for each tile of a block.
#[derive(Clone, Copy)]
struct Planes {
    area: Area,
    pitch: usize,
    plane: usize,
}

impl Planes {
    fn new(tiles: usize, pitch: usize, scratch: &mut Scratch) -> Self {
        // An odd number of cache lines, so that a tile's 36 rows fall in different cache sets.
        let plane = ((tiles * pitch).div_ceil(LINE) | 1) * LINE;
        Self { area: scratch.reserve::<f32>(&[POSITIONS, plane]), pitch, plane }
    }

    fn of_tile(&self, worker: &Worker, tile: usize) -> Rows {
        Rows::new(worker.scratch(self.area), self.plane).skip(0, tile * self.pitch)
    }

    fn of_position(&self, worker: &Worker, position: usize) -> Rows {
        Rows::new(worker.scratch(self.area), self.pitch).skip(0, position * self.plane)
    }
}

impl Winograd {
    pub fn new(site: &Site, conv: &Conv, filters: &Arc<Filters>) -> Self {
        let (geometry, whole, mut scratch) = (Geometry::of_conv(site, conv), filters.whole, Scratch::default());
        let channels = whole.depth.next_multiple_of(whole.kernels.lanes);
        let widest = (0..filters.sets()).map(|set| filters.set(set).1.padded_columns()).max().unwrap_or(0);
        // The planes share the cache with the weights and the image. Fewer tiles would not reuse the weights enough.
        let fitting = site.machine.cache_bytes * 3 / 8 / (POSITIONS * 4 * (channels + widest));
        let block = (fitting / 12 * 12).clamp(24, 48);
        Self {
            filters: Arc::clone(filters),
            geometry,
            input: site.input(0),
            output: site.output(),
            tiles: [1, 2].map(|axis| geometry.axes[axis].output.div_ceil(4)),
            block,
            table: scratch.reserve::<*const f32>(&[block]),
            transformed: Planes::new(block, channels, &mut scratch),
            products: Planes::new(block, widest, &mut scratch),
            scratch,
        }
    }

    unsafe fn transform_inputs(&self, worker: &Worker, tiles: Range<usize>) {
        let ([_, height, width], zeros) = (&self.geometry.axes, self.filters.zeros.start());
        let mut index = 0;
        for (row, across) in segments(tiles, self.tiles[1]) {
            let (image, y) = (row / self.tiles[0], row % self.tiles[0] * 4);
            let line =
                |tap| height.source(y, tap).map(|y| worker.rows(self.input, self.geometry.first_row(image, 0, y)));
            let lines: [_; 6] = std::array::from_fn(line);
            for tile in across {
                let mut pixels = [[zeros; 6]; 6];
                for (tap, x) in (0..6).filter_map(|tap| Some((tap, width.source(tile * 4, tap)?))) {
                    for (pixels, line) in pixels.iter_mut().zip(lines) {
                        pixels[tap] = line.map_or(zeros, |line| line.at(x, 0));
                    }
                }
                let transformed = self.transformed.of_tile(worker, index);
                // SAFETY: each pointer is a pixel or the zeros, and the block has room for this tile.
                unsafe { (worker.kernels.transform_input)(&pixels, self.filters.whole.depth, transformed) };
                index += 1;
            }
        }
    }

    unsafe fn transform_outputs(&self, worker: &Worker, tiles: Range<usize>, columns: Range<usize>) {
        let [_, height, width] = self.geometry.axes.map(|axis| axis.output);
        let mut index = 0;
        for (row, across) in segments(tiles, self.tiles[1]) {
            let (image, y) = (row / self.tiles[0], row % self.tiles[0] * 4);
            let first_rows: [_; 4] = std::array::from_fn(|line| (image * height + (y + line).min(height - 1)) * width);
            let lines = first_rows.map(|row| self.output.destination(worker, row).skip_columns(columns.start));
            for x in across.clone().map(|tile| tile * 4) {
                let residual = |line: Destination| line.residual.unwrap_or(line.output).skip(x, 0);
                let tile = OutputTile {
                    products: self.products.of_tile(worker, index),
                    channels: columns.len(),
                    bias: lines[0].bias.unwrap_or(self.filters.zeros.start()),
                    residual: lines[0].residual.map(|_| lines.map(residual)),
                    activation: lines[0].activation,
                    lines: lines.map(|line| line.output.skip(x, 0)),
                    height: height - y,
                    width: width - x,
                };
                // SAFETY: the tile is clipped to the image, and the bias has a vector to spare.
                unsafe { (worker.kernels.transform_output)(&tile) };
                index += 1;
            }
            for row in first_rows.iter().take(height - y) {
                let rows = row + across.start * 4..row + width.min(across.end * 4);
                // SAFETY: these are the pixels just stored.
                unsafe { self.output.finish(worker, rows, columns.clone()) };
            }
        }
    }
}

impl Task for Winograd {
    fn extent(&self) -> Extent {
        let (whole, units) = (&self.filters.whole, self.geometry.images * self.tiles[0] * self.tiles[1]);
        Extent {
            units,
            unit_multiple: 4,
            slices: self.filters.sets(),
            unit_setup: 10 * POSITIONS * whole.depth / whole.kernels.lanes,
            slices_setup: fetch_cost(POSITIONS * whole.len()),
            cost: POSITIONS * whole.len() / whole.kernels.lanes,
            scratch_bytes: self.scratch.bytes,
        }
    }

    unsafe fn run(&self, units: Range<usize>, slices: Range<usize>, worker: &Worker) {
        let filters = &*self.filters;
        for tiles in blocks(units, self.block, 2) {
            // SAFETY: the caller's promise; the planes and the table were sized for a block.
            unsafe {
                self.transform_inputs(worker, tiles.clone());
                let left =
                    Left::plain(worker.scratch(self.table), self.transformed.of_position(worker, 0), tiles.len());
                for (columns, layout) in slices.clone().map(|set| filters.set(set)) {
                    let packed = filters.packed.start().add(POSITIONS * columns.start * layout.depth);
                    for position in 0..POSITIONS {
                        let (packed, cold) = (packed.add(position * layout.len()), true);
                        let left = Left { offset: position * self.transformed.plane, ..left };
                        let to = Destination::plain(self.products.of_position(worker, position));
                        // Whole vectors: the padding is zero, and partial stores are slow.
                        let layout = Panels { columns: layout.padded_columns(), ..layout };
                        multiply(
                            left,
                            &Right { layout, packed, panels: 0..layout.count, cold },
                            &to,
                            &worker.lookahead,
                        );
                    }
                    self.transform_outputs(worker, tiles.clone(), columns);
                }
            }
        }
    }

    fn lines(&self) -> Option<Lines> {
        Some(Lines {
            group: 4,
            units_per_group: self.tiles[1],
            windowed: true,
            weight_bytes: self.filters.packed.bytes(),
            least_units: self.block,
        })
    }

    /// Every line of a tile depends on all six of its input lines, if only through rounding.
    fn reach(&self, line: isize) -> Range<isize> {
        let start = line - line.rem_euclid(4) - self.geometry.axes[1].padding;
        start..start + 6
    }

    fn method(&self) -> Option<&'static str> {
        Some("winograd")
    }
}
