//! Both sides of a product in bf16: weights are rounded at load, and the left side a block at a time.

use std::borrow::Cow;

use half::bf16;
use scull_ir::Result;

use crate::kernels::Rows;
use crate::kernels::pairs::{Narrowing, PairKernels, SLACK};
use crate::kernels::product::{Left, Panels};
use crate::system::memory::{WeightStore, Weights};
use crate::task::{Area, Machine, Scratch, Worker};

/// A shallower product would spend its time on rounding and padding, so it stays in f32.
const LEAST_DEPTH: usize = 32;

/// The kernels for a product of this depth, if it runs in bf16.
pub(super) fn kernels_for(machine: &Machine, depth: usize) -> Option<&'static PairKernels> {
    machine.pairs.filter(|_| depth >= LEAST_DEPTH)
}

/// The weights, with those that would round to infinity in bf16 brought just below it.
pub(super) fn within_range(weights: &[f32]) -> Cow<'_, [f32]> {
    let limit = bf16::MAX.to_f32();
    if !weights.iter().fold(false, |any, weight| any | (weight.abs() > limit)) {
        return weights.into();
    }
    weights.iter().map(|&weight| if weight.is_finite() { weight.clamp(-limit, limit) } else { weight }).collect()
}

#[inline]
fn rounded(value: f32) -> u32 {
    crate::vector::math::round_to_bf16(value).to_bits() >> 16 | u32::from(value.is_nan()) << 6
}

/// Packs the matrix whose element `(k, column)` is at `k * strides[0] + column * strides[1]`.
pub(super) fn pack(
    values: &[f32],
    [depth, columns]: [usize; 2],
    strides: [usize; 2],
    pairs: &'static PairKernels,
    store: &WeightStore,
) -> Result<(Panels, Weights)> {
    let layout = Panels::new(pairs.kernels, depth.div_ceil(2), columns);
    let (mut packed, values) = (store.take(layout.len())?, within_range(values));
    let round =
        |k: usize, column: usize| if k < depth { rounded(values[k * strides[0] + column * strides[1]]) } else { 0 };
    for (first, width) in (0..layout.count).map(|panel| layout.panel(panel)) {
        let panel = &mut packed.values_mut()[first * layout.depth..][..width * layout.depth];
        for (pair, line) in panel.chunks_exact_mut(width).enumerate() {
            for (to, column) in line.iter_mut().zip(first..columns) {
                *to = f32::from_bits(round(2 * pair, column) | round(2 * pair + 1, column) << 16);
            }
        }
    }
    Ok((layout, packed))
}

/// Turns blocks of a left side into rows of pairs.
pub(super) struct Narrower {
    pairs: &'static PairKernels,
    depth: usize,
    /// In pairs.
    pitch: usize,
    rows: Area,
    table: Area,
}

impl Narrower {
    /// `rows` is the largest block.
    pub fn new(pairs: &'static PairKernels, depth: usize, rows: usize, scratch: &mut Scratch) -> Self {
        let pitch = depth.div_ceil(2) + SLACK / 2;
        Self {
            pairs,
            depth,
            pitch,
            rows: scratch.reserve::<f32>(&[rows, pitch]),
            table: scratch.reserve::<*const f32>(&[rows]),
        }
    }

    /// # Safety
    /// The left side must be readable and no taller than a block, and the worker must have this task's scratch memory.
    pub unsafe fn narrow(&self, worker: &Worker, left: Left) -> Left {
        let (output, depth) = (worker.scratch::<u16>(self.rows), self.depth.next_multiple_of(2));
        // SAFETY: the caller's promise.
        unsafe {
            (self.pairs.narrow)(&Narrowing { left, run: self.depth / left.taps, output, depth, pitch: 2 * self.pitch });
            Left::plain(worker.scratch(self.table), Rows::new(output.cast(), self.pitch), left.rows)
        }
    }
}
