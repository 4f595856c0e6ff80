//! Four lanes in a plain array, which the compiler maps to whatever the baseline target has.

use std::array::from_fn;

use super::{Arithmetic, Vector};

#[derive(Clone, Copy)]
#[repr(align(16))]
pub(crate) struct Portable(pub [f32; 4]);

impl Portable {
    #[inline(always)]
    pub fn zip(self, other: Self, f: impl Fn(f32, f32) -> f32) -> Self {
        let (a, b) = (self.0, other.0);
        Self([f(a[0], b[0]), f(a[1], b[1]), f(a[2], b[2]), f(a[3], b[3])])
    }
}

macro_rules! operator {
    ($($trait:ident $method:ident),*) => {$(
        impl std::ops::$trait for Portable {
            type Output = Self;

            #[inline(always)]
            fn $method(self, other: Self) -> Self {
                self.zip(other, f32::$method)
            }
        }
    )*};
}
operator!(Add add, Sub sub, Mul mul, Div div);

/// # Safety
/// `count < 4` values must be readable.
#[inline(always)]
pub(super) unsafe fn read_first(from: *const f32, count: usize) -> [f32; 4] {
    // SAFETY: the caller's promise.
    from_fn(|lane| if lane < count.min(3) { unsafe { *from.add(lane) } } else { 0.0 })
}

/// # Safety
/// `count < 4` values must be writable.
#[inline(always)]
pub(super) unsafe fn write_first(lanes: [f32; 4], to: *mut f32, count: usize) {
    for (lane, value) in lanes.into_iter().enumerate().take(3) {
        if lane < count {
            // SAFETY: the caller's promise.
            unsafe { *to.add(lane) = value };
        }
    }
}

impl Arithmetic for Portable {
    type Mask = [bool; 4];

    #[inline(always)]
    fn splat(value: f32) -> Self {
        Self([value; 4])
    }

    /// Rounded twice: without the instruction, a fused multiply-add is a slow library call.
    #[inline(always)]
    fn mul_add(self, factor: Self, addend: Self) -> Self {
        self * factor + addend
    }

    #[inline(always)]
    fn max(self, other: Self) -> Self {
        self.zip(other, |a, b| if a > b { a } else { b })
    }

    #[inline(always)]
    fn min(self, other: Self) -> Self {
        self.zip(other, |a, b| if a < b { a } else { b })
    }

    #[inline(always)]
    fn abs(self) -> Self {
        Self(self.0.map(f32::abs))
    }

    #[inline(always)]
    fn low_bits_to_exponent(self) -> Self {
        Self(self.0.map(|lane| f32::from_bits(lane.to_bits() << 23)))
    }

    #[inline(always)]
    fn less(self, other: Self) -> [bool; 4] {
        from_fn(|lane| self.0[lane] < other.0[lane])
    }

    #[inline(always)]
    fn select(mask: [bool; 4], yes: Self, no: Self) -> Self {
        Self(from_fn(|lane| if mask[lane] { yes.0[lane] } else { no.0[lane] }))
    }
}

impl Vector for Portable {
    const LANES: usize = 4;
    const FUSES: bool = false;

    #[inline(always)]
    unsafe fn load_levels(from: *const i8) -> Self {
        // SAFETY: the caller's promise.
        unsafe { Self(from.cast::<[i8; 4]>().read().map(f32::from)) }
    }

    #[inline(always)]
    unsafe fn load(from: *const f32) -> Self {
        // SAFETY: the caller's promise.
        Self(unsafe { *from.cast() })
    }

    #[inline(always)]
    unsafe fn store(self, to: *mut f32) {
        // SAFETY: the caller's promise.
        unsafe { *to.cast() = self.0 }
    }

    #[inline(always)]
    unsafe fn load_partial(from: *const f32, count: usize) -> Self {
        // SAFETY: the caller's promise.
        Self(unsafe { read_first(from, count) })
    }

    #[inline(always)]
    unsafe fn store_partial(self, to: *mut f32, count: usize) {
        // SAFETY: the caller's promise.
        unsafe { write_first(self.0, to, count) }
    }

    #[inline(always)]
    fn sqrt(self) -> Self {
        Self(self.0.map(f32::sqrt))
    }

    #[inline(always)]
    fn field(self, mask: u32) -> Self {
        Self(self.0.map(|lane| (lane.to_bits() & mask) as i32 as f32))
    }

    #[inline(always)]
    fn upper_bits(self) -> Self {
        Self(self.0.map(|lane| f32::from_bits(lane.to_bits() >> 16)))
    }

    #[inline(always)]
    fn equal(self, other: Self) -> [bool; 4] {
        from_fn(|lane| self.0[lane] == other.0[lane])
    }

    #[inline(always)]
    fn max_lanes(self) -> f32 {
        self.0[0].max(self.0[2]).max(self.0[1].max(self.0[3]))
    }

    #[inline(always)]
    fn sum_lanes(self) -> f32 {
        (self.0[0] + self.0[2]) + (self.0[1] + self.0[3])
    }
}
