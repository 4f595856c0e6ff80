//! Products, linear systems and diagonals.

use scull_ir::{Binary, DType, Dim, PadMode, ReduceKind, Result, ValueId, bail, ensure};

use super::{Call, Operator, one};
use crate::lower::{self, Builder, term};

pub const OPERATORS: &[Operator] = &[
    one("matmul matmul_v2 bmm mv", "matmul bmm mv", "X Y", matmul),
    one("mul", "", "", flattening_matmul),
    one("addmm", "addmm", "Input X Y", |b, c| {
        let product = term(b.matmul(c.input("X")?, c.input("Y")?)?) * c.float("Alpha alpha", 1.0)?;
        b.compute(product + term(c.input("Input")?) * c.float("Beta beta", 1.0)?)
    }),
    one("", "linear_v2", "X Y Bias", |b, c| {
        let product = matmul(b, c)?;
        b.binary(Binary::Add, product, c.input("Bias")?)
    }),
    one("dot", "dot", "X Y", |b, c| {
        let products = b.binary(Binary::Mul, c.x()?, c.input("Y")?)?;
        b.reduce(ReduceKind::Sum, products, &[lower::axis(-1, b.rank(products))?], false)
    }),
    one("einsum", "einsum", "Operands", |b, c| b.einsum(c.text("equation", "")?, c.list("Operands"))),
    one("inverse", "inverse", "Input", |b, c| b.inverse(c.x()?)).giving("Output"),
    one("solve", "solve", "X Y", solve),
    one("cholesky", "cholesky", "X", cholesky),
    one("eye", "eye", "num_rows num_columns", eye),
    one("diag_v2", "diag", "X", diag),
    one("diagonal", "diagonal", "Input", |b, c| diagonal(b, c, [c.axis(b, "axis1", 0)?, c.axis(b, "axis2", 1)?])),
    one("tril_triu", "", "", |b, c| triangle(b, c, !c.flag("lower", false)?)),
    one("", "tril", "X", |b, c| triangle(b, c, false)),
    one("", "triu", "X", |b, c| triangle(b, c, true)),
];

fn matmul(b: &mut Builder, c: &Call) -> Result<ValueId> {
    ensure!(c.int("head_number", 1)? == 1, Unsupported, "head_number must be 1");
    let x = b.matrix_transposed(c.x()?, c.flag("trans_x transpose_x transpose_X", false)?)?;
    let y =
        b.matrix_transposed(c.input("Y Vec")?, c.flag("trans_y transpose_y transpose_Y transpose_weight", false)?)?;
    let product = b.matmul(x, y)?;
    b.affine(product, c.float("alpha", 1.0)?, 0.0)
}

fn flattening_matmul(b: &mut Builder, c: &Call) -> Result<ValueId> {
    let (x, y) = (c.x()?, c.input("Y")?);
    let (x_split, y_split) = (lower::count(c.int("x_num_col_dims", 1)?)?, lower::count(c.int("y_num_col_dims", 1)?)?);
    let (left, right) = (b.as_matrix(x, x_split)?, b.as_matrix(y, y_split)?);
    let product = b.matmul(left, right)?;
    b.reshape(product, [&b.shape(x)[..x_split], &b.shape(y)[y_split..]].concat())
}

/// A right side with one axis fewer than the matrices is vectors.
fn solve(b: &mut Builder, c: &Call) -> Result<ValueId> {
    let (matrices, sides) = (c.x()?, c.input("Y")?);
    let (shape, given) = (b.shape(matrices), b.shape(sides));
    let may_match = |(a, b): (&Dim, &Dim)| a == b || a.fixed().is_none() || b.fixed().is_none();
    if given.len() != 1 && !(given.len() + 1 == shape.len() && given.iter().zip(&shape).all(may_match)) {
        return b.solve(matrices, sides);
    }
    let columns = b.unsqueeze(sides, &[-1])?;
    let solutions = b.solve(matrices, columns)?;
    b.squeeze(solutions, &[b.rank(solutions) - 1])
}

fn cholesky(b: &mut Builder, c: &Call) -> Result<ValueId> {
    let upper = c.flag("upper", false)?;
    let matrices = b.matrix_transposed(c.x()?, upper)?;
    let factors = b.cholesky(matrices)?;
    b.matrix_transposed(factors, upper)
}

fn eye(b: &mut Builder, c: &Call) -> Result<ValueId> {
    let (rows, columns) = (c.size(b, "num_rows")?, c.size(b, "num_columns")?);
    let columns = b.unless_negative(columns, rows);
    let diagonals = term(b.diagonals(rows, columns)?);
    b.compute(diagonals.equals(0.0).cast(c.dtype("dtype")?.unwrap_or(DType::F32)))
}

/// Takes a matrix's diagonal, or makes a vector into one.
fn diag(b: &mut Builder, c: &Call) -> Result<ValueId> {
    let (x, offset) = (c.x()?, c.int("offset", 0)?);
    let length = match b.shape(x)[..] {
        [length] => length,
        [_, _] => return diagonal(b, c, [0, 1]),
        _ => bail!(Model, "expected a vector or a matrix"),
    };
    let side = b.graph.dims.add(length, Dim::Fixed(offset.saturating_abs()));
    let (before, after) = (Dim::Fixed(offset.max(0)), Dim::Fixed(offset.saturating_neg().max(0)));
    let row = b.pad(x, &[(before, after)], PadMode::Constant(0.0))?;
    let on_diagonal = term(b.diagonals(side, side)?).equals(offset as f64);
    b.compute(on_diagonal.select(row, c.float("padding_value", 0.0)?))
}

/// The diagonal becomes the last axis.
fn diagonal(b: &mut Builder, c: &Call, axes: [usize; 2]) -> Result<ValueId> {
    let (x, offset) = (c.x()?, c.int("offset", 0)?);
    let (rank, [rows, columns]) = (b.rank(x), axes.map(|axis| b.shape(x)[axis]));
    let order: Vec<usize> = (0..rank).filter(|axis| !axes.contains(axis)).chain(axes).collect();
    let matrices = b.transpose(x, &order)?;
    let (top, left, dims) = (Dim::Fixed(offset.saturating_neg().max(0)), Dim::Fixed(offset.max(0)), &mut b.graph.dims);
    let (height, width) = (dims.sub(rows, top), dims.sub(columns, left));
    let length = dims.min(height, width);
    let length = dims.max(length, Dim::ZERO);
    let steps = b.counting(DType::I64, length)?;
    let (cells, elements) =
        (b.compute((term(steps) + top) * columns + steps + left)?, b.flatten(matrices, rank - 2, rank)?);
    b.gather(elements, cells, rank - 2)
}

fn triangle(b: &mut Builder, c: &Call, upper: bool) -> Result<ValueId> {
    let diagonal = b.scalar(DType::I64, c.float("diagonal", 0.0)?)?;
    b.triangle(c.x()?, diagonal, upper)
}
