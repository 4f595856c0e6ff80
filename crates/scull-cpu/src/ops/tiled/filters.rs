//! Weights in the matrix unit's layout.

use std::borrow::Cow;

use half::bf16;
use scull_compile::schedule::{Action, Step};
use scull_ir::{Conv, DType, Op, Result, Tensor};

use crate::kernels::Rows;
use crate::kernels::matrix_unit::convert::pair_columns;
use crate::kernels::matrix_unit::{MatrixKernels, step_values};
use crate::ops::planes::Window;
use crate::ops::winograd;
use crate::system::memory::{WeightStore, Weights};
use crate::task::Machine;

/// Weights up to this size meet a few rows at a time. Larger ones go a strip at a time, and the next is fetched meanwhile. That
/// pays sooner on tiles with one thread, which has all the rows.
const RESIDENT_BYTES: [usize; 2] = [256 << 10, 96 << 10];
/// The steps that a pass sums. Deeper products take several, and keep their sums in the output meanwhile.
const PASS_STEPS: usize = 144;
/// A shallower product would spend its time on rounding and padding, so it stays in f32.
const LEAST_DEPTH: usize = 32;
/// With up to so many weights, Winograd's method in f32 is quicker than dot products in bf16.
const MOST_FOR_WINOGRAD: usize = 9 * 128 * 128;

/// How a step with constant weights runs on the matrix unit.
pub(crate) struct Tiling {
    pub(super) unit: &'static MatrixKernels,
    pub(super) window: Option<Window>,
    /// The values of one tap, and the taps.
    pub(super) run: usize,
    taps: usize,
    pub(super) columns: usize,
    resident_bytes: usize,
}

impl Tiling {
    /// `None` if the step does not run there.
    pub fn of(machine: &Machine, step: &Step, weights: &Tensor) -> Option<Self> {
        let unit =
            machine.matrix_unit.filter(|_| step.may_round && weights.dtype() == DType::F32 && !weights.is_empty())?;
        let (window, run, columns) = match (&step.action, weights.shape()) {
            (Action::Op(Op::MatMul), &[depth, columns]) => (None, depth, columns),
            (Action::Op(Op::Conv(conv)), shape @ &[_, 3, 3, _])
                if !unit.has_tiles
                    && weights.len() <= MOST_FOR_WINOGRAD
                    && winograd::pays(conv, shape, &step.output, 1) =>
            {
                return None;
            }
            // A lone filter over a lone channel counts as depthwise.
            (Action::Op(Op::Conv(conv @ Conv { groups: 1, .. })), shape) if !matches!(shape, [1, .., 1]) => {
                let window = Window::new(conv, shape, 2 * unit.lanes);
                let run = window.run;
                (Some(window), run, shape[0])
            }
            _ => return None,
        };
        let taps = window.as_ref().map_or(1, Window::taps);
        let resident_bytes = RESIDENT_BYTES[usize::from(unit.has_tiles && machine.pool.threads() == 1)];
        (weights.len() / columns >= LEAST_DEPTH).then_some(Self { unit, taps, window, run, columns, resident_bytes })
    }

    /// The rows or columns of a strip, and the depth of a step.
    pub fn width(&self) -> usize {
        2 * self.unit.lanes
    }

    pub(super) fn steps(&self) -> usize {
        self.taps * self.run.div_ceil(self.width())
    }

    /// Those that have no padding, which come first.
    pub(super) fn whole_steps(&self) -> usize {
        self.taps * (self.run / self.width())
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

/// The weights, with those that would round to infinity in bf16 brought just below it.
fn within_range(weights: &[f32]) -> Cow<'_, [f32]> {
    let limit = bf16::MAX.to_f32();
    if !weights.iter().fold(false, |any, weight| any | (weight.abs() > limit)) {
        return weights.into();
    }
    weights.iter().map(|&weight| if weight.is_finite() { weight.clamp(-limit, limit) } else { weight }).collect()
}

pub(in crate::ops) struct Filters {
    pub(super) tiling: Tiling,
    pub(super) strips: Weights,
}

impl Filters {
    pub fn new(tiling: Tiling, weights: &Tensor, store: &WeightStore) -> Result<Self> {
        let (&Tiling { unit, run, taps, columns, .. }, step) = (&tiling, tiling.step_values());
        let values = within_range(weights.as_slice()?);
        let mut strips = store.take(columns.div_ceil(tiling.width()) * tiling.steps() * step)?;
        let to = Rows::new(strips.values_mut().as_mut_ptr(), tiling.steps() * step);
        // SAFETY: each tap's matrix lies inside the weights, and the strips have its steps for all columns.
        unsafe {
            if tiling.window.is_some() {
                let mut spare = vec![0.0; run.div_ceil(tiling.width()) * step / 2];
                for tap in 0..taps {
                    let (from, to) = (Rows::new(values[tap * run..].as_ptr(), taps * run), to.skip(0, tap * step));
                    pair_columns(unit, from, [run, columns], (to, taps * step), spare.as_mut_ptr());
                }
            } else {
                (unit.pair_rows)(Rows::new(values.as_ptr(), columns), [run, columns], to);
            }
        }
        Ok(Self { tiling, strips })
    }

    pub(super) fn is_cold(&self) -> bool {
        self.strips.bytes() > self.tiling.resident_bytes
    }
}
