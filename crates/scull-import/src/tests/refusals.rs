//! Each kind of bad model gets one line that names the cause.

use prost::Message;
use scull_ir::ErrorKind;
use serde_json::{Value, json};

use super::encode::{self, Files, Sizing};
use super::{case, check_results, import};

#[track_caller]
fn assert_refused(files: &Files, kind: ErrorKind, message: &str) {
    let error = import(files).unwrap_err();
    assert!(error.kind() == kind && error.to_string().contains(message), "{:?}: {error}", error.kind());
}

fn onnx(nodes: Value) -> Files {
    let constants = json!({"scales": [1.0, 1.0, 2.0, 2.0], "huge": [1u64 << 40, 1u64 << 40], "yes": true});
    let inputs = json!({"x": {"f32": [1, 1, 2, 2]}});
    let case = json!({"opset": 19, "inputs": inputs, "constants": constants, "nodes": nodes, "outputs": "y"});
    encode::onnx(&case, Sizing::Fixed)
}

#[test]
fn all_unsupported_operators_are_listed_once() {
    let nested = json!({"nodes": [["TfIdfVectorizer", "x", "d", {}]], "outputs": "d"});
    let nodes = json!([["StringSplit", "x", "a", {}], ["com.example.Relu", "a", "b", {}], ["StringSplit", "b", "c", {}],
        ["If", "yes", "y", {"then_branch": nested, "else_branch": nested}]]);
    assert_refused(
        &onnx(nodes),
        ErrorKind::Unsupported,
        "unsupported operators: StringSplit, TfIdfVectorizer, com.example.Relu",
    );
    let case = json!({
        "outputs": "y", "legacy": [["yolo_loss", {}, {}, {}], ["adam", {}, {}, {}], ["yolo_loss", {}, {}, {}]],
        "pir": [["yolo_loss", "", "", {}], ["if", "", "", {}, [{"nodes": [["adam", "", "", {}]]}]]],
    });
    for files in encode::all(&case, Sizing::Fixed) {
        assert_refused(&files, ErrorKind::Unsupported, "unsupported operators: adam, yolo_loss");
    }
}

#[test]
fn unsupported_attributes_and_results_are_named() {
    let refused = |nodes, message| assert_refused(&onnx(nodes), ErrorKind::Unsupported, message);
    refused(json!([["Resize", "x - scales", "y", {"mode": "lanczos"}]]), "Resize 'y': mode = lanczos is not supported");
    refused(json!([["Relu", "x", "y", {"novel": 1}]]), "Relu 'y': attribute 'novel' is not supported");
    refused(json!([["Relu", "x", "p y", {}]]), "output 1 of Relu 'p' is not supported");
    let shared = json!([["com.microsoft.MultiHeadAttention", "x x x - - - x x huge", "y", {}]]);
    refused(shared, "MultiHeadAttention 'y': input 'past_sequence_length' is not supported");
    let mut fused = case("four paddings");
    fused["legacy"][0][3]["fuse_activation"] = json!("relu");
    assert_refused(&encode::legacy(&fused, Sizing::Fixed), ErrorKind::Unsupported, "conv2d 'a': a fused neighbour");
}

#[test]
fn what_only_another_runtime_can_give_or_read_is_explained() {
    let refused = |nodes, message| assert_refused(&onnx(nodes), ErrorKind::Unsupported, message);
    refused(json!([["SequenceConstruct", "x", "y", {}]]), "output 'y' is a sequence");
    refused(json!([["com.microsoft.nchwc.Conv", "x", "y", {}]]), "one processor's layout");
    let mut files = encode::pir(&case("four paddings"), Sizing::Fixed);
    files.graph = String::from_utf8(files.graph).unwrap().replace("1.conv2d", "onednn_op.conv2d").into();
    assert_refused(&files, ErrorKind::Unsupported, "one processor's layout (oneDNN): use the original");
    let ort = Files { name: "", graph: b"\x14\0\0\0ORTM".into(), params: None };
    assert_refused(&ort, ErrorKind::Model, "use the original .onnx");
}

#[test]
fn a_4_bit_tensor_is_never_taken_for_bytes() {
    let nodes = json!([["QuantizeLinear", "x x zero", "y", {}]]);
    let case = json!({"opset": 21, "inputs": {"x": [1.0]}, "constants": {"zero": 0}, "nodes": nodes, "outputs": "y"});
    let mut model = encode::onnx_model(&case, Sizing::Fixed);
    model.graph.as_mut().unwrap().initializers[0].data_type = 22;
    let files = Files { name: "", graph: model.encode_to_vec(), params: None };
    assert_refused(&files, ErrorKind::Unsupported, "'zero' has 4 bits");
}

#[test]
fn paddle_attributes_that_would_change_a_result_are_refused() {
    let operands = json!({"X": "x", "Y": "x", "Filter": "x", "Scale": "one", "Bias": "one"});
    let refusals = [
        ("conv2d", json!({"fuse_relu": false}), "a fused bias or residual"),
        ("elementwise_add", json!({"fuse_activation": "relu"}), "(fuse_activation)"),
        ("batch_norm", json!({"fuse_with_relu": true}), "(fuse_with_relu)"),
        ("matmul", json!({"fused_reshape_X": [], "fused_reshape_Y": [0, 0]}), "(fused_reshape_Y)"),
        ("matmul", json!({"head_number": 2}), "head_number must be 1"),
        ("mish", json!({"threshold": 1.5}), "threshold = 1.5"),
        ("nearest_interp_v2", json!({"interp_method": "bilinear"}), "interp_method = bilinear"),
        ("quantize_linear", json!({"qmin": -448, "qmax": 448}), "levels from -448 to 448"),
    ];
    for (operator, attributes, message) in refusals {
        let case = json!({
            "inputs": {"x": {"f32": [1, 1, 2, 2]}}, "constants": {"one": [1.0]}, "outputs": "y",
            "legacy": [[operator, operands, {"Out": "y"}, attributes]],
        });
        assert_refused(&encode::legacy(&case, Sizing::Fixed), ErrorKind::Unsupported, message);
    }
}

#[test]
fn inconsistent_models_name_the_node() {
    let refused = |nodes, message| assert_refused(&onnx(nodes), ErrorKind::Model, message);
    refused(json!([["Softmax", "x", "y", {"axis": 4}]]), "Softmax 'y': axis 4 is outside a tensor of rank 4");
    refused(json!([["Relu", "later", "y", {}]]), "Relu 'y': 'later' is read before anything defines it");
    refused(json!([["Relu", "y", "a", {}], ["Neg", "a", "y", {}]]), "is read before anything defines it");
    refused(
        json!([["ConstantOfShape", "huge", "y", {}]]),
        "ConstantOfShape 'y': a tensor of shape [1099511627776, 1099511627776] is too large",
    );
}

#[test]
fn stored_sizes_are_checked_before_anything_is_allocated() {
    for (dims, message) in [(vec![1 << 40, 1 << 40], "too large"), (vec![1 << 30], "found 16"), (vec![-1], "negative")]
    {
        let mut model = encode::onnx_model(&case("pads are"), Sizing::Fixed);
        let stored = &mut model.graph.as_mut().unwrap().initializers[0];
        (stored.dims, stored.raw_data) = (dims, vec![0; 16].into());
        assert_refused(&Files { name: "", graph: model.encode_to_vec(), params: None }, ErrorKind::Model, message);
    }
}

#[test]
fn nesting_is_limited() {
    let leaf = json!({"nodes": [], "outputs": "x"});
    let wrap =
        |inner, _| json!({"nodes": [["If", "yes", "y", {"then_branch": inner, "else_branch": leaf}]], "outputs": "y"});
    let nested = |depth| onnx((0..depth).fold(leaf.clone(), wrap)["nodes"].take());
    import(&nested(16)).unwrap();
    assert_refused(&nested(17), ErrorKind::Unsupported, "the nesting of graphs reaches 17, over the limit of 16");
    assert_refused(&nested(60), ErrorKind::Model, "recursion limit");
}

#[test]
fn files_that_are_not_models_are_named_for_what_they_are() {
    let tar = [&b"inference/"[..], &[0; 247], b"ustar\0"].concat();
    let files: [(&[u8], &str); 11] = [
        (b"", "the model file is empty"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (b"\x80\x04\x95\x10", "training checkpoint"),
        (b"PK\x03\x04", "zip archive"),
        (b"\x1f\x8b\x08", "gzip archive"),
        (&tar, "tar archive"),
        (b"\x10\0\0\0\0\0\0\0{\"a\"", "safetensors"),
        (b"\n<!DOCTYPE html>", "web page"),
        (b"{\"hidden_size\": 384}", "this JSON file is not a Paddle graph"),
        (b"\x3a\x01\x0f", "the ONNX model is truncated or damaged: invalid wire type value: 7"),
        (b"hello", "not an ONNX or Paddle model"),
    ];
    for (graph, message) in files {
        assert_refused(&Files { name: "", graph: graph.into(), params: None }, ErrorKind::Model, message);
    }
}

#[test]
fn wrong_parameters_are_told_apart() {
    let other = encode::legacy(&case("parameters are stored"), Sizing::Fixed).params;
    for Files { name, graph, params } in encode::all(&case("four paddings"), Sizing::Fixed) {
        let (params, refused) = (params.unwrap(), |graph: &[u8], params, message| {
            assert_refused(&Files { name, graph: graph.into(), params }, ErrorKind::Model, message);
        });
        refused(&params, Some(graph.clone()), "are the two swapped?");
        refused(&graph, Some(graph.clone()), "this is a graph, not a Paddle parameters file");
        refused(&graph, Some(b"\x80\x02}q".into()), "training checkpoint");
        refused(&graph, None, "the graph has 2 parameters, and none were given");
        refused(&graph, other.clone(), "parameter 'd': the graph has f32[2, 1, 2, 2] and the file f32[2]");
        refused(&graph, Some([&params[..], &[0; 3]].concat()), "3 bytes follow the graph's last parameter");
    }
}

#[test]
fn json_may_have_a_byte_order_mark_and_indentation() {
    let case = case("four paddings");
    let mut files = encode::pir(&case, Sizing::Dynamic);
    files.graph = format!("\u{feff}\n{:#}", serde_json::from_slice::<Value>(&files.graph).unwrap()).into();
    check_results(&import(&files).unwrap(), &case, "indented");
}
