//! Resizing, an axis at a time: the input lines under an output line are blended, and then that line is stretched.

use std::ops::Range;

use scull_ir::{Mapping, Result, Sampling};

use super::Site;
use super::geometry::{Axis, Geometry};
use crate::kernels::Rows;
use crate::kernels::window::{Combine, Position, Tap, WindowRun};
use crate::system::memory::try_collect;
use crate::task::epilogue::Output;
use crate::task::{Area, Extent, Lines, Matrix, Scratch, Task, Worker};

/// Units are output lines.
pub(super) struct Resize {
    geometry: Geometry,
    /// For each output index along each axis.
    positions: [Vec<Position>; 3],
    input: Matrix,
    output: Output,
    blended: Area,
    extent: Extent,
}

impl Resize {
    pub fn new(site: &Site, resize: &scull_ir::Resize) -> Result<Self> {
        let (geometry, output, lanes) = (Geometry::of_sizes(site), site.output(), site.kernels().lanes);
        let is_copy = geometry.axes.iter().all(|axis| axis.input == axis.output);
        let along = |index: usize| {
            let own = (index + resize.scales.len()).checked_sub(3).filter(|_| !is_copy);
            let (mapping, scale) = own.map_or((Mapping::Steps, None), |own| (resize.mappings[own], resize.scales[own]));
            let axis = &geometry.axes[index];
            try_collect((0..axis.output).map(|x| sample(resize.sampling, source(mapping, scale, axis, x))))
        };
        let (mut scratch, width) = (Scratch::default(), geometry.axes[2]);
        let blended = scratch.reserve::<f32>(&[width.input, output.columns]);
        let cost = width.output.saturating_mul(4 + 6 * output.columns.div_ceil(lanes) + output.cost(lanes));
        let extent = Extent { scratch_bytes: scratch.bytes, ..Extent::new(geometry.lines(), cost) };
        Ok(Self {
            geometry,
            positions: [along(0)?, along(1)?, along(2)?],
            input: site.input(0),
            output,
            blended,
            extent,
        })
    }

    /// The input line at an output line's depth and height.
    unsafe fn blend(&self, worker: &Worker, line: usize) -> Rows {
        let ([image, z, y], channels) = (self.geometry.place_of(line), self.output.columns);
        let (mut taps, mut count) = ([Tap { pixel: std::ptr::null(), weights: std::ptr::null(), factor: 0.0 }; 4], 0);
        for (z, along_z) in self.positions[0][z].inputs() {
            for (y, along_y) in self.positions[1][y].inputs() {
                taps[count].pixel = worker.rows(self.input, self.geometry.first_row(image, z, y)).start;
                (taps[count].factor, count) = (along_z * along_y, count + 1);
            }
        }
        if count == 1 {
            return Rows::new(taps[0].pixel, self.input.pitch);
        }
        let (output, pixels) = (Rows::new(worker.scratch(self.blended), channels), self.geometry.axes[2].input);
        let (combine, taps, step) = (Combine::Blend, &taps[..count], self.input.pitch);
        // SAFETY: positions lie inside the input, and the scratch memory has room for a line.
        unsafe { (worker.kernels.window)(&WindowRun { combine, taps, step, channels, output, pixels }) };
        output
    }
}

/// In f32, as [`Mapping`] specifies: the rounding decides which pixel is nearest.
fn source(mapping: Mapping, given: Option<f32>, axis: &Axis, index: usize) -> f64 {
    let (input, output, index) = (axis.input as f32, axis.output as f32, index as f32);
    let factor = given.unwrap_or(if mapping.multiplies() { input / output } else { output / input });
    let position = match (mapping, axis.output) {
        _ if factor == 1.0 => index,
        (Mapping::HalfPixelOrZero | Mapping::HalfSteps { or_zero: true, .. }, 1) => 0.0,
        (Mapping::AlignCorners | Mapping::CornerSteps, 1) => 0.0,
        (Mapping::Asymmetric, _) => index / factor,
        (Mapping::HalfPixel | Mapping::HalfPixelOrZero, _) => (index + 0.5) / factor - 0.5,
        (Mapping::AlignCorners, _) => index * (input - 1.0) / (output - 1.0),
        (Mapping::Steps, _) => index * factor,
        (Mapping::HalfSteps { fused: true, .. }, _) => (index + 0.5).mul_add(factor, -0.5),
        (Mapping::HalfSteps { fused: false, .. }, _) => (index + 0.5) * factor - 0.5,
        (Mapping::CornerSteps, _) => index * ((input - 1.0) / (output - 1.0)),
    };
    f64::from(position).clamp(0.0, (axis.input - 1) as f64)
}

fn sample(sampling: Sampling, position: f64) -> Position {
    let index = position as usize;
    let fraction = (position - index as f64) as f32;
    let goes_up = match sampling {
        Sampling::Linear => return Position { index, fraction },
        Sampling::Floor => false,
        Sampling::Ceil => fraction > 0.0,
        Sampling::Round => fraction >= 0.5,
        Sampling::RoundDown => fraction - 0.5 > Sampling::TIE,
        Sampling::RoundUp => fraction - 0.5 >= -Sampling::TIE,
    };
    Position { index: index + usize::from(goes_up), fraction: 0.0 }
}

impl Task for Resize {
    fn extent(&self) -> Extent {
        self.extent
    }

    unsafe fn run(&self, units: Range<usize>, _: Range<usize>, worker: &Worker) {
        let (across, channels) = (&self.positions[2], self.output.columns);
        for line in units {
            let rows = line * across.len()..(line + 1) * across.len();
            // SAFETY: the caller's promise; positions lie inside the input.
            unsafe {
                let to = self.output.destination(worker, rows.start);
                (worker.kernels.stretch)(self.blend(worker, line), across, channels, &to);
                self.output.finish(worker, rows, 0..channels);
            }
        }
    }

    fn lines(&self) -> Option<Lines> {
        Some(Lines::of_windows())
    }

    fn reach(&self, line: isize) -> Range<isize> {
        let Ok(line) = usize::try_from(line) else { return line..line + 1 };
        let position = self.positions[1][line.min(self.positions[1].len() - 1)];
        position.index as isize..(position.index + position.inputs().count()) as isize
    }
}
