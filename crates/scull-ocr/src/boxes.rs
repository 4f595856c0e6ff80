//! From a detector's map of scores to boxes in reading order, as PaddleOCR's `DBPostProcess` and `SortQuadBoxes` do.

use std::ops::Range;

use crate::Settings;
use crate::geometry::{Point, Quad};

const LEAST_SIDE: f32 = 3.0;

pub(crate) struct Map<'a> {
    pub scores: &'a [f32],
    pub width: usize,
}

struct Run {
    row: usize,
    columns: Range<usize>,
    /// An earlier run of the same region, or itself.
    parent: usize,
}

fn root(runs: &mut [Run], mut run: usize) -> usize {
    while runs[run].parent != run {
        runs[run].parent = runs[runs[run].parent].parent;
        run = runs[run].parent;
    }
    run
}

/// The first column from `start` that is text, or is not. It passes over whole blocks, which the compiler vectorises.
fn next_change(row: &[f32], start: usize, threshold: f32, is_text: bool) -> usize {
    let differs = |score: &f32| (*score > threshold) != is_text;
    let blocks = row[start..].as_chunks::<32>().0.iter();
    let start = start + 32 * blocks.take_while(|block| block.iter().fold(true, |all, it| all & differs(it))).count();
    start + row[start..].iter().take_while(|score| differs(score)).count()
}

impl Map<'_> {
    fn height(&self) -> usize {
        self.scores.len() / self.width
    }

    /// For each region of text pixels, which may touch by a corner, the ends of its rows.
    fn regions(&self, threshold: f32) -> impl Iterator<Item = Vec<Point>> + use<> {
        let (mut runs, mut above) = (Vec::<Run>::new(), 0);
        for (row, scores) in self.scores.chunks_exact(self.width).enumerate() {
            let (first, mut start) = (runs.len(), next_change(scores, 0, threshold, true));
            while start < self.width {
                let (own, end) = (runs.len(), next_change(scores, start, threshold, false));
                runs.push(Run { row, columns: start..end, parent: own });
                above += runs[above..first].iter().take_while(|run| run.columns.end < start).count();
                let touching = runs[above..first].iter().take_while(|run| run.columns.start <= end).count();
                for other in above..above + touching {
                    let (a, b) = (root(&mut runs, own), root(&mut runs, other));
                    runs[a.max(b)].parent = a.min(b);
                }
                start = next_change(scores, end, threshold, true);
            }
            above = first;
        }
        let mut regions = vec![Vec::new(); runs.len()];
        for index in 0..runs.len() {
            let (region, Run { row, columns, .. }) = (root(&mut runs, index), &runs[index]);
            regions[region].extend([columns.start, columns.end - 1].map(|column| [column as i32, *row as i32]));
        }
        regions.into_iter().filter(|points| !points.is_empty())
    }

    /// Over the pixels of a quad and its outline, with its corners cut to whole numbers.
    fn mean(&self, quad: &Quad) -> f32 {
        let corners = quad.0.map(|corner| corner.map(f32::trunc));
        let (top, bottom) =
            corners.iter().fold((f32::MAX, 0.0), |(top, bottom), it| (top.min(it[1]), it[1].max(bottom)));
        let (mut sum, mut count) = (0.0, 0);
        for row in top as usize..self.height().min(bottom as usize + 1) {
            let (y, mut left, mut right) = (row as f32, f32::MAX, f32::MIN);
            for (&[x0, y0], &[x1, y1]) in corners.iter().zip(corners.iter().cycle().skip(1)) {
                if y < y0.min(y1) || y > y0.max(y1) {
                    continue;
                }
                // A flat edge has a run of pixels in this row, and a steep one has one.
                let reach = ((x1 - x0) / (y1 - y0)).abs().max(1.0) / 2.0 - 0.5;
                let middle = if y0 == y1 { x0 } else { x0 + (y - y0) * (x1 - x0) / (y1 - y0) };
                (left, right) =
                    (left.min((middle - reach).max(x0.min(x1))), right.max((middle + reach).min(x0.max(x1))));
            }
            let end = self.width.min((right.round() + 1.0) as usize);
            let scores = &self.scores[row * self.width..][end.min(left.round() as usize)..end];
            let (blocks, rest) = scores.as_chunks::<8>();
            let lanes =
                blocks.iter().fold([0.0; 8], |sums, block| std::array::from_fn(|lane| sums[lane] + block[lane]));
            sum += f64::from(lanes.iter().chain(rest).sum::<f32>());
            count += scores.len();
        }
        (sum / count.max(1) as f64) as f32
    }

    /// In the coordinates of a page with this width and height.
    pub fn boxes(&self, page: [usize; 2], settings: &Settings) -> Vec<[Point; 4]> {
        let scales = [page[0] as f64 / self.width as f64, page[1] as f64 / self.height() as f64];
        let on_page = |corner: [f32; 2]| {
            [0, 1].map(|axis| {
                ((f64::from(corner[axis]) * scales[axis]).round_ties_even() as i32).clamp(0, page[axis] as i32)
            })
        };
        let found = self.regions(settings.text_det_thresh).filter_map(|region| {
            let (quad, _) = Quad::around(region).filter(|&(_, side)| side >= LEAST_SIDE)?;
            let is_text = self.mean(&quad) >= settings.text_det_box_thresh;
            let (quad, side) = Quad::around(is_text.then(|| quad.unclipped(settings.text_det_unclip_ratio))?)?;
            (side >= LEAST_SIDE + 2.0).then(|| quad.0.map(on_page))
        });
        in_reading_order(found.collect())
    }
}

/// From the top, and from the left among boxes whose tops are close: within 10 pixels, or a quarter of a large box.
fn in_reading_order(mut boxes: Vec<[Point; 4]>) -> Vec<[Point; 4]> {
    boxes.sort_by_key(|corners| (corners[0][1], corners[0][0]));
    let is_before = |a: &[Point; 4], b: &[Point; 4]| {
        let side = |it: &[Point; 4]| (it[3][1] - it[0][1]).min(it[1][0] - it[0][0]);
        (a[0][1] - b[0][1]).abs() < (side(a).min(side(b)) / 4).max(10) && a[0][0] < b[0][0]
    };
    for last in 1..boxes.len() {
        let passed = boxes[..last].iter().rev().take_while(|earlier| is_before(&boxes[last], earlier)).count();
        boxes[last - passed..=last].rotate_right(1);
    }
    boxes
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each rectangle is its columns, its rows and its score.
    fn boxes_of(rectangles: &[(Range<usize>, Range<usize>, f32)], page: [usize; 2]) -> Vec<[Point; 4]> {
        let mut scores = vec![0.0; 400 * 200];
        for (columns, rows, score) in rectangles {
            rows.clone().for_each(|row| scores[row * 400..][columns.clone()].fill(*score));
        }
        Map { scores: &scores, width: 400 }.boxes(page, &Settings::default())
    }

    #[test]
    fn boxes_are_widened_scaled_and_kept_on_the_page() {
        let found = boxes_of(&[(20..141, 30..55, 0.9), (279..400, 175..200, 0.9)], [800, 400]);
        assert_eq!(
            found,
            [[[10, 30], [310, 30], [310, 138], [10, 138]], [[528, 320], [800, 320], [800, 400], [528, 400]]]
        );
    }

    #[test]
    fn faint_and_thin_regions_are_dropped() {
        assert_eq!(
            boxes_of(&[(20..141, 30..55, 0.55), (20..141, 80..83, 1.0), (9..10, 9..10, f32::NAN)], [400, 200]),
            [[[0; 2]; 4]; 0]
        );
    }

    #[test]
    fn a_row_is_read_from_the_left_although_its_tops_differ() {
        let found = boxes_of(&[(200..260, 20..30, 1.0), (20..80, 26..36, 1.0), (10..70, 60..70, 1.0)], [400, 200]);
        assert_eq!(Vec::from_iter(found.iter().map(|corners| corners[0][0])), [14, 194, 4]);
    }

    #[test]
    fn a_page_may_have_thousands_of_boxes() {
        let scores = Vec::from_iter((0..600 * 600).map(|at| f32::from(at % 12 < 8 && at / 600 % 12 < 6)));
        assert_eq!(Map { scores: &scores, width: 600 }.boxes([600, 600], &Settings::default()).len(), 2500);
    }

    #[test]
    fn regions_are_those_of_a_flood_fill() {
        let mut random = fastrand::Rng::with_seed(0);
        for _ in 0..100 {
            let (width, height, density) = (random.i32(1..90), random.i32(1..20), random.f32());
            let scores = Vec::from_iter((0..width * height).map(|_| f32::from(random.f32() < density)));
            let mut left: std::collections::BTreeSet<Point> = (0..width * height)
                .filter(|&at| scores[at as usize] > 0.0)
                .map(|at| [at % width, at / width])
                .collect();
            for ends in (Map { scores: &scores, width: width as usize }).regions(0.5) {
                let (before, mut front) = (left.len(), vec![ends[0]]);
                while let Some([x, y]) = front.pop() {
                    front.extend((0..9).map(|k| [x + k % 3 - 1, y + k / 3 - 1]).filter(|point| left.remove(point)));
                }
                assert!(ends.iter().all(|end| !left.contains(end)));
                assert_eq!(
                    before - left.len(),
                    ends.chunks(2).map(|run| (run[1][0] - run[0][0] + 1) as usize).sum::<usize>()
                );
            }
            assert!(left.is_empty());
        }
    }
}
