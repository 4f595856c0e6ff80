//! Guards the convolutions that mix neighbouring pixels before they multiply, and take them apart afterwards.
//!
//! An output of theirs then carries the rounding errors of pixels that it never reads. That is harmless while those are about
//! as large as the pixels that it does read. Where they are not, as at a NaN, an outlier or the edge of a hole in a mask, the
//! outputs are computed again by the plain method.

use scull_ir::{Result, Tensor};

/// A filter or a channel whose weights are all this much smaller than the largest is dead.
pub(super) const DEAD: f32 = 1e-6;

/// Whether an output may share a computation with other pixels. Each argument is an energy, a sum of squares: that of the
/// output's own inputs, and that of all that were mixed. Their sizes may differ 32-fold, which costs five bits.
pub(super) fn is_even(own: f32, mixed: f32) -> bool {
    // Beyond this range the squares or the transforms underflow or overflow.
    mixed <= 1024.0 * own && own > 1e-24 && mixed < 1e30
}

/// For each channel of `[filters, taps.., channels]` weights, its largest weight over the largest of all. That is what a pixel's
/// value counts for in an energy.
///
/// `None` if no guard on pixels would do: an infinite weight reaches other outputs, and an input under a weight of zero must
/// not count as read.
pub(super) fn channel_gains(weights: &Tensor) -> Result<Option<Vec<f32>>> {
    let (values, shape) = (weights.as_slice::<f32>()?, weights.shape());
    let (channels, depth) = (shape[shape.len() - 1], values.len() / shape[0]);
    // The bits of sizes are in their order, with NaN above all.
    let size = |weight: &f32| weight.abs().to_bits();
    let mut peaks = vec![0; channels];
    for tap in values.chunks_exact(channels) {
        peaks.iter_mut().zip(tap).for_each(|(peak, weight)| *peak = size(weight).max(*peak));
    }
    let peak = f32::from_bits(peaks.iter().copied().max().unwrap_or(0));
    let gains: Vec<f32> = peaks.into_iter().map(|own| f32::from_bits(own) / peak).collect();
    let live = values.chunks_exact(depth).filter(|filter| filter.iter().any(|weight| weight.abs() > DEAD * peak));
    let zeros =
        |tap: &[f32]| tap.iter().zip(&gains).map(|(&w, &gain)| u32::from((w == 0.0) & (gain > DEAD))).sum::<u32>();
    let zeros: usize = live.flat_map(|filter| filter.chunks_exact(channels)).map(|tap| zeros(tap) as usize).sum();
    // A few come about by chance in a model that was stored in f16.
    Ok((peak < 1e12 && zeros <= values.len() >> 14).then_some(gains))
}

/// The runs of adjacent indices for which `fails` holds.
pub(super) fn runs(count: usize, fails: impl Fn(usize) -> bool) -> impl Iterator<Item = std::ops::Range<usize>> {
    let mut next = 0;
    std::iter::from_fn(move || {
        let start = (next..count).find(|&index| fails(index))?;
        let end = (start + 1..count).find(|&index| !fails(index)).unwrap_or(count);
        next = end + 1;
        Some(start..end)
    })
}
