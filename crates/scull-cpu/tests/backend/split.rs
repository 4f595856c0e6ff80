//! Products of f32 in three bf16 parts, on the emulated matrix unit and on this CPU's own.

use scull_compile::Backend;
use scull_cpu::{CpuBackend, CpuOptions, Guard, InstructionSet, MatrixUnit, Target};
use scull_ir::{DType, Graph, Op, Precision, Tensor};

use crate::network::uniform;
use crate::start;

fn backend(set: InstructionSet, matrix_unit: MatrixUnit, threads: usize) -> CpuBackend {
    let (options, guard) = (CpuOptions { threads: Some(threads), ..CpuOptions::default() }, [Guard::Start, Guard::End]);
    CpuBackend::for_target(options, Target { matrix_unit, guard: Some(guard[threads % 2]), ..set.into() }).unwrap()
}

fn units() -> impl Iterator<Item = (InstructionSet, MatrixUnit)> {
    let all =
        InstructionSet::available().flat_map(|set| [MatrixUnit::Own, MatrixUnit::Emulated].map(|unit| (set, unit)));
    all.filter(|&(set, unit)| backend(set, unit, 1).description().contains("with"))
}

#[test]
fn the_shared_cases_pass() {
    for (set, unit) in units() {
        for family in ["conv", "matmul", "epilogues", "blocks", "empty", "exact", "outliers"] {
            scull_testing::check_family(family, 0..2, &backend(set, unit, 2), Precision::F32, &[]);
        }
    }
}

/// The rule is the GPU's: at most four times the plain product's error against f64, and the same infinities and NaNs.
#[test]
fn the_parts_are_as_accurate_as_f32_at_any_size_and_on_any_threads() {
    let mut random = fastrand::Rng::with_seed(0);
    for (rows, depth, columns) in [(70, 64, 48), (41, 95, 61), (150, 300, 250), (33, 2000, 40)] {
        let (weights, mut graph) = (uniform(&mut random, &[depth, columns], 1.0), Graph::default());
        let x = graph.add_input("x", DType::F32, vec![rows.into(), depth.into()]).unwrap();
        let constant = graph.constant(weights.clone());
        let y = graph.add(Op::MatMul, &[x, constant]).unwrap();
        graph.add_output("y", y);
        let mut x = uniform(&mut random, &[rows, depth], 1.0);
        let values = x.as_slice_mut::<f32>().unwrap();
        for (row, scale) in values.chunks_mut(depth).zip([1e-42, 1e-36, 1e-30, 1e-11, 0.0, 1e13, 1e30]) {
            row.iter_mut().for_each(|value| *value *= scale);
        }
        values[9 * depth..10 * depth].iter_mut().for_each(|value| *value = value.abs());
        (values[20 * depth + 3], values[22 * depth - 1], values[30 * depth]) = (f32::INFINITY, f32::NAN, 1e9);
        let (left, right) = (x.to_f64(), weights.to_f64());
        let exact =
            |at: usize| (0..depth).map(|k| left[at / columns * depth + k] * right[k * columns + at % columns]).sum();
        let exact: Vec<f64> = (0..rows * columns).map(exact).collect();
        for (set, unit) in units() {
            let run =
                |unit, threads| -> Tensor { start(&graph, &backend(set, unit, threads)).run(&[&x]).unwrap().remove(0) };
            let (split, plain) = (run(unit, 1), run(MatrixUnit::Unused, 1));
            assert_eq!(split.bytes(), run(unit, 4).bytes());
            assert_ne!(split.bytes(), plain.bytes(), "the unit was not used");
            let (split, plain) = (split.to_f64(), plain.to_f64());
            for row in (0..rows).map(|row| row * columns..(row + 1) * columns) {
                let error = |own: &[f64]| row.clone().map(|at| (own[at] - exact[at]).powi(2)).sum::<f64>().sqrt();
                let is_same =
                    row.clone().all(|at| split[at] == plain[at] || (split[at].is_nan() && plain[at].is_nan()));
                assert!(is_same || error(&split) <= 4.0 * error(&plain), "{row:?} of {depth} x {columns} on {set}");
            }
        }
    }
}
