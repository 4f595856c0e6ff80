//! The packed weights of an integer product.

use scull_ir::{DType, Result, Tensor};

use super::bytes::flip_of;
use super::squares::{SIDE, Squares};
use super::tile::LINE;
use super::{GROUP, IntegerKernels, Left, PANEL, PITCH_MULTIPLE, Strip};
use crate::kernels::lookahead::Span;
use crate::kernels::matrix_unit::Converted;
use crate::system::memory::{WeightStore, Weights};

pub(crate) struct Packed {
    pub depth: usize,
    pub columns: usize,
    quads: usize,
    /// `[panels][quads][PANEL][4]` of i8, padded with zeros.
    values: Weights,
    /// For each column, the sum of its weights less their zero point.
    totals: Vec<i32>,
    /// For each column, what makes up for the kernels' offset. Empty if they have none.
    offsets: Vec<i32>,
    /// Each column's zero point as an i8. Empty if all are zero.
    zeros: Vec<i32>,
    /// For each of the kernels' tiers, the largest safe left value at each byte of the pitch, or nothing if all are.
    pub(super) limits: Vec<Vec<u8>>,
}

impl Packed {
    /// `weights` holds u8 or i8, a row for each of `zeros`.
    pub fn new(weights: &Tensor, zeros: &[i32], kernels: &IntegerKernels, store: &WeightStore) -> Result<Self> {
        let (columns, depth) = (zeros.len(), weights.len() / zeros.len());
        let (quads, flip) =
            (depth.div_ceil(4).next_multiple_of(kernels.quad_multiple), flip_of(weights.dtype()) ^ 0x80);
        let shift = if weights.dtype() == DType::U8 { 128 } else { 0 };
        let mut zeros: Vec<i32> = zeros.iter().map(|zero| zero - shift).collect();
        let mut values = store.take(columns.next_multiple_of(PANEL) * quads)?;
        let (mut totals, mut row) = (Vec::with_capacity(columns), vec![0; 4 * quads]);
        for (column, original) in weights.bytes().chunks_exact(depth).enumerate() {
            row.iter_mut().zip(original).for_each(|(to, from)| *to = from ^ flip);
            totals.push(row.iter().map(|&weight| i32::from(weight as i8)).sum::<i32>() - zeros[column] * depth as i32);
            let panel = &mut values.values_mut()[column / PANEL * PANEL * quads..];
            for (line, &quad) in panel.as_chunks_mut::<PANEL>().0.iter_mut().zip(row.as_chunks().0) {
                line[column % PANEL] = f32::from_ne_bytes(quad);
            }
        }
        let limits = kernels.tiers().iter().map(|tier| limits(values.values_mut(), quads, tier.run)).collect();
        let own = totals.iter().zip(&zeros).map(|(total, zero)| kernels.left_offset * (total + zero * depth as i32));
        let offsets = own.filter(|_| kernels.left_offset != 0).collect();
        if zeros.iter().all(|&zero| zero == 0) {
            zeros = Vec::new();
        }
        Ok(Self { depth, columns, quads, values, totals, offsets, zeros, limits })
    }

    /// The bytes between rows of the left side.
    pub fn pitch(&self) -> usize {
        let pitch = (4 * self.quads).next_multiple_of(PITCH_MULTIPLE);
        // A tile's rows must not all fall in the same few sets of the cache.
        if self.limits.is_empty() && pitch.is_multiple_of(256) { pitch + LINE } else { pitch }
    }

    /// The tiles of depth, on a matrix unit.
    pub fn steps(&self) -> usize {
        self.quads / SIDE
    }

    pub fn groups(&self) -> usize {
        self.columns.div_ceil(GROUP)
    }

    pub fn columns_of(&self, group: usize) -> std::ops::Range<usize> {
        super::columns_of(group, self.columns)
    }

    /// The product of a block, less its zero point, with one group of columns.
    pub fn strip(&self, left: Left, zero: u8, group: usize, sums: *mut i32) -> Strip {
        let (columns, quads, mut initial) = (self.columns_of(group), self.quads, [0; GROUP]);
        self.start_sums(zero, columns.clone(), &mut initial);
        Strip {
            left,
            quads,
            weights: self.panels_from(columns.start),
            panels: columns.len().div_ceil(PANEL),
            initial,
            sums,
        }
    }

    /// As a strip, from a group to the end. `initial` has what [`Self::start_sums`] gives for all columns.
    pub fn squares<'a>(
        &self,
        left: Converted<'a>,
        group: usize,
        initial: &'a [i32],
        is_cold: bool,
        after: Option<Span>,
    ) -> Squares<'a> {
        let (weights, initial) = (self.panels_from(group * GROUP), &initial[group * GROUP..]);
        Squares { left, weights, initial, is_cold, after }
    }

    /// Where these groups lie.
    pub fn span(&self, groups: std::ops::Range<usize>) -> Span {
        Span { start: self.panels_from(groups.start * GROUP).cast(), bytes: groups.len() * GROUP * self.pitch() }
    }

    /// What takes the left side's zero point out of some columns' sums.
    pub fn start_sums(&self, zero: u8, columns: std::ops::Range<usize>, initial: &mut [i32]) {
        let totals = &self.totals[columns.clone()];
        initial.iter_mut().zip(totals).for_each(|(initial, total)| *initial = -i32::from(zero) * total);
        let offsets = self.offsets.get(columns).unwrap_or_default();
        initial.iter_mut().zip(offsets).for_each(|(initial, offset)| *initial = offset.wrapping_add(*initial));
    }

    fn panels_from(&self, column: usize) -> *const i8 {
        self.values.start().cast::<i8>().wrapping_add(column / PANEL * self.quads * LINE)
    }

    /// Whether a strip's sums still need [`Self::remove_zeros`].
    pub fn has_zeros(&self) -> bool {
        !self.zeros.is_empty()
    }

    /// Takes the weights' zero points out of a group's sums, given the total of each row of the left side.
    pub fn remove_zeros(&self, group: usize, row_totals: &[i32], sums: &mut [i32]) {
        for (sums, total) in sums.chunks_exact_mut(GROUP).zip(row_totals) {
            let zeros = &self.zeros[self.columns_of(group)];
            sums.iter_mut().zip(zeros).for_each(|(sum, zero)| *sum = sum.wrapping_sub(zero * total));
        }
    }
}

/// The limits under which no 16-bit sum over `run` quads can overflow, whichever of its terms are zero.
fn limits(packed: &[f32], quads: usize, run: usize) -> Vec<u8> {
    // For each run and each 16-bit lane of a line, the larger of the positive and the negative weights' totals.
    let mut heaviest = vec![[0i16; 2 * PANEL]; quads.div_ceil(run)];
    for panel in packed.as_chunks::<PANEL>().0.chunks_exact(quads) {
        for (lines, heaviest) in panel.chunks(run).zip(&mut heaviest) {
            let (mut totals, mut sizes) = ([0i16; 2 * PANEL], [0i16; 2 * PANEL]);
            for line in lines {
                // SAFETY: both are 64 bytes, and any bits are valid in either.
                let pairs: [i16; 2 * PANEL] = unsafe { std::mem::transmute(*line) };
                for lane in 0..2 * PANEL {
                    let (a, b) = (pairs[lane] << 8 >> 8, pairs[lane] >> 8);
                    totals[lane] = totals[lane].wrapping_add(a.wrapping_add(b));
                    sizes[lane] = sizes[lane].wrapping_add(a.wrapping_abs().wrapping_add(b.wrapping_abs()));
                }
            }
            for lane in 0..2 * PANEL {
                heaviest[lane] = heaviest[lane].max(sizes[lane].wrapping_add(totals[lane].wrapping_abs()) >> 1);
            }
        }
    }
    let mut limits = vec![u8::MAX; (4 * quads).next_multiple_of(PITCH_MULTIPLE)];
    for (pair, limits) in limits[..4 * quads].chunks_exact_mut(2).enumerate() {
        let weight = heaviest[pair / 2 / run].iter().skip(pair % 2).step_by(2).fold(1, |weight, &own| own.max(weight));
        limits.fill((i16::MAX / weight).min(255) as u8);
    }
    if limits.iter().all(|&limit| limit == u8::MAX) { Vec::new() } else { limits }
}
