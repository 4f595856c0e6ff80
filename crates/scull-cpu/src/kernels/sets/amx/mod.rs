//! Intel's AMX: the right to use it, and its products in bf16.

pub(super) mod digits;

use std::arch::asm;
use std::arch::x86_64::*;

use super::bf16::DotProducts;
use crate::kernels::Rows;
use crate::kernels::matrix_unit::pipeline::Registers;
use crate::kernels::matrix_unit::{MatrixKernels, Pairs, matrix_kernels};
use crate::vector::Avx512;

/// Linux makes a process ask before it uses the tiles, because they enlarge every thread's saved state.
#[cfg(target_os = "linux")]
fn request() -> bool {
    const ARCH_REQ_XCOMP_PERM: libc::c_long = 0x1023;
    const XFEATURE_XTILEDATA: libc::c_long = 18;
    // SAFETY: the call takes two numbers and touches no memory.
    unsafe { libc::syscall(libc::SYS_arch_prctl, ARCH_REQ_XCOMP_PERM, XFEATURE_XTILEDATA) == 0 }
}

#[cfg(not(target_os = "linux"))]
fn request() -> bool {
    false
}

pub(crate) fn is_granted() -> bool {
    const BF16_TILE_AND_INT8: u32 = 1 << 22 | 1 << 24 | 1 << 25;
    super::bf16::detect().is_some()
        && is_x86_feature_detected!("avx512vl")
        && is_x86_feature_detected!("bmi1")
        && is_x86_feature_detected!("bmi2")
        && is_x86_feature_detected!("avx512vbmi")
        && __cpuid_count(7, 0).edx & BF16_TILE_AND_INT8 == BF16_TILE_AND_INT8
        && request()
}

pub(super) fn detect() -> Option<&'static MatrixKernels> {
    static AMX: MatrixKernels = matrix_kernels!("amx", Avx512, tiles: Tiles, #[target_feature(enable = "avx512f,avx512bw,avx512vbmi,avx512bf16")], hold);
    is_granted().then_some(&AMX)
}

/// The operand of `ldtilecfg`.
#[repr(C, align(64))]
struct Configuration {
    palette: [u8; 16],
    row_bytes: [u16; 16],
    rows: [u8; 16],
}

/// Another library on the same thread may have its own configuration, so none is assumed or left behind.
///
/// # Safety
/// AMX must have been granted.
pub(crate) unsafe fn hold(claims: bool) {
    static EIGHT_FULL_TILES: Configuration = Configuration {
        palette: [1, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0],
        row_bytes: [64, 64, 64, 64, 64, 64, 64, 64, 0, 0, 0, 0, 0, 0, 0, 0],
        rows: [16, 16, 16, 16, 16, 16, 16, 16, 0, 0, 0, 0, 0, 0, 0, 0],
    };
    // SAFETY: the caller's promise, and compiled code keeps nothing in the tile registers.
    unsafe {
        if claims {
            asm!("ldtilecfg [{}]", in(reg) &raw const EIGHT_FULL_TILES, options(nostack, preserves_flags));
        } else {
            asm!("tilerelease", options(nostack, preserves_flags));
        }
    }
}

/// Registers 0 to 3 have the sums, 4 and 5 the left side, and 6 and 7 the right. It is only used while they are claimed.
///
/// It multiplies bf16, or unsigned `BYTES` by signed ones.
#[derive(Default)]
pub(crate) struct Tiles<const BYTES: bool = false>;

impl<const BYTES: bool> Registers for Tiles<BYTES> {
    const SIDE: usize = 16;

    #[target_feature(enable = "avx512f,avx512bw,avx512vl,avx512vbmi,avx512bf16,bmi1,bmi2")]
    unsafe fn apart(work: impl FnOnce()) {
        work();
    }

    #[inline(always)]
    fn zero<const ROW: usize, const COLUMN: usize>(&mut self) {
        // SAFETY: the registers are claimed.
        unsafe { asm!("tilezero tmm{}", const 2 * ROW + COLUMN, options(nomem, nostack, preserves_flags)) }
    }

    #[inline(always)]
    unsafe fn load_left<const ROW: usize>(&mut self, tile: Rows, streams: bool) {
        // SAFETY: the caller's promise.
        unsafe { if ROW == 0 { load_rows::<4>(tile, streams) } else { load_rows::<5>(tile, streams) } }
    }

    #[inline(always)]
    unsafe fn load_right<const COLUMN: usize>(&mut self, tile: *const f32, streams: bool) {
        // SAFETY: the caller's promise.
        unsafe { if COLUMN == 0 { load::<6>(tile, streams) } else { load::<7>(tile, streams) } }
    }

    #[inline(always)]
    fn add<const ROW: usize, const COLUMN: usize>(&mut self) {
        // SAFETY: the registers are claimed.
        unsafe {
            if BYTES {
                asm!("tdpbusd tmm{}, tmm{}, tmm{}", const 2 * ROW + COLUMN, const 4 + ROW, const 6 + COLUMN, options(nomem, nostack, preserves_flags));
            } else {
                asm!("tdpbf16ps tmm{}, tmm{}, tmm{}", const 2 * ROW + COLUMN, const 4 + ROW, const 6 + COLUMN, options(nomem, nostack, preserves_flags));
            }
        }
    }

    #[inline(always)]
    unsafe fn store<const ROW: usize, const COLUMN: usize>(&self, to: Rows) {
        // SAFETY: the caller's promise.
        unsafe {
            asm!("tilestored [{} + {}], tmm{}", in(reg) to.start, in(reg) 4 * to.pitch, const 2 * ROW + COLUMN, options(nostack, preserves_flags));
        }
    }
}

impl Pairs<Avx512> for Tiles {
    #[inline(always)]
    fn round(first: Avx512, second: Avx512) -> Avx512 {
        DotProducts::round(first, second)
    }

    #[inline(always)]
    fn pair(first: Avx512, second: Avx512) -> Avx512 {
        DotProducts::pair(first, second)
    }

    #[inline(always)]
    fn widen(pairs: Avx512) -> [Avx512; 2] {
        // SAFETY: this is only used in functions compiled for AVX-512 VBMI.
        unsafe { widen(pairs.0) }
    }
}

/// In assembly, since the compiler would take permutations of words that cost three times as much, and make the mask anew for each row.
#[inline]
#[target_feature(enable = "avx512f,avx512bw,avx512vbmi")]
fn widen(pairs: __m512) -> [Avx512; 2] {
    static UPPER_HALVES: u64 = 0xcccc_cccc_cccc_cccc;
    let words = _mm512_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15);
    // Word `i` is bytes `2 i` and `2 i + 1`.
    let bytes = _mm512_add_epi32(_mm512_mullo_epi32(words, _mm512_set1_epi32(0x0202_0000)), _mm512_set1_epi32(1 << 24));
    let (first, second);
    // SAFETY: the instructions touch only these registers, and read a constant.
    unsafe {
        asm!(
            "kmovq {upper}, qword ptr [{mask}]",
            "vpermb {first} {{{upper}}} {{z}}, {low}, {pairs}",
            "vpermb {second} {{{upper}}} {{z}}, {high}, {pairs}",
            first = out(zmm_reg) first,
            second = lateout(zmm_reg) second,
            low = in(zmm_reg) bytes,
            high = in(zmm_reg) _mm512_add_epi8(bytes, _mm512_set1_epi8(32)),
            pairs = in(zmm_reg) pairs,
            upper = out(kreg) _,
            mask = in(reg) &UPPER_HALVES,
            options(pure, readonly, nostack, preserves_flags),
        );
    }
    [Avx512(first), Avx512(second)]
}

/// Loads a tile whose rows lie one after another.
#[inline(always)]
unsafe fn load<const REGISTER: usize>(tile: *const f32, streams: bool) {
    // SAFETY: the contract is the same.
    unsafe { load_rows::<REGISTER>(Rows::new(tile, 16), streams) }
}

/// A tile that streams displaces nothing from the first-level cache.
#[inline(always)]
unsafe fn load_rows<const REGISTER: usize>(tile: Rows, streams: bool) {
    // SAFETY: the caller has a readable tile, and has claimed the registers.
    unsafe {
        if streams {
            asm!("tileloaddt1 tmm{}, [{} + {}]", const REGISTER, in(reg) tile.start, in(reg) 4 * tile.pitch, options(readonly, nostack, preserves_flags))
        } else {
            asm!("tileloadd tmm{}, [{} + {}]", const REGISTER, in(reg) tile.start, in(reg) 4 * tile.pitch, options(readonly, nostack, preserves_flags))
        }
    }
}
