//! The two types that arithmetic is done in, each wide enough to hold every element of its kind exactly.

use half::{bf16, f16};
use scull_ir::{Binary, DType, Element, Result, Tensor, error};

/// `f64` for floats, and `i128` for integers and booleans.
pub(crate) trait Number: Copy + PartialOrd {
    const ZERO: Self;
    const ONE: Self;

    fn from_float(value: f64) -> Self;
    fn from_integer(value: i128) -> Self;
    /// Rounds or wraps the values to `dtype`.
    fn store(dtype: DType, shape: &[usize], values: &[Self]) -> Result<Tensor>;
    /// The least and the greatest value of a type.
    fn range(dtype: DType) -> (Self, Self);
    fn plus(self, other: Self) -> Self;
    fn times(self, other: Self) -> Self;
    fn divided(self, count: usize) -> Self;

    fn is_unordered(self) -> bool {
        self.partial_cmp(&self).is_none()
    }

    fn larger(self, other: Self) -> Self {
        if other > self || other.is_unordered() { other } else { self }
    }

    fn smaller(self, other: Self) -> Self {
        if other < self || other.is_unordered() { other } else { self }
    }

    fn combined(self, function: Binary, other: Self) -> Self {
        match function {
            Binary::Add => self.plus(other),
            Binary::Mul => self.times(other),
            Binary::Min => self.smaller(other),
            Binary::Max => self.larger(other),
            _ => unreachable!("inference admits no combining by {function:?}"),
        }
    }
}

impl Number for f64 {
    const ZERO: Self = 0.0;
    const ONE: Self = 1.0;

    fn from_float(value: f64) -> Self {
        value
    }

    fn from_integer(value: i128) -> Self {
        value as f64
    }

    fn store(dtype: DType, shape: &[usize], values: &[Self]) -> Result<Tensor> {
        if !dtype.is_integer() || dtype == DType::U64 {
            return Tensor::from_f64(dtype, shape, values);
        }
        Tensor::from_i64(dtype, shape, &collect(values.len(), values.iter().map(|&value| value as i64))?)
    }

    fn range(_: DType) -> (Self, Self) {
        (f64::NEG_INFINITY, f64::INFINITY)
    }

    fn plus(self, other: Self) -> Self {
        self + other
    }

    fn times(self, other: Self) -> Self {
        self * other
    }

    fn divided(self, count: usize) -> Self {
        self / count as f64
    }
}

impl Number for i128 {
    const ZERO: Self = 0;
    const ONE: Self = 1;

    fn from_float(value: f64) -> Self {
        value as i128
    }

    fn from_integer(value: i128) -> Self {
        value
    }

    fn store(dtype: DType, shape: &[usize], values: &[Self]) -> Result<Tensor> {
        let (length, values) = (values.len(), values.iter());
        match dtype {
            // Going through f64 would round a large integer twice.
            DType::F32 => Tensor::from_slice(shape, &collect(length, values.map(|&value| value as f32))?),
            _ if dtype.is_integer() => {
                Tensor::from_i64(dtype, shape, &collect(length, values.map(|&value| value as i64))?)
            }
            _ => Tensor::from_f64(dtype, shape, &collect(length, values.map(|&value| value as f64))?),
        }
    }

    fn range(dtype: DType) -> (Self, Self) {
        let count = 1i128 << (8 * dtype.size());
        match dtype {
            DType::Bool => (0, 1),
            DType::U8 | DType::U16 | DType::U32 | DType::U64 => (0, count - 1),
            _ => (-count / 2, count / 2 - 1),
        }
    }

    fn plus(self, other: Self) -> Self {
        self.wrapping_add(other)
    }

    fn times(self, other: Self) -> Self {
        self.wrapping_mul(other)
    }

    fn divided(self, count: usize) -> Self {
        self.checked_div(count as i128).unwrap_or(0)
    }
}

/// The most negative finite value of a type.
pub(crate) fn lowest_finite<T: Number>(dtype: DType) -> T {
    match dtype {
        DType::F32 => T::from_float(f32::MIN.into()),
        DType::F64 => T::from_float(f64::MIN),
        DType::F16 => T::from_float(f16::MIN.into()),
        DType::BF16 => T::from_float(bf16::MIN.into()),
        _ => T::range(dtype).0,
    }
}

/// Every element of a tensor, widened.
pub(crate) fn load<T: Number>(tensor: &Tensor) -> Result<Vec<T>> {
    fn floats<E: Element + Into<f64>, T: Number>(tensor: &Tensor) -> Result<Vec<T>> {
        collect(tensor.len(), tensor.as_slice::<E>()?.iter().map(|&x| T::from_float(x.into())))
    }
    fn integers<E: Element + Into<i128>, T: Number>(tensor: &Tensor) -> Result<Vec<T>> {
        collect(tensor.len(), tensor.as_slice::<E>()?.iter().map(|&x| T::from_integer(x.into())))
    }
    match tensor.dtype() {
        DType::F32 => floats::<f32, T>(tensor),
        DType::F64 => floats::<f64, T>(tensor),
        DType::F16 => floats::<f16, T>(tensor),
        DType::BF16 => floats::<bf16, T>(tensor),
        DType::I8 => integers::<i8, T>(tensor),
        DType::I16 => integers::<i16, T>(tensor),
        DType::I32 => integers::<i32, T>(tensor),
        DType::I64 => integers::<i64, T>(tensor),
        DType::U8 | DType::Bool => integers::<u8, T>(tensor),
        DType::U16 => integers::<u16, T>(tensor),
        DType::U32 => integers::<u32, T>(tensor),
        DType::U64 => integers::<u64, T>(tensor),
    }
}

/// An empty vector with room for `length` items. A failed allocation is an error here, where `Vec` would abort.
pub(crate) fn reserve<T>(length: usize) -> Result<Vec<T>> {
    let mut items = Vec::new();
    items.try_reserve_exact(length).map_err(|_| error!(Memory, "cannot allocate room for {length} elements"))?;
    Ok(items)
}

/// The `length` items of an iterator, allocated as in [`reserve`].
pub(crate) fn collect<T>(length: usize, source: impl Iterator<Item = T>) -> Result<Vec<T>> {
    let mut items = reserve(length)?;
    items.extend(source);
    Ok(items)
}

pub(crate) fn zeros<T: Number>(length: usize) -> Result<Vec<T>> {
    collect(length, std::iter::repeat_n(T::ZERO, length))
}
