use scull_device::solver::{Operation, Problem, Solver, SolverOperands};
use scull_device::sparse::{Product, Sparse, SparseOperands};
use scull_device::{DeviceBuffer, Element, Stream};

use super::{Data, Outcome, assert_all, elements, stream, tolerance};

fn upload(stream: &Stream, values: &[i32]) -> Outcome<DeviceBuffer> {
    let buffer = stream.device().alloc(size_of_val(values))?;
    buffer.write(stream, 0, bytemuck::cast_slice(values))?;
    Ok(buffer)
}

/// The last matrix of the batch is all zeros. The others have a heavy diagonal, and so are well conditioned. Where
/// pivoting is allowed, their rows are rotated to need it.
fn matrices(problem: &Problem) -> Vec<f64> {
    let (n, is_cholesky) = (problem.order, problem.operation == Operation::Cholesky);
    let entry = |index: usize| {
        let (item, row, column) = (index / (n * n), index / n % n, index % n);
        let (row, skew) = if is_cholesky { (row, 0) } else { ((row + 1) % n, row) };
        let small = ((item + row * column + skew) % 7) as f64 / 8.0;
        if item + 1 == problem.batch { 0.0 } else { small + if row == column { 2.0 * n as f64 } else { 0.0 } }
    };
    (0..problem.batch * n * n).map(entry).collect()
}

/// Multiplies the results back, and compares that with what was given.
fn check_solver(stream: &Stream, solver: &Solver, problem: &Problem) -> Outcome {
    let (Problem { operation, batch, order: n }, element) = (*problem, Element::F64);
    let columns = if let Operation::Solve { columns } = operation { columns } else { n };
    let (a, b) =
        (Data::new(stream, element, matrices(problem))?, Data::random(stream, element, batch * n * columns, 1)?);
    let (plan, status) = (solver.plan(problem)?, upload(stream, &vec![77; batch])?);
    let workspace = stream.device().alloc(plan.workspace_bytes())?;
    let (matrices, results, workspace) = (a.address(), b.address(), workspace.address());
    // SAFETY: every buffer has its operand's size, and outlives the reads.
    unsafe { plan.execute(stream, &SolverOperands { matrices, results, status: status.address(), workspace }) }?;
    let (factors, x, mut statuses) = (a.read(stream)?, b.read(stream)?, vec![0i32; batch]);
    status.read(stream, 0, bytemuck::cast_slice_mut(&mut statuses))?;
    if statuses.iter().position(|&status| status != 0) != Some(batch - 1) {
        return Err(format!("statuses {statuses:?}").into());
    }
    for index in 0..(batch - 1) * n * columns {
        let (item, row, column) = (index / (n * columns), index / columns % n, index % columns);
        let square = |all: &[f64], row, column| all[(item * n + row) * n + column];
        let transposed = |all: &[f64], row| all[(item * columns + column) * n + row];
        let (found, expected): (f64, f64) = match operation {
            Operation::Solve { .. } => {
                ((0..n).map(|k| square(&a.values, row, k) * transposed(&x, k)).sum(), transposed(&b.values, row))
            }
            Operation::Cholesky => {
                let lower = |row, k| square(&factors, row, k);
                let product: f64 = (0..=row.min(column)).map(|k| lower(row, k) * lower(column, k)).sum();
                (product / n as f64, square(&a.values, row, column) / n as f64)
            }
        };
        if found.is_nan() || (found - expected).abs() > tolerance(element) {
            return Err(format!("matrix {item} at ({row}, {column}): {found} for {expected}").into());
        }
    }
    Ok(())
}

#[test]
#[ignore = "needs a GPU and cuSOLVER"]
fn solutions_and_factors_multiply_back() {
    let stream = stream();
    let solver = Solver::new(stream.device()).unwrap();
    let sized = |operation| [1, 5, 70].map(|order| Problem { operation, batch: 3, order });
    let cases = [Operation::Solve { columns: 3 }, Operation::Cholesky].into_iter().flat_map(sized);
    assert_all(cases, |problem| check_solver(&stream, &solver, problem));
}

fn check_sparse(stream: &Stream, sparse: &Sparse, element: Element) -> Outcome {
    let (rows, depth, columns) = (13, 21, 6);
    // Every fifth row is empty.
    let places = |row: usize| (0..depth).filter(move |k| row % 5 != 2 && (row + 2 * k).is_multiple_of(3));
    let indices: Vec<_> = (0..rows).flat_map(places).map(|k| k as i32).collect();
    let offsets: Vec<_> = (0..=rows).map(|end| (0..end).flat_map(places).count() as i32).collect();
    let [values, dense, output] = [indices.len(), depth * columns, rows * columns]
        .map(|count| Data::random(stream, element, count, count as u64));
    let (values, dense, output, lists) =
        (values?, dense?, output?, [upload(stream, &offsets)?, upload(stream, &indices)?]);
    let entry = |index: usize| {
        let (row, column) = (index / columns, index % columns);
        let term = |(k, value)| value * dense.values[k * columns + column];
        places(row).zip(values.values[offsets[row] as usize..].iter().copied()).map(term).sum()
    };
    let expected: Vec<f64> = (0..rows * columns).map(entry).collect();

    let product = Product { element, rows, depth, columns, nonzeros: indices.len() };
    let [row_offsets, column_indices] = lists.each_ref().map(DeviceBuffer::address);
    let at = SparseOperands {
        row_offsets,
        column_indices,
        values: values.address(),
        dense: dense.address(),
        output: output.address(),
    };
    let plan = sparse.plan(&product, &at)?;
    let workspace = stream.device().alloc(plan.workspace_bytes())?;
    // SAFETY: every buffer has its operand's size.
    output.check(stream, &expected, tolerance(element), &|| Ok(unsafe { plan.execute(stream, workspace.address()) }?))
}

#[test]
#[ignore = "needs a GPU and cuSPARSE"]
fn sparse_products_match_a_plain_loop() {
    let stream = stream();
    let sparse = Sparse::new(stream.device()).unwrap();
    assert_all(elements(&stream), |&&element| check_sparse(&stream, &sparse, element));
}
