//! Finds the lines of a page.

use std::path::Path;

use scull::hosting::ensure;
use scull::{DType, Model, Options, Result, Tensor};

use crate::package::{Order, Package};
use crate::picture::{Placed, size_input};
use crate::{LimitType, Settings};

/// The detector's sizes are multiples of this.
const STEP: usize = 32;
/// A page is cut into strips if as a whole it would get less than this share of their resolution.
const LEAST_SHARE: f64 = 0.75;

pub(crate) struct Detector {
    pub model: Model,
}

/// The size of a page's map, and the longest part of it that one run makes.
#[derive(Debug, PartialEq)]
struct Plan {
    size: [usize; 2],
    strip: usize,
}

impl Plan {
    fn new(page: [usize; 2], settings: &Settings) -> Self {
        let (limit, most) = (settings.text_det_limit_side_len as f64, settings.text_det_max_side_limit as f64);
        let shorter = page[0].min(page[1]) as f64;
        let longer = page[0].max(page[1]) as f64;
        let ratio = match settings.text_det_limit_type {
            LimitType::Min => (limit / shorter).max(1.0),
            LimitType::Max => (limit / longer).min(1.0),
            LimitType::ResizeLong => limit / longer,
        };
        let size = page.map(|side| (side as f64 * ratio).trunc());
        let (shorter, longer) = (size[0].min(size[1]), size[0].max(size[1]));
        // A strip has the resolution of a page that is twice as long as it is wide, and is never enlarged for that.
        let (whole, in_strips) = ((most / longer).min(1.0), (most / (2.0 * shorter)).min(1.0 / ratio.max(1.0)));
        let is_cut = whole < LEAST_SHARE * in_strips && most >= 16.0 * STEP as f64;
        let reduction = if is_cut { in_strips } else { whole };
        let size =
            size.map(|side| (((side * reduction).trunc() / STEP as f64).round_ties_even() as usize).max(1) * STEP);
        Self { size, strip: if is_cut { most as usize / STEP * STEP } else { usize::MAX } }
    }
}

impl Detector {
    pub fn load(model: &Path, options: &Options) -> Result<Self> {
        let package = Package::open("the detector", model, Some("DBPostProcess"))?;
        let model = package.load(options.clone(), package.normalized(Order::Bgr)?.size_per_run())?;
        let is_map = matches!(model.outputs()[0].shape[..], [_, None | Some(1), _, _]) && model.inputs().len() == 2;
        ensure!(is_map, Model, "{}: it does not make a map of scores of one picture", package.label);
        Ok(Self { model })
    }

    fn run(&self, page: &Placed, size: [usize; 2]) -> Result<Tensor> {
        let map = page.run(&self.model, vec![size_input(size)?])?.swap_remove(0);
        ensure!(map.shape() == [1, 1, size[1], size[0]], Model, "the detector's map has the shape {:?}", map.shape());
        Ok(map)
    }

    /// The score of each pixel, `[1, 1, height, width]`.
    pub fn map(&self, page: &Placed, settings: &Settings) -> Result<Tensor> {
        let Plan { size, strip } = Plan::new(page.picture.size(), settings);
        let axis = usize::from(size[1] > size[0]);
        if size[axis] <= strip {
            return self.run(page, size);
        }
        // Neighbours overlap by two margins, and each gives the half that is further from its own end.
        let (margin, length) = (strip / 16, page.picture.size()[axis]);
        let count = (size[axis] - 2 * margin).div_ceil(strip - 2 * margin);
        let mut part = size;
        part[axis] = ((size[axis] - 2 * margin).div_ceil(count) + 2 * margin).next_multiple_of(STEP);
        let mut map = Tensor::zeros(DType::F32, &[1, 1, size[1], size[0]])?;
        let whole = map.as_slice_mut::<f32>()?;
        for index in 0..count {
            let start = (size[axis] - part[axis]) * index / (count - 1);
            let [from, to] = [start, start + part[axis]].map(|at| (at * length + size[axis] / 2) / size[axis]);
            let scores = self.run(&Placed::new(page.picture.strip(axis, from, to - from)?, &self.model)?, part)?;
            let (mut offset, mut skipped) = ([0; 2], [0; 2]);
            (offset[axis], skipped[axis]) = (start, if index == 0 { 0 } else { margin });
            for (row, scores) in scores.as_slice::<f32>()?.chunks_exact(part[0]).enumerate().skip(skipped[1]) {
                let target = &mut whole[(offset[1] + row) * size[0] + offset[0]..][..part[0]];
                target[skipped[0]..].copy_from_slice(&scores[skipped[0]..]);
            }
        }
        Ok(map)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn usual_pages_get_paddleocrs_sizes() {
        let sizes = [[1200, 1700], [1232, 48], [4960, 7016], [1, 1], [1500, 5000], [20, 3000]];
        let expected = [[1216, 1696], [1632, 64], [2816, 4000], [64, 64], [1216, 4000], [32, 4000]];
        assert_eq!(
            sizes.map(|page| Plan::new(page, &Settings::default())),
            expected.map(|size| Plan { size, strip: usize::MAX })
        );
        let at_most =
            Settings { text_det_limit_type: LimitType::Max, text_det_limit_side_len: 960, ..Settings::default() };
        assert_eq!(Plan::new([1200, 1700], &at_most).size, [672, 960]);
    }

    #[test]
    fn a_long_page_keeps_its_resolution() {
        let plan = |page| Plan::new(page, &Settings::default());
        assert_eq!(plan([600, 12_000]), Plan { size: [608, 12_000], strip: 4000 });
        assert_eq!(plan([30_000, 4000]), Plan { size: [15_008, 1984], strip: 4000 });
    }
}
