//! Checks the case list itself: that it is valid, and that a correct backend can pass it at every precision.

use scull_ir::{DType, Graph, Precision, Sizes, Tensor, ValueId};
use scull_testing::{FAMILIES, Strictness, cases};

/// The reference, with every f32 input, constant and intermediate result rounded to `storage`.
fn run_rounded(graph: &Graph, inputs: &[&Tensor], storage: DType) -> Vec<Tensor> {
    let rounded = |tensor: &Tensor| match tensor.dtype() {
        DType::F32 => {
            Tensor::from_f64(DType::F32, tensor.shape(), &tensor.narrowed(storage).unwrap().to_f64()).unwrap()
        }
        _ => tensor.clone(),
    };
    let mut sizes = Sizes::new(&graph.dims);
    graph.bind_inputs(inputs, &mut sizes).unwrap();
    let mut values: Vec<Option<Tensor>> = vec![None; graph.value_count()];
    for (port, tensor) in graph.inputs.iter().zip(inputs) {
        values[port.value.index()] = Some(rounded(tensor));
    }
    let get = |values: &[Option<Tensor>], id: ValueId| {
        values[id.index()].clone().or_else(|| graph[id].constant.as_ref().map(rounded)).unwrap()
    };
    for node in graph.nodes() {
        sizes.evaluate(&graph.dims).unwrap();
        let reads: Vec<Tensor> = node.reads().map(|id| get(&values, id)).collect();
        let results = scull_reference::evaluate(graph, node, &reads.iter().collect::<Vec<_>>(), &mut sizes).unwrap();
        node.outputs.iter().zip(&results).for_each(|(id, result)| values[id.index()] = Some(rounded(result)));
    }
    graph.outputs.iter().map(|port| get(&values, port.value)).collect()
}

#[test]
fn cases_are_valid_and_survive_rounding_at_every_node() {
    let mut failures = Vec::new();
    for case in FAMILIES.iter().flat_map(|family| cases(family, 0)) {
        case.graph.verify().unwrap();
        assert!(!case.graph.outputs.is_empty() && case.feeds.first() == case.feeds.last(), "{}", case.name);
        for feed in &case.feeds[1..] {
            let inputs: Vec<&Tensor> = feed.iter().collect();
            let expected = scull_reference::run(&case.graph, &inputs).expect(&case.name);
            if case.strictness == Strictness::Exact {
                continue;
            }
            // Any rounding before a quantiser can move its result by a step, so backends check these in f32 alone.
            if case.name.starts_with("quantized/") {
                continue;
            }
            // Quads, and the indices of a peak, are stored in f32 at every precision.
            if ["pictures/crop", "softmax/peak"].iter().any(|recipe| case.name.starts_with(recipe)) {
                continue;
            }
            for (storage, precision) in [(DType::F16, Precision::F16), (DType::BF16, Precision::Bf16)] {
                let pairs = expected.iter().zip(run_rounded(&case.graph, &inputs, storage));
                let errors =
                    pairs.filter_map(|(expected, actual)| case.strictness.compare(expected, &actual, precision).err());
                failures.extend(errors.map(|error| format!("{} in {precision}: {error}", case.name)));
            }
        }
    }
    assert!(failures.is_empty(), "{}", failures.join("\n"));
}

#[test]
fn a_seed_decides_the_cases() {
    let listing = |seed| cases("random", seed).into_iter().map(|case| (case.graph.to_string(), case.feeds));
    assert!(listing(1).eq(listing(1)));
    assert!(listing(1).ne(listing(2)));
}
