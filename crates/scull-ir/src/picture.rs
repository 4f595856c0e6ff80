//! The operator that makes a model's input of a picture's bytes.

use crate::Dim;

/// Crops, resizes and normalises. Crop and resize each give whole numbers from 0 to 255, nearly always those of OpenCV's
/// bicubic `warpPerspective` and bilinear `resize`, which models are trained behind. Every device gives the same ones: each f32
/// operation below is rounded in the order written, and `>>` rounds down.
///
/// **Crop.** A quad has the `x, y` of `p0` to `p3`: the top left, top right, bottom right and bottom left. The crop's width
/// is the longer of `p1 - p0` and `p2 - p3`, and its height that of `p3 - p0` and `p2 - p1`: each `sqrt(x x + y y)`, rounded
/// down, at least 1 (NaN too) and at most [`CropResize::MAX_SIDE`]. With `a x b = a.x b.y - b.x a.y`, `s = (p0 - p1) + (p2 - p3)`,
/// `d = p1 - p2`, `e = p3 - p2`, `g = (s x e) / (d x e)` and `h = (d x s) / (d x e)`, the pixel at the fractions `u` of the width and
/// `v` of the height lies at `p0 + (((p1 - p0) (1 + g)) u + ((p3 - p0) (1 + h)) v) / ((g u + h v) + 1)`. That is clamped to
/// `-2..=size + 1`, with NaN as -2, and rounded to 32nds, ties to even. Its 4 x 4 neighbours, with the edge repeated, are weighed
/// with Keys' cubic for `a = -3/4`. The weights are rounded to 2048ths, halves up, and the second takes what the others leave.
/// The sum is rounded likewise, and saturated.
///
/// **Resize.** Index `i` of `out` lies at `((2 i + 1) in - out) / (2 out)`, divided in f64, rounded to f32 and then to 2048ths,
/// ties to even. In each of two rows, with the edge repeated, `r` is the sum of two pixels times their weights, `>> 4`. With the
/// rows' weights `w`, the result is `((w0 r0 >> 16) + (w1 r1 >> 16) + 2) >> 2`. A crop fills as many columns as its entry in
/// `widths`, clamped to `0..=width`, and the rest of the output is zero.
#[derive(Clone, Debug, PartialEq)]
pub struct CropResize {
    pub height: Dim,
    pub width: Dim,
    /// Those of the result: one to [`CropResize::MAX_CHANNELS`].
    pub channels: Vec<Channel>,
}

impl CropResize {
    pub const MAX_CHANNELS: usize = 4;
    /// Of a picture, a crop and a result. It keeps positions in 32nds exact in f32.
    pub const MAX_SIDE: usize = 500_000;
}

/// `gain` times the picture's channel `source`, plus `offset`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Channel {
    pub source: usize,
    pub gain: f32,
    pub offset: f32,
}
