//! Builds small graphs for before-and-after tests of passes.

use std::cell::RefCell;

use scull_ir::{Binary, Conv, DType, Dim, Graph, Op, ReduceKind, Result, Tensor, Unary, ValueId};

/// Takes `&self` throughout, so that a test can nest calls as the formula does.
#[derive(Default)]
pub(crate) struct Sketch {
    graph: RefCell<Graph>,
    feed: RefCell<Vec<Tensor>>,
}

impl Sketch {
    fn random(&self, shape: &[usize]) -> Tensor {
        let mut random = fastrand::Rng::with_seed(self.graph.borrow().value_count() as u64);
        let values: Vec<f32> = (0..shape.iter().product()).map(|_: usize| random.f32() * 2.0 - 1.0).collect();
        Tensor::from_slice(shape, &values).unwrap()
    }

    /// An input whose first axis is the symbol `n`, which is 2 when it runs. All inputs share that symbol.
    pub fn input(&self, name: &str, rest: &[usize]) -> ValueId {
        self.typed_input(name, DType::F32, rest)
    }

    pub fn typed_input(&self, name: &str, dtype: DType, rest: &[usize]) -> ValueId {
        let values = self.random(&[&[2], rest].concat());
        self.feed.borrow_mut().push(Tensor::from_f64(dtype, values.shape(), &values.to_f64()).unwrap());
        let graph = &mut *self.graph.borrow_mut();
        let batch = graph.inputs.first().map(|port| graph[port.value].shape[0]);
        let batch = batch.unwrap_or_else(|| graph.dims.symbol("n"));
        graph.add_input(name, dtype, [batch].into_iter().chain(rest.iter().map(|&n| n.into())).collect()).unwrap()
    }

    pub fn constant(&self, shape: &[usize]) -> ValueId {
        self.tensor(self.random(shape))
    }

    pub fn tensor(&self, tensor: Tensor) -> ValueId {
        self.graph.borrow_mut().constant(tensor)
    }

    /// The symbol `n`.
    pub fn batch(&self) -> Dim {
        let graph = self.graph.borrow();
        graph[graph.inputs[0].value].shape[0]
    }

    pub fn scalar(&self, rank: usize, value: f32) -> ValueId {
        self.tensor(Tensor::from_slice(&vec![1; rank], &[value]).unwrap())
    }

    pub fn op(&self, op: Op, inputs: &[ValueId]) -> ValueId {
        self.graph.borrow_mut().add(op, inputs).unwrap()
    }

    pub fn unary(&self, function: Unary, x: ValueId) -> ValueId {
        self.op(Op::Unary(function), &[x])
    }

    pub fn binary(&self, function: Binary, a: ValueId, b: ValueId) -> ValueId {
        self.graph.borrow_mut().binary(function, a, b).unwrap()
    }

    pub fn add(&self, a: ValueId, b: ValueId) -> ValueId {
        self.binary(Binary::Add, a, b)
    }

    pub fn mul(&self, a: ValueId, b: ValueId) -> ValueId {
        self.binary(Binary::Mul, a, b)
    }

    pub fn with(&self, function: Binary, x: ValueId, number: f32) -> ValueId {
        self.binary(function, x, self.scalar(0, number))
    }

    pub fn mean(&self, x: ValueId, first: usize, end: usize) -> ValueId {
        self.op(Op::Reduce { kind: ReduceKind::Mean, first, end }, &[x])
    }

    pub fn transpose(&self, x: ValueId, axes: &[usize]) -> ValueId {
        self.op(Op::Transpose(axes.to_vec()), &[x])
    }

    /// A reshape to `[n * first, rest..]`.
    pub fn reshape(&self, x: ValueId, first: usize, rest: &[usize]) -> ValueId {
        let batch = self.batch();
        let batch = self.graph.borrow_mut().dims.mul(batch, first.into());
        self.op(Op::Reshape([batch].into_iter().chain(rest.iter().map(|&size| size.into())).collect()), &[x])
    }

    fn channels(&self, x: ValueId) -> usize {
        self.graph.borrow()[x].shape.last().unwrap().size().unwrap()
    }

    pub fn window(pad: usize, groups: usize) -> Conv {
        Conv { strides: vec![1; 2], dilations: vec![1; 2], pads: vec![(Dim::from(pad), Dim::from(pad)); 2], groups }
    }

    /// A channels-last convolution that keeps the image's size.
    pub fn conv(&self, x: ValueId, filters: usize, taps: usize) -> ValueId {
        self.op(Op::Conv(Self::window(taps / 2, 1)), &[x, self.constant(&[filters, taps, taps, self.channels(x)])])
    }

    /// A product with constant weights, plus a bias.
    pub fn linear(&self, x: ValueId, outputs: usize) -> ValueId {
        self.add(self.op(Op::MatMul, &[x, self.constant(&[self.channels(x), outputs])]), self.constant(&[outputs]))
    }

    pub fn finish(&self, outputs: &[ValueId]) -> Graph {
        let mut graph = self.graph.borrow().clone();
        outputs.iter().for_each(|&value| graph.add_output("y", value));
        graph
    }

    /// Simplifies and runs a pass, and checks both the graph that it prints and that the results did not change.
    #[track_caller]
    pub fn expect(&self, pass: fn(Graph) -> Result<Graph>, outputs: &[ValueId], printed: &[&str]) {
        self.expect_directly(|graph| pass(super::simplify::simplify(graph)?), outputs, printed);
    }

    /// As [`Self::expect`], without simplifying first.
    #[track_caller]
    pub fn expect_directly(&self, pass: impl Fn(Graph) -> Result<Graph>, outputs: &[ValueId], printed: &[&str]) {
        let before = self.finish(outputs);
        let after = pass(before.clone()).unwrap();
        after.verify().unwrap();
        let found = after.to_string();
        assert!(found.lines().eq(printed.iter().copied()), "the pass gave:\n{found}");
        let feed = self.feed.borrow();
        let [expected, actual] =
            [before, after].map(|graph| scull_reference::run(&graph, &feed.iter().collect::<Vec<_>>()));
        for (expected, actual) in expected.unwrap().iter().zip(actual.unwrap()) {
            assert_eq!(expected.shape(), actual.shape());
            // A few f32 roundings of values up to about 10.
            assert!(expected.to_f64().iter().zip(actual.to_f64()).all(|(a, b)| (a - b).abs() < 1e-5));
        }
    }
}
