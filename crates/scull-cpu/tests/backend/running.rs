//! What a runner promises beyond right answers: flat memory, sharing, and errors that leave it usable.

use scull_compile::{Backend, Program};
use scull_cpu::{CpuBackend, Guard, Target, cpu_info};
use scull_ir::{DType, ErrorKind, Graph, Op, Precision, ReduceKind, Tensor, Unary};

use crate::network::{Network, uniform};
use crate::{options, start};

fn small_network() -> Network {
    let (mut net, x) = Network::new(0, 3);
    let x = net.conv(x, 16, [3, 2, 1], 1);
    let x = net.unary(Unary::Relu, x);
    let x = net.squeeze_and_excite(x);
    let x = net.conv(x, 16, [3, 1, 1], 1);
    net.output(x);
    net
}

#[test]
fn memory_stays_flat_over_many_shapes() {
    let mut net = small_network();
    let mut execution = start(&net.graph, &CpuBackend::new(options(2)).unwrap());
    let largest = uniform(&mut net.random, &[1, 32, 120, 3], 1.0);
    let first = execution.run(&[&largest]).unwrap();
    let bytes = execution.arena_bytes();
    for width in 1..120 {
        execution.run(&[&uniform(&mut net.random, &[1, 32, width, 3], 1.0)]).unwrap();
    }
    assert_eq!(execution.arena_bytes(), bytes);
    assert!(execution.run(&[&largest]).unwrap() == first, "a plan that was dropped and made again differs");
}

#[test]
fn callers_share_a_program_and_its_pool() {
    let mut net = small_network();
    let program = Program::compile(net.graph.clone(), &CpuBackend::new(options(3)).unwrap()).unwrap();
    std::thread::scope(|scope| {
        for width in [40, 77, 130] {
            let (input, mut execution) = (uniform(&mut net.random, &[2, 48, width, 3], 1.0), program.start().unwrap());
            let expected = start(&net.graph, &CpuBackend::new(options(1)).unwrap()).run(&[&input]).unwrap();
            scope.spawn(move || (0..40).for_each(|_| assert!(execution.run(&[&input]).unwrap() == expected)));
        }
    });
}

#[test]
fn a_bad_index_is_an_error_and_the_next_run_works() {
    let mut graph = Graph::default();
    graph.origin = "lookup".into();
    let indices = graph.add_input("ids", DType::I64, vec![2.into()]).unwrap();
    let table = graph.constant(Tensor::from_slice(&[3], &[10f32, 20.0, 30.0]).unwrap());
    let picked = graph.add(Op::Gather { axis: 0 }, &[table, indices]).unwrap();
    graph.add_output("y", picked);
    let mut execution = start(&graph, &CpuBackend::new(options(1)).unwrap());
    let mut run = |indices: [i64; 2]| execution.run(&[&Tensor::from_slice(&[2], &indices).unwrap()]);
    for index in [3, -4, i64::MIN] {
        let error = run([0, index]).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Input);
        assert_eq!(error.to_string(), format!("lookup: index {index} is out of range for an axis of size 3"));
    }
    assert_eq!(run([-1, 1]).unwrap()[0].as_slice::<f32>().unwrap(), [30.0, 20.0]);
}

#[test]
fn weights_are_held_once() {
    let (mut net, x) = Network::new(0, 256);
    let y = net.conv(x, 1000, [1; 3], 1);
    net.output(y);
    let backend = CpuBackend::new(options(1)).unwrap();
    let program = Program::compile(net.graph, &backend).unwrap();
    let original = 256 * 1000 * 4;
    // As digits, a weight takes three bytes.
    let least = if backend.description().contains("amx") { original / 4 * 3 } else { original };
    assert!((least..original + original / 50).contains(&program.summary().weight_bytes));
}

#[test]
fn peaks_are_measured() {
    let peaks = CpuBackend::new(options(2)).unwrap().peaks().unwrap();
    assert!([peaks.flops_per_second, peaks.bytes_per_second].iter().all(|rate| rate.is_finite() && *rate > 0.0));
}

/// The cap would starve the other tests, so this one starts itself in a process of its own.
#[test]
#[cfg(target_os = "linux")]
fn running_out_of_memory_is_an_error_that_leaves_the_model_usable() {
    const CHILD: &str = "SCULL_TEST_UNDER_CAP";
    if std::env::var_os(CHILD).is_none() {
        let mut child = std::process::Command::new(std::env::current_exe().unwrap());
        let output = child.arg("running_out_of_memory").env(CHILD, "1").output().unwrap();
        let report = String::from_utf8_lossy(&output.stdout);
        return assert!(output.status.success() && report.contains("1 passed"), "{output:?}");
    }
    // The wide image is 268 MB, and lives whole since the squeeze reads it twice. Winograd makes 19 MB of weights.
    let (mut net, x) = Network::new(0, 1);
    let wide = net.conv(x, 256, [1; 3], 1);
    let wide = net.unary(Unary::Relu, wide);
    let wide = net.squeeze_and_excite(wide);
    let mean = net.graph.add(Op::Reduce { kind: ReduceKind::Max, first: 1, end: 3 }, &[wide]).unwrap();
    net.output(mean);
    let (mut heavy, x) = Network::new(0, 256);
    let y = (0..2).fold(x, |x, _| heavy.conv(x, 256, [3, 1, 1], 1));
    heavy.output(y);
    let [small, large] = [4, 512].map(|side| uniform(&mut net.random, &[1, side, side, 1], 1.0));
    let backend = CpuBackend::new(options(1)).unwrap();
    let mut execution = start(&net.graph, &backend);
    let expected = execution.run(&[&small]).unwrap();

    let pages: u64 = std::fs::read_to_string("/proc/self/statm").unwrap().split(' ').next().unwrap().parse().unwrap();
    // SAFETY: both calls take plain values.
    unsafe {
        let cap = pages * libc::sysconf(libc::_SC_PAGESIZE) as u64 + (8 << 20);
        assert_eq!(libc::setrlimit(libc::RLIMIT_AS, &libc::rlimit { rlim_cur: cap, rlim_max: cap }), 0);
    }
    assert_eq!(Program::compile(heavy.graph, &backend).err().map(|error| error.kind()), Some(ErrorKind::Memory));
    assert_eq!(execution.run(&[&large]).unwrap_err().kind(), ErrorKind::Memory);
    assert!(execution.run(&[&small]).unwrap() == expected);
}

/// Among the first dozen runs are some without the workers.
#[test]
fn a_light_model_gives_the_same_bits_with_and_without_its_workers() {
    let (mut net, mut x) = Network::new(0, 16);
    for groups in [1, 16, 1, 16] {
        x = net.conv(x, 16, [if groups == 1 { 1 } else { 3 }, 1, 1], groups);
    }
    let y = net.squeeze_and_excite(x);
    net.output(y);
    let input = uniform(&mut net.random, &[1, 96, 12, 16], 1.0);
    let expected = scull_reference::run(&net.graph, &[&input]).unwrap();
    for cache_bytes in [64 << 10, 1 << 20] {
        let target = Target { cache_bytes, guard: Some(Guard::End), ..cpu_info().unwrap().instruction_set.into() };
        let mut execution = start(&net.graph, &CpuBackend::for_target(options(2), target).unwrap());
        let first = execution.run(&[&input]).unwrap();
        assert_eq!(scull_testing::compare(&expected[0], &first[0], Precision::F32), Ok(()));
        assert!((0..12).all(|_| execution.run(&[&input]).unwrap() == first));
    }
}

#[test]
fn a_softmax_overwrites_the_scores_that_nothing_else_reads() {
    let mut random = fastrand::Rng::with_seed(0);
    let (input, weights) = (uniform(&mut random, &[2, 20, 8], 1.0), uniform(&mut random, &[8, 1001], 1.0));
    for is_read_later in [false, true] {
        let mut graph = Graph::default();
        let x = graph.add_input("x", DType::F32, input.shape().iter().map(|&size| size.into()).collect()).unwrap();
        let weights = graph.constant(weights.clone());
        let scores = graph.add(Op::MatMul, &[x, weights]).unwrap();
        let y = graph.add(Op::Softmax, &[scores]).unwrap();
        graph.add_output("y", y);
        if is_read_later {
            let peaks = graph.add(Op::Reduce { kind: ReduceKind::Max, first: 2, end: 3 }, &[scores]).unwrap();
            graph.add_output("peaks", peaks);
        }
        let mut execution = start(&graph, &CpuBackend::new(options(2)).unwrap());
        let expected = scull_reference::run(&graph, &[&input]).unwrap();
        for (expected, found) in expected.iter().zip(execution.run(&[&input]).unwrap()) {
            assert_eq!(scull_testing::compare(expected, &found, Precision::F32), Ok(()));
        }
        assert_eq!(execution.packing().arena_bytes >= 2 * 20 * 1001 * 4, is_read_later);
    }
}
