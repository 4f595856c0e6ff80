//! Writes a described model as the files of each format. A mangled description gives a mangled model, not a panic.

use std::collections::HashMap;

use prost::Message;
use scull_ir::{DType, Tensor};
use serde_json::{Value, json};

use crate::onnx::proto as onnx;
use crate::paddle::proto as legacy;

pub struct Files {
    pub name: &'static str,
    pub graph: Vec<u8>,
    pub params: Option<Vec<u8>>,
}

/// Whether the inputs' sizes are declared, or all left open.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Sizing {
    Fixed,
    Dynamic,
}

/// In the order of their names.
pub fn members(object: &Value) -> impl DoubleEndedIterator<Item = (&String, &Value)> {
    object.as_object().into_iter().flatten()
}

fn items(value: &Value) -> &[Value] {
    value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice)
}

fn names(list: &Value) -> Vec<String> {
    list.as_str().unwrap_or("").split_whitespace().map(|name| if name == "-" { "" } else { name }.into()).collect()
}

fn ints(value: &Value) -> Vec<i64> {
    items(value).iter().map(|item| item.as_i64().unwrap_or(i64::from(*item == true))).collect()
}

fn floats(value: &Value) -> Vec<f64> {
    items(value).iter().filter_map(Value::as_f64).collect()
}

/// Plain JSON is a scalar or a vector. `{"f32": shape}` is filled with a fixed pattern of halves.
pub fn tensor(value: &Value) -> Tensor {
    let sizes = |shape: &Value| ints(shape).iter().map(|&size| size.clamp(0, 9) as usize).collect::<Vec<_>>();
    let shape = if value.is_array() { vec![items(value).len()] } else { Vec::new() };
    let tensor = if let Some(shape) = value.get("f32").map(sizes) {
        let values: Vec<f32> = (0..shape.iter().product()).map(|i: usize| (i * 7 % 11) as f32 / 2.0 - 2.5).collect();
        Tensor::from_slice(&shape, &values)
    } else if let Some(values) = value.get("f16").map(floats) {
        Tensor::from_f64(DType::F16, &[values.len()], &values)
    } else if let Some(values) = value.get("reals") {
        Tensor::from_f64(DType::F32, &sizes(&value["shape"]), &floats(values))
    } else if let Some(values) = value.get("i64") {
        Tensor::from_slice(&sizes(&value["shape"]), &ints(values))
    } else if items(value).iter().any(Value::is_f64) {
        Tensor::from_f64(DType::F32, &shape, &floats(value))
    } else {
        Tensor::from_i64(if value.is_boolean() { DType::Bool } else { DType::I64 }, &shape, &ints(value))
    };
    tensor.or_else(|_| Tensor::zeros(DType::F32, &[])).unwrap()
}

/// A tensor's element type in ONNX and in Paddle, and its sizes as declared.
fn declared(tensor: &Tensor, sizing: Sizing) -> (i32, i32, Vec<i64>) {
    let (onnx, paddle) = match tensor.dtype() {
        DType::F32 => (1, 5),
        DType::F16 => (10, 4),
        DType::Bool => (9, 0),
        _ => (7, 3),
    };
    (onnx, paddle, tensor.shape().iter().map(|&size| if sizing == Sizing::Fixed { size as i64 } else { -1 }).collect())
}

/// The model in every format that its description has nodes for.
pub fn all(case: &Value, sizing: Sizing) -> Vec<Files> {
    let formats = ["nodes", "legacy", "pir"].into_iter().zip([onnx, legacy, pir]);
    formats.filter(|(key, _)| case[key].is_array()).map(|(_, write)| write(case, sizing)).collect()
}

pub fn onnx(case: &Value, sizing: Sizing) -> Files {
    Files { name: "model.onnx", graph: onnx_model(case, sizing).encode_to_vec(), params: None }
}

pub fn onnx_model(case: &Value, sizing: Sizing) -> onnx::Model {
    let mut graph = onnx_graph(case);
    for (name, value) in members(&case["inputs"]) {
        // A list of sizes must have a known length.
        let (element, _, sizes) = declared(&tensor(value), if value.is_array() { Sizing::Fixed } else { sizing });
        let sizes =
            sizes.into_iter().map(|size| onnx::Size { value: (size >= 0).then_some(size), name: Vec::new() }).collect();
        let tensor = Some(onnx::TensorType { element, shape: Some(onnx::Shape { sizes }) });
        graph.inputs.push(onnx::ValueInfo {
            name: name.clone(),
            r#type: Some(onnx::Type { tensor, sequence: None, optional: None }),
        });
    }
    for (name, value) in members(&case["constants"]) {
        let tensor = tensor(value);
        let ((data_type, _, dims), raw_data) = (declared(&tensor, Sizing::Fixed), tensor.bytes().to_vec().into());
        graph.initializers.push(onnx::Tensor { name: name.clone(), data_type, dims, raw_data, ..Default::default() });
    }
    let opset = onnx::Opset { domain: String::new(), version: case["opset"].as_i64().unwrap_or(0) };
    let function = |(name, own): (&String, &Value)| onnx::Function {
        domain: "local".into(),
        name: name.clone(),
        inputs: names(&own["inputs"]),
        outputs: names(&own["outputs"]),
        attributes: names(&own["attributes"]),
        defaults: members(&own["defaults"]).map(onnx_attribute).collect(),
        nodes: onnx_graph(own).nodes,
        ..Default::default()
    };
    let functions = members(&case["functions"]).map(function).collect();
    onnx::Model { ir_version: 10, graph: Some(graph), opsets: vec![opset], functions, ..Default::default() }
}

fn onnx_graph(graph: &Value) -> onnx::Graph {
    let node = |node: &Value| {
        let name = node[0].as_str().unwrap_or("");
        let (domain, op_type) = name.rsplit_once('.').unwrap_or(("", name));
        let attributes = members(&node[3]).map(onnx_attribute).collect();
        onnx::Node {
            op_type: op_type.into(),
            domain: domain.into(),
            inputs: names(&node[1]),
            outputs: names(&node[2]),
            attributes,
            ..Default::default()
        }
    };
    let tensor = graph["output_type"].as_i64().map(|element| onnx::TensorType { element: element as i32, shape: None });
    let port = |name| onnx::ValueInfo {
        name,
        r#type: Some(onnx::Type { tensor: tensor.clone(), sequence: None, optional: None }),
    };
    let [inputs, outputs] = ["inputs", "outputs"].map(|key| names(&graph[key]).into_iter().map(port).collect());
    onnx::Graph { nodes: items(&graph["nodes"]).iter().map(node).collect(), inputs, outputs, ..Default::default() }
}

fn onnx_attribute((name, value): (&String, &Value)) -> onnx::Attribute {
    use onnx::Attribute as A;
    let blank = A { name: name.clone(), ..Default::default() };
    match value {
        Value::String(text) if text.starts_with('@') => A { reference: text[1..].into(), ..blank },
        Value::String(text) => A { kind: A::TEXT, text: text.clone().into(), ..blank },
        Value::Object(_) => A { kind: A::GRAPH, graph: Some(onnx_graph(value).into()), ..blank },
        Value::Array(list) if list.iter().any(Value::is_string) => {
            A { kind: A::TEXTS, texts: list.iter().filter_map(Value::as_str).map(Vec::from).collect(), ..blank }
        }
        Value::Array(list) if list.iter().any(Value::is_f64) => {
            A { kind: A::FLOATS, floats: floats(value).iter().map(|&x| x as f32).collect(), ..blank }
        }
        Value::Array(_) => A { kind: A::INTS, ints: ints(value), ..blank },
        _ if value.is_f64() => A { kind: A::FLOAT, float: floats(value)[0] as f32, ..blank },
        _ => A { kind: A::INT, int: ints(value)[0], ..blank },
    }
}

pub fn parameter_record(tensor: &Tensor) -> Vec<u8> {
    let (_, dtype, dims) = declared(tensor, Sizing::Fixed);
    let description = legacy::TensorType { dtype, dims }.encode_to_vec();
    [&[0; 16], &(description.len() as u32).to_le_bytes()[..], &description, tensor.bytes()].concat()
}

fn parameters(case: &Value) -> Option<Vec<u8>> {
    Some(members(&case["constants"]).flat_map(|(_, value)| parameter_record(&tensor(value))).collect())
}

/// Variables and ports are listed backwards, as real files often have them.
pub fn legacy(case: &Value, sizing: Sizing) -> Files {
    let mut block = legacy::Block::default();
    for (key, persistable, sizing) in [("inputs", false, sizing), ("constants", true, Sizing::Fixed)] {
        for (name, value) in members(&case[key]).rev() {
            let (_, dtype, dims) = declared(&tensor(value), sizing);
            let dense = Some(legacy::Dense { tensor: Some(legacy::TensorType { dtype, dims }), offset_levels: 0 });
            let r#type = Some(legacy::VariableType { kind: 7, dense });
            block.variables.push(legacy::Variable { name: name.clone(), r#type, persistable });
        }
    }
    let inputs: Vec<&String> = members(&case["inputs"]).map(|(name, _)| name).collect();
    let feeds = inputs.iter().enumerate().rev().map(|(col, name)| json!(["feed", {}, {"Out": name}, {"col": col}]));
    let outputs = names(&case["outputs"]).into_iter().enumerate().rev();
    let fetches = outputs.map(|(col, name)| json!(["fetch", {"X": name}, {}, {"col": col}]));
    for node in feeds.chain(items(&case["legacy"]).iter().cloned()).chain(fetches) {
        let slot = |(name, list): (&String, &Value)| legacy::Slot { name: name.clone(), variables: names(list) };
        let [inputs, outputs] = [1, 2].map(|index| members(&node[index]).map(slot).collect());
        let attributes = members(&node[3]).map(legacy_attribute).collect();
        block.nodes.push(legacy::Node { operator: node[0].as_str().unwrap_or("").into(), inputs, outputs, attributes });
    }
    let graph = legacy::Program { blocks: vec![block] }.encode_to_vec();
    Files { name: "model.pdmodel", graph, params: parameters(case) }
}

fn legacy_attribute((name, value): (&String, &Value)) -> legacy::Attribute {
    use legacy::Attribute as A;
    let blank = A { name: name.clone(), ..Default::default() };
    match value {
        Value::String(text) => A { kind: 2, text: text.clone().into(), ..blank },
        Value::Bool(flag) => A { kind: 6, flag: *flag, ..blank },
        Value::Array(items) if items.iter().any(Value::is_f64) => A { kind: 12, doubles: floats(value), ..blank },
        Value::Array(_) => A { kind: 11, longs: ints(value), ..blank },
        _ if value.is_f64() => A { kind: 1, float: floats(value)[0] as f32, ..blank },
        _ => A { kind: 0, int: ints(value)[0] as i32, ..blank },
    }
}

/// PIR's numbers for names.
#[derive(Default)]
struct Ids(HashMap<String, usize>);

impl Ids {
    fn of(&mut self, name: &str) -> usize {
        let next = self.0.len() + 1;
        if name.is_empty() { 0 } else { *self.0.entry(name.into()).or_insert(next) }
    }

    fn typed(&mut self, name: &str, value: &Value, sizing: Sizing) -> Value {
        let tensor = tensor(value);
        let (element, sizes) = (format!("0.t_{}", tensor.dtype()), declared(&tensor, sizing).2);
        json!({"%": self.of(name), "TT": {"#": "0.t_dtensor", "D": [{"#": element}, sizes, "NCHW", [], 0]}})
    }

    fn node(&mut self, node: &Value) -> Value {
        let name = node[0].as_str().unwrap_or("");
        let mut values =
            |list| names(list).iter().map(|name| json!({"%": self.of(name), "TT": {"#": "NULL"}})).collect();
        let (operands, results): (Vec<_>, Vec<_>) = (values(&node[1]), values(&node[2]));
        let attributes: Vec<_> =
            members(&node[3]).map(|(name, value)| json!({"N": name, "AT": tagged(value)})).collect();
        let region = |region: &Value| {
            let args: Vec<_> = names(&region["arguments"]).iter().map(|name| json!({"#": self.of(name)})).collect();
            let ops: Vec<_> = items(&region["nodes"]).iter().map(|node| self.node(node)).collect();
            json!({"blocks": [{"args": args, "ops": ops}]})
        };
        let regions: Vec<_> = node[4].as_array().into_iter().flatten().map(region).collect();
        let kind = if name.contains('.') { name.into() } else { format!("1.{name}") };
        json!({"#": kind, "A": attributes, "I": operands, "O": results, "regions": regions})
    }
}

fn tagged(value: &Value) -> Value {
    match value {
        Value::Array(items) => json!({"#": "0.a_array", "D": items.iter().map(tagged).collect::<Vec<_>>()}),
        Value::String(_) => json!({"#": "0.a_str", "D": value}),
        Value::Bool(_) => json!({"#": "0.a_bool", "D": value}),
        _ => json!({"#": if value.is_f64() { "0.a_f64" } else { "0.a_i64" }, "D": value}),
    }
}

pub fn pir(case: &Value, sizing: Sizing) -> Files {
    let (mut ids, mut ops) = (Ids::default(), Vec::new());
    for (name, value) in members(&case["constants"]).rev() {
        ops.push(json!({"#": "p", "A": [0, 1, 1, name], "O": ids.typed(name, value, Sizing::Fixed)}));
    }
    for (name, value) in members(&case["inputs"]) {
        let attributes = [json!({"N": "name", "AT": tagged(&json!(name))})];
        ops.push(json!({"#": "1.data", "A": attributes, "O": [ids.typed(name, value, sizing)]}));
    }
    ops.extend(items(&case["pir"]).iter().map(|node| ids.node(node)));
    for (col, name) in names(&case["outputs"]).iter().enumerate().rev() {
        ops.push(ids.node(&json!(["fetch", name, "", {"name": name, "col": col}])));
    }
    let program = json!({"regions": [{"blocks": [{"args": [], "ops": ops}]}]});
    let graph = json!({"base_code": {"magic": "pir", "version": 1}, "program": program}).to_string().into();
    Files { name: "model.json", graph, params: parameters(case) }
}
