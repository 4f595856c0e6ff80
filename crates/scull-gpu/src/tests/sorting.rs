//! Sorts of many runs, and what they cost.

use scull_compile::Program;
use scull_ir::{DType, Graph, Op, Precision, Sizes};
use scull_testing::Case;

use super::lowering::{lowered, target};
use super::operators::{check, filled};
use super::{native, options};
use crate::plan::{Scope, Template};

/// Sorts rows of any number and length, and keeps the first `count` or all.
fn sort(dtype: DType, descending: bool, count: Option<usize>) -> Case {
    let mut graph = Graph::default();
    let shape = ["rows", "length"].map(|name| graph.dims.symbol(name));
    let x = graph.add_input("x", dtype, shape.into()).unwrap();
    let y = graph.add(Op::ArgSort { descending, count: count.map_or(shape[1], Into::into) }, &[x]).unwrap();
    graph.add_output("y", y);
    Case {
        name: format!("sort of {dtype}, keeping {count:?}"),
        graph,
        feeds: Vec::new(),
        strictness: Default::default(),
    }
}

/// Each launch's kernel and blocks.
fn launches(count: Option<usize>, shape: [usize; 2]) -> Vec<(Template, i64)> {
    let (program, plans) = lowered(&sort(DType::F32, true, count), target(90, Precision::F32));
    let (dims, plan) = (program.dims(), &plans[0]);
    let mut sizes = Sizes::new(dims);
    sizes.bind_shape(&plan.tasks[0].step.inputs[0].shape, &shape);
    sizes.evaluate(dims).unwrap();
    let table = plan.table.evaluate(&sizes);
    let scope = Scope::new(&table);
    let kernels = plan.tasks.iter().filter(|task| task.is_needed(scope)).map(|task| &task.variants[0].kernel);
    kernels.map(|kernel| (kernel.template, scope.get(&kernel.blocks))).collect()
}

#[test]
fn usual_sizes_take_two_launches() {
    // A vocabulary's top-k, a detector's candidates, and a scatter's indices.
    for (count, shape) in [(Some(50), [1, 152_064]), (Some(1000), [80, 8400]), (None, [1, 25_200]), (None, [1, 90_000])]
    {
        let kernels: Vec<_> = launches(count, shape).into_iter().map(|(kernel, _)| kernel).collect();
        assert_eq!(kernels, [Template::Sort, Template::Merge], "{shape:?}");
    }
}

/// A block of any kernel but `merge` does a bounded amount of work, but for a search of a few steps.
#[test]
fn ten_times_the_items_take_under_twenty_times_the_blocks() {
    for (count, rows) in [(None, 1), (None, 7), (Some(3), 1), (Some(5000), 1)] {
        let blocks = [2_500_000, 25_000_000, 250_000_000].map(|length| {
            let all = launches(count, [rows, length]);
            assert!(all.iter().all(|(kernel, _)| *kernel != Template::Merge), "{count:?} of {length}");
            all.iter().map(|(_, blocks)| blocks).sum::<i64>()
        });
        assert!(blocks.is_sorted_by(|small, large| *large < 20 * small), "{count:?}: {blocks:?}");
    }
}

/// Few distinct keys make ties across all runs, and ordered ones take whole tiles from one run. The passes are odd and even
/// in number, and leave runs without a partner.
#[test]
#[ignore = "needs a GPU"]
fn many_runs_merge_stably() {
    let (backend, mut random) = (native(options(Precision::F32)), fastrand::Rng::with_seed(0));
    let length = random.usize(46 * 2048..48 * 2048);
    let mut tied = |_| if random.u8(..50) == 0 { f64::NAN } else { random.i32(-40..40).into() };
    for (count, descending, x) in [
        (None, false, filled(DType::F32, &[1, length], &mut tied)),
        (Some(5000), true, filled(DType::F64, &[2, 32 * 2048 + 1], &mut tied)),
        (Some(1900), true, filled(DType::I32, &[8, 16 * 2048 + 700], |at| (at / 3) as f64)),
        (None, true, filled(DType::F32, &[9, 15 * 2048 + 5], &mut tied)),
    ] {
        assert_eq!(launches(count, [x.shape()[0], x.shape()[1]])[1].0, Template::MergePairs);
        check(&Case { feeds: vec![vec![x.clone()]], ..sort(x.dtype(), descending, count) }, &backend);
    }
    let few = filled(DType::F32, &[2, 3 * 2048 + 5], &mut tied);
    assert_eq!(launches(None, [2, few.shape()[1]])[1].0, Template::Merge);
    check(&Case { feeds: vec![vec![few]], ..sort(DType::F32, false, None) }, &backend);
}

/// A profile repeats each pass on whatever the later ones have left.
#[test]
#[ignore = "needs a GPU"]
fn millions_are_sorted_and_profiled() {
    let (backend, mut random) = (native(options(Precision::F32)), fastrand::Rng::with_seed(0));
    let x = filled(DType::F32, &[1, random.usize(2_000_000..3_000_000)], |_| random.i32(..).into());
    let case = Case { feeds: vec![vec![x.clone()]], ..sort(DType::F32, false, None) };
    check(&case, &backend);
    let steps = Program::compile(case.graph, &backend).unwrap().start().unwrap().profile(&[&x], 1).unwrap();
    assert!(steps.iter().any(|step| step.name.ends_with("[merge_pairs]")));
}
