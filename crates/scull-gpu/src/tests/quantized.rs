//! Products of bytes that are large enough for every tile. Scales are powers of two, so results must be exact.

use scull_ir::{Attention, Binary, Conv, DType, Dim, Float8, Graph, Op, Precision, Tensor, Unary, ValueId, ZeroedRows};
use scull_testing::Case;

use super::candidates::{Sample, has, judge_candidates};
use super::lowering::{plans, target};
use super::operators::filled;
use super::{backend_for, mixed, older, options};

fn convert(graph: &mut Graph, op: Op, x: ValueId, scale: f64, zero: (DType, i32)) -> ValueId {
    let [scale, zero] = [(DType::F32, scale), (zero.0, zero.1.into())]
        .map(|(dtype, value)| graph.constant(filled(dtype, &[1; 4], |_| value)));
    graph.add(op, &[x, scale, zero]).unwrap()
}

/// A padded 3x3 convolution and a pointwise one with a residual, from levels to levels, whose zero points are not zero.
/// The number of channels decides which of those are odd.
pub fn block(dtype: DType, channels: usize) -> Case {
    block_above(121, dtype, channels)
}

/// The input's zero point lies `height` above its least level.
pub fn block_above(height: i32, dtype: DType, channels: usize) -> Case {
    let (mut graph, mut random, low) = (Graph::default(), fastrand::Rng::with_seed(0), dtype.levels().unwrap().0);
    let shape = [2, 45, 49, channels];
    let feed = filled(dtype, &shape, |_| (low + random.i32(0..256)).into());
    let mut convolve = |graph: &mut Graph, x: ValueId, taps: usize, scale: f64| {
        let weights = graph.constant(filled(DType::I8, &[channels, taps, taps, channels], |_| random.i8(..).into()));
        let weights = convert(graph, Op::Dequantize, weights, scale, (DType::I8, 0));
        let pads = vec![(Dim::from(taps / 2), Dim::from(taps / 2)); 2];
        graph
            .add(Op::Conv(Conv { strides: vec![1; 2], dilations: vec![1; 2], pads, groups: 1 }), &[x, weights])
            .unwrap()
    };
    let levels = graph.add_input("x", dtype, shape.map(Dim::from).into()).unwrap();
    let x = convert(&mut graph, Op::Dequantize, levels, 0.03125, (dtype, low + height));
    let y = convolve(&mut graph, x, 3, 0.5f64.powi(11));
    let y = graph.unary(Unary::Relu, y).unwrap();
    let y = convert(&mut graph, Op::Quantize, y, 0.0625, (dtype, low + 3));
    let y = convert(&mut graph, Op::Dequantize, y, 0.0625, (dtype, low + 3));
    let y = convolve(&mut graph, y, 1, 0.5f64.powi(10));
    let y = convert(&mut graph, Op::Quantize, y, 0.03125, (dtype, low + 100 + channels as i32 / 8 % 2));
    let y = convert(&mut graph, Op::Dequantize, y, 0.03125, (dtype, low + 100 + channels as i32 / 8 % 2));
    let y = graph.binary(Binary::Add, y, x).unwrap();
    let y = convert(&mut graph, Op::Quantize, y, 0.0625, (dtype, low + 131 + channels as i32 / 16 % 2));
    graph.add_output("y", y);
    Case { name: "block".into(), graph, feeds: vec![vec![feed]], strictness: Default::default() }
}

/// A network's first convolution, of floats that come channels first.
fn stem(dtype: DType, zero: i32) -> Case {
    let (mut graph, mut random) = (Graph::default(), fastrand::Rng::with_seed(zero as u64));
    let shape = [2, 3, random.usize(30..50), random.usize(30..50)];
    let feed = filled(DType::F32, &shape, |_| f64::from(random.i32(-400..400)) / 64.0);
    let x = graph.add_input("x", DType::F32, shape.map(Dim::from).into()).unwrap();
    let x = convert(&mut graph, Op::Quantize, x, 0.03125, (dtype, zero));
    let x = graph.add(Op::Transpose(vec![0, 2, 3, 1]), &[x]).unwrap();
    let x = convert(&mut graph, Op::Dequantize, x, 0.03125, (dtype, zero));
    let weights = graph.constant(filled(DType::I8, &[32, 7, 7, 3], |_| random.i8(..).into()));
    let weights = convert(&mut graph, Op::Dequantize, weights, 0.5f64.powi(11), (DType::I8, 0));
    let conv = Conv { strides: vec![2; 2], dilations: vec![1; 2], pads: vec![(3.into(), 3.into()); 2], groups: 1 };
    let y = graph.add(Op::Conv(conv), &[x, weights]).unwrap();
    let y = convert(&mut graph, Op::Quantize, y, 0.0625, (dtype, zero));
    graph.add_output("y", y);
    Case { name: "stem".into(), graph, feeds: vec![vec![feed]], strictness: Default::default() }
}

#[test]
fn cells_quantise_their_own_input() {
    let plan = plans(&stem(DType::U8, 114), target(90, Precision::F16)).remove(0);
    let steps: Vec<_> = plan.tasks.iter().map(|task| task.step.name()).collect();
    assert!(steps.len() == 2 && steps.iter().all(|name| name.starts_with("QuantizedConv")), "{steps:?}");
}

#[test]
#[ignore = "needs a GPU"]
fn a_stem_is_exact() {
    for (dtype, zero) in [(DType::U8, 114), (DType::U8, 3), (DType::I8, -13), (DType::I8, 0)] {
        super::operators::check(&stem(dtype, zero), &mixed(options(Precision::F16)));
    }
}

#[test]
fn a_block_is_two_kernels_where_tensor_cores_take_bytes() {
    for (capability, multiplies_bytes) in [(70, false), (75, true), (86, true), (90, true)] {
        let plan = plans(&block(DType::I8, 64), target(capability, Precision::F16)).remove(0);
        let steps: Vec<_> = plan.tasks.iter().map(|task| task.step.name()).collect();
        assert_eq!(
            steps.len() == 2 && steps.iter().all(|name| name.starts_with("QuantizedConv")),
            multiplies_bytes,
            "{steps:?}"
        );
    }
}

#[test]
#[ignore = "needs a GPU"]
fn a_block_is_exact_in_every_precision() {
    for (dtype, precision) in [(DType::U8, Precision::F16), (DType::I8, Precision::F32)] {
        super::operators::check(&block(dtype, 64), &mixed(options(precision)));
    }
}

#[test]
#[ignore = "needs a GPU"]
fn every_candidate_is_exact() {
    for (capability, dtype, channels) in
        [(90, DType::U8, 288), (90, DType::I8, 40), (80, DType::I8, 144), (75, DType::U8, 80)]
    {
        let backend = backend_for(options(Precision::F16), older(capability));
        let is_same =
            |expected: &_, actual: &_| if expected == actual { Ok(()) } else { Err("a level differs".into()) };
        assert!(has(&judge_candidates(&block(dtype, channels), &backend, &is_same), "warp"));
    }
}

/// Attention whose result is quantised for a product. Both are outputs.
pub fn attention_into_bytes(head: usize) -> Case {
    let mut sample = Sample::new();
    let inputs = [70, 150, 150].map(|length| sample.input(&[2, length, 3, head]));
    let graph = &mut sample.graph;
    let y = graph.add(Op::Attention(Attention::new(0.25, false, ZeroedRows::None)), &inputs).unwrap();
    let levels = convert(graph, Op::Quantize, y, 0.5f64.powi(9), (DType::I8, 3));
    graph.add_output("levels", levels);
    let y = convert(graph, Op::Dequantize, levels, 0.5f64.powi(9), (DType::I8, 3));
    let weights = graph.constant(filled(DType::I8, &[16, 1, 1, head], |index| (index % 7) as f64));
    let weights = convert(graph, Op::Dequantize, weights, 0.125, (DType::I8, 0));
    let conv = Conv { strides: vec![1; 2], dilations: vec![1; 2], pads: vec![(Dim::ZERO, Dim::ZERO); 2], groups: 1 };
    let y = graph.add(Op::Conv(conv), &[y, weights]).unwrap();
    sample.finish(y)
}

#[test]
fn attention_quantises_its_own_result() {
    let plan = plans(&attention_into_bytes(64), target(90, Precision::F16)).remove(0);
    let steps: Vec<_> = plan.tasks.iter().map(|task| task.step.name()).collect();
    assert!(steps.iter().any(|name| name == "Attention") && !steps.iter().any(|name| name == "Quantize"), "{steps:?}");
}

#[test]
#[ignore = "needs a GPU"]
fn every_attention_gives_levels_within_one_of_the_reference() {
    let is_near = |expected: &Tensor, actual: &Tensor| {
        let distances = expected.to_f64().into_iter().zip(actual.to_f64()).map(|(a, b)| (a - b).abs());
        let (most, sum) = distances.fold((0.0, 0.0), |(most, sum), own| (own.max(most), sum + own));
        let agrees = !expected.dtype().is_byte() || (most <= 1.0 && sum < 0.05 * expected.len() as f64);
        if agrees { Ok(()) } else { Err(format!("levels differ by up to {most}, and by {sum} in all")) }
    };
    for (precision, head) in [(Precision::F16, 64), (Precision::F32, 16), (Precision::F32, 144)] {
        let backend = backend_for(options(precision), |_| {});
        let names = judge_candidates(&attention_into_bytes(head), &backend, &is_near);
        assert!(head != 64 || has(&names, "warpgroup-2x128") == backend.gpu.target.has_warpgroups());
    }
}

/// Two products in e4m3 of sparse, small numbers, whose sums every accumulator holds.
pub fn float8_block() -> Case {
    let (mut graph, mut random, shape) = (Graph::default(), fastrand::Rng::with_seed(0), [2100, 288]);
    let feed = filled(DType::F32, &shape, |_| random.i32(-40..40).into());
    let mut x = graph.add_input("x", DType::F32, shape.map(Dim::from).into()).unwrap();
    for scale in [4.0, 0.5] {
        let [scale, zero, one] = [scale, 0.0, 1.0].map(|value| graph.constant(filled(DType::F32, &[1; 2], |_| value)));
        let weights = graph.constant(filled(DType::F32, &[288; 2], |_| (random.i32(-9..10) / 9).into()));
        let steps = graph.binary(Binary::Div, x, scale).unwrap();
        let steps = graph.unary(Unary::RoundToF8(Float8::E4M3), steps).unwrap();
        let operands =
            [[steps, scale, zero], [weights, one, zero]].map(|inputs| graph.add(Op::Dequantize, &inputs).unwrap());
        x = graph.add(Op::MatMul, &operands).unwrap();
    }
    graph.add_output("y", x);
    Case { name: "float8".into(), graph, feeds: vec![vec![feed]], strictness: Default::default() }
}

#[test]
fn float8_is_multiplied_as_it_is_from_ada_on() {
    for (capability, count) in [(86, 0), (89, 2), (90, 2)] {
        let plan = plans(&float8_block(), target(capability, Precision::F16)).remove(0);
        let steps: Vec<_> = plan.tasks.iter().map(|task| task.step.name()).collect();
        assert_eq!(steps.iter().filter(|name| name.starts_with("QuantizedMatMul")).count(), count, "{steps:?}");
        assert!(count == 0 || steps.len() <= 4, "{steps:?}");
    }
}

#[test]
#[ignore = "needs a GPU"]
fn every_candidate_in_float8_is_exact() {
    for capability in [90, 89] {
        let backend = backend_for(options(Precision::F32), older(capability));
        assert!(has(&super::candidates::check_candidates(&float8_block(), &backend), "warp"));
    }
}
