//! Several vectors that go through each operation together.
//!
//! A core looks ahead over too few instructions to overlap more than a few long chains, such as a polynomial's. Taking turns
//! keeps its units busy. Each result is settled, or the compiler would put the chains one after another again.

use std::ops::{Add, Div, Mul, Sub};

use super::Arithmetic;

#[derive(Clone, Copy)]
pub(crate) struct Unrolled<V>(pub [V; COUNT]);

pub(crate) const COUNT: usize = 4;

/// A macro, since a closure would not inherit the instruction set.
macro_rules! each {
    (|$index:ident| $value:expr) => {
        [each!(@ $index = 0, $value), each!(@ $index = 1, $value), each!(@ $index = 2, $value), each!(@ $index = 3, $value)]
    };
    (@ $index:ident = $number:literal, $value:expr) => {{
        let $index: usize = $number;
        $value
    }};
}
pub(crate) use each;

macro_rules! methods {
    ($($name:ident($($argument:ident),*))+) => {$(
        #[inline(always)]
        fn $name(self $(, $argument: Self)*) -> Self {
            Self(each!(|index| self.0[index].$name($($argument.0[index]),*).settled()))
        }
    )+};
}

macro_rules! operators {
    ($($trait:ident $name:ident)+) => {$(
        impl<V: Arithmetic> $trait for Unrolled<V> {
            type Output = Self;
            methods!($name(other));
        }
    )+};
}
operators!(Add add Sub sub Mul mul Div div);

impl<V: Arithmetic> Arithmetic for Unrolled<V> {
    type Mask = [V::Mask; COUNT];

    methods!(mul_add(factor, addend) max(other) min(other) abs() low_bits_to_exponent());

    #[inline(always)]
    fn splat(value: f32) -> Self {
        Self([V::splat(value); COUNT])
    }

    #[inline(always)]
    fn less(self, other: Self) -> Self::Mask {
        each!(|index| self.0[index].less(other.0[index]))
    }

    #[inline(always)]
    fn select(mask: Self::Mask, yes: Self, no: Self) -> Self {
        Self(each!(|index| V::select(mask[index], yes.0[index], no.0[index])))
    }
}
