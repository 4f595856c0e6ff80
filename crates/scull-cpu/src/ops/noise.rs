//! Random numbers, each computed from the seed and its own position.

use std::f32::consts::TAU;
use std::ops::Range;

use super::Site;
use super::index::Dense;
use crate::task::{Extent, Task, Worker};

/// Units are elements.
pub(super) struct Noise {
    seed: Dense,
    output: Dense,
    normal: bool,
    length: usize,
}

impl Noise {
    pub fn new(site: &Site, normal: bool) -> Self {
        let length = site.shape(&site.step.output).iter().product();
        Self { seed: site.dense_input(0), output: site.dense_output(), normal, length }
    }
}

impl Task for Noise {
    fn extent(&self) -> Extent {
        Extent::new(self.length, if self.normal { 80 } else { 10 })
    }

    unsafe fn run(&self, units: Range<usize>, _: Range<usize>, worker: &Worker) {
        // SAFETY: the caller's promise.
        let seed = unsafe { self.seed.run::<u64>(worker, 0, 1) }[0];
        let fraction = |bits: u32| ((bits >> 9) as f32 + 0.5) / (1 << 23) as f32;
        for unit in units {
            let mut bits = seed.wrapping_add((unit as u64 + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15));
            for (shift, factor) in [(30, 0xbf58_476d_1ce4_e5b9), (27, 0x94d0_49bb_1331_11eb), (31, 1)] {
                bits = (bits ^ bits >> shift).wrapping_mul(factor);
            }
            let (u, v) = (fraction((bits >> 32) as u32), fraction(bits as u32));
            let value = if self.normal { (-2.0 * u.ln()).sqrt() * (TAU * v).cos() } else { u };
            // SAFETY: the caller's promise.
            unsafe { *self.output.at(worker, unit).cast::<f32>() = value };
        }
    }
}
