//! An integer convolution's left side as planes, in which a matrix unit finds each pixel once and not once for each tap.

use std::ops::Range;

use scull_ir::Conv;

use super::patches::Patches;
use crate::kernels::Rows;
use crate::kernels::int8::bytes::ByteRows;
use crate::kernels::int8::squares::{SIDE, SQUARE};
use crate::kernels::matrix_unit::{Conversion, Converted};
use crate::ops::Site;
use crate::ops::planes::{Filler, Planes, Window};
use crate::task::{Matrix, Scratch, Stored, Worker};

/// The channels of a step.
const STEP: usize = 4 * SIDE;

/// The planes of a block, where the weights are at hand and where its rows share one fetch of them.
const BLOCK_BYTES: [usize; 2] = [96 << 10, 256 << 10];

/// Two bytes count as one bf16 that is only copied.
pub(super) struct BytePlanes {
    window: Window,
    pub planes: Planes,
    pub block_rows: usize,
}

impl BytePlanes {
    /// `None` unless there are several taps, each of whole steps.
    pub fn new(site: &Site, conv: &Conv, patches: &Patches, is_cold: bool, scratch: &mut Scratch) -> Option<Self> {
        let (geometry, Matrix { buffer, offset, pitch }) = (patches.geometry?, patches.input);
        let mut shape = site.input_shape(1);
        *shape.last_mut()? /= 2;
        let is_whole = patches.channels.is_multiple_of(STEP) && offset.is_multiple_of(4) && pitch.is_multiple_of(4);
        let window = is_whole.then(|| Window::new(conv, &shape, 2 * SIDE)).filter(|window| window.taps() > 1)?;
        let fitting = BLOCK_BYTES[usize::from(is_cold)] / (window.phases() * patches.channels);
        let rows = fitting.clamp(4 * SQUARE, 16 * SQUARE).max(2 * window.halo() * geometry.axes[2].output);
        let block_rows = rows.min(site.step.output.rows(site.sizes)).next_multiple_of(SIDE);
        let input = Stored::new(Matrix { buffer, offset: offset / 2, pitch: pitch / 2 }, true, SIDE);
        let mut planes = Planes::new(&window, geometry, input, [block_rows, SIDE], scratch);
        // The weights have all channels of one tap together.
        let (taps, chunks) = (window.taps(), patches.channels / STEP);
        planes.steps = (0..taps * chunks).map(|step| planes.steps[step % chunks * taps + step / chunks]).collect();
        Some(Self { window, planes, block_rows })
    }

    /// # Safety
    /// As for [`Planes::left`].
    pub unsafe fn left(&self, patches: &Patches, worker: &Worker, rows: Range<usize>, zero: u8) -> Converted<'_> {
        let bytes = |rows: Rows| ByteRows { start: rows.start.cast(), pitch: 4 * rows.pitch };
        let convert = &|job: &Conversion| {
            for step in 0..patches.channels / STEP {
                let (from, to) = (job.from.skip(0, step).rows, job.to.skip(0, step * job.step_pitch));
                // SAFETY: a conversion's sides are valid.
                unsafe { (patches.kernels.copy_rows)(bytes(from), bytes(to), [job.rows, STEP], patches.flip) };
            }
        };
        // SAFETY: the caller's promise.
        unsafe { self.planes.left(&Filler { convert, padding: zero }, &self.window, worker, rows) }
    }
}
