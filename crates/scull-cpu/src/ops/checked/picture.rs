//! Crops, resizes and normalises pictures of bytes.

use std::array::from_fn;
use std::ops::Range;

use scull_ir::{Channel, Result};

use super::Site;
use crate::task::Extent;
use crate::task::checked::{Checked, Share};

/// Units are rows of the output. Each blends two rows of the source, which are resized once and serve the next units too.
pub(super) struct CropResize {
    channels: Vec<Channel>,
    /// Of the pictures, and of the output.
    from: Vec<usize>,
    to: Vec<usize>,
    inputs: usize,
}

/// To the nearest, with ties to even. Past 2^52 an f64 has no fraction, so the sum rounds without a call.
#[inline(always)]
fn rounded(value: f32) -> i32 {
    (f64::from(value) + (3u64 << 51) as f64).to_bits() as i32
}

/// Two pixels, and the weight of the second in 2048ths.
fn tap(index: usize, from: usize, to: usize) -> [u32; 3] {
    let place = rounded(2048.0 * ((((2 * index + 1) * from) as f64 - to as f64) / (2 * to) as f64) as f32);
    let [first, second] = [0, 1].map(|step| ((place >> 11) + step).clamp(0, from as i32 - 1) as u32);
    [first, second, place as u32 % 2048]
}

/// By the fraction in 32nds.
const CUBIC: [[i32; 4]; 32] = {
    let (mut table, mut t) = ([[0; 4]; 32], 0);
    while t < 32 {
        let s = 32 - t;
        let (before, near, after) = (-3 * t * s * s, (5 * s - 288) * s * s + (1 << 17), -3 * s * t * t);
        let (before, near, after) = ((before + 32) >> 6, (near + 32) >> 6, (after + 32) >> 6);
        table[t as usize] = [before, 2048 - before - near - after, near, after];
        t += 1;
    }
    table
};

/// Maps a crop's pixels to the picture.
struct Projection {
    size: [usize; 2],
    origin: [f32; 2],
    across: [f32; 2],
    down: [f32; 2],
    slopes: [f32; 2],
}

impl Projection {
    fn new(corners: &[[f32; 2]]) -> Self {
        let edge = |from: usize, to: usize| [0, 1].map(|axis| corners[to][axis] - corners[from][axis]);
        let (top, bottom, left, right) = (edge(0, 1), edge(3, 2), edge(0, 3), edge(1, 2));
        let length = |[x, y]: [f32; 2]| ((x * x + y * y).sqrt() as usize).clamp(1, scull_ir::CropResize::MAX_SIDE);
        let (skew, area) = ([0, 1].map(|axis| bottom[axis] - top[axis]), right[0] * bottom[1] - bottom[0] * right[1]);
        let slopes = [bottom[0] * skew[1] - skew[0] * bottom[1], skew[0] * right[1] - right[0] * skew[1]];
        let slopes = slopes.map(|slope| slope / area);
        Self {
            size: [length(top).max(length(bottom)), length(left).max(length(right))],
            origin: corners[0],
            across: top.map(|step| step * (1.0 + slopes[0])),
            down: left.map(|step| step * (1.0 + slopes[1])),
            slopes,
        }
    }

    /// In 32nds, along each axis of a picture of these sizes.
    #[inline(always)]
    fn place(&self, pixel: [usize; 2], sizes: [usize; 2]) -> [i32; 2] {
        let [u, v] = from_fn(|axis| pixel[axis] as i32 as f32 / self.size[axis] as i32 as f32);
        let depth = self.slopes[0] * u + self.slopes[1] * v + 1.0;
        from_fn(|axis| {
            let place = self.origin[axis] + (self.across[axis] * u + self.down[axis] * v) / depth;
            let place = if place >= -2.0 { place.min(sizes[axis] as i32 as f32 + 1.0) } else { -2.0 };
            rounded(place * 32.0)
        })
    }
}

impl CropResize {
    pub fn new(site: &Site, channels: &[Channel]) -> Self {
        let (from, to) = (site.input_shape(0), site.shape(&site.step.output));
        Self { channels: channels.into(), from, to, inputs: site.step.inputs.len() }
    }

    #[inline(always)]
    fn bicubic<const C: usize>(&self, picture: &[u8], sources: [usize; C], [x, y]: [i32; 2]) -> [i32; C] {
        let (rows, columns, depth) = (self.from[1], self.from[2], self.from[3]);
        let near =
            |place: i32, size: usize| [-1, 0, 1, 2].map(|k| ((place >> 5) + k).clamp(0, size as i32 - 1) as usize);
        let (xs, mut sums) = (near(x, columns), [1 << 21; C]);
        // A quad that is upright needs one row, and often one column.
        for (y, down) in near(y, rows).into_iter().zip(CUBIC[y as usize % 32]).filter(|(_, weight)| *weight != 0) {
            let row = &picture[y * columns * depth..][..columns * depth];
            for (x, across) in xs.into_iter().zip(CUBIC[x as usize % 32]).filter(|(_, weight)| *weight != 0) {
                (0..C).for_each(|c| sums[c] += down * across * i32::from(row[x * depth + sources[c]]));
            }
        }
        sums.map(|sum| (sum >> 22).clamp(0, 255))
    }

    fn rows<const C: usize>(&self, units: Range<usize>, share: Share<'_>) {
        let Share { inputs: [pictures, quads, widths, _], mut output, scratch: [mut taps, mut resized] } = share;
        let ((rows, columns, depth), (height, width)) =
            ((self.from[1], self.from[2], self.from[3]), (self.to[1], self.to[2]));
        let (taps, resized) = (taps.all_mut::<[u32; 3]>(), resized.all_mut::<i32>());
        let channels: [Channel; C] = from_fn(|c| self.channels[c]);
        let (sources, mut outputs) =
            (channels.map(|it| it.source), output.all_mut::<f32>().chunks_exact_mut(width * C));
        for item in units.start / height..units.end.div_ceil(height) {
            let crop = (self.inputs > 1).then(|| Projection::new(quads.row(item, 4)));
            let picture = pictures.row::<u8>(if crop.is_some() { 0 } else { item }, rows * columns * depth);
            let size = crop.as_ref().map_or([columns, rows], |crop| crop.size);
            let filled = widths.all::<i32>().get(item).map_or(width, |&wanted| (wanted.max(0) as usize).min(width));
            let taps = &mut taps[..filled];
            taps.iter_mut().enumerate().for_each(|(index, it)| *it = tap(index, size[0], filled));
            // Source row `y` lies in half `y % 2` of `resized`.
            let mut held = [usize::MAX; 2];
            for unit in units.start.max(item * height)..units.end.min((item + 1) * height) {
                let [top, bottom, weight] = tap(unit % height, size[1], height);
                let ys = [top as usize, bottom as usize];
                for y in ys.into_iter().filter(|&y| std::mem::replace(&mut held[y % 2], y) != y) {
                    let target = resized[y % 2 * width * C..].as_chunks_mut::<C>().0;
                    match &crop {
                        Some(crop) => resize_row(taps, target, |x| {
                            self.bicubic(picture, sources, crop.place([x, y], [columns, rows]))
                        }),
                        None => {
                            let row = &picture[y * columns * depth..][..columns * depth];
                            resize_row(taps, target, |x| sources.map(|source| row[x * depth + source].into()))
                        }
                    }
                }
                let [upper, lower] = ys.map(|y| resized[y % 2 * width * C..].as_chunks::<C>().0);
                let (values, padding) = outputs.next().expect("each unit has a row").split_at_mut(filled * C);
                for ((values, upper), lower) in values.as_chunks_mut::<C>().0.iter_mut().zip(upper).zip(lower) {
                    for c in 0..C {
                        let sum = (((2048 - weight as i32) * upper[c]) >> 16) + ((weight as i32 * lower[c]) >> 16);
                        values[c] = ((sum + 2) >> 2) as f32 * channels[c].gain + channels[c].offset;
                    }
                }
                padding.fill(0.0);
            }
        }
    }
}

/// Asks for each pixel at most once.
#[inline(always)]
fn resize_row<const C: usize>(taps: &[[u32; 3]], target: &mut [[i32; C]], pixel: impl Fn(usize) -> [i32; C]) {
    let (mut held, mut left, mut right) = ([u32::MAX; 2], [0; C], [0; C]);
    for (&[first, second, weight], target) in taps.iter().zip(target) {
        if first != held[0] {
            left = if first == held[1] { right } else { pixel(first as usize) };
        }
        if second != held[1] {
            right = if second == first { left } else { pixel(second as usize) };
        }
        held = [first, second];
        *target = from_fn(|c| ((2048 - weight as i32) * left[c] + weight as i32 * right[c]) >> 4);
    }
}

impl Checked for CropResize {
    fn extent(&self) -> Extent {
        Extent::new(self.to[0] * self.to[1], self.to[2] * if self.inputs > 1 { 80 } else { 15 })
    }

    fn scratch_bytes(&self) -> [usize; 2] {
        [size_of::<[u32; 3]>() * self.to[2], 2 * size_of::<i32>() * self.to[2] * self.to[3]]
    }

    fn run(&self, units: Range<usize>, share: Share<'_>) -> Result<()> {
        [Self::rows::<1>, Self::rows::<2>, Self::rows::<3>, Self::rows::<4>][self.channels.len() - 1](
            self, units, share,
        );
        Ok(())
    }
}
