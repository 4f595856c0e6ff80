//! What only ONNX files have: functions, sparse constants, random operators, and data in files past 2 GB.

use std::io::{Seek, SeekFrom, Write};

use prost::Message;
use scull_ir::{DType, Graph, Op, Result, Tensor};
use serde_json::{Value, json};

use super::encode::{self, Files, Sizing};
use super::import;
use crate::Source;
use crate::onnx::proto;

fn load(model: &proto::Model) -> Result<Graph> {
    import(&Files { name: "", graph: model.encode_to_vec(), params: None })
}

fn run(graph: &Graph, case: &Value) -> Vec<Vec<f64>> {
    let inputs: Vec<Tensor> = encode::members(&case["inputs"]).map(|(_, value)| encode::tensor(value)).collect();
    scull_reference::run(graph, &inputs.iter().collect::<Vec<_>>()).unwrap().iter().map(Tensor::to_f64).collect()
}

fn results(case: &Value) -> Vec<Vec<f64>> {
    run(&load(&encode::onnx_model(case, Sizing::Dynamic)).unwrap(), case)
}

/// A model that calls `F0`, where each function is these nodes from `x` to `y`.
fn calling(bodies: impl Iterator<Item = Value>) -> Result<Graph> {
    let function = |(index, nodes)| (format!("F{index}"), json!({"inputs": "x", "outputs": "y", "nodes": nodes}));
    let functions: serde_json::Map<_, _> = bodies.enumerate().map(function).collect();
    let nodes = json!([["local.F0", "x", "y", {}]]);
    let case = json!({"opset": 18, "inputs": {"x": [1.0]}, "functions": functions, "nodes": nodes, "outputs": "y"});
    load(&encode::onnx_model(&case, Sizing::Fixed))
}

#[test]
fn functions_may_not_recurse_or_nest_without_end() {
    let call = |index: usize| json!([[format!("local.F{index}"), "x", "y", {}]]);
    let chain = |length, last: Value| calling((1..length).map(call).chain([last]));
    let refusal = |length, last| chain(length, last).unwrap_err().to_string();
    assert_eq!(chain(16, json!([["Neg", "x", "y", {}]])).unwrap().nodes().len(), 1);
    assert!(refusal(17, json!([["Neg", "x", "y", {}]])).contains("the nesting of graphs reaches 17"));
    assert!(refusal(3, call(1)).ends_with("function 'F1' calls itself"));
    assert_eq!(refusal(2, json!([["Novel", "x", "y", {}]])), "unsupported operator: Novel");
}

#[test]
fn external_data_may_lie_past_4_gb_and_be_over_2_gb_long() {
    let (folder, offset, rows) = (tempfile::tempdir().unwrap(), 5u64 << 30, 1u64 << 28);
    let mut file = std::fs::File::create(folder.path().join("data")).unwrap();
    // All that comes before the last row is a hole, which takes no room.
    file.seek(SeekFrom::Start(offset + (rows - 1) * 12)).unwrap();
    file.write_all(Tensor::from_slice(&[3], &[1f32, 2.0, 3.0]).unwrap().bytes()).unwrap();
    let case = json!({"opset": 13, "inputs": {"i": -1}, "nodes": [["Gather", "table i", "y", {}]], "outputs": "y"});
    let mut model = encode::onnx_model(&case, Sizing::Fixed);
    let entries = [("location", "data".into()), ("offset", offset.to_string()), ("length", (rows * 12).to_string())];
    model.graph.as_mut().unwrap().initializers.push(proto::Tensor {
        name: "table".into(),
        dims: vec![rows as i64, 3],
        data_type: 1,
        data_location: 1,
        external_data: entries.map(|(key, value)| proto::Entry { key: key.into(), value }).into(),
        ..Default::default()
    });
    std::fs::write(folder.path().join("model.onnx"), model.encode_to_vec()).unwrap();
    let graph = Source::locate(folder.path(), None).unwrap().import().unwrap();
    let table = graph[graph.nodes().last().unwrap().inputs[0]].constant.as_ref().unwrap().as_slice::<f32>().unwrap();
    assert_eq!((table.len() as u64, &table[table.len() - 4..]), (3 * rows, &[0.0, 1.0, 2.0, 3.0][..]));
}

#[test]
fn sparse_constants_give_what_dense_ones_do() {
    let mut case = json!({
        "opset": 13, "inputs": {"x": {"f32": [3, 3]}}, "outputs": "a b c d",
        "nodes": [["MatMul", "s x", "a", {}], ["Gemm", "x s", "b", {"transB": 1}], ["MatMul", "b s", "c", {}],
            ["Neg", "s", "d", {}]],
    });
    let sparse = encode::onnx_model(&case, Sizing::Dynamic);
    let with_indices = |dims: Vec<i64>, int64_data: Vec<i64>| {
        let values = proto::Tensor {
            name: "s".into(),
            dims: vec![2],
            data_type: 1,
            float_data: vec![4.0, -1.0],
            ..Default::default()
        };
        let indices = proto::Tensor { dims, data_type: 7, int64_data, ..Default::default() };
        let stored = proto::SparseTensor { values: Some(values), indices: Some(indices), dims: vec![2, 3] };
        let mut model = sparse.clone();
        model.graph.as_mut().unwrap().sparse_initializers.push(stored);
        load(&model)
    };
    case["constants"] = json!({"flat": [0.0, 4.0, 0.0, 0.0, 0.0, -1.0], "shape": [2, 3]});
    case["nodes"].as_array_mut().unwrap().insert(0, json!(["Reshape", "flat shape", "s", {}]));
    for graph in [with_indices(vec![2], vec![1, 5]).unwrap(), with_indices(vec![2, 2], vec![0, 1, 1, 2]).unwrap()] {
        assert_eq!(graph.nodes().iter().filter(|node| node.op == Op::SparseMatMul).count(), 3);
        assert_eq!(run(&graph, &case), results(&case));
    }
    let error = with_indices(vec![2, 2], vec![0, 3, 1, 2]).unwrap_err().to_string();
    assert_eq!(error, "initializer 's': a sparse tensor has an entry outside its shape [2, 3]");
}

#[test]
fn random_operators_have_their_distributions_and_repeat_only_with_a_seed() {
    let case = json!({
        "opset": 18, "constants": {"count": [4000], "chance": 0.25, "odds": [0.0, 0.0, 2f64.ln()], "row": [1, 3]},
        "nodes": [["Expand", "chance count", "p", {}], ["Reshape", "odds row", "logits", {}],
            ["RandomNormalLike", "p", "a", {"mean": 1.0, "scale": 2.0, "seed": 1.0}],
            ["RandomUniform", "", "b", {"shape": [4000], "low": -1.0, "high": 2.0, "seed": 2.0}],
            ["Bernoulli", "p", "c", {"seed": 3.0}], ["Multinomial", "logits", "d", {"sample_size": 4000, "seed": 4.0}],
            ["RandomNormal", "", "e", {"shape": [8]}], ["RandomNormal", "", "f", {"shape": [8]}]],
        "outputs": "a b c d e f",
    });
    let (first, second) = (results(&case), results(&case));
    for (values, (mean, variance)) in first.iter().zip([(1.0, 4.0), (0.5, 0.75), (0.25, 0.1875), (1.25, 0.6875f64)]) {
        let average = |term: &dyn Fn(f64) -> f64| values.iter().map(|&x| term(x)).sum::<f64>() / 4000.0;
        // Four standard errors of 4,000 draws are 6% of a deviation, and 9% of a normal variance.
        assert!((average(&|x| x) - mean).abs() < 0.064 * variance.sqrt());
        assert!((average(&|x| (x - mean).powi(2)) / variance - 1.0).abs() < 0.09);
    }
    assert!(first[..4] == second[..4] && first[4] != second[4] && first[4] != first[5]);
}

#[test]
fn a_sequence_that_is_known_at_load_needs_no_host_step() {
    let case = json!({
        "opset": 17, "inputs": {"x": [1.0, 2.0, 3.0, 4.0]}, "constants": {"two": 2, "last": -1}, "outputs": "y",
        "nodes": [["SplitToSequence", "x two", "s", {}], ["SequenceAt", "s last", "a", {}],
            ["SequenceEmpty", "", "e", {}], ["SequenceInsert", "e a", "f", {}], ["SequenceInsert", "f x", "g", {}],
            ["ConcatFromSequence", "g", "y", {"axis": 0}]],
    });
    let graph = load(&encode::onnx_model(&case, Sizing::Dynamic)).unwrap();
    assert!(graph.nodes().iter().all(|node| !node.op.is_host_step()));
    assert_eq!(run(&graph, &case), [[3.0, 4.0, 1.0, 2.0, 3.0, 4.0]]);
}

#[test]
fn a_loop_of_no_trips_collects_nothing() {
    let body = json!({"inputs": "i c", "nodes": [["Neg", "x", "e", {}]], "outputs": "c e"});
    let nodes = json!([["Loop", "n -", "y", {"body": body}], ["Shape", "y", "s", {}]]);
    let case = json!({"opset": 16, "inputs": {"n": 0, "x": [1.0, 2.0]}, "nodes": nodes, "outputs": "s"});
    assert_eq!(results(&case), [[0.0, 2.0]]);
}

#[test]
fn a_squeeze_behind_a_branch_is_doubted_where_its_size_is_not_one() {
    let branch = |operator, inputs| json!({"nodes": [[operator, inputs, "r", {}]], "outputs": "r"});
    let branches = json!({"then_branch": branch("Squeeze", "x one"), "else_branch": branch("Identity", "x")});
    let case = json!({
        "opset": 17, "inputs": {"x": {"f32": [2, 1]}}, "constants": {"one": [1]}, "outputs": "y",
        "nodes": [["Shape", "x", "s", {"start": 1}], ["Equal", "s one", "c", {}], ["If", "c", "y", branches]],
    });
    let graph = load(&encode::onnx_model(&case, Sizing::Dynamic)).unwrap();
    let run = |shape: &[usize]| scull_reference::run(&graph, &[&Tensor::zeros(DType::F32, shape).unwrap()]);
    assert_eq!(run(&[2, 1]).unwrap()[0].shape(), [2]);
    let mut doubts = Vec::new();
    let wide = Tensor::zeros(DType::F32, &[2, 3]).unwrap();
    assert!(scull_reference::run_guessed(&graph, &[&wide], &mut doubts).is_err());
    assert_eq!(doubts.len(), 1);
}

#[test]
fn a_dilated_average_divides_by_its_whole_window() {
    let pool = json!({"kernel_shape": [2], "strides": [2], "dilations": [2], "ceil_mode": 1, "count_include_pad": 1});
    let case = json!({"opset": 19, "inputs": {"x": {"f32": [1, 1, 4]}}, "nodes": [["AveragePool", "x", "y", pool]], "outputs": "y"});
    assert_eq!(results(&case), [[-1.75, -0.5]]);
}

#[test]
fn small_results_keep_their_digits() {
    let nodes = json!([["Log1p", "x", "a", {}], ["Expm1", "x", "b", {}], ["LogSoftmax", "logits", "c", {}]]);
    let inputs = json!({"logits": [0.0, -40.0], "x": [1e-20, -3e-5, 0.249, 0.251]});
    let case = json!({"opset": 29, "inputs": inputs, "nodes": nodes, "outputs": "a b c"});
    let x = Tensor::from_f64(DType::F32, &[4], &[1e-20, -3e-5, 0.249, 0.251]).unwrap().to_f64();
    let expected = x.iter().map(|x| x.ln_1p()).chain(x.iter().map(|x| x.exp_m1())).chain([-(-40f64).exp(), -40.0]);
    // A few f32 roundings.
    results(&case)
        .concat()
        .into_iter()
        .zip(expected)
        .for_each(|(a, b)| assert!((a / b - 1.0).abs() < 1e-6, "{a}, {b}"));
}
