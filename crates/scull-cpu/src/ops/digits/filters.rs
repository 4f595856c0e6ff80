//! Weights as digits.

use std::ops::Range;

use scull_ir::{Result, Tensor};

use super::survey::{Stored, Survey};
use crate::kernels::digits::{DigitKernels, FULL_SCALE, HIGHEST_DIGIT, MOST_DEPTH, QUAD, Scales, step_values};
use crate::kernels::lookahead::Span;
use crate::kernels::product::Panels;
use crate::kernels::{Kernels, Rows};
use crate::system::memory::{WeightStore, Weights};

/// Weights up to this size stay in the second-level cache from one block of rows to the next.
const RESIDENT_BYTES: usize = 256 << 10;

/// The time of a product in digits over that on the vector units, by counts of a Xeon's cycles. Both are stated for tiles of
/// 16, which a smaller unit only stands in for.
pub(in crate::ops) fn relative_cost(unit: &DigitKernels, depth: usize, columns: usize) -> f32 {
    let (steps, panels) = (depth.div_ceil(QUAD * unit.lanes), columns.div_ceil(unit.lanes));
    (40 + 28 * steps + panels * (17 * steps / 2 + 16)) as f32 / (0.45 * (depth * 16 / unit.lanes * panels) as f32)
}

pub(in crate::ops) struct Filters {
    pub(super) unit: &'static DigitKernels,
    pub(super) depth: usize,
    pub(super) columns: usize,
    /// The values of a tap.
    pub(super) channels: usize,
    /// What a tap in the padding reads.
    pub(super) zeros: Weights,
    /// As [`Splitting`](crate::kernels::digits::Splitting) takes them.
    pub(super) scales: Weights,
    pub(super) counts: Weights,
    /// For each column, what one of its highest digit stands for.
    pub(super) factors: Weights,
    pub(super) panels: Weights,
    /// The plain columns in order, and their weights.
    pub(super) plain: (Vec<usize>, Weights),
    /// For each panel, its small weights, each after the bits of its place in the unpacked panel.
    small: Vec<Weights>,
}

impl Filters {
    /// `weights` are `[filters, taps.., channels]`, or else `[depth, columns]`. `None` if they do not suit.
    pub fn new(
        (weights, is_conv): (&Tensor, bool),
        unit: &'static DigitKernels,
        kernels: &'static Kernels,
        store: &WeightStore,
    ) -> Result<Option<Self>> {
        let (values, shape, side) = (weights.as_slice::<f32>()?, weights.shape(), unit.lanes);
        let columns = shape[usize::from(!is_conv)];
        let stored = Stored { values, depth: values.len() / columns, columns, are_columns: is_conv };
        let Some(Survey { scales: [mut scales, mut factors], small, is_usual, plain }) =
            (stored.depth <= MOST_DEPTH).then(|| Survey::of(&stored)).flatten()
        else {
            return Ok(None);
        };
        let (depth, mut counts) = (stored.depth, Vec::from_iter(is_usual.into_iter().map(f32::from)));
        let [across, channels] = if is_conv { [2, 1].map(|back| shape[shape.len() - back]) } else { [0, depth] };
        let (steps, count) = (depth.div_ceil(QUAD * side), columns.div_ceil(side));
        scales.resize((steps * QUAD + 1) * side, 1.0);
        counts.resize(scales.len(), 0.0);
        factors.resize(count * side, 1.0);
        let mut by_panel = vec![Vec::new(); count];
        for ([k, column], weight) in small.into_iter().filter(|&(_, weight)| weight != 0.0) {
            by_panel[column as usize / side].extend([f32::from_bits(k * side as u32 + column % side as u32), weight]);
        }
        let (zeros, mut panels) = (store.take(across * channels)?, store.take(count * steps * step_values(side))?);
        pack(&stored, (unit, kernels), [&scales[..steps * QUAD * side], &factors], panels.values_mut());
        let mut plain = (plain.clone(), store.take(plain.len() * steps * QUAD * side)?);
        for (column, to) in plain.0.iter().zip(plain.1.values_mut().chunks_exact_mut(steps * QUAD * side)) {
            let [down, across] = stored.strides();
            (0..depth).for_each(|k| to[k] = values[k * down + column * across] / scales[k]);
        }
        factors.iter_mut().for_each(|factor| *factor /= HIGHEST_DIGIT);
        let small = by_panel.iter().map(|small| store.copy(small)).collect::<Result<_>>()?;
        let [scales, counts, factors] = [store.copy(&scales)?, store.copy(&counts)?, store.copy(&factors)?];
        Ok(Some(Self { unit, depth, columns, channels, zeros, scales, counts, factors, panels, plain, small }))
    }

    pub(super) fn steps(&self) -> usize {
        self.depth.div_ceil(QUAD * self.unit.lanes)
    }

    /// The values in a panel, and in a tile of rows.
    pub(super) fn pitch(&self) -> usize {
        self.steps() * step_values(self.unit.lanes)
    }

    pub(super) fn is_cold(&self) -> bool {
        self.panels.bytes() > RESIDENT_BYTES
    }

    pub(super) fn span(&self, panels: Range<usize>) -> Span {
        let start = self.panels.start().wrapping_add(panels.start * self.pitch());
        Span { start: start.cast(), bytes: 4 * panels.len() * self.pitch() }
    }

    pub(super) fn columns_of(&self, panels: &Range<usize>) -> Range<usize> {
        panels.start * self.unit.lanes..self.columns.min(panels.end * self.unit.lanes)
    }

    /// Writes a panel in f32, with a vector for each step of depth. Every weight has at least 16 bits.
    pub(super) fn unpack(&self, panel: usize, to: &mut [f32]) {
        let side = self.unit.lanes;
        let by_column =
            Vec::from_iter(self.factors.values()[panel * side..][..side].iter().map(|factor| factor / 65_536.0));
        let scales = Scales { by_depth: &self.scales.values()[..to.len() / side], by_column: by_column.as_ptr() };
        assert_eq!(to.len(), self.steps() * QUAD * side * side);
        // SAFETY: both sides are a whole panel.
        unsafe { (self.unit.unpack)(self.panels.values()[panel * self.pitch()..].as_ptr(), &scales, to.as_mut_ptr()) };
        for &[place, weight] in self.small[panel].values().as_chunks().0 {
            to[place.to_bits() as usize] = weight;
        }
    }
}

/// Goes by way of the vector units' layout, in which a vector has neighbouring columns.
fn pack(stored: &Stored, (unit, kernels): (&DigitKernels, &'static Kernels), scales: [&[f32]; 2], packed: &mut [f32]) {
    let (side, strides) = (unit.lanes, stored.strides());
    let [by_depth, by_column] =
        [(scales[0], 1.0), (scales[1], FULL_SCALE)].map(|(own, full)| Vec::from_iter(own.iter().map(|x| full / x)));
    let (width, pitch) = (kernels.panel_vectors * side, by_depth.len() / QUAD / side * step_values(side));
    let mut floats = vec![0.0; stored.depth * width];
    for (group, packed) in packed.chunks_mut(kernels.panel_vectors * pitch).enumerate() {
        let (first, used) = (group * width, packed.len() / pitch * side);
        let layout = Panels::new(kernels, stored.depth, used.min(stored.columns - first));
        // SAFETY: the columns lie inside the weights, and make one panel of that layout, which `floats` has room for.
        unsafe {
            layout.pack(stored.values[first * strides[1]..].as_ptr(), strides, floats.as_mut_ptr());
            for (index, panel) in packed.chunks_exact_mut(pitch).enumerate() {
                let scales = Scales { by_depth: &by_depth, by_column: by_column[first + index * side..].as_ptr() };
                (unit.pack)(
                    Rows::new(floats[index * side..].as_ptr(), used),
                    stored.depth,
                    &scales,
                    panel.as_mut_ptr(),
                );
            }
        }
    }
}
