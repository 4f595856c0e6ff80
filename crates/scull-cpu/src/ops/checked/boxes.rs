//! The operators of object detection.

use std::ops::Range;

use scull_ir::Result;

use super::index::checked_index;
use super::order::{float_key, least};
use super::{Site, polygons};
use crate::task::Extent;
use crate::task::checked::{Checked, Share};

/// Units are the classes of all images.
pub(super) struct Nms {
    settings: scull_ir::Nms,
    /// Images, classes and boxes.
    sizes: [usize; 3],
    /// The numbers of one box or polygon.
    width: usize,
    candidates: usize,
    count: usize,
}

impl Nms {
    pub fn new(site: &Site, settings: scull_ir::Nms) -> Self {
        let (shape, count) = (site.input_shape(1), site.sizes.size(settings.count));
        let candidates = site.sizes.size(settings.candidates).min(shape[2]);
        Self { settings, sizes: [shape[0], shape[1], shape[2]], width: site.input_shape(0)[2], candidates, count }
    }

    /// In f32 and in the order of Paddle and ONNX Runtime, so that boxes at the threshold go the same way.
    fn overlap(&self, a: &[f32], b: &[f32]) -> f32 {
        if a.len() > 4 {
            return polygons::overlap(a.as_chunks().0, b.as_chunks().0);
        }
        let [a, b] = [a, b].map(|own| [own[0], own[1], own[2], own[3]]);
        let margin = self.settings.margin;
        let area = |[left, top, right, bottom]: [f32; 4]| (right - left + margin) * (bottom - top + margin);
        let common = [a[0].max(b[0]), a[1].max(b[1]), a[2].min(b[2]), a[3].min(b[3])];
        let apart = common[2] < common[0] || common[3] < common[1];
        if apart { 0.0 } else { area(common) / (area(a) + area(b) - area(common)) }
    }
}

impl Checked for Nms {
    fn extent(&self) -> Extent {
        let [images, classes, boxes] = self.sizes;
        Extent::new(images * classes, 2 * boxes + 20 * self.candidates)
    }

    fn scratch_bytes(&self) -> [usize; 2] {
        [size_of::<[u64; 2]>() * (2 * self.candidates + 1), (4 * self.width).saturating_mul(self.count)]
    }

    fn run(&self, units: Range<usize>, share: Share<'_>) -> Result<()> {
        let Share { inputs: [boxes, scores, thresholds, _], mut output, scratch: [mut room, mut kept] } = share;
        let (thresholds, room, kept) = (thresholds.all::<f64>(), room.all_mut(), kept.all_mut::<f32>());
        let [_, classes, length] = self.sizes;
        for (unit, output) in units.zip(output.all_mut::<i64>().chunks_exact_mut(self.count)) {
            let (boxes, scores) =
                (boxes.row::<f32>(unit / classes, length * self.width), scores.row::<f32>(unit, length));
            let passing = scores.iter().map(|&score| f64::from(score)).zip(0..).filter(|entry| entry.0 > thresholds[0]);
            let order = least(passing.map(|(score, index)| [!float_key(score), index]), self.candidates, room);
            let (mut found, mut threshold) = (0, thresholds[1] as f32);
            for &[_, index] in order {
                let corners = &boxes[index as usize * self.width..][..self.width];
                let mut overlaps = kept.chunks_exact(self.width).take(found).map(|other| self.overlap(corners, other));
                if !overlaps.any(|overlap| overlap > threshold || (overlap.is_nan() && self.settings.drop_degenerate)) {
                    kept[found * self.width..][..self.width].copy_from_slice(corners);
                    output[found] = index as i64;
                    threshold *= if threshold > 0.5 { self.settings.decay } else { 1.0 };
                    found += 1;
                    if found == self.count {
                        break;
                    }
                }
            }
            output[found..].fill(-1);
        }
        Ok(())
    }
}

/// Units are cells. Samples lie on a grid, so each pixel's weight is a product of one for its row and its column.
pub(super) struct RegionPool {
    pool: scull_ir::RegionPool,
    shape: Vec<usize>,
    regions: usize,
}

impl RegionPool {
    pub fn new(site: &Site, pool: scull_ir::RegionPool) -> Self {
        Self { pool, shape: site.input_shape(0), regions: site.input_shape(2)[0] }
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

impl Checked for RegionPool {
    fn extent(&self) -> Extent {
        Extent::new(self.regions * self.pool.height * self.pool.width, 200 + 8 * self.shape[3])
    }

    fn scratch_bytes(&self) -> [usize; 2] {
        [1, 2].map(|axis| size_of::<f32>() * self.shape[axis])
    }

    fn run(&self, units: Range<usize>, share: Share<'_>) -> Result<()> {
        let Share { inputs: [x, regions, images, _], mut output, scratch: [mut down, mut across] } = share;
        let (down, across, scull_ir::RegionPool { height, width, .. }) = (down.all_mut(), across.all_mut(), self.pool);
        for (unit, sums) in units.zip(output.all_mut::<f32>().chunks_exact_mut(self.shape[3])) {
            let region = unit / (height * width);
            let corners = regions.row::<f32>(region, 4);
            let image = checked_index(images.all::<i64>()[region].into(), self.shape[0])?;
            let rows = self.weigh([corners[1], corners[3]], unit / width % height, height, down);
            let columns = self.weigh([corners[0], corners[2]], unit % width, width, across);
            sums.fill(0.0);
            for row in rows.filter(|&row| down[row] != 0.0) {
                for column in columns.clone().filter(|&column| across[column] != 0.0) {
                    let pixel = (image * self.shape[1] + row) * self.shape[2] + column;
                    let (values, weight) = (x.row::<f32>(pixel, self.shape[3]), down[row] * across[column]);
                    sums.iter_mut().zip(values).for_each(|(sum, value)| *sum += weight * value);
                }
            }
        }
        Ok(())
    }
}
