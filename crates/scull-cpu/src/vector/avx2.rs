//! AVX2 with FMA: sixteen registers of eight lanes.

use std::arch::x86_64::*;

use super::{Arithmetic, Vector, intrinsics, operators};

#[derive(Clone, Copy)]
pub(crate) struct Avx2(pub __m256);

operators!(Avx2: _mm256_add_ps, _mm256_sub_ps, _mm256_mul_ps, _mm256_div_ps);

/// Eight lanes read from `8 - count` on have their first `count` set.
static FIRST_LANES: [i32; 16] = [-1, -1, -1, -1, -1, -1, -1, -1, 0, 0, 0, 0, 0, 0, 0, 0];

/// In assembly, which nothing is moved across. Left to itself, the compiler keeps a sum of the 4x3 tile on the stack.
#[inline]
#[target_feature(enable = "avx2,fma")]
fn accumulate_in_place(a: __m256, b: __m256, mut sum: __m256) -> __m256 {
    // SAFETY: the instruction touches only these registers.
    unsafe {
        std::arch::asm!("vfmadd231ps {}, {}, {}", inout(ymm_reg) sum, in(ymm_reg) a, in(ymm_reg) b, options(nostack, preserves_flags));
    }
    sum
}

#[inline]
#[target_feature(enable = "avx2")]
fn settled(mut value: __m256) -> __m256 {
    // SAFETY: there is no instruction.
    unsafe { std::arch::asm!("/* {} */", inout(ymm_reg) value, options(nomem, nostack, preserves_flags)) };
    value
}

impl Arithmetic for Avx2 {
    type Mask = __m256;

    intrinsics! {
        fn splat(value: f32) -> Self { Self(_mm256_set1_ps(value)) }
        fn mul_add(self, factor: Self, addend: Self) -> Self { Self(_mm256_fmadd_ps(self.0, factor.0, addend.0)) }
        fn max(self, other: Self) -> Self { Self(_mm256_max_ps(self.0, other.0)) }
        fn min(self, other: Self) -> Self { Self(_mm256_min_ps(self.0, other.0)) }
        fn settled(self) -> Self { Self(settled(self.0)) }
        fn abs(self) -> Self { Self(_mm256_andnot_ps(_mm256_set1_ps(-0.0), self.0)) }
        fn low_bits_to_exponent(self) -> Self {
            Self(_mm256_castsi256_ps(_mm256_slli_epi32::<23>(_mm256_castps_si256(self.0))))
        }
        fn less(self, other: Self) -> __m256 { _mm256_cmp_ps::<_CMP_LT_OQ>(self.0, other.0) }
        fn select(mask: __m256, yes: Self, no: Self) -> Self { Self(_mm256_blendv_ps(no.0, yes.0, mask)) }
    }
}

impl Vector for Avx2 {
    const LANES: usize = 8;

    #[inline(always)]
    unsafe fn load_levels(from: *const i8) -> Self {
        // SAFETY: the caller's promise.
        unsafe { Self(_mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_loadl_epi64(from.cast())))) }
    }

    #[inline(always)]
    unsafe fn load(from: *const f32) -> Self {
        // SAFETY: the caller's promise.
        Self(unsafe { _mm256_loadu_ps(from) })
    }

    #[inline(always)]
    unsafe fn store(self, to: *mut f32) {
        // SAFETY: the caller's promise.
        unsafe { _mm256_storeu_ps(to, self.0) }
    }

    #[inline(always)]
    unsafe fn load_partial(from: *const f32, count: usize) -> Self {
        // SAFETY: `count < 8` keeps the mask inside its table; masked lanes are not read.
        Self(unsafe { _mm256_maskload_ps(from, _mm256_loadu_si256(FIRST_LANES.as_ptr().add(8 - count).cast())) })
    }

    /// In pieces of four, two and one, because a masked store takes tens of cycles on AMD's cores.
    #[inline(always)]
    unsafe fn store_partial(self, mut to: *mut f32, count: usize) {
        // SAFETY: the pieces add up to `count` values.
        unsafe {
            let mut lanes = _mm256_castps256_ps128(self.0);
            if count & 4 != 0 {
                _mm_storeu_ps(to, lanes);
                lanes = _mm256_extractf128_ps::<1>(self.0);
                to = to.add(4);
            }
            if count & 2 != 0 {
                _mm_storeu_si64(to.cast(), _mm_castps_si128(lanes));
                lanes = _mm_movehl_ps(lanes, lanes);
                to = to.add(2);
            }
            if count & 1 != 0 {
                _mm_store_ss(to, lanes);
            }
        }
    }

    intrinsics! {
        fn accumulate(self, factor: Self, sum: Self) -> Self { Self(accumulate_in_place(self.0, factor.0, sum.0)) }
        fn sqrt(self) -> Self { Self(_mm256_sqrt_ps(self.0)) }
        fn field(self, mask: u32) -> Self {
            Self(_mm256_cvtepi32_ps(_mm256_and_si256(_mm256_castps_si256(self.0), _mm256_set1_epi32(mask as i32))))
        }
        fn upper_bits(self) -> Self { Self(_mm256_castsi256_ps(_mm256_srli_epi32::<16>(_mm256_castps_si256(self.0)))) }
        fn equal(self, other: Self) -> __m256 { _mm256_cmp_ps::<_CMP_EQ_OQ>(self.0, other.0) }
        fn max_lanes(self) -> f32 {
            let four = _mm_max_ps(_mm256_castps256_ps128(self.0), _mm256_extractf128_ps::<1>(self.0));
            let two = _mm_max_ps(four, _mm_movehl_ps(four, four));
            _mm_cvtss_f32(_mm_max_ss(two, _mm_movehdup_ps(two)))
        }
        fn sum_lanes(self) -> f32 {
            let four = _mm_add_ps(_mm256_castps256_ps128(self.0), _mm256_extractf128_ps::<1>(self.0));
            let two = _mm_add_ps(four, _mm_movehl_ps(four, four));
            _mm_cvtss_f32(_mm_add_ss(two, _mm_movehdup_ps(two)))
        }
    }
}
