//! Arithmetic over a schedule's symbolic sizes, worked out when a shape arrives.

use std::ops::{Add, Mul};
use std::sync::Arc;

/// The most adjacent items that a thread ever moves at once.
const WIDEST: i64 = 16;
/// The largest cluster that a kernel may have without opting in.
pub const PORTABLE_CLUSTER: i64 = 8;

#[derive(Clone, Debug, PartialEq)]
pub enum Size {
    Fixed(i64),
    /// A position in the plan's table, and a number that is known to divide what stands there.
    Tabled(u32, i64),
    /// The number of blocks that share one tile's sum, which is chosen together with the kernel.
    Split,
    /// Depends on the split alone, and has been worked out for each.
    BySplit(Arc<[i64; PORTABLE_CLUSTER as usize]>),
    Apply(Function, Arc<[Size; 2]>),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Function {
    Add,
    Mul,
    DivideUp,
    Min,
    Max,
    /// The least power of two that is below neither operand.
    PowerOfTwo,
}

/// What a [`Size`] is evaluated with.
#[derive(Clone, Copy)]
pub struct Scope<'a> {
    /// The values of the plan's table.
    pub table: &'a [i64],
    pub split: i64,
}

impl<'a> Scope<'a> {
    pub fn new(table: &'a [i64]) -> Self {
        Self { table, split: 1 }
    }

    /// Saturates, which a launch then refuses as too large.
    #[inline]
    pub fn get(&self, size: &Size) -> i64 {
        match size {
            Size::Fixed(value) => *value,
            Size::Split => self.split,
            Size::BySplit(values) => values[self.split as usize - 1],
            Size::Tabled(position, _) => self.table[*position as usize],
            Size::Apply(function, operands) => self.applied(*function, operands),
        }
    }

    // Apart, so that the rest of `get` is inlined.
    #[inline(never)]
    fn applied(&self, function: Function, [a, b]: &[Size; 2]) -> i64 {
        function.apply(self.get(a), self.get(b))
    }

    pub fn count(&self, size: &Size) -> usize {
        self.get(size).max(0) as usize
    }
}

impl Function {
    pub fn apply(self, a: i64, b: i64) -> i64 {
        match self {
            Self::Add => a.saturating_add(b),
            Self::Mul => a.saturating_mul(b),
            Self::DivideUp => a.saturating_add(b.max(1) - 1) / b.max(1),
            Self::Min => a.min(b),
            Self::Max => a.max(b),
            Self::PowerOfTwo => (a.max(b).clamp(1, 1 << 62) as u64).next_power_of_two() as i64,
        }
    }
}

impl Size {
    pub const ZERO: Self = Self::Fixed(0);
    pub const ONE: Self = Self::Fixed(1);

    pub fn fixed(&self) -> Option<i64> {
        if let Self::Fixed(value) = self { Some(*value) } else { None }
    }

    /// The largest power of two, up to 16, that is known to divide this.
    pub fn alignment(&self) -> i64 {
        match self {
            Self::Fixed(multiple) | Self::Tabled(_, multiple) => 1 << (multiple | WIDEST).trailing_zeros(),
            Self::Split | Self::BySplit(_) | Self::Apply(Function::DivideUp | Function::PowerOfTwo, _) => 1,
            Self::Apply(Function::Mul, operands) => (operands[0].alignment() * operands[1].alignment()).min(WIDEST),
            Self::Apply(_, operands) => operands[0].alignment().min(operands[1].alignment()),
        }
    }

    pub fn divide_up(&self, divisor: impl Into<Self>) -> Self {
        self.apply(Function::DivideUp, divisor.into())
    }

    pub fn round_up(&self, step: i64) -> Self {
        if self.alignment() % step == 0 { self.clone() } else { &self.divide_up(step) * step }
    }

    pub fn min(&self, other: impl Into<Self>) -> Self {
        self.apply(Function::Min, other.into())
    }

    pub fn max(&self, other: impl Into<Self>) -> Self {
        self.apply(Function::Max, other.into())
    }

    pub fn next_power_of_two(&self) -> Self {
        self.apply(Function::PowerOfTwo, Self::ONE)
    }

    /// What it is where one block takes each tile.
    pub fn unsplit(&self) -> Self {
        match self {
            Self::Split => Self::ONE,
            Self::BySplit(values) => Self::Fixed(values[0]),
            Self::Apply(function, operands) => operands[0].unsplit().apply(*function, operands[1].unsplit()),
            other => other.clone(),
        }
    }

    pub(super) fn depends_on_shape(&self) -> bool {
        match self {
            Self::Tabled(..) => true,
            Self::Apply(_, operands) => operands.iter().any(Self::depends_on_shape),
            Self::Fixed(_) | Self::Split | Self::BySplit(_) => false,
        }
    }

    pub fn product(sizes: &[Self]) -> Self {
        sizes.iter().fold(Self::ONE, |product, size| &product * size)
    }

    fn apply(&self, function: Function, other: Self) -> Self {
        match (function, self, &other) {
            (_, Self::Fixed(a), Self::Fixed(b)) => Self::Fixed(function.apply(*a, *b)),
            (Function::Mul, Self::Fixed(1), _) | (Function::Add, Self::Fixed(0), _) => other,
            (Function::Mul | Function::DivideUp, _, Self::Fixed(1)) | (Function::Add, _, Self::Fixed(0)) => {
                self.clone()
            }
            _ => Self::Apply(function, Arc::new([self.clone(), other])),
        }
    }
}

impl From<i64> for Size {
    fn from(value: i64) -> Self {
        Self::Fixed(value)
    }
}

impl From<&Size> for Size {
    fn from(size: &Size) -> Self {
        size.clone()
    }
}

impl<T: Into<Size>> Add<T> for &Size {
    type Output = Size;

    fn add(self, other: T) -> Size {
        self.apply(Function::Add, other.into())
    }
}

impl<T: Into<Size>> Mul<T> for &Size {
    type Output = Size;

    fn mul(self, other: T) -> Size {
        self.apply(Function::Mul, other.into())
    }
}

/// The multiplier and shift of `Divisor` in `common.cuh`, for a divisor from 1 to 2^31 - 1.
pub fn division_constants(divisor: u32) -> [u32; 2] {
    let shift = divisor.next_power_of_two().trailing_zeros();
    let excess = (1u64 << shift) - u64::from(divisor);
    [((excess << 32) / u64::from(divisor) + 1) as u32, shift]
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn multiplying_and_shifting_divides_exactly() {
        let mut random = fastrand::Rng::with_seed(0);
        for _ in 0..20_000 {
            let divisor = (random.u32(..1 << 31) >> random.u32(..31)).max(1);
            let [multiplier, shift] = division_constants(divisor);
            let multiple = random.u32(..1 << 31) / divisor * divisor;
            for n in [0, multiple, multiple.saturating_sub(1), i32::MAX as u32] {
                let high = ((u64::from(n) * u64::from(multiplier)) >> 32) as u32;
                assert_eq!((high + n) >> shift, n / divisor, "{n} / {divisor}");
            }
        }
    }

    #[test]
    fn alignment_is_only_what_can_be_shown() {
        let even = Size::Tabled(0, 6);
        assert_eq!(
            [&even * 12, &even + 8, even.divide_up(2), even.round_up(8)].map(|size| size.alignment()),
            [8, 2, 1, 8]
        );
    }
}
