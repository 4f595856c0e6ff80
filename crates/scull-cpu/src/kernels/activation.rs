//! The part of an epilogue that heavy kernels apply while their results are still in registers.

use crate::vector::Vector;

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
    pub fn at<V: Vector>(self, x: V) -> V {
        let mut values = [[x]];
        self.apply(&mut values);
        values[0][0]
    }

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
