use std::sync::Arc;

use scull_ir::DType::{Bool, F32, I64, U64};
use scull_ir::{Binary, Body, Chain, Dim, ErrorKind, Graph, Op, Sizes, Unary, ValueId};
use scull_reference::{control_flow, evaluate, fold, run, run_observed};

use crate::{dims, floats, integers};

fn vector(graph: &mut Graph) -> ValueId {
    let length = graph.dims.symbol("n");
    graph.add_input("x", F32, vec![length]).unwrap()
}

/// A graph of one vector.
fn graph_of(build: impl Fn(&mut Graph, ValueId) -> Vec<ValueId>) -> Graph {
    let mut graph = Graph::default();
    graph.origin = "outer".into();
    let x = vector(&mut graph);
    build(&mut graph, x).into_iter().for_each(|output| graph.add_output("y", output));
    graph
}

fn doubled(graph: &mut Graph, x: ValueId) -> ValueId {
    graph.add(Op::Concat { axis: 0 }, &[x, x]).unwrap()
}

fn is_shorter(graph: &mut Graph, x: ValueId, limit: f64) -> ValueId {
    let length = graph.add(Op::Sizes(graph[x].shape.clone()), &[]).unwrap();
    graph.binary_with(Binary::Less, length, limit).unwrap()
}

#[test]
fn outputs_may_be_inputs_constants_or_repeated() {
    let graph = graph_of(|graph, x| {
        let negated = graph.unary(Unary::Neg, x).unwrap();
        vec![x, negated, graph.scalar(F32, 7.0).unwrap(), graph.binary(Binary::Mul, negated, negated).unwrap(), negated]
    });
    let mut seen = Vec::new();
    let outputs = run_observed(&graph, &[&floats(&[1], &[3.0])], &mut |id, y| seen.push((id, y.to_f64()[0]))).unwrap();
    assert_eq!(outputs.iter().map(|y| y.to_f64()[0]).collect::<Vec<_>>(), [3.0, -3.0, 7.0, 9.0, -3.0]);
    assert_eq!(seen, [(graph.outputs[1].value, -3.0), (graph.outputs[3].value, 9.0)]);
    assert_eq!(run(&graph, &[&floats(&[0], &[])]).unwrap()[3], floats(&[0], &[]));
}

#[test]
fn tensors_that_contradict_the_sizes_are_refused() {
    let graph = graph_of(|graph, x| vec![graph.unary(Unary::Neg, x).unwrap()]);
    let mut sizes = Sizes::new(&graph.dims);
    graph.bind_inputs(&[&floats(&[1], &[0.0])], &mut sizes).unwrap();
    let error = evaluate(&graph, &graph.nodes()[0], &[&floats(&[2], &[0.0; 2])], &mut sizes).unwrap_err();
    assert_eq!(error.to_string(), "outer: an operand must be f32[1], found f32[2]");
}

#[test]
fn only_what_no_input_affects_is_folded() {
    let graph = graph_of(|graph, x| {
        let (constant, length) = (graph.constant(floats(&[1], &[2.0])), graph[x].shape[0]);
        let count = graph.dims.symbol("count");
        let nodes = [
            (Op::Unary(Unary::Neg), vec![constant]),
            (Op::Iota(Dim::Fixed(2)), vec![]),
            (Op::Unary(Unary::Neg), vec![x]),
            (Op::Expand(vec![length]), vec![constant]),
            (Op::Sizes(vec![length]), vec![]),
            (Op::NonZero { count }, vec![constant]),
        ];
        nodes.into_iter().map(|(op, inputs)| graph.add(op, &inputs).unwrap()).collect()
    });
    let folded: Vec<_> = graph.nodes().iter().map(|node| fold(&graph, node).unwrap()).collect();
    assert_eq!(folded, [Some(floats(&[1], &[-2.0])), Some(integers(I64, &[2], &[0, 1])), None, None, None, None]);
}

#[test]
fn sizes_found_in_data_shape_later_results() {
    let mut graph = Graph::default();
    let x = graph.add_input("x", F32, dims(&[2, 2])).unwrap();
    let size = graph.add_input("size", U64, dims(&[])).unwrap();
    let (count, read) = (graph.dims.symbol("count"), graph.dims.signed_symbol("read"));
    let found = graph.add(Op::NonZero { count }, &[x]).unwrap();
    graph.add_node(Op::ReadSizes(vec![read]), &[size], Chain::default(), &[]).unwrap();
    let length = graph.dims.sub(read, count);
    let iota = graph.add(Op::Iota(length), &[]).unwrap();
    graph.add_output("found", found);
    graph.add_output("iota", iota);
    let run_with = |size| run(&graph, &[&floats(&[2, 2], &[-0.0, 0.1, f64::NAN, 0.0]), &integers(U64, &[], &[size])]);
    assert_eq!(run_with(5).unwrap(), [integers(I64, &[2, 2], &[0, 1, 1, 0]), integers(I64, &[3], &[0, 1, 2])]);
    for size in [1, -1] {
        assert_eq!(run_with(size).unwrap_err().kind(), ErrorKind::Input);
    }
}

/// Doubles a vector that is shorter than 2, and negates any other.
fn branching(result: impl Fn(&mut Graph) -> Dim) -> Graph {
    graph_of(|graph, x| {
        let branches = [
            graph_of(|graph, x| vec![doubled(graph, x)]),
            graph_of(|graph, x| vec![graph.unary(Unary::Neg, x).unwrap()]),
        ];
        let op = Op::If { branches: branches.map(|body| Body(Arc::new(body))), outputs: vec![vec![result(graph)]] };
        let condition = is_shorter(graph, x, 2.0);
        let chosen = graph.add(op, &[condition, x]).unwrap();
        vec![graph.unary(Unary::Neg, chosen).unwrap()]
    })
}

#[test]
fn a_branch_binds_its_results_sizes() {
    let graph = branching(|graph| graph.dims.symbol("result"));
    assert_eq!(run(&graph, &[&floats(&[1], &[5.0])]).unwrap(), [floats(&[2], &[-5.0; 2])]);
    assert_eq!(run(&graph, &[&floats(&[3], &[5.0; 3])]).unwrap(), [floats(&[3], &[5.0; 3])]);
    let error = run(&branching(|_| Dim::Fixed(2)), &[&floats(&[3], &[5.0; 3])]).unwrap_err();
    assert_eq!(error.to_string(), "outer: a result must be f32[2], found f32[3]");
}

/// Appends the input to itself until there are at least 5 elements.
fn looping() -> Graph {
    graph_of(|graph, x| {
        let body = graph_of(|graph, carried| {
            let invariant = vector(graph);
            let longer = graph.add(Op::Concat { axis: 0 }, &[carried, invariant]).unwrap();
            vec![is_shorter(graph, longer, 5.0), longer]
        });
        let outputs = vec![vec![graph.dims.symbol("result")]];
        let op = Op::While { body: Body(Arc::new(body)), outputs, collected: 0 };
        let condition = is_shorter(graph, x, 5.0);
        vec![graph.add(op, &[condition, x, x]).unwrap()]
    })
}

#[test]
fn a_loop_carries_tensors_that_grow() {
    assert_eq!(run(&looping(), &[&floats(&[2], &[1.0, 2.0])]).unwrap()[0].to_f64(), [1.0, 2.0].repeat(3));
    assert_eq!(run(&looping(), &[&floats(&[7], &[1.0; 7])]).unwrap()[0].shape(), [7]);
}

#[test]
fn a_loop_stacks_what_it_collects_if_that_keeps_its_shape() {
    // Doubles the vector's length while that is below 5, and collects one of the body's inputs.
    let collecting = |input: usize| {
        graph_of(|graph, x| {
            let body = graph_of(|graph, carried| {
                let (invariant, longer) = (vector(graph), doubled(graph, carried));
                vec![is_shorter(graph, longer, 5.0), longer, [carried, invariant][input]]
            });
            let [length, trips, each] = ["length", "trips", "each"].map(|name| graph.dims.symbol(name));
            let outputs = vec![vec![length], vec![trips, each]];
            let op = Op::While { body: Body(Arc::new(body)), outputs, collected: 1 };
            let condition = is_shorter(graph, x, 5.0);
            graph.add_node(op, &[condition, x, x], Chain::default(), &[]).unwrap()
        })
    };
    let (short, long) = (floats(&[2], &[1.0, 2.0]), floats(&[7], &[1.0; 7]));
    assert_eq!(run(&collecting(1), &[&short]).unwrap()[1], floats(&[2, 2], &[1.0, 2.0, 1.0, 2.0]));
    assert_eq!(run(&collecting(1), &[&long]).unwrap()[1], floats(&[0, 0], &[]));
    let error = run(&collecting(0), &[&short]).unwrap_err();
    assert_eq!(error.to_string(), "outer: a collected value changes shape from [2] to [4]");
}

#[test]
fn an_interruption_stops_a_run() {
    let (graph, x) = (looping(), floats(&[2], &[1.0, 2.0]));
    let mut slowly = |_, _: &_| std::thread::sleep(std::time::Duration::from_millis(110));
    let result = scull_ir::interrupt::watching(|| true, || run_observed(&graph, &[&x], &mut slowly));
    assert_eq!(result.unwrap_err().to_string(), "the run was interrupted");
}

#[test]
fn an_endless_loop_is_stopped() {
    let (graph, yes, x) = (looping(), integers(Bool, &[1], &[1]), floats(&[0], &[]));
    let (node, mut sizes, mut trips) = (graph.nodes().last().unwrap(), Sizes::new(&graph.dims), 0);
    let result = control_flow(&graph, node, &[&yes, &x, &x], &mut sizes, &mut |_, _| {
        trips += 1;
        Ok(vec![yes.clone(), x.clone()])
    });
    assert!(result.unwrap_err().to_string().starts_with("outer: a loop's number of trips reaches 1000001, over"));
    assert_eq!(trips, 1_000_000);
}
