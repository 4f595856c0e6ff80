//! Products, linear systems and diagonals.

use scull_ir::{Binary, DType, Dim, PadMode, ReduceKind, Relation, Result, ValueId, bail, ensure};

use super::call::unsupported;
use super::{Call, Operator, one};
use crate::lower::{self, Builder, Term, term};

pub const OPERATORS: &[Operator] = &[
    one("fill_diagonal", "fill_diagonal", "X", fill_diagonal),
    one("fill_diagonal_tensor", "fill_diagonal_tensor", "X Y", replace_diagonal),
    one("matmul matmul_v2 bmm mv", "matmul bmm mv", "X Y", matmul),
    one("mul", "", "", flattening_matmul),
    one("addmm", "addmm baddbmm", "Input X Y", |b, c| {
        let product = term(b.matmul(c.input("X")?, c.input("Y")?)?) * c.float("Alpha alpha", 1.0)?;
        b.compute(product + term(c.input("Input")?) * c.float("Beta beta", 1.0)?)
    }),
    one("", "linear_v2", "X Y Bias", |b, c| {
        let product = matmul(b, c)?;
        b.binary(Binary::Add, product, c.input("Bias")?)
    }),
    one("fc", "fc", "Input W Bias", fully_connected),
    one("bilinear_tensor_product", "bilinear", "X Y Weight Bias", |b, c| {
        let y = b.einsum("bi,oij,bj->bo", &[c.x()?, c.input("Weight")?, c.input("Y")?])?;
        c.optional("Bias").map_or(Ok(y), |bias| b.binary(Binary::Add, y, bias))
    }),
    one("cross", "cross", "X Y", cross),
    one("kron", "kron", "X Y", kronecker),
    one("determinant", "det", "Input", |b, c| b.determinant(c.x()?)),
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
    one("diagonal", "diagonal", "Input", diagonal),
    one("diag_embed", "diag_embed", "Input", embed_diagonals),
    one("trace", "trace", "Input", |b, c| {
        let elements = diagonal(b, c)?;
        b.reduce(ReduceKind::Sum, elements, &[b.rank(elements) - 1], false)
    }),
    one("tril_indices", "tril_indices", "", |b, c| triangle_indices(b, c, false)).giving("out"),
    one("triu_indices", "triu_indices", "", |b, c| triangle_indices(b, c, true)).giving("out"),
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

/// What Paddle's optimiser makes of a product, a bias and a ReLU. It may pad the weights by 4 each way.
fn fully_connected(b: &mut Builder, c: &Call) -> Result<ValueId> {
    let (x, split) = (c.x()?, lower::count(c.int("in_num_col_dims", 1)?)?);
    let padding = (Dim::ZERO, Dim::Fixed(if c.flag("padding_weights", false)? { -4 } else { 0 }));
    let (rows, weights) = (b.as_matrix(x, split)?, b.pad(c.input("W")?, &[padding; 2], PadMode::Constant(0.0))?);
    let mut y = b.matmul(rows, weights)?;
    if let Some(bias) = c.optional("Bias") {
        y = b.flatten(bias, 0, b.rank(bias)).and_then(|bias| b.binary(Binary::Add, y, bias))?;
    }
    y = match c.text("activation_type", "")? {
        "" => y,
        "relu" => b.relu(y)?,
        other => return Err(unsupported("activation_type", other)),
    };
    b.reshape(y, [&b.shape(x)[..split], &b.shape(y)[1..]].concat())
}

/// Axis 9 stands for the first of size 3.
fn cross(b: &mut Builder, c: &Call) -> Result<ValueId> {
    let (x, y) = (c.x()?, c.input("Y")?);
    let mut shape = b.shape(x);
    let axis = match (c.int("axis dim", 9)?, shape.iter().position(|&size| size == Dim::Fixed(3))) {
        (9, Some(first)) => first,
        (9, None) => bail!(Unsupported, "no axis is declared with size 3"),
        (axis, _) => lower::axis(axis, shape.len())?,
    };
    b.graph.require(shape[axis], Relation::Equal, Dim::Fixed(3), "the lengths of crossed vectors")?;
    shape.truncate(axis);
    if c.int("axis dim", 9)? == 9 {
        for size in shape {
            let is_three = b.is_equal(size, Dim::Fixed(3));
            b.graph.require(is_three, Relation::Equal, Dim::ZERO, "whether an open axis has size 3, and no")?;
        }
    }
    let [next, after] = [[1, 2, 0], [2, 0, 1]].map(|order| b.shape_tensor(&lower::fixed(&order), DType::I64));
    let mut product = |first, second| Ok(term(b.gather(x, first, axis)?) * b.gather(y, second, axis)?);
    let (next, after) = (next?, after?);
    let [forwards, backwards]: [Result<Term>; 2] = [product(next, after), product(after, next)];
    b.compute(forwards? - backwards?)
}

fn kronecker(b: &mut Builder, c: &Call) -> Result<ValueId> {
    let rank = b.rank(c.x()?).max(b.rank(c.input("Y")?));
    let (x, y) = (b.raise_rank(c.x()?, rank)?, b.raise_rank(c.input("Y")?, rank)?);
    let shape = b.shape(x).into_iter().zip(b.shape(y)).map(|(outer, inner)| b.graph.dims.mul(outer, inner)).collect();
    let every_other = |first| (0..rank as i64).map(|axis| 2 * axis + first).collect::<Vec<_>>();
    let (outer, inner) = (b.unsqueeze(x, &every_other(1))?, b.unsqueeze(y, &every_other(0))?);
    let products = b.binary(Binary::Mul, outer, inner)?;
    b.reshape(products, shape)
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
    match b.rank(c.x()?) {
        1 => on_diagonals(b, c),
        2 => diagonal(b, c),
        _ => bail!(Model, "expected a vector or a matrix"),
    }
}

/// Makes each vector along the last axis the diagonal of a matrix.
fn on_diagonals(b: &mut Builder, c: &Call) -> Result<ValueId> {
    let (x, offset, last) = (c.x()?, c.int("offset", 0)?, lower::axis(-1, b.rank(c.x()?))?);
    let (length, mut pads) = (b.shape(x)[last], vec![(Dim::ZERO, Dim::ZERO); last + 1]);
    let side = b.graph.dims.add(length, Dim::Fixed(offset.saturating_abs()));
    pads[last] = (Dim::Fixed(offset.max(0)), Dim::Fixed(offset.saturating_neg().max(0)));
    let rows = b.pad(x, &pads, PadMode::Constant(0.0))?;
    let (rows, on_diagonal) = (b.unsqueeze(rows, &[-2])?, term(b.diagonals(side, side)?).equals(offset as f64));
    b.compute(on_diagonal.select(rows, c.float("padding_value", 0.0)?))
}

fn embed_diagonals(b: &mut Builder, c: &Call) -> Result<ValueId> {
    let matrices = on_diagonals(b, c)?;
    let rank = b.rank(matrices);
    let own = lower::axes(&[c.int("dim1", -2)?, c.int("dim2", -1)?], rank)?;
    let source = |axis| match own.iter().position(|&own| own == axis) {
        Some(which) => rank - 2 + which,
        None => axis - own.iter().filter(|&&own| own < axis).count(),
    };
    b.transpose(matrices, &(0..rank).map(source).collect::<Vec<_>>())
}

/// With `wrap`, the diagonal of a tall matrix starts again after a row that it leaves alone.
fn fill_diagonal(b: &mut Builder, c: &Call) -> Result<ValueId> {
    let (x, shape, offset) = (c.x()?, b.shape(c.x()?), c.float("offset", 0.0)?);
    let [_, side, ..] = shape[..] else { bail!(Model, "expected rank 2 or more") };
    let dims = &mut b.graph.dims;
    let (all, square) = (dims.product(&shape), dims.product(&[side, side]));
    let stride = (1..=shape.len()).fold(Dim::ZERO, |sum, axis| {
        let own = dims.product(&shape[axis..]);
        dims.add(sum, own)
    });
    let places = b.counting(DType::I64, all).and_then(|own| b.reshape(own, shape))?;
    let origins = b.compute(term(places) - offset)?;
    let is_on =
        term(origins).with(Binary::Rem, stride).equals(0.0) & (term(origins) / side).equals(term(places) / side);
    let is_inside =
        term(origins).at_least(0.0) & term(origins).below(if c.flag("wrap", false)? { all } else { square });
    let value = b.scalar(b.dtype(x), c.float("value", 0.0)?)?;
    b.compute((is_on & is_inside).select(value, x))
}

fn replace_diagonal(b: &mut Builder, c: &Call) -> Result<ValueId> {
    let (x, y, offset, rank) = (c.x()?, c.input("Y")?, c.int("offset", 0)?, b.rank(c.x()?));
    let (own, shape) = (lower::axes(&[c.int("dim1", 0)?, c.int("dim2", 1)?], rank)?, b.shape(x));
    let others: Vec<Dim> = (0..rank).filter(|axis| !own.contains(axis)).map(|axis| shape[axis]).collect();
    let Some(&length) = b.shape(y).last() else { bail!(Model, "expected values of rank 1 or more") };
    // The values run along the axis on which the diagonal starts at 0.
    let [along, across] = if offset < 0 { [own[1], own[0]] } else { [own[0], own[1]] };
    let mut pads = vec![(Dim::ZERO, Dim::ZERO); rank - 1];
    pads[rank - 2].1 = b.graph.dims.sub(shape[along], length);
    let values =
        b.reshape(y, [&others[..], &[length]].concat()).and_then(|own| b.pad(own, &pads, PadMode::Constant(0.0)))?;
    let values = b.move_axis(values, rank - 2, along - usize::from(across < along))?;
    let values = b.unsqueeze(values, &[across as i64])?;
    let [rows, columns] = [own[0], own[1]].map(|axis| b.positions(DType::I64, shape[axis], axis, rank));
    b.compute((term(columns?) - rows?).equals(offset as f64).select(values, x))
}

fn triangle_indices(b: &mut Builder, c: &Call, upper: bool) -> Result<ValueId> {
    let (rows, columns) = (c.size(b, "row rows")?, c.size(b, "col cols")?);
    let (diagonals, offset) = (b.diagonals(rows, columns)?, c.float("offset", 0.0)?);
    let inside = b.compute(if upper { term(diagonals).at_least(offset) } else { term(offset).at_least(diagonals) })?;
    let coordinates = b.non_zero(inside)?;
    b.cast(coordinates, c.dtype("dtype")?.unwrap_or(DType::I64))
}

/// The diagonal becomes the last axis.
fn diagonal(b: &mut Builder, c: &Call) -> Result<ValueId> {
    let axes = [c.axis(b, "axis1", 0)?, c.axis(b, "axis2", 1)?];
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
