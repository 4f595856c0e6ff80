//! Products in bf16, on every unit that this CPU has for them. The portable emulation is always one.

use scull_compile::Backend;
use scull_cpu::MatrixUnit::{Emulated, Own, Unused};
use scull_cpu::{CpuBackend, CpuOptions, Guard, InstructionSet, Target};
use scull_ir::{Binary, DType, Graph, Op, Precision, Tensor, Unary};

use crate::network::uniform;
use crate::start;

fn backends(threads: usize) -> Vec<CpuBackend> {
    let options = CpuOptions { threads: Some(threads), precision: Precision::Bf16 };
    let guard = Some(if threads == 3 { Guard::Start } else { Guard::End });
    let targets = InstructionSet::available()
        .flat_map(|set| [Unused, Own, Emulated].map(|matrix_unit| Target { matrix_unit, guard, ..set.into() }));
    let mut backends: Vec<_> = targets.filter_map(|target| CpuBackend::for_target(options, target).ok()).collect();
    backends.dedup_by_key(|backend| backend.description());
    assert!(!backends.is_empty());
    backends
}

#[test]
fn the_shared_cases_pass() {
    for backend in backends(2) {
        println!("{}", backend.description());
        for family in ["conv", "matmul", "epilogues", "blocks", "empty"] {
            scull_testing::check_family(family, 0..1, &backend, Precision::Bf16, &[]);
        }
    }
}

/// With both sides rounded beforehand, only the order of the f32 sums is left to differ. So f32's tolerance applies,
/// which a product that did not round, or rounded otherwise, would miss by far.
#[test]
fn operands_are_rounded_to_nearest_and_summed_in_f32() {
    let mut random = fastrand::Rng::with_seed(0);
    let rounded = |tensor: &Tensor| {
        Tensor::from_f64(DType::F32, tensor.shape(), &tensor.narrowed(DType::BF16).unwrap().to_f64()).unwrap()
    };
    for (depth, columns) in [(32, 1), (33, 16), (64, 47), (129, 100), (1301, 90), (5001, 33)] {
        let (weights, bias) = (uniform(&mut random, &[depth, columns], 1.0), uniform(&mut random, &[columns], 1.0));
        let graph = |weights: Tensor| {
            let mut graph = Graph::default();
            let rows = graph.dims.symbol("rows");
            let [x, residual] = [("x", depth), ("r", columns)]
                .map(|(name, width)| graph.add_input(name, DType::F32, vec![rows, width.into()]).unwrap());
            let [weights, bias] = [weights, bias.clone()].map(|tensor| graph.constant(tensor));
            let product = graph.add(Op::MatMul, &[x, weights]).unwrap();
            let sum =
                [bias, residual].into_iter().fold(product, |sum, term| graph.binary(Binary::Add, sum, term).unwrap());
            let y = graph.unary(Unary::HardSwish, sum).unwrap();
            graph.add_output("y", y);
            graph
        };
        let mut executions: Vec<_> = [1, 3]
            .into_iter()
            .flat_map(backends)
            .map(|backend| (start(&graph(weights.clone()), &backend), backend))
            .collect();
        for rows in [1, 5, 16, 17, 35, 250] {
            let (x, residual) =
                (uniform(&mut random, &[rows, depth], 1.0), uniform(&mut random, &[rows, columns], 1.0));
            let expected = scull_reference::run(&graph(rounded(&weights)), &[&rounded(&x), &residual]).unwrap();
            for (execution, backend) in &mut executions {
                let outcome =
                    scull_testing::compare(&expected[0], &execution.run(&[&x, &residual]).unwrap()[0], Precision::F32);
                assert_eq!(outcome, Ok(()), "{rows} x {depth} x {columns} on {}", backend.description());
            }
        }
    }
}
