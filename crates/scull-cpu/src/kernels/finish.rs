//! The part of an epilogue that heavy kernels apply while their results are still in registers.

use crate::simd::Vector;

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) enum Activation {
    #[default]
    Identity,
    Relu,
    Clamp {
        low: f32,
        high: f32,
    },
    /// `x * clamp(slope * x + offset, low, high) + shift`: hard-swish, with any scale and shift that follow it.
    Gate {
        slope: f32,
        offset: f32,
        low: f32,
        high: f32,
        shift: f32,
    },
}

impl Activation {
    #[inline(always)]
    pub fn apply<V: Vector, const ROWS: usize, const COLUMNS: usize>(&self, values: &mut [[V; COLUMNS]; ROWS]) {
        match *self {
            Self::Identity => {}
            Self::Relu => {
                for row in values {
                    for x in row {
                        *x = V::zero().max(*x);
                    }
                }
            }
            Self::Clamp { low, high } => {
                for row in values {
                    for x in row {
                        *x = V::splat(high).min(V::splat(low).max(*x));
                    }
                }
            }
            Self::Gate { slope, offset, low, high, shift } => {
                for row in values {
                    for x in row {
                        let gate = x.mul_add(V::splat(slope), V::splat(offset));
                        *x = x.mul_add(V::splat(high).min(V::splat(low).max(gate)), V::splat(shift));
                    }
                }
            }
        }
    }
}

/// Rows of values, each `pitch` after the one before. Moving it is safe; only reading and writing need care.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Rows {
    pub start: *mut f32,
    pub pitch: usize,
}

impl Rows {
    pub fn new(start: *const f32, pitch: usize) -> Self {
        Self { start: start.cast_mut(), pitch }
    }

    #[inline(always)]
    pub fn at(self, row: usize, column: usize) -> *mut f32 {
        self.start.wrapping_add(row * self.pitch + column)
    }

    /// The rows that start at the given element.
    #[inline(always)]
    pub fn skip(self, rows: usize, columns: usize) -> Self {
        Self { start: self.at(rows, columns), pitch: self.pitch }
    }
}
