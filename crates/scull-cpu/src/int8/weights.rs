//! The packed weights of an integer product.

use scull_ir::{DType, Result, Tensor};

use super::bytes::flip_of;
use super::tile::LINE;
use super::{GROUP, IntegerKernels, Left, PANEL, PITCH_MULTIPLE, Strip};
use crate::memory::{WeightStore, Weights};

pub(crate) struct Packed {
    pub depth: usize,
    pub columns: usize,
    /// `[panels][quads][PANEL][4]` of i8, padded with zeros.
    values: Weights,
    /// For each column, the sum of its weights less their zero point.
    totals: Vec<i32>,
    /// Each column's zero point as an i8. Empty if all are zero.
    zeros: Vec<i32>,
    /// For [`IntegerKernels::prepare`].
    pub limits: Vec<u8>,
}

impl Packed {
    /// `weights` holds u8 or i8, a row for each of `zeros`.
    pub fn new(weights: &Tensor, zeros: &[i32], kernels: &IntegerKernels, store: &WeightStore) -> Result<Self> {
        let (columns, depth) = (zeros.len(), weights.len() / zeros.len());
        let (quads, flip) = (depth.div_ceil(4), flip_of(weights.dtype()) ^ 0x80);
        let shift = if weights.dtype() == DType::U8 { 128 } else { 0 };
        let mut zeros: Vec<i32> = zeros.iter().map(|zero| zero - shift).collect();
        let mut values = store.take(columns.next_multiple_of(PANEL) * quads)?;
        let (mut totals, mut row) = (Vec::with_capacity(columns), vec![0; 4 * quads]);
        let mut heaviest = vec![0; depth.next_multiple_of(PITCH_MULTIPLE) / 2];
        for (column, original) in weights.bytes().chunks_exact(depth).enumerate() {
            row.iter_mut().zip(original).for_each(|(to, from)| *to = from ^ flip);
            totals.push(row.iter().map(|&weight| i32::from(weight as i8)).sum::<i32>() - zeros[column] * depth as i32);
            // A pair with two signs sums to at most 128 in size, which is as safe as either weight alone.
            for (heaviest, &[a, b]) in heaviest.iter_mut().zip(row.as_chunks().0) {
                *heaviest = (i16::from(a as i8) + i16::from(b as i8)).abs().max(*heaviest);
            }
            let panel = &mut values.values_mut()[column / PANEL * PANEL * quads..];
            for (line, &quad) in panel.as_chunks_mut::<PANEL>().0.iter_mut().zip(row.as_chunks().0) {
                line[column % PANEL] = f32::from_ne_bytes(quad);
            }
        }
        let limit = |&weight: &i16| [(i16::MAX / weight.max(1)).min(255) as u8; 2];
        let mut limits: Vec<u8> = heaviest.iter().flat_map(limit).collect();
        if kernels.guard.is_none() || limits.iter().all(|&limit| limit == u8::MAX) {
            limits = Vec::new();
        }
        if zeros.iter().all(|&zero| zero == 0) {
            zeros = Vec::new();
        }
        Ok(Self { depth, columns, values, totals, zeros, limits })
    }

    /// The bytes between rows of the left side.
    pub fn pitch(&self) -> usize {
        self.depth.next_multiple_of(PITCH_MULTIPLE)
    }

    pub fn groups(&self) -> usize {
        self.columns.div_ceil(GROUP)
    }

    pub fn columns_of(&self, group: usize) -> std::ops::Range<usize> {
        group * GROUP..self.columns.min((group + 1) * GROUP)
    }

    /// The product of a block, less its zero point, with one group of columns.
    pub fn strip(&self, left: Left, zero: u8, group: usize, sums: *mut i32) -> Strip {
        let (columns, quads, mut initial) = (self.columns_of(group), self.depth.div_ceil(4), [0; GROUP]);
        let totals = &self.totals[columns.clone()];
        initial.iter_mut().zip(totals).for_each(|(initial, total)| *initial = -i32::from(zero) * total);
        let weights = self.values.start().cast::<i8>().wrapping_add(columns.start / PANEL * quads * LINE);
        Strip { left, quads, weights, panels: columns.len().div_ceil(PANEL), initial, sums }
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
