//! Hulls and rectangles, in a picture's coordinates: `x` to the right, and `y` down.

use std::f64::consts::{PI, TAU};

pub(crate) type Point = [i32; 2];

/// The top left, top right, bottom right and bottom left corners.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Quad(pub [[f32; 2]; 4]);

/// Positive if the way from `a` over `b` to `c` turns clockwise.
fn turn(a: Point, b: Point, c: Point) -> i64 {
    let [[bx, by], [cx, cy]] = [b, c].map(|p| [0, 1].map(|axis| i64::from(p[axis]) - i64::from(a[axis])));
    bx * cy - by * cx
}

/// By Andrew's monotone chain, clockwise.
fn convex_hull(mut points: Vec<Point>) -> Vec<Point> {
    points.sort_unstable();
    points.dedup();
    let mut hull: Vec<Point> = Vec::new();
    for _ in 0..2 {
        let start = hull.len();
        for &point in &points {
            while matches!(hull[start..], [.., a, b] if turn(a, b, point) <= 0) {
                hull.pop();
            }
            hull.push(point);
        }
        hull.pop();
        points.reverse();
    }
    hull
}

/// By rotating calipers. Its corners are later cut to whole numbers, so the last bit decides a pixel for one box in 25. Hence
/// each step is rounded as in OpenCV 4.10, which PaddleOCR pins: to f32, and by way of a centre, a size and degrees.
fn least_rectangle(hull: &[Point]) -> ([[f32; 2]; 4], f32) {
    let at = |index: usize| hull[index % hull.len()].map(|value| value as f32);
    let minus = |a: [f32; 2], b: [f32; 2]| [a[0] - b[0], a[1] - b[1]];
    let turned = |quarters: usize, vector: [f32; 2]| (0..quarters).fold(vector, |[x, y], _| [y, -x]);
    let length = |[x, y]: [f32; 2]| f64::from(x).hypot(y.into());
    // The corners that the calipers touch: at first the top, right, bottom and left ones.
    let mut touched = [(1, 1), (0, -1), (1, -1), (0, 1)]
        .map(|(axis, sign)| (0..hull.len()).min_by_key(|&index| sign * hull[index][axis]).unwrap_or(0));
    let mut best = (f32::MAX, [0.0; 2], [0.0; 2], touched);
    for _ in hull {
        let edges = [0, 1, 2, 3].map(|side| turned(side, minus(at(touched[side] + 1), at(touched[side]))));
        let is_sooner = |a: [f32; 2], b: [f32; 2]| a[1] * b[0] - a[0] * b[1] < 0.0;
        let side = (1..4).fold(0, |soonest, side| if is_sooner(edges[side], edges[soonest]) { side } else { soonest });
        let [a, b] = edges[side].map(|value| value * (1.0 / length(edges[side])) as f32);
        touched[side] += 1;
        let (across, down) = (minus(at(touched[1]), at(touched[3])), minus(at(touched[2]), at(touched[0])));
        let size = [across[0] * a + across[1] * b, down[1] * a - down[0] * b];
        if size[0] * size[1] <= best.0 {
            best = (size[0] * size[1], [a, b], size, touched);
        }
    }
    let (_, [a, b], [width, height], [top, _, _, left]) = best;
    let (u, v, scale) = (a * at(left)[0] + b * at(left)[1], a * at(top)[1] - b * at(top)[0], 1.0 / (a * a + b * b));
    let (corner, across, down) = ([u * a - v * b, a * v + b * u], [a * width, b * width], [-b * height, a * height]);
    let [x, y] = [0, 1].map(|axis| corner[axis] * scale + (across[axis] + down[axis]) * 0.5);
    let degrees = (f64::from(f64::from(across[1]).atan2(across[0].into()) as f32 * 180.0) / PI) as f32;
    let (sine, cosine) = (f64::from(degrees) * PI / 180.0).sin_cos();
    let ([sine, cosine], [width, height]) =
        ([sine, cosine].map(|it| it as f32 * 0.5), [across, down].map(|it| length(it) as f32));
    let [first, second] = [height, -height].map(|h| [x - sine * h - cosine * width, y + cosine * h - sine * width]);
    let opposite = |corner: [f32; 2]| [2.0 * x - corner[0], 2.0 * y - corner[1]];
    ([first, second, opposite(first), opposite(second)], width.min(height))
}

impl Quad {
    pub fn upright(left: f32, top: f32, width: f32, height: f32) -> Self {
        Self([[left, top], [left + width, top], [left + width, top + height], [left, top + height]])
    }

    /// The rectangle of least area around some points, with its shorter side. `None` if they lie on one line.
    pub fn around(points: Vec<Point>) -> Option<(Self, f32)> {
        let (first, mut hull) = (*points.first()?, convex_hull(points.clone()));
        // Of equal rectangles the last wins, so the start matters. OpenCV's follows the order of the points: a polygon's run
        // clockwise, and those of a region's contour do not.
        let start = hull.iter().position(|&point| point == first).unwrap_or(0) + usize::from(points.len() != 4);
        (hull.len() > 2).then(|| hull.rotate_left(start))?;
        let (mut corners, side) = least_rectangle(&hull);
        corners.sort_by(|a, b| a[0].total_cmp(&b[0]));
        let downwards = |a: [f32; 2], b: [f32; 2]| if b[1] > a[1] { [a, b] } else { [b, a] };
        let (left, right) = (downwards(corners[0], corners[1]), downwards(corners[2], corners[3]));
        Some((Self([left[0], right[0], right[1], left[1]]), side))
    }

    fn length(&self, from: usize, to: usize) -> f32 {
        let [x, y] = [0, 1].map(|axis| self.0[to][axis] - self.0[from][axis]);
        (x * x + y * y).sqrt()
    }

    /// The width and the height of its crop.
    pub fn size(&self) -> [usize; 2] {
        [self.length(0, 1).max(self.length(3, 2)) as usize, self.length(0, 3).max(self.length(1, 2)) as usize]
    }

    /// The quad whose crop is this one's, turned anticlockwise by quarters.
    pub fn turned(mut self, quarters: usize) -> Self {
        self.0.rotate_left(quarters);
        self
    }

    /// The outline of a rectangle that is widened by `ratio` times its area over its perimeter. As in Clipper, which
    /// PaddleOCR uses, corners are cut to whole numbers and become arcs that are within a quarter of a pixel.
    pub fn unclipped(&self, ratio: f64) -> Vec<Point> {
        let (width, height) = (f64::from(self.length(0, 1)), f64::from(self.length(0, 3)));
        let distance = ratio * width * height / (2.0 * (width + height));
        let corners = self.0.map(|corner| corner.map(|value| f64::from(value.trunc())));
        let outwards = |edge: usize| {
            let [x, y] = [0, 1].map(|axis| corners[(edge + 1) % 4][axis] - corners[edge % 4][axis]);
            (-x).atan2(y)
        };
        let steps = (PI / (1.0 - (0.25 / distance).min(0.25)).acos()).min(PI * distance).max(1.0);
        let mut outline = Vec::new();
        for (index, [x, y]) in corners.into_iter().enumerate() {
            let (from, to) = (outwards(index + 3), outwards(index));
            let count = (steps * (to - from).rem_euclid(TAU) / TAU).round().max(1.0) as u32;
            let angles = (0..count).map(|step| from + f64::from(step) * TAU / steps).chain([to]);
            outline
                .extend(angles.map(|it| [x + distance * it.cos(), y + distance * it.sin()].map(|v| v.round() as i32)));
        }
        outline
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn rounded(quad: Quad) -> [Point; 4] {
        quad.0.map(|corner| corner.map(|value| value.round() as i32))
    }

    #[test]
    fn a_tilted_rectangle_is_its_own_least() {
        let (quad, side) = Quad::around(vec![[40, 30], [10, 20], [37, 39], [7, 29], [20, 28]]).unwrap();
        assert_eq!(rounded(quad), [[10, 20], [40, 30], [37, 39], [7, 29]]);
        assert_eq!((quad.size(), (side * side).round()), ([31, 9], 90.0));
        assert_eq!(Quad::around(vec![[3, 3], [3, 3]]), None);
        assert_eq!(Quad::around(vec![[0, 0], [2, 2], [5, 5]]), None);
    }

    #[test]
    fn no_angle_gives_a_smaller_rectangle_around_random_points() {
        let mut random = fastrand::Rng::with_seed(0);
        for _ in 0..200 {
            let points = Vec::from_iter((0..random.usize(3..30)).map(|_| [random.i32(0..300), random.i32(0..60)]));
            let extent = |angle: f64| {
                let places = || points.iter().map(|p| f64::from(p[0]) * angle.cos() + f64::from(p[1]) * angle.sin());
                places().fold(f64::MIN, f64::max) - places().fold(f64::MAX, f64::min)
            };
            let areas =
                (0..3600).map(|step| f64::from(step) * PI / 7200.0).map(|it| extent(it) * extent(it + PI / 2.0));
            let (quad, least) = (Quad::around(points.clone()).unwrap().0, areas.fold(f64::MAX, f64::min));
            let area = f64::from(quad.length(0, 1) * quad.length(0, 3));
            assert!(area <= least + 0.1 && area >= least - 30.0, "{area} against {least}");
        }
    }

    #[test]
    fn a_box_grows_by_its_area_over_its_perimeter() {
        let outline = Quad::upright(20.0, 30.0, 120.0, 24.0).unclipped(1.5);
        assert_eq!(rounded(Quad::around(outline).unwrap().0), rounded(Quad::upright(5.0, 15.0, 150.0, 54.0)));
    }
}
