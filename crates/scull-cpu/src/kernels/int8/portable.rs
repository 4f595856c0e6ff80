//! Integer products in plain Rust, for any CPU.

use super::depthwise::PairLanes;
use super::tile::Lanes;
use super::{PANEL, integer_kernels};

integer_kernels!(
    KERNELS, "portable", #[inline(never)], Portable, [2, 4],
    density: 2, narrow: None, look_up: super::bytes::look_up
);

#[derive(Clone, Copy)]
struct Portable([i32; PANEL]);

impl Lanes for Portable {
    const FUSES: bool = false;

    #[inline(always)]
    unsafe fn load(from: *const i32) -> Self {
        // SAFETY: the caller's promise.
        Self(unsafe { from.cast::<[i32; PANEL]>().read_unaligned() })
    }

    #[inline(always)]
    unsafe fn store(self, to: *mut i32) {
        // SAFETY: the caller's promise.
        unsafe { to.cast::<[i32; PANEL]>().write_unaligned(self.0) }
    }

    #[inline]
    fn add_products(mut self, left: u32, weights: Self) -> Self {
        for (sum, weights) in self.0.iter_mut().zip(weights.0) {
            let product = |byte: u32| (weights << (24 - 8 * byte) >> 24) * (left >> (8 * byte) & 0xff) as i32;
            *sum = sum.wrapping_add(product(0) + product(1) + product(2) + product(3));
        }
        self
    }
}

impl PairLanes for Portable {
    #[inline(always)]
    fn pairs([first, second]: [[u8; PANEL]; 2], flip: u8, zero: u8) -> Self {
        let centred = |byte: u8| i32::from(byte ^ flip) - i32::from(zero);
        Self(std::array::from_fn(|lane| centred(first[lane]) & 0xffff | centred(second[lane]) << 16))
    }

    #[inline]
    fn add_pair_products(mut self, values: Self, weights: Self) -> Self {
        for (sum, (x, w)) in self.0.iter_mut().zip(values.0.into_iter().zip(weights.0)) {
            *sum += (x << 16 >> 16) * (w << 16 >> 16) + (x >> 16) * (w >> 16);
        }
        self
    }
}
