//! NEON: thirty-two registers of four lanes.

use std::arch::aarch64::*;

use super::{Arithmetic, Vector, intrinsics, operators};

#[derive(Clone, Copy)]
pub(crate) struct Neon(pub float32x4_t);

operators!(Neon: vaddq_f32, vsubq_f32, vmulq_f32, vdivq_f32);

impl Arithmetic for Neon {
    type Mask = uint32x4_t;

    intrinsics! {
        fn splat(value: f32) -> Self { Self(vdupq_n_f32(value)) }
        fn mul_add(self, factor: Self, addend: Self) -> Self { Self(vfmaq_f32(addend.0, self.0, factor.0)) }
        fn max(self, other: Self) -> Self { Self(vmaxq_f32(self.0, other.0)) }
        fn min(self, other: Self) -> Self { Self(vminq_f32(self.0, other.0)) }
        fn abs(self) -> Self { Self(vabsq_f32(self.0)) }
        fn low_bits_to_exponent(self) -> Self {
            Self(vreinterpretq_f32_u32(vshlq_n_u32::<23>(vreinterpretq_u32_f32(self.0))))
        }
        fn less(self, other: Self) -> uint32x4_t { vcltq_f32(self.0, other.0) }
        fn select(mask: uint32x4_t, yes: Self, no: Self) -> Self { Self(vbslq_f32(mask, yes.0, no.0)) }
    }
}

impl Vector for Neon {
    const LANES: usize = 4;

    #[inline(always)]
    unsafe fn load_levels(from: *const i8) -> Self {
        // SAFETY: the caller's promise.
        unsafe {
            Self(vcvtq_f32_s32(vmovl_s16(vget_low_s16(vmovl_s8(vcreate_s8(
                from.cast::<u32>().read_unaligned().into(),
            ))))))
        }
    }

    #[inline(always)]
    unsafe fn load(from: *const f32) -> Self {
        // SAFETY: the caller's promise.
        Self(unsafe { vld1q_f32(from) })
    }

    #[inline(always)]
    unsafe fn store(self, to: *mut f32) {
        // SAFETY: the caller's promise.
        unsafe { vst1q_f32(to, self.0) }
    }

    #[inline(always)]
    unsafe fn load_partial(from: *const f32, count: usize) -> Self {
        // SAFETY: only the first `count` values are read.
        unsafe { Self::load(super::portable::read_first(from, count).as_ptr()) }
    }

    #[inline(always)]
    unsafe fn store_partial(self, to: *mut f32, count: usize) {
        let [a, b, c, d, ..] = self.to_array(0.0);
        // SAFETY: only the first `count` values are written.
        unsafe { super::portable::write_first([a, b, c, d], to, count) }
    }

    intrinsics! {
        fn sqrt(self) -> Self { Self(vsqrtq_f32(self.0)) }
        fn field(self, mask: u32) -> Self { Self(vcvtq_f32_u32(vandq_u32(vreinterpretq_u32_f32(self.0), vdupq_n_u32(mask)))) }
        fn upper_bits(self) -> Self { Self(vreinterpretq_f32_u32(vshrq_n_u32::<16>(vreinterpretq_u32_f32(self.0)))) }
        fn equal(self, other: Self) -> uint32x4_t { vceqq_f32(self.0, other.0) }
        fn max_lanes(self) -> f32 { vmaxvq_f32(self.0) }
        fn sum_lanes(self) -> f32 { vaddvq_f32(self.0) }
    }
}
