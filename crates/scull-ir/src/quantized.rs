//! Products of 8-bit integers.

use std::sync::Arc;

use crate::{Conv, DType};

/// `(x, constant weights, f32 scale, zero)`: a convolution or matrix product of two dequantised u8 or i8 tensors, with
/// exact sums. `scale` and `zero` are those of `x`, and have one element each. Padding stands for `zero`.
#[derive(Clone, Debug, PartialEq)]
pub struct QuantizedProduct {
    /// As in [`Op::Conv`](crate::Op::Conv), with one group or one for each channel and filter. Otherwise `x` is `[.., K]`
    /// and the weights are `[N, K]`.
    pub conv: Option<Conv>,
    /// The weights' scale for each output column.
    pub scales: Arc<[f32]>,
    /// The weights' zero point for each output column.
    pub zeros: Arc<[i32]>,
    pub store: Store,
    /// Whether both tensors hold the codes of [`Float8::E4M3`](crate::Float8), with zero points of 0. Then sums may round.
    pub is_float8: bool,
}

/// What a [`QuantizedProduct`] gives.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Store {
    /// The epilogue's f32 result.
    Float,
    /// That result as [`Op::Quantize`](crate::Op::Quantize) turns it into u8 or i8.
    Quantized { dtype: DType, scale: f32, zero: i32 },
    /// The i32 sums, with no scale or epilogue.
    Sums,
}

impl QuantizedProduct {
    /// The most terms in a sum. With this many, each up to 255 * 255, it still fits an i32.
    pub const MAX_DEPTH: usize = 1 << 15;
}

impl DType {
    /// Whether this is u8 or i8.
    pub fn is_byte(self) -> bool {
        matches!(self, Self::U8 | Self::I8)
    }

    /// The least and the greatest value, for a type that [`Op::Quantize`](crate::Op::Quantize) can give.
    pub fn levels(self) -> Option<(i32, i32)> {
        match self {
            Self::U8 => Some((0, u8::MAX.into())),
            Self::I8 => Some((i8::MIN.into(), i8::MAX.into())),
            Self::U16 => Some((0, u16::MAX.into())),
            Self::I16 => Some((i16::MIN.into(), i16::MAX.into())),
            _ => None,
        }
    }
}
