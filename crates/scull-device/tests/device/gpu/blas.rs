use scull_device::blas::{Activation, Blas, Matmul, MatmulOperands, Matrix};
use scull_device::{Element, Stream};

use super::{Data, Outcome, WORKSPACE_BYTES, assert_all, elements, stream, tolerance};

const ALPHA: f64 = 0.5;

fn expected(problem: &Matmul, [a, b, residual, bias]: [&[f64]; 4]) -> Vec<f64> {
    let Matmul { m, n, k, batch, .. } = *problem;
    let element = |index: usize| {
        let (item, row, column) = (index / (m * n), index / n % m, index % n);
        let at = |matrix: Matrix, transposed, row, column| {
            let (row, column) = if transposed { (column, row) } else { (row, column) };
            item * matrix.batch_stride + row * matrix.leading + column
        };
        let product =
            |i| a[at(problem.a, problem.transpose_a, row, i)] * b[at(problem.b, problem.transpose_b, i, column)];
        let x = ALPHA * (0..k).map(product).sum::<f64>()
            + problem.residual.map_or(0.0, |matrix| residual[at(matrix, false, row, column)])
            + if problem.bias { bias[column] } else { 0.0 };
        match problem.activation {
            None => x,
            Some(Activation::Relu) => x.max(0.0),
            Some(Activation::GeluTanh) => 0.5 * x * (1.0 + (0.797_884_560_8 * (x + 0.044_715 * x.powi(3))).tanh()),
        }
    };
    (0..batch * m * n).map(element).collect()
}

fn check(stream: &Stream, blas: &Blas, problem: &Matmul) -> Outcome {
    let [a, b, residual, bias, output] = [1, 2, 3, 4, 5].map(|seed| Data::random(stream, problem.element, 8192, seed));
    let (a, b, residual, bias, output) = (a?, b?, residual?, bias?, output?);
    let expected = expected(problem, [&a.values, &b.values, &residual.values, &bias.values]);
    let workspace = stream.device().alloc(WORKSPACE_BYTES)?;
    let [a, b, residual, bias] = [&a, &b, &residual, &bias].map(Data::address);
    let operands =
        MatmulOperands { alpha: ALPHA, a, b, residual, bias, output: output.address(), workspace: workspace.address() };

    let plan = blas.plan(problem)?;
    let algorithms = plan.algorithms(WORKSPACE_BYTES, 3)?;
    if algorithms.is_empty() || plan.algorithms(0, 3)?.iter().any(|algorithm| algorithm.workspace_bytes() > 0) {
        return Err(format!("no algorithm, or one over the limit: {algorithms:?}").into());
    }
    algorithms.iter().try_for_each(|listed| {
        let restored = plan.restore(&listed.identity())?;
        // SAFETY: every buffer is larger than its operand.
        let queue = || Ok(unsafe { plan.execute(stream, &restored, &operands) }?);
        let checked = output.check(stream, &expected, tolerance(problem.element), &queue);
        checked.map_err(|error| format!("{listed:?} restored as {restored:?}: {error}").into())
    })
}

#[test]
#[ignore = "needs a GPU and cuBLASLt"]
fn products_match_a_plain_loop() {
    let stream = stream();
    let blas = Blas::new(stream.device()).unwrap();
    let cases = elements(&stream).iter().flat_map(|&element| {
        let (odd, even) = (Matmul::dense(element, 7, 13, 19), Matmul::dense(element, 24, 40, 32));
        let shared = Matrix { leading: 48, batch_stride: 0 };
        [
            odd,
            Matmul { batch: 3, transpose_a: true, a: Matrix::dense(19, 7), ..odd },
            Matmul { batch: 2, transpose_b: true, b: shared, ..even },
            Matmul { bias: true, residual: Some(even.output), activation: Some(Activation::Relu), ..even },
        ]
    });
    // In f16 only, whose rounding hides the hardware's approximate tanh.
    let gelu = Matmul { bias: true, activation: Some(Activation::GeluTanh), ..Matmul::dense(Element::F16, 24, 40, 32) };
    assert_all(cases.chain([gelu]), |problem| check(&stream, &blas, problem));
}
