//! The intersection over union of two polygons.
//!
//! A polygon is the signed sum of the regions under its edges. So what two have in common is a sum over pairs of edges, of
//! the region under the lower one, and nothing needs clipping.

type Edge = [[f64; 2]; 2];

fn edges(corners: &[[f32; 2]]) -> impl Iterator<Item = Edge> {
    corners.iter().zip(corners.iter().cycle().skip(1)).map(|(p, q)| [p.map(f64::from), q.map(f64::from)])
}

fn under_both(a: Edge, b: Edge) -> f64 {
    let left = a[0][0].min(a[1][0]).max(b[0][0].min(b[1][0]));
    let right = a[0][0].max(a[1][0]).min(b[0][0].max(b[1][0]));
    if right <= left {
        return 0.0;
    }
    let heights = |[p, q]: Edge| [left, right].map(|x| p[1] + (q[1] - p[1]) * (x - p[0]) / (q[0] - p[0]));
    let (f, g) = (heights(a), heights(b));
    let (first, last) = (f[0] - g[0], f[1] - g[1]);
    let span = first.abs() + last.abs();
    let gap = if first * last < 0.0 { (first * first + last * last) / span } else { span };
    let sign = if (a[0][0] < a[1][0]) == (b[0][0] < b[1][0]) { 1.0 } else { -1.0 };
    sign * (right - left) * (f[0] + f[1] + g[0] + g[1] - gap) / 4.0
}

pub(super) fn overlap(a: &[[f32; 2]], b: &[[f32; 2]]) -> f32 {
    let extent = |own: &[[f32; 2]], axis: usize| {
        own.iter().fold((f32::MAX, f32::MIN), |(low, high), corner| (low.min(corner[axis]), high.max(corner[axis])))
    };
    if (0..2).map(|axis| (extent(a, axis), extent(b, axis))).any(|(a, b)| a.1 <= b.0 || b.1 <= a.0) {
        return 0.0;
    }
    let areas = [a, b].map(|own| edges(own).map(|[p, q]| p[0] * q[1] - q[0] * p[1]).sum::<f64>().abs() / 2.0);
    let common = edges(a).flat_map(|own| edges(b).map(move |other| under_both(own, other))).sum::<f64>().abs();
    if areas.contains(&0.0) { 0.0 } else { (common / (areas[0] + areas[1] - common)) as f32 }
}
