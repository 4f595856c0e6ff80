//! What each option does, and what happens to shapes over time.

use std::time::{Duration, Instant};

use scull_compile::tuning::Settings;
use scull_compile::{Execution, Program, interrupt};
use scull_device::{Component, Libraries, Search};
use scull_ir::{Attention, DType, Dim, ErrorKind, Graph, Op, Precision, Tensor, Unary};
use scull_testing::{Case, compare};

use super::candidates::{
    Sample, attention, biased_linear, check_candidates, convolution, convolution_with, has, linear,
};
use super::{native, options};
use crate::{GpuBackend, GpuOptions};

fn f16() -> GpuOptions {
    options(Precision::F16)
}

fn start(case: &Case, backend: &GpuBackend) -> Execution {
    Program::compile(case.graph.clone(), backend).unwrap().start().unwrap()
}

fn inputs(case: &Case) -> Vec<&Tensor> {
    case.feeds[0].iter().collect()
}

/// The names of the steps, each with the kernel that tuning settles on.
fn tuned_steps(case: &Case, backend: &GpuBackend) -> String {
    start(case, backend).profile(&inputs(case), 1).unwrap().into_iter().map(|step| step.name + "\n").collect()
}

fn with_file(path: &std::path::Path, level: u32) -> GpuOptions {
    let settings = Settings { level, path: Some(path.into()), writeback: true };
    GpuOptions { conv_tuning: settings.clone(), matmul_tuning: settings, ..f16() }
}

#[test]
fn determinism_excludes_exhaustive_search() {
    let error = GpuBackend::new(GpuOptions { deterministic: true, exhaustive_search: true, ..f16() }).err().unwrap();
    assert_eq!(error.kind(), ErrorKind::Option);
}

#[test]
fn a_missing_driver_is_an_error_that_says_where_it_was_looked_for() {
    let folder = tempfile::tempdir().unwrap();
    let libraries = Libraries::new(Search::only([folder.path().into()]));
    let message = GpuBackend::with_libraries(&libraries, f16()).err().unwrap().to_string();
    assert!(message.contains("libcuda.so.1") && message.contains(folder.path().to_str().unwrap()), "{message}");
}

#[test]
#[ignore = "needs a GPU, cuDNN and cuBLASLt"]
fn libraries_are_candidates_within_the_workspace_limit() {
    for limit in [0, 1, -1] {
        let backend = native(GpuOptions { workspace_limit_mib: limit, ..f16() });
        let mut names = check_candidates(&convolution(88, 136, 1), &backend);
        names.extend(check_candidates(&linear(70, 1048, 136, Unary::Relu), &backend));
        // A library's ReLU loses a NaN, so only a step without one is a library's alone.
        names.extend(check_candidates(&biased_linear(70, 1048, 136), &backend));
        names.extend(check_candidates(&convolution_with(88, 136, 1, None), &backend));
        assert!(
            ["cudnn ", "cudnn+map ", "cublaslt ", "cublaslt+map "].iter().all(|name| has(&names, name)),
            "{names:?}"
        );
        assert!(limit < 0 || names.iter().all(|(_, bytes)| *bytes <= (limit as usize) << 20), "{names:?}");
    }
}

#[test]
#[ignore = "needs a GPU, cuDNN and cuBLASLt"]
fn libraries_offer_attention() {
    assert!(has(&check_candidates(&attention(150, 300, 64, false, false), &native(f16())), "cudnn"));
}

#[test]
#[ignore = "needs a GPU and cuDNN"]
fn libraries_offer_causal_attention() {
    for (queries, keys) in [(200, 200), (77, 131), (131, 77)] {
        assert!(has(&check_candidates(&attention(queries, keys, 64, true, false), &native(f16())), "cudnn"));
    }
}

#[test]
#[ignore = "needs a GPU and cuDNN"]
fn libraries_offer_masked_attention() {
    let backend = native(f16());
    assert!(has(&check_candidates(&attention(150, 128, 64, false, true), &backend), "cudnn"));
    // Whatever cuDNN accepts of these must be right.
    for (queries, keys, causal) in [(77, 131, false), (1, 77, false), (90, 90, true)] {
        check_candidates(&attention(queries, keys, 64, causal, true), &backend);
    }
}

#[test]
#[ignore = "needs a GPU and cuDNN"]
fn libraries_agree_on_masks_that_hide_keys() {
    let backend = native(f16());
    for (hidden, keys) in [(f32::NEG_INFINITY, 256), (f32::MIN, 203)] {
        let mut sample = Sample::new();
        let mut inputs = [70, keys, keys].map(|length| sample.input(&[2, length, 3, 64])).to_vec();
        let mask: Vec<f32> =
            (0..2 * keys).map(|at| if (150..keys + 140).contains(&at) { hidden } else { 0.0 }).collect();
        inputs.push(sample.graph.constant(Tensor::from_slice(&[2, 1, 1, keys], &mask).unwrap()));
        let attention = Attention::new(0.125, false, scull_ir::ZeroedRows::None);
        let y = sample.graph.add(Op::Attention(attention), &inputs).unwrap();
        assert!(has(&check_candidates(&sample.finish(y), &backend), "cudnn") || keys % 8 != 0);
    }
}

#[test]
#[ignore = "needs a GPU"]
fn cudnn_can_be_turned_off_or_absent() {
    let libraries = Libraries::new(Search::from_env().without(Component::Cudnn));
    for backend in
        [native(GpuOptions { cudnn_frontend: false, ..f16() }), GpuBackend::with_libraries(&libraries, f16()).unwrap()]
    {
        assert!(!has(&check_candidates(&convolution(88, 136, 1), &backend), "cudnn"));
    }
}

#[test]
#[ignore = "needs a GPU"]
fn deterministic_runs_keep_their_bits() {
    let (case, options) = (linear(70, 1048, 136, Unary::Relu), GpuOptions { deterministic: true, ..f16() });
    let first = start(&case, &native(options.clone())).run(&inputs(&case)).unwrap();
    let mut execution = start(&case, &native(options));
    for run in 0..20 {
        let outputs = if run == 10 { execution.tune(&inputs(&case)) } else { execution.run(&inputs(&case)) };
        assert_eq!(outputs.unwrap()[0].bytes(), first[0].bytes());
    }
}

#[test]
#[ignore = "needs a GPU"]
fn exhaustive_search_tunes_at_first_use_and_the_default_only_after_repeats() {
    let (folder, case) = (tempfile::tempdir().unwrap(), linear(70, 1048, 136, Unary::Relu));
    let (at_once, later) = (folder.path().join("at-once.json"), folder.path().join("later.json"));
    start(&case, &native(GpuOptions { exhaustive_search: true, ..with_file(&at_once, 0) }))
        .run(&inputs(&case))
        .unwrap();
    assert!(std::fs::read_to_string(at_once).unwrap().contains("MatMul"));

    let mut execution = start(&case, &native(with_file(&later, 1)));
    let first = execution.run(&inputs(&case)).unwrap();
    assert!(!later.exists());
    // Requests go on, and stay right, before, while and after the graph and the tuning are made.
    let (deadline, mut runs_since) = (Instant::now() + Duration::from_secs(300), 0);
    while runs_since < 10 {
        compare(&first[0], &execution.run(&inputs(&case)).unwrap()[0], Precision::F16).unwrap();
        assert!(Instant::now() < deadline, "the shape was never tuned");
        runs_since += usize::from(later.exists());
        std::thread::sleep(Duration::from_millis(20));
    }
}

#[test]
#[ignore = "needs a GPU"]
fn an_interrupted_tune_stops_and_the_next_one_works() {
    let (folder, case) = (tempfile::tempdir().unwrap(), convolution(88, 136, 1));
    let path = folder.path().join("tuning.json");
    let mut execution = start(&case, &native(with_file(&path, 2)));
    let first = execution.run(&inputs(&case)).unwrap();
    let error = interrupt::watching(|| true, || execution.tune(&inputs(&case))).unwrap_err();
    assert!(error.to_string().contains("interrupted"), "{error}");
    assert!(!path.exists(), "the search ran to its end");
    compare(&first[0], &execution.run(&inputs(&case)).unwrap()[0], Precision::F16).unwrap();
    compare(&first[0], &execution.tune(&inputs(&case)).unwrap()[0], Precision::F16).unwrap();
    assert!(path.exists());
}

#[test]
#[ignore = "needs a GPU"]
fn a_tuning_file_decides_at_level_zero_and_nonsense_in_it_is_ignored() {
    let (folder, case) = (tempfile::tempdir().unwrap(), linear(70, 1048, 136, Unary::Relu));
    let path = folder.path().join("tuning.json");
    let untuned = tuned_steps(&case, &native(with_file(&path, 0)));
    assert!(!path.exists());
    tuned_steps(&case, &native(with_file(&path, 1)));
    let text = std::fs::read_to_string(&path).unwrap();
    let choice = text.split("\"choice\"").nth(1).unwrap().split('"').nth(1).unwrap();
    let other = untuned.lines().find(|line| line.starts_with("MatMul")).unwrap().split(['[', '/', ']']).nth(1).unwrap();
    std::fs::write(&path, text.replace(choice, other)).unwrap();
    assert!(tuned_steps(&case, &native(with_file(&path, 0))).contains(&format!("[{other}]")));
    for nonsense in ["warp-1x1x1/64", "cublaslt 0.1", "cudnn 3"] {
        std::fs::write(&path, text.replace(choice, nonsense)).unwrap();
        assert_eq!(tuned_steps(&case, &native(with_file(&path, 0))), untuned);
    }
}

#[test]
#[ignore = "needs a GPU"]
fn attention_kernels_can_be_turned_off() {
    let (case, untuned) = (attention(20, 30, 16, false, false), GpuOptions { deterministic: true, ..f16() });
    assert!(tuned_steps(&case, &native(untuned.clone())).contains("[flash"));
    let backend = native(GpuOptions { flash_attention: false, ..untuned.clone() });
    assert!(!backend.flash_attention_available() && tuned_steps(&case, &backend).contains("[attention_efficient]"));
    let backend = native(GpuOptions { flash_attention: false, memory_efficient_attention: false, ..untuned });
    assert_eq!(Program::compile(case.graph, &backend).unwrap().summary().fallbacks.len(), 1);
}

#[test]
#[ignore = "needs a GPU"]
fn a_bad_index_is_an_input_error_and_the_next_run_is_clean() {
    let mut graph = Graph::default();
    let table = graph.constant(Tensor::from_slice(&[3, 1], &[5.0f32, 6.0, 7.0]).unwrap());
    let indices = graph.add_input("indices", DType::I64, vec![Dim::ONE]).unwrap();
    let rows = graph.add(Op::Gather { axis: 0 }, &[table, indices]).unwrap();
    graph.add_output("rows", rows);
    let mut execution = Program::compile(graph, &native(f16())).unwrap().start().unwrap();
    let mut run = |index: i64| execution.run(&[&Tensor::from_slice(&[1], &[index]).unwrap()]);
    let error = run(3).unwrap_err();
    assert!(error.kind() == ErrorKind::Input && error.to_string().contains("index 3"), "{error}");
    assert_eq!(run(-1).unwrap()[0].to_f64(), [7.0]);
}

#[test]
#[ignore = "needs a GPU"]
fn memory_levels_off_over_many_shapes_and_long_transfers_arrive_whole() {
    let mut graph = Graph::default();
    let length = graph.dims.symbol("length");
    let x = graph.add_input("x", DType::F32, vec![length]).unwrap();
    let y = graph.unary(Unary::Neg, x).unwrap();
    graph.add_output("y", y);
    let mut execution = Program::compile(graph, &native(options(Precision::F32))).unwrap().start().unwrap();
    let mut run = |length: usize| {
        let values: Vec<f32> = (0..length).map(|index| index as f32).collect();
        let outputs = execution.run(&[&Tensor::from_slice(&[length], &values).unwrap()]).unwrap();
        assert!(outputs[0].as_slice::<f32>().unwrap().iter().zip(&values).all(|(y, x)| *y == -x), "{length}");
        execution.arena_bytes()
    };
    run(10);
    let bytes = run(700_001);
    assert!((1..600).all(|length| run(length / 2) == bytes));
}

#[test]
#[ignore = "needs a GPU"]
fn callers_grow_capture_and_tune_side_by_side() {
    let case = super::case("conv/wide/0");
    let program = Program::compile(case.graph.clone(), &native(f16())).unwrap();
    let feeds: Vec<Vec<&Tensor>> = case.feeds.iter().map(|feed| feed.iter().collect()).collect();
    let expected: Vec<_> = feeds.iter().map(|feed| scull_reference::run(&case.graph, feed).unwrap()).collect();
    std::thread::scope(|scope| {
        for caller in 0..4 {
            let (program, feeds, expected) = (&program, &feeds, &expected);
            scope.spawn(move || {
                // Each execution is dropped with its promotions at another stage.
                for runs in [3, 20, 60, 200] {
                    let mut execution = program.start().unwrap();
                    for feed in (0..runs).map(|run| (caller + run / 18) % feeds.len()) {
                        compare(&expected[feed][0], &execution.run(&feeds[feed]).unwrap()[0], Precision::F16).unwrap();
                    }
                    compare(&expected[0][0], &execution.tune(&feeds[0]).unwrap()[0], Precision::F16).unwrap();
                }
            });
        }
    });
}
