//! Small models, written in each format from the descriptions in `onnx.json` and `paddle.json`.
//!
//! The expected values are those of ONNX Runtime 1.32 and of the plain CPU kernels of Paddle 2.6.2 or 3.3.1, to six
//! digits; the last six Paddle cases are NumPy's.
//! A node is `[operator, inputs, outputs, attributes]`, with `-` for an absent input.

mod encode;
mod files;
mod mutation;
mod onnx;
mod refusals;
mod structure;

use scull_ir::{DType, Graph, Op, Result, Tensor};
use serde_json::{Value, json};

use crate::Source;
use encode::{Files, Sizing, tensor};

fn cases() -> Vec<Value> {
    let parse = |text| serde_json::from_str::<Vec<Value>>(text).unwrap();
    [parse(include_str!("onnx.json")), parse(include_str!("paddle.json"))].concat()
}

/// The case whose name begins so.
fn case(name: &str) -> Value {
    cases().into_iter().find(|case| case["name"].as_str().unwrap().starts_with(name)).unwrap()
}

fn import(files: &Files) -> Result<Graph> {
    let graph = Source::from_bytes(files.graph.clone().into(), files.params.clone().map(Into::into))?.import()?;
    graph.verify().expect("an imported graph is valid");
    Ok(graph)
}

fn check_results(graph: &Graph, case: &Value, context: &str) {
    let inputs: Vec<Tensor> = encode::members(&case["inputs"]).map(|(_, value)| tensor(value)).collect();
    let results = scull_reference::run(graph, &inputs.iter().collect::<Vec<_>>());
    let results = results.unwrap_or_else(|error| panic!("{context}: {error}"));
    let expected: Vec<(String, Vec<usize>, Vec<f64>)> = serde_json::from_value(case["expected"].clone()).unwrap();
    assert_eq!(results.len(), expected.len(), "{context}");
    for (index, (result, (dtype, shape, values))) in results.iter().zip(expected).enumerate() {
        assert_eq!((result.dtype().to_string(), result.shape()), (dtype, &shape[..]), "{context}, output {index}");
        // Six digits, and the peer's own f32 rounding.
        let close = result.to_f64().iter().zip(&values).all(|(a, b)| (a - b).abs() <= 1e-5 * b.abs().max(1.0));
        assert!(close, "{context}, output {index}: {:?} is not {values:?}", result.to_f64());
    }
}

#[test]
fn results_match_the_peers_with_fixed_and_dynamic_sizes() {
    for case in cases() {
        for sizing in [Sizing::Fixed, Sizing::Dynamic] {
            for files in encode::all(&case, sizing) {
                let context = format!("{} as {}, {sizing:?}", case["name"], files.name);
                let graph = import(&files).unwrap_or_else(|error| panic!("{context}: {error}"));
                let has_host_step = graph.nodes().iter().any(|node| node.op.is_host_step());
                assert_eq!(has_host_step, case["host"] == true, "{context}");
                check_results(&graph, &case, &context);
            }
        }
    }
}

#[test]
fn slices_and_reshapes_to_a_whole_size_add_nothing() {
    let case = json!({
        "opset": 13, "inputs": {"x": {"f32": [2, 3]}}, "outputs": "y",
        "constants": {"start": [0, 0], "end": [i64::MAX, i32::MAX], "target": [0, -1]},
        "nodes": [["Slice", "x start end", "a", {}], ["Shape", "a", "s", {}], ["Slice", "a start s", "b", {}],
            ["Reshape", "b target", "c", {}], ["Expand", "c s", "y", {}]],
    });
    let graph = import(&encode::onnx(&case, Sizing::Dynamic)).unwrap();
    assert_eq!((graph.nodes().len(), graph.outputs[0].value), (0, graph.inputs[0].value));
}

#[test]
fn nodes_and_results_carry_the_models_names() {
    let graph = import(&encode::legacy(&case("four paddings"), Sizing::Dynamic)).unwrap();
    let convolution = graph.nodes().iter().find(|node| matches!(node.op, Op::Conv(_))).unwrap();
    assert_eq!(&*convolution.origin, "conv2d 'a'");
    assert_eq!(&*graph[graph.outputs[1].value].label.as_ref().unwrap().name, "b");
}

#[test]
fn half_models_compute_in_f32_between_their_declared_types() {
    // 300 * 300 is past the largest f16, and a cast from f16 to f16 does nothing.
    let case = json!({
        "opset": 13, "inputs": {"x": {"f16": [300.0]}}, "constants": {"k": {"f16": [300.0]}}, "outputs": "y",
        "nodes": [["Mul", "x k", "p", {}], ["Cast", "p", "a", {"to": 10}], ["Div", "a k", "y", {}]], "output_type": 10,
    });
    let graph = import(&encode::onnx(&case, Sizing::Dynamic)).unwrap();
    let x = Tensor::from_f64(DType::F16, &[1], &[300.0]).unwrap();
    assert_eq!(scull_reference::run(&graph, &[&x]).unwrap(), [x]);
}

#[test]
fn each_formats_operators_are_listed() {
    let [(onnx, a), (legacy, b), (pir, c)] = crate::supported_operators();
    assert_eq!([onnx, legacy, pir], ["onnx", "paddle-legacy", "paddle-pir"]);
    assert!(
        a.contains(&"Conv") && b.contains(&"elementwise_add") && c.contains(&"add") && !c.contains(&"elementwise_add")
    );
}

fn operators_page() -> String {
    let mut page = String::from(
        "# Operators\n\n\
         The operators that each format may use. [Models](models.md#operators) lists the attributes that are refused. In PIR, a\n\
         name that ends in `_` is the same operator. This page is generated from the importers' tables:\n\n    \
         SCULL_WRITE_MANUAL=1 cargo test -p scull-import the_manual\n",
    );
    for (format, mut names) in crate::supported_operators() {
        let initial = |name: &str| name.chars().next().unwrap().to_ascii_uppercase();
        names.sort_by_key(|name| name.to_ascii_lowercase());
        page += &format!("\n## `{format}`\n\n| | {} operators |\n|---|---|\n", names.len());
        for row in names.chunk_by(|a, b| initial(a) == initial(b)) {
            page += &format!("| {} | `{}` |\n", initial(row[0]), row.join("`, `"));
        }
    }
    page
}

#[test]
fn the_manual_lists_the_supported_operators() {
    let path = concat!(env!("CARGO_MANIFEST_DIR"), "/../../docs/operators.md");
    if std::env::var_os("SCULL_WRITE_MANUAL").is_some() {
        std::fs::write(path, operators_page()).unwrap();
    }
    let current = std::fs::read_to_string(path).unwrap() == operators_page();
    assert!(current, "docs/operators.md is out of date: run this test with SCULL_WRITE_MANUAL=1");
}
