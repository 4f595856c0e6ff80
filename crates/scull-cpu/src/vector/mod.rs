//! The vector trait that kernels are written over, and one implementation per instruction set.
//!
//! The implementing types are named only in `kernels/sets`, inside functions compiled for their instruction set and reachable
//! only through a table that is handed out after the CPU was checked. So holding a vector proves that its instructions
//! exist, and arithmetic needs no `unsafe`.

#[cfg(target_arch = "x86_64")]
mod avx2;
#[cfg(target_arch = "x86_64")]
mod avx512;
pub(crate) mod math;
#[cfg(target_arch = "aarch64")]
mod neon;
pub(crate) mod number;
mod portable;
pub(crate) mod unrolled;

use std::ops::{Add, Div, Mul, Sub};

#[cfg(target_arch = "aarch64")]
pub(crate) use neon::Neon;
pub(crate) use portable::Portable;
#[cfg(target_arch = "x86_64")]
pub(crate) use {avx2::Avx2, avx512::Avx512};

/// Lanes in the widest vector of any instruction set.
pub(crate) const MAX_LANES: usize = 16;

/// What the functions in [`math`] need.
pub(crate) trait Arithmetic:
    Copy + Add<Output = Self> + Sub<Output = Self> + Mul<Output = Self> + Div<Output = Self>
{
    type Mask: Copy;

    fn splat(value: f32) -> Self;
    /// `self * factor + addend`, rounded once where the hardware can.
    fn mul_add(self, factor: Self, addend: Self) -> Self;
    /// The larger value; NaN if `other` is. Put a bound first and the data second.
    fn max(self, other: Self) -> Self;
    /// The smaller value; NaN if `other` is.
    fn min(self, other: Self) -> Self;
    fn abs(self) -> Self;
    /// Moves the lowest nine bits of each lane to its sign and exponent.
    fn low_bits_to_exponent(self) -> Self;
    fn less(self, other: Self) -> Self::Mask;
    fn select(mask: Self::Mask, yes: Self, no: Self) -> Self;

    /// The same value, which the compiler has ready in a register before it goes on.
    #[inline(always)]
    fn settled(self) -> Self {
        self
    }

    #[inline(always)]
    fn zero() -> Self {
        Self::splat(0.0)
    }
}

/// A register of `f32` lanes.
pub(crate) trait Vector: Arithmetic {
    const LANES: usize;
    /// Whether [`Arithmetic::mul_add`] rounds once.
    const FUSES: bool = true;

    /// # Safety
    /// `LANES` bytes must be readable.
    unsafe fn load_levels(from: *const i8) -> Self;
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

    fn sqrt(self) -> Self;
    /// Reads each lane as 32 bits, and gives the whole number that a mask below 2^24 leaves of them.
    fn field(self, mask: u32) -> Self;
    /// Moves the upper half of each lane's bits down.
    fn upper_bits(self) -> Self;
    fn equal(self, other: Self) -> Self::Mask;
    fn sum_lanes(self) -> f32;
    /// May or may not keep a NaN.
    fn max_lanes(self) -> f32;

    /// [`Arithmetic::mul_add`] for a loop that needs nearly every register: the sum stays in its own, and the compiler does not
    /// reorder the loop into one that needs more.
    #[inline(always)]
    fn accumulate(self, factor: Self, sum: Self) -> Self {
        self.mul_add(factor, sum)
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
        $crate::vector::operators!($type, Add, add, $add);
        $crate::vector::operators!($type, Sub, sub, $sub);
        $crate::vector::operators!($type, Mul, mul, $mul);
        $crate::vector::operators!($type, Div, div, $div);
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
