//! Wide dense convolutions by one level of Strassen's product, over pairs of neighbouring pixels of a line.
//!
//! The method adds different channels' values before it multiplies, so a large channel would drown a small one in its
//! rounding. Every filter and every step of the depth is therefore first scaled to the same size, by a power of two.
//! A pair that the [`guard`](super::guard) refuses is computed again directly.

use std::ops::Range;
use std::sync::Arc;

use scull_compile::schedule::View;
use scull_ir::{Conv, Result, Tensor};

use super::Site;
use super::conv::{self, Source};
use super::guard::{is_even, runs};
use crate::kernels::Kernels;
use crate::kernels::lookahead::Span;
use crate::kernels::strassen::{CHUNK, Combination, PAIRS, PRODUCTS, StrassenKernels, Sweep, Tile, combine_weights};
use crate::system::memory::{WeightStore, Weights};
use crate::task::epilogue::Output;
use crate::task::{Area, Extent, Lines, Scratch, Task, Worker, blocks, fetch_cost};

/// Channels and filters come in multiples of this: a vector for each half.
const STEP: usize = 2 * CHUNK;

/// The tiles that share one fetch of the weights.
const BLOCK_TILES: usize = 16;

/// The sets of columns after which the epilogue's program runs.
const FINISHED_SETS: usize = 4;

const LEAST_PIXELS: usize = 240;

/// An image of unknown size is taken to have enough pixels if it has shrunk no more than this since the model's input.
const MOST_SHRINKAGE: usize = 64;

/// The kernels, if they should be faster. A small product spends what it saves on the additions. With very many weights
/// or few pixels, reading 7/4 of the weights does, and so does the lone last pixel of a short line.
pub(super) fn kernels_for(
    kernels: &Kernels,
    conv: &Conv,
    weights: &Tensor,
    output: &View,
    shrinkage: usize,
) -> Option<&'static StrassenKernels> {
    let (filters, channels) = (weights.shape()[0], *weights.shape().last()?);
    let (depth, image) = (weights.len() / filters, &output.shape[1..output.shape.len() - 1]);
    let fits = conv.groups == 1 && filters.is_multiple_of(STEP) && channels.is_multiple_of(STEP);
    // A sequence is often short however little it has shrunk, and a large layer then gains too little for its memory.
    let most_weights = if image.len() == 1 { 1 << 17 } else { 1 << 19 };
    let is_wide = filters >= 96 && (64..=1536).contains(&depth) && weights.len() <= most_weights;
    let pixels = image.iter().try_fold(1usize, |pixels, size| Some(pixels.saturating_mul(size.size()?)));
    let is_short = image.last()?.size().is_some_and(|width| width % 2 == 1 && width < 24);
    let suits =
        fits && is_wide && !is_short && pixels.map_or(shrinkage <= MOST_SHRINKAGE, |pixels| pixels >= LEAST_PIXELS);
    kernels.strassen.filter(|_| suits)
}

/// Filters are split into sets of three steps, the last one or two of which may have two.
pub(super) struct Filters {
    kernels: &'static StrassenKernels,
    channels: usize,
    /// What the inputs and the sums are multiplied by, to undo the scaling of the weights.
    input_scales: Vec<f32>,
    output_scales: Vec<f32>,
    zeros: Weights,
    /// [`Sweep::weights`] of each set.
    packed: Weights,
    direct: Arc<conv::Filters>,
}

/// The power of two at or below a size, or zero for a subnormal one.
fn magnitude(size: f32) -> f32 {
    f32::from_bits(size.to_bits() & 0x7f80_0000)
}

fn inverse(scale: f32) -> f32 {
    if scale == 0.0 { 0.0 } else { 1.0 / scale }
}

impl Filters {
    pub fn new(
        weights: &Tensor,
        direct: conv::Filters,
        kernels: &'static StrassenKernels,
        store: &WeightStore,
    ) -> Result<Self> {
        let (values, shape) = (weights.as_slice::<f32>()?, weights.shape());
        let (depth, [width, channels]) = (values.len() / shape[0], [2, 1].map(|back| shape[shape.len() - back]));
        let (mut input_scales, mut output_scales) = (vec![0f32; depth], Vec::new());
        for filter in values.chunks_exact(depth) {
            let scale = magnitude(f32::from_bits(filter.iter().map(|x| x.abs().to_bits()).max().unwrap_or(0)));
            let factor = inverse(scale);
            input_scales.iter_mut().zip(filter).for_each(|(peak, x)| *peak = peak.max(magnitude(x * factor)));
            output_scales.push(scale);
        }
        let (zeros, packed) = (store.take(channels * width)?, store.take(values.len() / 4 * PRODUCTS)?);
        let mut filters = Self { kernels, channels, input_scales, output_scales, zeros, packed, direct: direct.into() };
        (0..filters.sets()).for_each(|set| filters.pack(values, filters.columns(set..set + 1)));
        Ok(filters)
    }

    fn pack(&mut self, values: &[f32], columns: Range<usize>) {
        let (depth, width) = (self.input_scales.len(), columns.len() / 2);
        let packed = &mut self.packed.values_mut()[columns.start * depth / 4 * PRODUCTS..];
        let factors: Vec<f32> = self.output_scales[columns.clone()].iter().copied().map(inverse).collect();
        let values = &values[columns.start * depth..];
        for step in 0..depth / 2 {
            let early = step / CHUNK * STEP + step % CHUNK;
            let steps = [early, early + CHUNK].map(|k| (k, inverse(self.input_scales[k])));
            for column in 0..width {
                let quarters = steps.map(|(k, factor)| {
                    [column, column + width].map(|filter| values[filter * depth + k] * factors[filter] * factor)
                });
                for (product, weight) in combine_weights(quarters).into_iter().enumerate() {
                    packed[(product * depth / 2 + step) * width + column] = weight;
                }
            }
        }
    }

    fn sets(&self) -> usize {
        self.output_scales.len().div_ceil(3 * STEP)
    }

    fn columns(&self, sets: Range<usize>) -> Range<usize> {
        let edge = |set: usize| (3 * STEP * set).min(self.output_scales.len() - 2 * STEP * (self.sets() - set));
        edge(sets.start)..edge(sets.end)
    }
}

/// Units are pairs of pixels, and slices are sets of filters. The last pixel of an odd line pairs with itself.
pub(super) struct Strassen {
    filters: Arc<Filters>,
    source: Source,
    output: Output,
    combined: Area,
    partial: Area,
    direct: conv::Convolution,
}

impl Strassen {
    pub fn new(site: &Site, conv: &Conv, filters: &Arc<Filters>) -> Self {
        let (mut scratch, pairs) = (Scratch::default(), BLOCK_TILES * PAIRS);
        Self {
            filters: Arc::clone(filters),
            source: Source::new(site, Some(conv), filters.channels, 2 * pairs, &mut scratch),
            output: site.output(),
            combined: scratch.reserve::<f32>(&[PRODUCTS, pairs, filters.input_scales.len() / 2]),
            partial: scratch.reserve::<f32>(&[pairs, 3 * STEP]),
            direct: conv::Convolution::after(site, Some(conv), &filters.direct, scratch),
        }
    }

    /// The first row of a pair.
    fn row(&self, pair: usize) -> usize {
        let across = self.output.width.div_ceil(2);
        pair / across * self.output.width + pair % across * 2
    }

    /// The rows of some pairs, counted from the first. The last pair repeats to fill its tile.
    fn tiles(&self, pairs: Range<usize>) -> [Tile; BLOCK_TILES] {
        let (mut tiles, width) = ([Tile::default(); BLOCK_TILES], self.output.width);
        let (mut row, mut x, mut latest) = (0, self.row(pairs.start) % width, [0; 2]);
        for (index, pair) in tiles.as_flattened_mut().iter_mut().enumerate() {
            if index < pairs.len() {
                let count = (width - x).min(2);
                latest = [row, row + count - 1];
                (row, x) = (row + count, if x + count == width { 0 } else { x + count });
            }
            *pair = latest;
        }
        tiles
    }
}

impl Task for Strassen {
    fn extent(&self) -> Extent {
        let (filters, Output { rows, width, .. }) = (&*self.filters, &self.output);
        Extent {
            units: rows / width * width.div_ceil(2),
            unit_multiple: PAIRS,
            slices: filters.sets(),
            cost: filters.packed.bytes() / 4 / CHUNK + 2 * self.output.cost(CHUNK),
            unit_setup: 2 * fetch_cost(filters.channels) + 2 * filters.input_scales.len(),
            slices_setup: fetch_cost(filters.packed.bytes() / 4),
            kept_units: 0,
            scatter_cost: 0,
            scratch_bytes: self.direct.scratch_bytes(),
        }
    }

    unsafe fn run(&self, units: Range<usize>, slices: Range<usize>, worker: &Worker) {
        let (filters, depth) = (&*self.filters, self.filters.input_scales.len());
        let (end, _mode) = (self.row(units.end), self.output.kernel_mode());
        let mut energies = [[0.0; 2]; BLOCK_TILES * PAIRS];
        for pairs in blocks(units, BLOCK_TILES * PAIRS, PAIRS) {
            let rows = self.row(pairs.start)..self.row(pairs.end);
            let tiles = &self.tiles(pairs.clone())[..pairs.len().div_ceil(PAIRS)];
            let (combined, destination) = (worker.scratch(self.combined), self.output.destination(worker, rows.start));
            if let (Source::Rows { input, .. }, false) = (&self.source, worker.in_band) {
                let bytes = rows.len().min(end - rows.end) * input.pitch * 4;
                worker.lookahead.push(Span { start: worker.rows(*input, rows.end).start.cast(), bytes });
            }
            // SAFETY: the caller's promise; the scratch memory was sized for a block.
            unsafe {
                let left = self.source.left(worker, rows.clone(), filters.zeros.start());
                (filters.kernels.combine)(&Combination {
                    left,
                    tiles,
                    scales: &filters.input_scales,
                    output: combined,
                    energies: energies.as_mut_ptr(),
                });
                for sets in blocks(slices.clone(), FINISHED_SETS, 1) {
                    for columns in sets.clone().map(|set| filters.columns(set..set + 1)) {
                        (filters.kernels.sweeps[columns.len() / STEP - 2])(&Sweep {
                            left: combined,
                            tiles,
                            chunks: depth / STEP,
                            weights: filters.packed.start().add(columns.start * depth / 4 * PRODUCTS),
                            scales: filters.output_scales.as_ptr().add(columns.start),
                            partial: worker.scratch(self.partial),
                            destination: destination.skip_columns(columns.start),
                            ahead: worker.lookahead.take(PRODUCTS * tiles.len() * depth / STEP * 64),
                        });
                    }
                    self.output.finish(worker, rows.clone(), filters.columns(sets));
                }
                let fails = |pair: usize| !energies[pair].iter().all(|&own| is_even(own, energies[pair].iter().sum()));
                for run in runs(pairs.len(), fails) {
                    let rows = self.row(pairs.start + run.start)..self.row(pairs.start + run.end);
                    self.direct.redo(rows, filters.columns(slices.clone()), worker);
                }
            }
        }
    }

    fn lines(&self) -> Option<Lines> {
        Some(Lines {
            windowed: matches!(self.source, Source::Patches(_)),
            weight_bytes: self.filters.packed.bytes(),
            least_units: BLOCK_TILES * PAIRS * 3 / 4,
            ..Lines::of_rows(self.output.width.div_ceil(2))
        })
    }

    fn reach(&self, line: isize) -> Range<isize> {
        self.source.reach(line)
    }

    fn method(&self) -> Option<&'static str> {
        Some("strassen")
    }
}
