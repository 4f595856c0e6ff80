//! The quantised cases in both of their forms, on more seeds than the backend's own tests take.

use scull_compile::{Program, passes};
use scull_ir::{Binary, Conv, DType, Dim, Graph, Op, Precision, Tensor, Unary, ValueId};

use crate::kernels::int8::IntegerKernels;
use crate::{CpuBackend, CpuOptions, Guard, InstructionSet, Target};

const OPTIONS: CpuOptions = CpuOptions { threads: Some(2), precision: Precision::F32 };

/// Quantises or dequantises a whole tensor, whose levels have this type.
fn convert(graph: &mut Graph, op: Op, x: ValueId, dtype: DType, [scale, zero]: [f64; 2]) -> ValueId {
    let shape = vec![1; graph.rank(x)];
    let [scale, zero] = [(DType::F32, scale), (dtype, zero)]
        .map(|(dtype, value)| graph.constant(Tensor::from_f64(dtype, &shape, &[value]).unwrap()));
    graph.add(op, &[x, scale, zero]).unwrap()
}

/// An instruction set picks only its best integer kernels, so the others that this CPU has are named here.
#[test]
fn integer_products_match_the_reference_between_guards() {
    let set = InstructionSet::available().last().unwrap();
    for integers in IntegerKernels::available(set) {
        for (guard, seeds) in [(Guard::End, 3..7), (Guard::Start, 7..10)] {
            let backend = CpuBackend::for_target(OPTIONS, Target { guard: Some(guard), ..set.into() }).unwrap();
            scull_testing::check_family("quantized", seeds, &backend.with_integers(integers), Precision::F32, &[]);
        }
    }
}

#[test]
fn rows_of_whole_cache_lines_are_read_where_they_lie() {
    let (set, mut random) = (InstructionSet::available().last().unwrap(), fastrand::Rng::with_seed(0));
    for (rows, depth, columns) in
        [(48, 64, 70), (144, 192, 16), (70, 320, 256), (100, 64, 160), (random.usize(200..400), 128, 33)]
    {
        let mut graph = Graph::default();
        let x = graph.add_input("x", DType::U8, vec![Dim::from(rows), Dim::from(depth)]).unwrap();
        let weights: Vec<i8> = (0..depth * columns).map(|_| random.i8(..)).collect();
        let weights = graph.constant(Tensor::from_slice(&[depth, columns], &weights).unwrap());
        let operands = [(x, DType::U8, 117.0), (weights, DType::I8, 0.0)]
            .map(|(levels, dtype, zero)| convert(&mut graph, Op::Dequantize, levels, dtype, [0.125, zero]));
        let y = graph.add(Op::MatMul, &operands).unwrap();
        graph.add_output("y", y);
        let levels: Vec<u8> = (0..rows * depth).map(|_| random.u8(..)).collect();
        let input = Tensor::from_slice(&[rows, depth], &levels).unwrap();
        let expected = scull_reference::run(&graph, &[&input]).unwrap();
        for integers in IntegerKernels::available(set) {
            let backend = CpuBackend::for_target(OPTIONS, Target { guard: Some(Guard::End), ..set.into() }).unwrap();
            let program = Program::compile(graph.clone(), &backend.with_integers(integers)).unwrap();
            assert!(program.summary().steps.iter().any(|step| step.starts_with("QuantizedMatMul")));
            assert!(program.start().unwrap().run(&[&input]).unwrap() == expected, "{}", integers.name);
        }
    }
}

/// A matrix unit reads these from planes. With scales that are powers of two, nothing may differ.
#[test]
fn convolutions_of_whole_steps_are_exact() {
    let (set, mut random) = (InstructionSet::available().last().unwrap(), fastrand::Rng::with_seed(0));
    for round in 0..18 {
        let (axes, dtype) = ([2, 1, 2, 3][round % 4], [DType::U8, DType::I8, DType::U8][round % 3]);
        let (channels, filters) = ([64, 128][round / 9], [32, 96, 32][round / 3 % 3]);
        let mut draw = |most: usize| Vec::from_iter((0..axes).map(|_| random.usize(1..=most)));
        let [sizes, kernel, strides, dilations] =
            [[600, 36, 6][axes - 1], 3, 1 + round % 5 / 3, if round % 6 == 0 { 9 } else { 2 }].map(&mut draw);
        let reaches = kernel.iter().zip(&dilations).map(|(taps, dilation)| (taps - 1) * dilation);
        let pads = reaches.map(|reach| (Dim::from(reach / 2), Dim::from(reach.div_ceil(2)))).collect();
        let mut levels = |dtype, shape: Vec<usize>| {
            let lowest = if dtype == DType::I8 { -128.0 } else { 0.0 };
            let values = Vec::from_iter((0..shape.iter().product()).map(|_| lowest + f64::from(random.u8(..))));
            Tensor::from_f64(dtype, &shape, &values).unwrap()
        };
        let input = levels(dtype, [vec![1 + round % 2], sizes, vec![channels]].concat());
        let mut graph = Graph::default();
        let x = graph.add_input("x", dtype, input.shape().iter().map(|&size| size.into()).collect()).unwrap();
        let weights = graph.constant(levels(DType::I8, [vec![filters], kernel, vec![channels]].concat()));
        let operands = [(x, dtype, 17.0), (weights, DType::I8, 0.0)]
            .map(|(levels, dtype, zero)| convert(&mut graph, Op::Dequantize, levels, dtype, [0.125, zero]));
        let mut y = graph.add(Op::Conv(Conv { strides, dilations, pads, groups: 1 }), &operands).unwrap();
        // Each way to end: in floats, in bytes, and by way of a program.
        if round % 7 > 3 {
            y = graph.unary(Unary::Abs, y).unwrap();
        }
        if round % 7 % 3 > 0 {
            y = convert(&mut graph, Op::Quantize, y, dtype, [64.0, 33.0]);
        }
        graph.add_output("y", y);
        let expected = scull_reference::run(&graph, &[&input]).unwrap();
        for integers in IntegerKernels::available(set).filter(|integers| integers.multiply_and_finish.is_some()) {
            let options = CpuOptions { threads: Some(1 + round % 3), ..OPTIONS };
            let guard = Some([Guard::End, Guard::Start][round / 2 % 2]);
            let backend = CpuBackend::for_target(options, Target { guard, ..set.into() }).unwrap();
            let program = Program::compile(graph.clone(), &backend.with_integers(integers)).unwrap();
            assert!(program.summary().steps.iter().any(|step| step.starts_with("QuantizedConv")));
            assert!(program.start().unwrap().run(&[&input]).unwrap() == expected, "{} on\n{graph}", integers.name);
        }
    }
}

/// On a matrix unit, each block writes over the bytes that it adds.
#[test]
fn residual_blocks_are_exact() {
    let (set, mut random) = (InstructionSet::available().last().unwrap(), fastrand::Rng::with_seed(0));
    for (round, columns) in [64, 96, 160, 320, 40].into_iter().enumerate() {
        let (rows, mut graph) = (random.usize(1..300), Graph::default());
        let mut x = graph.add_input("x", DType::U8, vec![rows.into(), columns.into()]).unwrap();
        for _ in 0..3 {
            let residual = convert(&mut graph, Op::Dequantize, x, DType::U8, [0.125, 128.0]);
            let mut y = residual;
            for is_last in [false, true] {
                let levels = Vec::from_iter((0..columns * columns).map(|_| random.i8(-20..=20)));
                let weights = graph.constant(Tensor::from_slice(&[columns, columns], &levels).unwrap());
                let weights = convert(&mut graph, Op::Dequantize, weights, DType::I8, [1.0 / 256.0, 0.0]);
                y = graph.add(Op::MatMul, &[y, weights]).unwrap();
                if is_last {
                    y = graph.binary(Binary::Add, y, residual).unwrap();
                }
                x = convert(&mut graph, Op::Quantize, y, DType::U8, [0.125, 128.0]);
                y = convert(&mut graph, Op::Dequantize, x, DType::U8, [0.125, 128.0]);
            }
        }
        graph.add_output("y", x);
        let levels = Vec::from_iter((0..rows * columns).map(|_| random.u8(..)));
        let input = Tensor::from_slice(&[rows, columns], &levels).unwrap();
        let expected = scull_reference::run(&graph, &[&input]).unwrap();
        for integers in IntegerKernels::available(set) {
            let options = CpuOptions { threads: Some(1 + round % 3), ..OPTIONS };
            let backend = CpuBackend::for_target(options, Target { guard: Some(Guard::End), ..set.into() }).unwrap();
            let program = Program::compile(graph.clone(), &backend.with_integers(integers)).unwrap();
            assert!(program.start().unwrap().run(&[&input]).unwrap() == expected, "{} on\n{graph}", integers.name);
        }
    }
}

/// Checks the reference's integer products too.
#[test]
fn both_forms_mean_what_the_model_does() {
    let (backend, mut products) = (CpuBackend::new(OPTIONS).unwrap(), 0);
    for case in scull_testing::cases("quantized", 0) {
        let inputs: Vec<_> = case.feeds[0].iter().collect();
        let integers = passes::optimise_for(case.graph.clone(), &backend).unwrap().usual;
        products += usize::from(integers.to_string().contains("QuantizedProduct"));
        let floats = Program::load(passes::optimise(case.graph.clone()).unwrap().into(), &backend).unwrap();
        assert!(
            floats.summary().steps.iter().all(|step| !step.contains("uantize") && step != "Lookup"),
            "{}",
            case.name
        );
        let expected = scull_reference::run(&case.graph, &inputs).unwrap();
        for actual in [scull_reference::run(&integers, &inputs), floats.start().unwrap().run(&inputs)] {
            for (expected, actual) in expected.iter().zip(actual.unwrap()) {
                assert_eq!(scull_testing::compare(expected, &actual, Precision::F32), Ok(()), "{}", case.name);
            }
        }
    }
    assert_eq!(products, 58, "all but the bare conversions and the attentions have a product");
}

#[test]
fn planes_of_bytes_become_pixels() {
    let (set, mut random) = (InstructionSet::available().last().unwrap(), fastrand::Rng::with_seed(0));
    for pixels in [1, 64, 65, random.usize(100..400)] {
        let mut graph = Graph::default();
        let x = graph.add_input("x", DType::U8, vec![Dim::from(3), Dim::from(pixels)]).unwrap();
        let y = graph.add(Op::Transpose(vec![1, 0]), &[x]).unwrap();
        graph.add_output("y", y);
        let input = Tensor::from_slice(&[3, pixels], &Vec::from_iter((0..3 * pixels).map(|_| random.u8(..)))).unwrap();
        let expected = scull_reference::run(&graph, &[&input]).unwrap();
        let backend = CpuBackend::for_target(OPTIONS, Target { guard: Some(Guard::End), ..set.into() }).unwrap();
        assert!(Program::compile(graph, &backend).unwrap().start().unwrap().run(&[&input]).unwrap() == expected);
    }
}
