//! Combines a few input pixels into each output pixel, channel by channel: pooling, resizing, and the depthwise
//! convolutions that have no kernel of their own.

use super::Rows;
use super::product::Destination;
use crate::vector::Vector;

#[derive(Clone, Copy)]
pub(crate) enum Combine {
    Max,
    /// Each tap times its `factor`.
    Blend,
    /// The taps' sum over a count.
    Average(f32),
    /// A bias per channel, plus each tap times its `weights`.
    Weigh {
        bias: *const f32,
    },
}

#[derive(Clone, Copy)]
pub(crate) struct Tap {
    /// The first output's input pixel.
    pub pixel: *const f32,
    pub weights: *const f32,
    pub factor: f32,
}

/// A run of outputs whose windows differ only by a shift.
#[derive(Clone, Copy)]
pub(crate) struct WindowRun<'a> {
    pub combine: Combine,
    pub taps: &'a [Tap],
    /// Values between one output's inputs and the next's.
    pub step: usize,
    pub channels: usize,
    pub output: Rows,
    pub pixels: usize,
}

/// # Safety
/// Everything that `run` describes must be valid.
#[inline(always)]
pub(crate) unsafe fn window<V: Vector>(run: &WindowRun) {
    let WindowRun { combine, step, channels, output, pixels, .. } = *run;
    // Where channels are all alike and pixels adjacent, each vector of the run counts as a pixel.
    let is_flat = step == channels && output.pitch == channels && !matches!(combine, Combine::Weigh { .. });
    let flat = WindowRun {
        step: V::LANES,
        channels: V::LANES,
        output: Rows::new(output.start, V::LANES),
        pixels: pixels * channels / V::LANES,
        ..*run
    };
    // SAFETY: the caller's promise.
    unsafe {
        let whole = if is_flat { flat } else { *run };
        // Each kind gets loops of its own.
        match combine {
            Combine::Max => all_pixels::<V>(WindowRun { combine: Combine::Max, ..whole }),
            Combine::Blend => all_pixels::<V>(WindowRun { combine: Combine::Blend, ..whole }),
            Combine::Average(count) => all_pixels::<V>(WindowRun { combine: Combine::Average(count), ..whole }),
            Combine::Weigh { bias } => all_pixels::<V>(WindowRun { combine: Combine::Weigh { bias }, ..whole }),
        }
        if is_flat && !(pixels * channels).is_multiple_of(V::LANES) {
            vectors::<V, 1>(&flat, flat.pixels, 0, pixels * channels % V::LANES);
        }
    }
}

#[inline(always)]
unsafe fn all_pixels<V: Vector>(run: WindowRun) {
    // Four outputs at a time hide the latency of each one's chain of operations.
    let (fours, whole) = (run.pixels - run.pixels % 4, run.channels - run.channels % V::LANES);
    // SAFETY: see `window`.
    unsafe {
        for pixel in (0..fours).step_by(4) {
            for channel in (0..whole).step_by(V::LANES) {
                vectors::<V, 4>(&run, pixel, channel, V::LANES);
            }
            if whole < run.channels {
                vectors::<V, 4>(&run, pixel, whole, run.channels % V::LANES);
            }
        }
        for pixel in fours..run.pixels {
            for channel in (0..run.channels).step_by(V::LANES) {
                vectors::<V, 1>(&run, pixel, channel, run.channels - channel);
            }
        }
    }
}

/// One vector of channels, of `COUNT` pixels.
#[inline(always)]
unsafe fn vectors<V: Vector, const COUNT: usize>(run: &WindowRun, first: usize, channel: usize, lanes: usize) {
    let offset = first * run.step + channel;
    // SAFETY: see `window`.
    unsafe {
        let mut results = [match run.combine {
            Combine::Max => V::splat(f32::NEG_INFINITY),
            Combine::Blend | Combine::Average(_) => V::zero(),
            Combine::Weigh { bias } => V::load_up_to(bias.add(channel), lanes),
        }; COUNT];
        for tap in run.taps {
            let factor = match run.combine {
                Combine::Weigh { .. } => V::load_up_to(tap.weights.add(channel), lanes),
                _ => V::splat(tap.factor),
            };
            for (index, result) in results.iter_mut().enumerate() {
                let value = V::load_up_to(tap.pixel.add(offset + index * run.step), lanes);
                *result = match run.combine {
                    Combine::Max => V::select(value.equal(value), value.max(*result), value),
                    Combine::Average(_) => value + *result,
                    _ => value.mul_add(factor, *result),
                };
            }
        }
        for (index, &result) in results.iter().enumerate() {
            let result = if let Combine::Average(count) = run.combine { result / V::splat(count) } else { result };
            result.store_up_to(run.output.at(first + index, channel), lanes);
        }
    }
}

/// A place along an axis: this `fraction` of the way from `index` to the next.
#[derive(Clone, Copy)]
pub(crate) struct Position {
    pub index: usize,
    pub fraction: f32,
}

impl Position {
    /// Each index with its factor. With no fraction, the next is not read.
    pub fn inputs(self) -> impl Iterator<Item = (usize, f32)> {
        let Self { index, fraction } = self;
        [(index, 1.0 - fraction), (index + 1, fraction)].into_iter().take(1 + usize::from(fraction > 0.0))
    }
}

/// Makes a pixel for each position along a line, and adds any residual.
///
/// # Safety
/// All lines must be valid, and the output must overlap no other.
#[inline(always)]
pub(crate) unsafe fn stretch<V: Vector>(line: Rows, positions: &[Position], channels: usize, to: &Destination) {
    // SAFETY: the caller's promise. Each call gets loops of its own.
    unsafe {
        match to.residual {
            Some(residual) => stretch_pixels::<V>(line, positions, channels, Some(residual), to.output),
            None => stretch_pixels::<V>(line, positions, channels, None, to.output),
        }
    }
}

#[inline(always)]
unsafe fn stretch_pixels<V: Vector>(
    line: Rows,
    positions: &[Position],
    channels: usize,
    residual: Option<Rows>,
    output: Rows,
) {
    // SAFETY: see `stretch`.
    unsafe {
        if channels < 4 {
            for (x, &Position { index, fraction }) in positions.iter().enumerate() {
                for channel in 0..channels {
                    let mut value = *line.at(index, channel);
                    if fraction > 0.0 {
                        value = value * (1.0 - fraction) + *line.at(index + 1, channel) * fraction;
                    }
                    *output.at(x, channel) = residual.map_or(value, |residual| value + *residual.at(x, channel));
                }
            }
            return;
        }
        macro_rules! vectors {
            ($pixels:expr, $count:literal, $channels:expr, $lanes:expr) => {
                let (lines, outputs) =
                    ($channels.map(|first| line.skip(0, first)), $channels.map(|first| output.skip(0, first)));
                for x in $pixels {
                    let (Position { index, fraction }, mut values) = (positions[x], [V::zero(); $count]);
                    for (value, line) in values.iter_mut().zip(lines) {
                        *value = V::load_up_to(line.at(index, 0), $lanes);
                    }
                    if fraction > 0.0 {
                        for (value, line) in values.iter_mut().zip(lines) {
                            let next = V::load_up_to(line.at(index + 1, 0), $lanes);
                            *value = next.mul_add(V::splat(fraction), *value * V::splat(1.0 - fraction));
                        }
                    }
                    for ((value, output), first) in values.iter().zip(outputs).zip($channels) {
                        let value = if let Some(rows) = residual {
                            *value + V::load_up_to(rows.at(x, first), $lanes)
                        } else {
                            *value
                        };
                        value.store_up_to(output.at(x, 0), $lanes);
                    }
                }
            };
        }
        if channels < V::LANES {
            vectors!(0..positions.len(), 1, [0], channels);
            return;
        }
        // Three vectors of a few pixels at a time. The last ones overlap those before, since partial stores are slow.
        let pixels = if channels <= 3 * V::LANES { usize::MAX } else { 8 };
        for start in (0..positions.len()).step_by(pixels) {
            for first in (0..channels).step_by(3 * V::LANES) {
                let firsts = [0, 1, 2].map(|vector| (first + vector * V::LANES).min(channels - V::LANES));
                vectors!(start..positions.len().min(start.saturating_add(pixels)), 3, firsts, V::LANES);
            }
        }
    }
}

/// Copies `rows` rows of `columns` values.
///
/// # Safety
/// Both sides must be valid and must not overlap.
#[inline(always)]
pub(crate) unsafe fn copy_rows<V: Vector>(from: Rows, to: Rows, rows: usize, columns: usize) {
    // SAFETY: the caller's promise.
    unsafe {
        if columns == 1 {
            return (0..rows).for_each(|row| *to.at(row, 0) = *from.at(row, 0));
        } else if columns == 2 {
            return (0..rows).for_each(|row| *to.at(row, 0).cast::<[f32; 2]>() = *from.at(row, 0).cast());
        }
        for row in 0..rows {
            for column in (0..columns).step_by(V::LANES) {
                V::load_up_to(from.at(row, column), columns - column).store_up_to(to.at(row, column), columns - column);
            }
        }
    }
}
