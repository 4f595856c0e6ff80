//! The largest of a row of floats.

use std::ops::Range;

use scull_ir::ZeroedRows;

use super::Site;
use crate::kernels::reduce::SoftmaxRow;
use crate::task::{Area, Dense, Extent, Scratch, Task, Worker};

/// The first extreme, or the first NaN. It passes over whole blocks that hold nothing better, which the compiler vectorises.
pub(super) fn first_extreme(row: &[f32], largest: bool) -> usize {
    let sign = if largest { 1.0 } else { -1.0 };
    let (mut best, mut position) = (sign * row[0], 0);
    for (block, start) in row.chunks(64).zip((0..).step_by(64)) {
        if block.iter().fold(true, |all, &value| all & (sign * value <= best)) {
            continue;
        }
        for (value, index) in block.iter().map(|value| sign * value).zip(start..) {
            if value.is_nan() {
                return index;
            } else if value > best {
                (best, position) = (value, index);
            }
        }
    }
    position
}

/// Units are rows, whose softmax stays in the cache.
pub(super) struct SoftmaxPeak {
    input: Dense,
    output: Dense,
    length: usize,
    weights: Area,
    extent: Extent,
}

impl SoftmaxPeak {
    pub fn new(site: &Site) -> Self {
        let (length, mut scratch) = (site.sizes.size(site.step.inputs[0].columns()), Scratch::default());
        let weights = scratch.reserve::<f32>(&[length]);
        let extent = Extent::new(site.step.output.rows(site.sizes), 28 * length.div_ceil(site.kernels().lanes));
        let extent = Extent { scratch_bytes: scratch.bytes, ..extent };
        Self { input: site.dense_input(0), output: site.dense_output(), length, weights, extent }
    }
}

impl Task for SoftmaxPeak {
    fn extent(&self) -> Extent {
        self.extent
    }

    unsafe fn run(&self, units: Range<usize>, _: Range<usize>, worker: &Worker) {
        let length = self.length;
        for unit in units {
            let input = self.input.at(worker, unit * length).cast::<f32>().cast_const();
            // SAFETY: the caller's promise, and the area is this thread's own.
            unsafe {
                let output = worker.scratch_slice::<f32>(self.weights, length).as_mut_ptr();
                let (mask, zeroed) = (None, ZeroedRows::None);
                (worker.kernels.softmax)(&SoftmaxRow {
                    input,
                    output,
                    length,
                    scale: 1.0,
                    mask,
                    zeroed,
                    is_summed: false,
                });
                let index = first_extreme(std::slice::from_raw_parts(input, length), true);
                let peak = *output.add(index);
                *self.output.at(worker, 2 * unit).cast() = [if peak.is_nan() { 0.0 } else { index as f32 }, peak];
            }
        }
    }
}
