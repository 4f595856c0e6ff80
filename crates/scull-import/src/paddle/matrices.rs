//! Powers, chains and triangular systems of matrices.

use scull_ir::{Binary, DType, Result, Unary, ValueId, bail};

use super::call::missing;
use super::{Call, Operator, one};
use crate::lower::{Builder, term};

pub const OPERATORS: &[Operator] = &[
    one("matrix_power", "matrix_power", "X", power),
    one("multi_dot", "multi_dot", "X", |b, c| {
        let (&first, rest) = c.list("X").split_first().ok_or_else(|| missing("X"))?;
        rest.iter().try_fold(first, |product, &next| b.matmul(product, next))
    }),
    one("triangular_solve", "triangular_solve", "X Y", |b, c| {
        let (upper, is_unit) = (c.flag("upper", true)?, c.flag("unitriangular", false)?);
        let mut a = triangle(b, c.x()?, upper, is_unit)?;
        if is_unit {
            a = identity(b, a).and_then(|ones| b.binary(Binary::Add, a, ones))?;
        }
        b.matrix_transposed(a, c.flag("transpose", false)?).and_then(|a| b.solve(a, c.input("Y")?))
    }),
    one("cholesky_solve", "cholesky_solve", "X Y", |b, c| {
        let upper = c.flag("upper", false)?;
        let factor = triangle(b, c.input("Y")?, upper, false)?;
        let (first, second) = (b.matrix_transposed(factor, upper)?, b.matrix_transposed(factor, !upper)?);
        b.solve(first, c.x()?).and_then(|half| b.solve(second, half))
    }),
    // In f64, where the determinant of f32 elements seldom overflows.
    one("slogdeterminant", "slogdet", "Input", |b, c| {
        let determinant = b.cast(c.x()?, DType::F64).and_then(|wide| b.determinant(wide))?;
        let parts = [b.unary(Unary::Sign, determinant)?, b.compose(&[Unary::Abs, Unary::Log], determinant)?];
        let parts = [b.unsqueeze(parts[0], &[0])?, b.unsqueeze(parts[1], &[0])?];
        b.concat(&parts, 0).and_then(|both| b.cast(both, b.dtype(c.x()?)))
    }),
];

pub(super) fn triangle(b: &mut Builder, x: ValueId, upper: bool, is_strict: bool) -> Result<ValueId> {
    let diagonal = b.scalar(DType::I64, f64::from(is_strict) * if upper { 1.0 } else { -1.0 })?;
    b.triangle(x, diagonal, upper)
}

pub(super) fn identity(b: &mut Builder, like: ValueId) -> Result<ValueId> {
    let [.., rows, columns] = b.shape(like)[..] else { bail!(Model, "expected matrices") };
    let diagonals = b.diagonals(rows, columns)?;
    b.compute(term(diagonals).equals(0.0).cast(b.dtype(like))).and_then(|ones| b.expand(ones, b.shape(like)))
}

fn power(b: &mut Builder, c: &Call) -> Result<ValueId> {
    let exponent = c.int("n", 1)?;
    let (mut square, mut product) = (if exponent < 0 { b.inverse(c.x()?)? } else { c.x()? }, None);
    for bit in 0..u64::BITS - exponent.unsigned_abs().leading_zeros() {
        if exponent.unsigned_abs() >> bit & 1 == 1 {
            product = Some(product.map_or(Ok(square), |product| b.matmul(product, square))?);
        }
        square = b.matmul(square, square)?;
    }
    product.map_or_else(|| identity(b, square), Ok)
}
