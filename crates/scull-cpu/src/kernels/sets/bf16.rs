//! Products in bf16 with AVX-512 BF16's dot products of pairs.

use std::arch::x86_64::*;
use std::mem::transmute;

use super::avx512::KERNELS;
use crate::kernels::Kernels;
use crate::kernels::pairs::{self, Narrowing, PairKernels, Round};
use crate::kernels::tile::{self, Multiply, Strip};
use crate::vector::Avx512;

pub(super) fn detect() -> Option<&'static PairKernels> {
    super::avx512::detect().filter(|_| is_x86_feature_detected!("avx512bf16")).map(|_| &DOT_PRODUCTS)
}

struct Pairs;

impl Multiply<Avx512> for Pairs {
    #[inline(always)]
    fn add(left: Avx512, right: Avx512, sum: Avx512) -> Avx512 {
        // SAFETY: this is only used in functions compiled for AVX-512 BF16, and both types are 512 plain bits.
        Avx512(unsafe {
            _mm512_dpbf16_ps(sum.0, transmute::<__m512, __m512bh>(left.0), transmute::<__m512, __m512bh>(right.0))
        })
    }
}

impl Round<Avx512> for Pairs {
    #[inline(always)]
    unsafe fn store(vector: Avx512, to: *mut u16) {
        // SAFETY: as above, and the caller's promise.
        unsafe { to.cast::<__m256bh>().write_unaligned(_mm512_cvtneps_pbh(vector.0)) }
    }
}

#[target_feature(enable = "avx512f,avx512bf16")]
unsafe fn narrow(job: &Narrowing) {
    // SAFETY: the contract is the same.
    unsafe { pairs::narrow::<Avx512, Pairs>(job) }
}

#[target_feature(enable = "avx512f,avx512bf16")]
unsafe fn dots<const ROWS: usize, const VECTORS: usize>(strip: &mut Strip, row: usize, count: usize) {
    // SAFETY: the contract is the same.
    unsafe { tile::tiles::<Avx512, Pairs, ROWS, VECTORS>(strip, row, count) }
}

macro_rules! heights {
    ($vectors:literal: $($rows:literal)+) => { &[$(dots::<$rows, $vectors>),+] };
}

static DOT_PRODUCTS: PairKernels = PairKernels {
    name: "avx512-bf16",
    kernels: &Kernels {
        tiles: &[heights!(1: 1 2 3 4 5 6), heights!(2: 1 2 3 4 5 6), heights!(3: 1 2 3 4 5 6)],
        streaming: None,
        ..KERNELS
    },
    narrow,
};
