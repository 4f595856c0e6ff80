//! Combines a few input pixels into each output pixel, channel by channel: pooling, resizing, and the depthwise
//! convolutions that have no kernel of their own.

use super::Rows;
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
    // Four outputs at a time hide the latency of each one's chain of operations.
    let fours = run.pixels - run.pixels % 4;
    // SAFETY: the caller's promise.
    unsafe {
        for pixel in (0..fours).step_by(4) {
            pixels::<V, 4>(run, pixel);
        }
        for pixel in fours..run.pixels {
            pixels::<V, 1>(run, pixel);
        }
    }
}

#[inline(always)]
unsafe fn pixels<V: Vector, const COUNT: usize>(run: &WindowRun, first: usize) {
    for channel in (0..run.channels).step_by(V::LANES) {
        let lanes = run.channels - channel;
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

/// Makes a pixel for each position along a line.
///
/// # Safety
/// Both lines must be valid and must not overlap.
#[inline(always)]
pub(crate) unsafe fn stretch<V: Vector>(line: Rows, positions: &[Position], channels: usize, output: Rows) {
    for (x, &Position { index, fraction }) in positions.iter().enumerate() {
        let (from, to) = (line.skip(index, 0), output.at(x, 0));
        // SAFETY: the caller's promise.
        unsafe {
            if channels < 4 {
                for channel in 0..channels {
                    let value = *from.at(0, channel);
                    *to.add(channel) =
                        if fraction > 0.0 { value * (1.0 - fraction) + *from.at(1, channel) * fraction } else { value };
                }
                continue;
            }
            // The last vector overlaps the one before, since partial stores are slow.
            for channel in (0..channels).step_by(V::LANES).map(|first| first.min(channels.saturating_sub(V::LANES))) {
                let mut value = V::load_up_to(from.at(0, channel), channels);
                if fraction > 0.0 {
                    let next = V::load_up_to(from.at(1, channel), channels);
                    value = next.mul_add(V::splat(fraction), value * V::splat(1.0 - fraction));
                }
                value.store_up_to(to.add(channel), channels);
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
