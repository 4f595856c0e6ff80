//! The vector trait that kernels are written over, and one implementation per instruction set.
//!
//! The implementing types are private to their modules, which use them only inside functions compiled for that
//! instruction set and reachable only through a [`Kernels`] table handed out after the CPU was checked. So holding
//! a vector proves that its instructions exist, and arithmetic needs no `unsafe`.

#[cfg(target_arch = "x86_64")]
mod avx2;
#[cfg(target_arch = "x86_64")]
mod avx512;
pub(crate) mod math;
#[cfg(target_arch = "aarch64")]
mod neon;
mod portable;

use std::fmt;
use std::ops::{Add, Div, Mul, Sub};

use crate::kernels::Kernels;
use crate::kernels::pairs::PairKernels;

/// Lanes in the widest vector of any instruction set.
pub(crate) const MAX_LANES: usize = 16;

/// A register of `f32` lanes.
pub(crate) trait Vector:
    Copy + Add<Output = Self> + Sub<Output = Self> + Mul<Output = Self> + Div<Output = Self>
{
    const LANES: usize;
    type Mask: Copy;

    fn splat(value: f32) -> Self;
    /// # Safety
    /// `LANES` values must be readable.
    unsafe fn load(from: *const f32) -> Self;
    /// # Safety
    /// `LANES` values must be writable.
    unsafe fn store(self, to: *mut f32);
    /// Loads the first lanes and zeroes the rest.
    ///
    /// # Safety
    /// `count < LANES` values must be readable.
    unsafe fn load_partial(from: *const f32, count: usize) -> Self;
    /// # Safety
    /// `count < LANES` values must be writable.
    unsafe fn store_partial(self, to: *mut f32, count: usize);

    /// `self * factor + addend`, rounded once where the hardware can.
    fn mul_add(self, factor: Self, addend: Self) -> Self;
    /// The larger value; NaN if `other` is. Put a bound first and the data second.
    fn max(self, other: Self) -> Self;
    /// The smaller value; NaN if `other` is.
    fn min(self, other: Self) -> Self;
    fn abs(self) -> Self;
    fn sqrt(self) -> Self;
    /// Moves the lowest nine bits of each lane to its sign and exponent.
    fn low_bits_to_exponent(self) -> Self;
    fn less(self, other: Self) -> Self::Mask;
    fn equal(self, other: Self) -> Self::Mask;
    fn select(mask: Self::Mask, yes: Self, no: Self) -> Self;
    fn sum_lanes(self) -> f32;
    /// May or may not keep a NaN.
    fn max_lanes(self) -> f32;

    /// [`Self::mul_add`] for a loop that needs nearly every register: the sum stays in its own, and the compiler does not
    /// reorder the loop into one that needs more.
    #[inline(always)]
    fn accumulate(self, factor: Self, sum: Self) -> Self {
        self.mul_add(factor, sum)
    }

    #[inline(always)]
    fn zero() -> Self {
        Self::splat(0.0)
    }

    /// Loads `count` lanes, or all if there are more.
    ///
    /// # Safety
    /// That many values must be readable.
    #[inline(always)]
    unsafe fn load_up_to(from: *const f32, count: usize) -> Self {
        // SAFETY: the caller's promise.
        unsafe { if count >= Self::LANES { Self::load(from) } else { Self::load_partial(from, count) } }
    }

    /// Stores `count` lanes, or all if there are more.
    ///
    /// # Safety
    /// That many values must be writable.
    #[inline(always)]
    unsafe fn store_up_to(self, to: *mut f32, count: usize) {
        // SAFETY: the caller's promise.
        unsafe { if count >= Self::LANES { self.store(to) } else { self.store_partial(to, count) } }
    }

    /// The lanes in order, followed by `filler`.
    #[inline(always)]
    fn to_array(self, filler: f32) -> [f32; MAX_LANES] {
        let mut lanes = [filler; MAX_LANES];
        // SAFETY: no vector is wider than the array.
        unsafe { self.store(lanes.as_mut_ptr()) };
        lanes
    }
}

/// Implements `+ - * /` for a one-field vector type with the four given intrinsics.
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
macro_rules! operators {
    ($type:ident: $add:ident, $sub:ident, $mul:ident, $div:ident) => {
        $crate::simd::operators!($type, Add, add, $add);
        $crate::simd::operators!($type, Sub, sub, $sub);
        $crate::simd::operators!($type, Mul, mul, $mul);
        $crate::simd::operators!($type, Div, div, $div);
    };
    ($type:ident, $trait:ident, $method:ident, $intrinsic:ident) => {
        impl std::ops::$trait for $type {
            type Output = Self;

            #[inline(always)]
            fn $method(self, other: Self) -> Self {
                // SAFETY: holding the vector proves that the instruction exists.
                Self(unsafe { $intrinsic(self.0, other.0) })
            }
        }
    };
}
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
use operators;

/// Defines trait methods whose bodies are register-only intrinsics.
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
macro_rules! intrinsics {
    ($(fn $name:ident $arguments:tt -> $result:ty $body:block)*) => {$(
        #[inline(always)]
        fn $name $arguments -> $result {
            // SAFETY: the type is only used in functions compiled for, and called on, its instruction set.
            unsafe { $body }
        }
    )*};
}
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
use intrinsics;

/// A family of kernels.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum InstructionSet {
    /// Plain Rust, for any CPU.
    Portable,
    /// x86-64 with AVX2 and FMA.
    Avx2,
    /// x86-64 with AVX-512F.
    Avx512,
    /// 64-bit Arm.
    Neon,
}

impl InstructionSet {
    /// Every instruction set, slowest first.
    pub const ALL: [Self; 4] = [Self::Portable, Self::Neon, Self::Avx2, Self::Avx512];

    /// The spelling that `SCULL_CPU_ISA` takes.
    pub fn name(self) -> &'static str {
        match self {
            Self::Portable => "portable",
            Self::Avx2 => "avx2",
            Self::Avx512 => "avx512",
            Self::Neon => "neon",
        }
    }

    /// The instruction sets that this CPU has, slowest first.
    pub fn available() -> impl Iterator<Item = Self> {
        Self::ALL.into_iter().filter(|set| set.kernels().is_some())
    }

    /// The kernels, if this CPU can run them.
    pub(crate) fn kernels(self) -> Option<&'static Kernels> {
        match self {
            Self::Portable => Some(&portable::KERNELS),
            #[cfg(target_arch = "x86_64")]
            Self::Avx2 => avx2::detect(),
            #[cfg(target_arch = "x86_64")]
            Self::Avx512 => avx512::detect(),
            #[cfg(target_arch = "aarch64")]
            Self::Neon => neon::detect(),
            _ => None,
        }
    }

    /// The kernels for products in bf16, if this CPU has any at this level.
    pub(crate) fn pair_kernels(self, allows_amx: bool) -> Option<&'static PairKernels> {
        match (self, allows_amx) {
            (Self::Portable, _) => Some(&portable::PAIRS),
            #[cfg(target_arch = "x86_64")]
            (Self::Avx512, allows_amx) => avx512::bf16::detect(allows_amx),
            _ => None,
        }
    }
}

impl fmt::Display for InstructionSet {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(self.name())
    }
}

/// As [`prefetch`], into the first-level cache.
#[inline(always)]
pub(crate) fn prefetch_soon(address: *const u8) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: as for `prefetch`.
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T0 }>(address.cast());
    }
    #[cfg(not(target_arch = "x86_64"))]
    prefetch(address);
}

/// Asks for a cache line that will be needed before long. Any address will do: a prefetch never faults.
#[inline(always)]
pub(crate) fn prefetch(address: *const u8) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: SSE is part of x86-64, and the instruction touches no memory that the program can see.
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T1 }>(address.cast());
    }
    #[cfg(target_arch = "aarch64")]
    // SAFETY: the instruction touches no memory that the program can see.
    unsafe {
        std::arch::asm!("prfm pldl2keep, [{}]", in(reg) address, options(nostack, readonly, preserves_flags));
    }
    #[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
    let _ = address;
}
