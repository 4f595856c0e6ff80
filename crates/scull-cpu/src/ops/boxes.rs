//! The operators of object detection.

use std::ops::Range;
use std::sync::Arc;

use super::Site;
use super::index::{Dense, checked_index};
use super::order::{float_key, least};
use crate::task::{Area, Extent, Scratch, Task, Worker};

/// Units are the classes of all images.
pub(super) struct Suppress {
    /// The boxes, the scores and the thresholds.
    inputs: [Dense; 3],
    output: Dense,
    settings: scull_ir::Suppress,
    /// Images, classes and boxes.
    sizes: [usize; 3],
    candidates: usize,
    count: usize,
    room: Area,
    kept: Area,
    scratch: Scratch,
}

impl Suppress {
    pub fn new(site: &Site, settings: scull_ir::Suppress) -> Self {
        let (shape, count, mut scratch) = (site.input_shape(1), site.sizes.size(settings.count), Scratch::default());
        let candidates = site.sizes.size(settings.candidates).min(shape[2]);
        Self {
            inputs: [0, 1, 2].map(|index| site.dense_input(index)),
            output: site.dense_output(),
            settings,
            sizes: [shape[0], shape[1], shape[2]],
            candidates,
            count,
            room: scratch.reserve::<[u64; 2]>(&[2 * candidates + 1]),
            kept: scratch.reserve::<[f32; 4]>(&[count]),
            scratch,
        }
    }

    /// In f32 and in the order of Paddle and ONNX Runtime, so that boxes at the threshold go the same way.
    fn overlap(&self, a: [f32; 4], b: [f32; 4]) -> f32 {
        let margin = self.settings.margin;
        let area = |[left, top, right, bottom]: [f32; 4]| (right - left + margin) * (bottom - top + margin);
        let common = [a[0].max(b[0]), a[1].max(b[1]), a[2].min(b[2]), a[3].min(b[3])];
        let apart = common[2] < common[0] || common[3] < common[1];
        if apart { 0.0 } else { area(common) / (area(a) + area(b) - area(common)) }
    }
}

impl Task for Suppress {
    fn extent(&self) -> Extent {
        let [images, classes, boxes] = self.sizes;
        Extent { scratch_bytes: self.scratch.bytes, ..Extent::new(images * classes, 2 * boxes + 20 * self.candidates) }
    }

    unsafe fn run(&self, units: Range<usize>, _: Range<usize>, worker: &Worker) {
        let ([boxes, scores, thresholds], [_, classes, length]) = (&self.inputs, self.sizes);
        for unit in units {
            // SAFETY: the caller's promise.
            let (boxes, scores, thresholds, output, room, kept) = unsafe {
                (
                    boxes.run::<f32>(worker, unit / classes, 4 * length).as_chunks::<4>().0,
                    scores.run::<f32>(worker, unit, length),
                    thresholds.run::<f64>(worker, 0, 2),
                    self.output.run_mut::<i64>(worker, unit, self.count),
                    worker.scratch_slice(self.room, 2 * self.candidates + 1),
                    worker.scratch_slice::<[f32; 4]>(self.kept, self.count),
                )
            };
            let passing = scores.iter().map(|&score| f64::from(score)).zip(0..).filter(|entry| entry.0 > thresholds[0]);
            let order = least(passing.map(|(score, index)| [!float_key(score), index]), self.candidates, room);
            let (mut found, mut threshold) = (0, thresholds[1] as f32);
            for &[_, index] in order {
                let corners = boxes[index as usize];
                let mut overlaps = kept[..found].iter().map(|&other| self.overlap(corners, other));
                if !overlaps.any(|overlap| overlap > threshold || (overlap.is_nan() && self.settings.drop_degenerate)) {
                    (kept[found], output[found]) = (corners, index as i64);
                    threshold *= if threshold > 0.5 { self.settings.decay } else { 1.0 };
                    found += 1;
                    if found == self.count {
                        break;
                    }
                }
            }
            output[found..].fill(-1);
        }
    }
}

/// Units are cells. Samples lie on a grid, so each pixel's weight is a product of one for its row and its column.
pub(super) struct RegionPool {
    /// The images, the regions and each region's image.
    inputs: [Dense; 3],
    output: Dense,
    pool: scull_ir::RegionPool,
    shape: Vec<usize>,
    regions: usize,
    /// By row, and by column.
    weights: [Area; 2],
    scratch: Scratch,
    origin: Arc<str>,
}

impl RegionPool {
    pub fn new(site: &Site, pool: scull_ir::RegionPool) -> Self {
        let (shape, mut scratch) = (site.input_shape(0), Scratch::default());
        Self {
            inputs: [0, 1, 2].map(|index| site.dense_input(index)),
            output: site.dense_output(),
            pool,
            regions: site.input_shape(2)[0],
            weights: [1, 2].map(|axis| scratch.reserve::<f32>(&[shape[axis]])),
            shape,
            scratch,
            origin: Arc::clone(&site.step.origin),
        }
    }

    /// Fills in the weights along one axis for cell `index` of `cells`, and gives the pixels that have any.
    fn weigh(&self, [start, end]: [f32; 2], index: usize, cells: usize, weights: &mut [f32]) -> Range<usize> {
        let (cell, size) = ((end - start) / cells as f32, weights.len());
        let adaptive = (cell.ceil() as usize).min(scull_ir::RegionPool::MAX_SAMPLES);
        let (count, mut touched) = (if self.pool.samples > 0 { self.pool.samples } else { adaptive }, (size, 0));
        weights.fill(0.0);
        for sample in 0..count {
            let place = start + index as f32 * cell + (sample as f32 + 0.5) * cell / count as f32;
            if (-1.0..=size as f32).contains(&place) {
                let (low, beyond) = ((place as usize).min(size - 1), place.max(0.0).fract());
                let high = (low + 1).min(size - 1);
                weights[low] += (1.0 - beyond) / count as f32;
                weights[high] += beyond / count as f32;
                touched = (touched.0.min(low), touched.1.max(high + 1));
            }
        }
        touched.0..touched.1
    }
}

impl Task for RegionPool {
    fn extent(&self) -> Extent {
        let cells = self.regions * self.pool.height * self.pool.width;
        Extent { scratch_bytes: self.scratch.bytes, ..Extent::new(cells, 200 + 8 * self.shape[3]) }
    }

    unsafe fn run(&self, units: Range<usize>, _: Range<usize>, worker: &Worker) {
        let ([x, regions, images], scull_ir::RegionPool { height, width, .. }) = (&self.inputs, self.pool);
        for unit in units {
            let region = unit / (height * width);
            // SAFETY: the caller's promise; the image's index is checked, and pixels come from `weigh`.
            unsafe {
                let (corners, image) = (regions.run::<f32>(worker, region, 4), images.run::<i64>(worker, region, 1)[0]);
                let Some(image) = checked_index(image.into(), self.shape[0], worker, &self.origin) else { return };
                let [down, across] = [0, 1].map(|axis| worker.scratch_slice(self.weights[axis], self.shape[axis + 1]));
                let rows = self.weigh([corners[1], corners[3]], unit / width % height, height, down);
                let columns = self.weigh([corners[0], corners[2]], unit % width, width, across);
                let sums = self.output.run_mut::<f32>(worker, unit, self.shape[3]);
                sums.fill(0.0);
                for row in rows.filter(|&row| down[row] != 0.0) {
                    for column in columns.clone().filter(|&column| across[column] != 0.0) {
                        let pixel = (image * self.shape[1] + row) * self.shape[2] + column;
                        let (values, weight) = (x.run::<f32>(worker, pixel, self.shape[3]), down[row] * across[column]);
                        sums.iter_mut().zip(values).for_each(|(sum, value)| *sum += weight * value);
                    }
                }
            }
        }
    }
}
