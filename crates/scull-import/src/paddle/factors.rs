//! LU, QR, singular values and eigenvalues, and what is computed from them.

use scull_ir::{Binary, DType, Dim, Factorization, Op, ReduceKind, Result, Unary, ValueId, bail};

use super::call::{missing, unsupported};
use super::matrices::{identity, triangle};
use super::signal::{apart, complex};
use super::{Call, Operator, Slots, one, several, whole};
use crate::lower::{Builder, Term, term};

pub const OPERATORS: &[Operator] = &[
    several("lu", "lu", "X", "Out Pivots Infos", |b, c| {
        each_factor(b, c.x()?, Factorization::Lu { pivoting: c.flag("pivots pivot", true)? })
    }),
    several("lu_unpack", "lu_unpack", "X Pivots", "Pmat L U", |b, c| Ok(unpacked(b, c)?.map(|own| vec![own]).into())),
    one("", "lu_solve", "Y X Pivots", solve_with_lu),
    several("qr", "qr", "X", "Q R", |b, c| match c.text("mode", "reduced")? {
        mode @ ("reduced" | "r" | "complete") => {
            each_factor(b, c.x()?, Factorization::Qr { complete: mode == "complete" })
        }
        other => Err(unsupported("mode", other)),
    }),
    several("svd", "svd", "X", "U S VH", |b, c| {
        each_factor(b, c.x()?, Factorization::Singular { complete: c.flag("full_matrices", false)? })
    }),
    one("", "svdvals", "X", |b, c| Ok(factors(b, c.x()?, THIN)?[1])),
    several("eigh eigvalsh", "eigh eigvalsh", "X", "Eigenvalues Eigenvectors", |b, c| {
        let lower = b.matrix_transposed(c.x()?, c.text("UPLO uplo", "L")? == "U")?;
        each_factor(b, lower, Factorization::SymmetricEigen)
    }),
    whole("eig", "eig", "X", "Eigenvalues Eigenvectors", |b, c| {
        factors(b, c.x()?, Factorization::Eigen)?.into_iter().map(|own| Ok(complex(apart(b, own)?).remove(0))).collect()
    }),
    whole("eigvals", "eigvals", "X", "Out", |b, c| {
        factors(b, c.x()?, Factorization::Eigen).and_then(|both| apart(b, both[0])).map(complex)
    }),
    one("matrix_rank", "matrix_rank matrix_rank_tol matrix_rank_atol_rtol", "X TolTensor rtol", rank),
    several("lstsq", "lstsq", "X Y rcond", "Solution Residuals Rank SingularValues", least_squares),
];

const THIN: Factorization = Factorization::Singular { complete: false };

/// Computed in f64, and given in the matrix's type.
fn factors(b: &mut Builder, x: ValueId, kind: Factorization) -> Result<Vec<ValueId>> {
    let wide = b.cast(x, DType::F64)?;
    let results = b.graph.add_node(Op::Factor(kind), &[wide], Default::default(), &[])?;
    results.into_iter().map(|own| if b.dtype(own).is_float() { b.cast(own, b.dtype(x)) } else { Ok(own) }).collect()
}

fn each_factor(b: &mut Builder, x: ValueId, kind: Factorization) -> Result<Slots> {
    Ok(factors(b, x, kind)?.into_iter().map(|own| vec![own]).collect())
}

fn sides(b: &Builder, x: ValueId) -> Result<[Dim; 2]> {
    let [.., rows, columns] = b.shape(x)[..] else { bail!(Model, "expected matrices") };
    Ok([rows, columns])
}

/// The permutation and the two triangles whose product is the matrix.
fn unpacked(b: &mut Builder, c: &Call) -> Result<[ValueId; 3]> {
    let (x, pivots) = (c.x()?, b.cast(c.input("Pivots")?, DType::I64)?);
    let ([rows, columns], rank) = (sides(b, x)?, b.rank(x));
    let least = b.graph.dims.min(rows, columns);
    let (left, top) = (b.take_range(x, rank - 1, Dim::ZERO, least)?, b.take_range(x, rank - 2, Dim::ZERO, least)?);
    let lower = term(triangle(b, left, false, true)?) + identity(b, left)?;

    // Follows each row through the swaps, to its place.
    let (origins, steps) = (b.positions(DType::I64, rows, rank - 2, rank - 1)?, b.counting(DType::I64, least)?);
    let (origins, swaps) = (b.expand(origins, b.shape(x)[..rank - 1].to_vec())?, b.move_axis(pivots, rank - 2, 0)?);
    let places = b.scan((&[origins], 0), &[steps, swaps], &[], &mut |b, place, swap, _| {
        let other = b.unsqueeze(swap[1], &[-1]).and_then(|own| b.affine(own, 1.0, -1.0))?;
        let unless_step = term(place[0]).equals(other).select(swap[0], place[0]);
        Ok(vec![b.compute(term(place[0]).equals(swap[0]).select(other, unless_step))?])
    })?;
    let places = b.reshape(places[0], [&b.shape(origins)[..], &[Dim::ONE]].concat())?;
    let permutation = term(places).equals(b.counting(DType::I64, rows)?).cast(b.dtype(x));
    Ok([b.compute(permutation)?, b.compute(lower)?, triangle(b, top, true, false)?])
}

fn solve_with_lu(b: &mut Builder, c: &Call) -> Result<ValueId> {
    let (mut parts, is_transposed) = (unpacked(b, c)?, c.text("trans", "N")? != "N");
    if is_transposed {
        parts.reverse();
    }
    let divide = |x, part| b.matrix_transposed(part, is_transposed).and_then(|part| b.solve(part, x));
    parts.into_iter().try_fold(c.input("Y")?, divide)
}

/// Which of the values are above both a bound and a share of the largest.
fn significant(b: &mut Builder, values: ValueId, bound: Term, share: Term) -> Result<ValueId> {
    let largest = b.reduce(ReduceKind::Max, values, &[b.rank(values) - 1], true)?;
    b.compute(term(values).above((term(largest) * share).max(bound)))
}

fn count_true(b: &mut Builder, flags: ValueId, dtype: DType) -> Result<ValueId> {
    let ones = b.cast(flags, dtype)?;
    b.reduce(ReduceKind::Sum, ones, &[b.rank(ones) - 1], false)
}

fn rank(b: &mut Builder, c: &Call) -> Result<ValueId> {
    let ([rows, columns], dtype) = (sides(b, c.x()?)?, b.dtype(c.x()?));
    let values = match c.flag("hermitian", false)? {
        true => factors(b, c.x()?, Factorization::SymmetricEigen).and_then(|both| b.unary(Unary::Abs, both[0]))?,
        false => factors(b, c.x()?, THIN)?[1],
    };
    let epsilon = if dtype == DType::F64 { f64::EPSILON } else { f32::EPSILON.into() };
    let usual = term(b.graph.dims.max(rows, columns)).cast(dtype) * epsilon;
    let mut given = |slot| c.optional(slot).map(|own| b.cast(own, dtype).and_then(|own| b.unsqueeze(own, &[-1])));
    let (bound, share) = match (given("TolTensor").transpose()?, given("rtol").transpose()?) {
        _ if c.flag("use_default_tol", false)? => (term(0.0), usual),
        (Some(bound), Some(share)) => (term(bound), term(share)),
        (Some(bound), None) if c.attribute("use_default_tol").is_none() => {
            (term(bound), term(bound).above(0.0).select(0.0, usual))
        }
        (Some(bound), None) => (term(bound), term(0.0)),
        (None, _) => (term(c.float("tol", 0.0)?), term(0.0)),
    };
    let counted_in = if c.is_since_3_3 { DType::I64 } else { DType::I32 };
    significant(b, values, bound, share).and_then(|flags| count_true(b, flags, counted_in))
}

/// The shortest solution, whichever driver is named. Only a tall system has residuals.
fn least_squares(b: &mut Builder, c: &Call) -> Result<Slots> {
    let (dtype, driver) = (b.dtype(c.x()?), c.text("driver", "gels")?);
    let (a, y) = (b.cast(c.x()?, DType::F64)?, b.cast(c.input("Y")?, DType::F64)?);
    let (parts, [rows, columns]) = (factors(b, a, THIN)?, sides(b, a)?);
    let share = c.scalar(b, "rcond", DType::F64)?.ok_or_else(|| missing("rcond"))?;
    let kept = significant(b, parts[1], term(0.0), if driver == "gels" { term(0.0) } else { term(share) })?;
    let inverses = b.compute(term(kept).select(term(1.0) / parts[1], 0.0))?;
    let (left, right) = (b.matrix_transposed(parts[0], true)?, b.matrix_transposed(parts[2], true)?);
    let (along, inverses) = (b.matmul(left, y)?, b.unsqueeze(inverses, &[-1])?);
    let solution = b.binary(Binary::Mul, along, inverses).and_then(|scaled| b.matmul(right, scaled))?;
    let excess = b.graph.dims.sub(rows, columns);
    let (excess, fit) = (b.graph.dims.max(excess, Dim::ZERO), b.matmul(a, solution)?);
    let is_tall = b.graph.dims.min(excess, Dim::ONE);
    let residuals = if driver != "gelsy" && b.guess(is_tall, [1, 0], "whether a system is tall")? == 1 {
        let squares = b.compute((term(fit) - y) * (term(fit) - y))?;
        b.reduce(ReduceKind::Sum, squares, &[b.rank(squares) - 2], false)?
    } else {
        b.scalar(dtype, 0.0).and_then(|zero| b.fill(zero, vec![Dim::ZERO]))?
    };
    let results = [
        b.cast(solution, dtype)?,
        b.cast(residuals, dtype)?,
        count_true(b, kept, DType::I32)?,
        b.cast(parts[1], dtype)?,
    ];
    Ok(results.map(|own| vec![own]).into())
}
