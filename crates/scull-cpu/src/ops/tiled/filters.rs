//! Weights in the matrix unit's layout.

use scull_compile::schedule::{Action, Step};
use scull_ir::{Conv, DType, Op, Result, Tensor};

use super::planes::Window;
use crate::kernels::matrix_unit::{MatrixKernels, step_values};
use crate::ops::narrowed;
use crate::system::memory::{WeightStore, Weights};
use crate::task::Machine;

/// Weights up to this size stay in the second-level cache beside a band's rings.
const RESIDENT_BYTES: usize = 256 << 10;
/// The steps that a pass sums. Deeper products take several, and keep their sums in the output meanwhile.
const PASS_STEPS: usize = 144;

/// How a step with constant weights runs on the matrix unit.
pub(crate) struct Tiling {
    pub(super) unit: &'static MatrixKernels,
    pub(super) window: Option<Window>,
    /// The values of one tap, and the taps.
    pub(super) run: usize,
    taps: usize,
    pub(super) columns: usize,
}

impl Tiling {
    /// `None` if the step does not run there.
    pub fn of(machine: &Machine, step: &Step, weights: &Tensor) -> Option<Self> {
        let unit =
            machine.matrix_unit.filter(|_| step.may_round && weights.dtype() == DType::F32 && !weights.is_empty())?;
        let (window, run, columns) = match (&step.action, weights.shape()) {
            (Action::Op(Op::MatMul), &[depth, columns]) => (None, depth, columns),
            // A lone filter over a lone channel counts as depthwise.
            (Action::Op(Op::Conv(conv @ Conv { groups: 1, .. })), shape) if !matches!(shape, [1, .., 1]) => {
                let window = Window::new(conv, shape, 2 * unit.lanes);
                let run = window.run;
                (Some(window), run, shape[0])
            }
            _ => return None,
        };
        narrowed::kernels_for(machine, weights.len() / columns)?;
        Some(Self { unit, taps: window.as_ref().map_or(1, Window::taps), window, run, columns })
    }

    /// The rows or columns of a strip, and the depth of a step.
    pub fn width(&self) -> usize {
        2 * self.unit.lanes
    }

    pub(super) fn steps(&self) -> usize {
        self.taps * self.run.div_ceil(self.width())
    }

    pub(super) fn pass_steps(&self) -> usize {
        self.steps().div_ceil(self.steps().div_ceil(PASS_STEPS))
    }

    pub fn has_one_pass(&self) -> bool {
        self.steps() <= PASS_STEPS
    }

    pub(super) fn step_values(&self) -> usize {
        step_values(self.unit.lanes)
    }
}

pub(in crate::ops) struct Filters {
    pub(super) tiling: Tiling,
    pub(super) strips: Weights,
}

impl Filters {
    pub fn new(tiling: Tiling, weights: &Tensor, store: &WeightStore) -> Result<Self> {
        let (Tiling { run, taps, columns, .. }, width, values) = (&tiling, tiling.width(), weights.as_slice::<f32>()?);
        let (side, steps) = (width / 2, tiling.steps());
        let [down, across] = if tiling.window.is_some() { [1, taps * run] } else { [*columns, 1] };
        let mut strips = store.take(columns.div_ceil(width) * steps * tiling.step_values())?;
        for (index, tile) in strips.values_mut().chunks_exact_mut(side * side).enumerate() {
            let (first, step) = (index / (2 * steps) * width + index % 2 * side, index / 2 % steps);
            let (tap, start) = (step % taps, step / taps * width);
            tile.fill(0.0);
            for offset in 0..width.min(run - start) {
                let from = values.iter().skip((tap * run + start + offset) * down + first * across).step_by(across);
                for (to, &value) in
                    tile[offset / 2 * side..][..side.min(columns.saturating_sub(first))].iter_mut().zip(from)
                {
                    *to = f32::from_bits(to.to_bits() | narrowed::rounded(value) << (offset % 2 * 16));
                }
            }
        }
        Ok(Self { tiling, strips })
    }

    pub(super) fn is_cold(&self) -> bool {
        self.strips.bytes() > RESIDENT_BYTES
    }
}
