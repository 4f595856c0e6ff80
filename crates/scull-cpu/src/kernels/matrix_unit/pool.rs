//! Max pooling of bf16, in integers, written for the compiler to vectorise.

use crate::kernels::window::WindowRun;

const NEGATIVE_INFINITY: u16 = 0xff80;

/// The run's values are pairs, in whole strips of `WIDTH` columns, and it has a tap.
///
/// # Safety
/// Everything that `run` describes must be valid.
#[inline(always)]
pub(crate) unsafe fn pool<const WIDTH: usize>(run: &WindowRun) {
    let whole = run.pixels - run.pixels % 4;
    // SAFETY: the caller's promise.
    unsafe {
        for channel in (0..run.channels).step_by(WIDTH / 2) {
            for pixel in (0..whole).step_by(4) {
                strips::<WIDTH, 4>(run, pixel, channel);
            }
            for pixel in whole..run.pixels {
                strips::<WIDTH, 1>(run, pixel, channel);
            }
        }
    }
}

/// One strip of each of `COUNT` pixels.
#[inline(always)]
unsafe fn strips<const WIDTH: usize, const COUNT: usize>(run: &WindowRun, first: usize, channel: usize) {
    // As signed numbers, positive values and NaNs are in order. As unsigned ones, negative ones come last and backwards.
    let mut extremes = [([i16::MIN; WIDTH], [u16::MAX; WIDTH], [0; WIDTH]); COUNT];
    for tap in run.taps {
        for (pixel, (signed, least, most)) in (first..).zip(&mut extremes) {
            // SAFETY: see `pool`.
            let values = unsafe { *tap.pixel.add(pixel * run.step + channel).cast::<[u16; WIDTH]>() };
            for lane in 0..WIDTH {
                signed[lane] = signed[lane].max(values[lane].cast_signed());
                least[lane] = least[lane].min(values[lane]);
                most[lane] = most[lane].max(values[lane]);
            }
        }
    }
    for (pixel, (signed, least, mut most)) in (first..).zip(extremes) {
        for lane in 0..WIDTH {
            let largest = if signed[lane] < 0 { least[lane] } else { signed[lane].cast_unsigned() };
            most[lane] = if most[lane] > NEGATIVE_INFINITY { most[lane] } else { largest };
        }
        // SAFETY: see `pool`.
        unsafe { *run.output.at(pixel, channel).cast() = most };
    }
}

#[cfg(test)]
mod tests {
    use half::bf16;

    use super::*;
    use crate::kernels::Rows;
    use crate::kernels::window::{Combine, Tap};

    #[test]
    fn the_largest_is_kept_and_so_is_any_nan() {
        let (mut random, special) = (fastrand::Rng::with_seed(0), [0, 0x8000, 0x7f80, 0xff80, 0x7fc0, 0xffc0, 0xff81]);
        for count in (1..5).cycle().take(2000) {
            let mut draw = |_| if random.bool() { special[random.usize(..special.len())] } else { random.u16(..) };
            let (pixels, mut found) =
                (Vec::from_iter((0..count).map(|_| std::array::from_fn::<_, 8, _>(&mut draw))), [0f32; 4]);
            let tap = |pixel: &[u16; 8]| Tap { pixel: pixel.as_ptr().cast(), weights: std::ptr::null(), factor: 1.0 };
            let (taps, output) = (&Vec::from_iter(pixels.iter().map(tap)), Rows::new(found.as_mut_ptr(), 0));
            // SAFETY: the taps and the output have eight values each.
            unsafe { pool::<8>(&WindowRun { combine: Combine::Max, taps, step: 0, channels: 4, output, pixels: 1 }) };
            for lane in 0..8 {
                let values = pixels.iter().map(|pixel| bf16::from_bits(pixel[lane]).to_f32());
                let expected = values.reduce(|a, b| if a.is_nan() || a > b { a } else { b }).unwrap();
                let found = bf16::from_bits((found[lane / 2].to_bits() >> (lane % 2 * 16)) as u16).to_f32();
                assert!(found == expected || (found.is_nan() && expected.is_nan()), "{found} for {pixels:x?}");
            }
        }
    }
}
