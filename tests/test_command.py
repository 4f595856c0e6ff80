"""The `scull` command as scripts see it: files, JSON, exit codes and messages."""

import json
import subprocess

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

WEIGHTS = np.arange(12, dtype=np.float32).reshape(3, 4) - 6
X = np.array([[1, 0, -1], [2, 1, 0.5]], np.float32)


def save_model(path, nodes, outputs=("y",)):
    graph = helper.make_graph(
        nodes,
        "test",
        [helper.make_tensor_value_info("x", TensorProto.FLOAT, ["n", 3])],
        [helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in outputs],
        [numpy_helper.from_array(WEIGHTS, "w")],
    )
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 19)]), path)
    return path


@pytest.fixture
def model(tmp_path):
    nodes = [helper.make_node("MatMul", ["x", "w"], ["p"]), helper.make_node("Relu", ["p"], ["y"])]
    return save_model(tmp_path / "a 模型.onnx", nodes, outputs=("y", "p"))


@pytest.fixture
def npy(tmp_path):
    def save(array):
        np.save(tmp_path / "x=1.npy", array)
        return tmp_path / "x=1.npy"

    return save


@pytest.mark.parametrize("device", ["cpu", "reference"])
@pytest.mark.parametrize("array", [X, np.asfortranarray(X), X.astype(">f4"), X[:0]])
def test_run_writes_outputs_in_the_models_order(scull, model, npy, tmp_path, device, array):
    y, p = scull.run(model, ["--input", f"x={npy(array)}", "--device", device], tmp_path / "out")
    np.testing.assert_array_equal(p, array @ WEIGHTS, strict=True)
    np.testing.assert_array_equal(y, np.maximum(p, 0), strict=True)


def test_run_without_a_folder_prints_a_summary(scull, model, npy):
    assert scull.call("run", model, "--input", npy(X[:1])).splitlines() == [
        "y: f32 [1, 4] = [0.0, 0.0, 0.0, 0.0]",
        "p: f32 [1, 4] = [-8.0, -8.0, -8.0, -8.0]",
    ]
    many = np.array([*X, [np.nan] * 3], np.float32)
    summary = scull.call("run", model, "--input", npy(many)).splitlines()[1]
    assert summary == "p: f32 [3, 4], from -13.0 to -2.5, mean -7.875, 4 NaN"


def test_numbers_are_inputs_and_the_rest_is_made_up_or_asked_for(scull, fails, tmp_path):
    path = tmp_path / "m.onnx"
    text = """<ir_version: 10, opset_import: ["": 18]>
        g (int64 sr, float[n] a, float[1, t] b, bool[1] on) => (int64 y) { y = Neg(sr) }"""
    onnx.save(onnx.parser.parse_model(text), path)
    given = ["--input", "sr=16000", "--input", "on=true"]

    assert scull.call("run", path, *given, "--input", "a=1", "--input", "b=.5") == (
        "y: i64 [] = [-16000]\n"
    )
    shapes = ["--shape", "a=3", "--shape", "b=1x2", "--runs", "1"]
    assert scull.report("bench", path, *given, *shapes)["made_up"] == ["a", "b"]
    assert "'a' is f32 [n]; 'b' is f32 [1, t]" in fails("bench", path, *given)
    assert "cannot be 1.5" in fails("run", path, "--input", "sr=1.5")


def test_inspect_explains_a_refused_model(scull, tmp_path):
    path = tmp_path / "m.onnx"
    text = """<ir_version: 10, opset_import: ["": 18]> g (float[n, 3] x, bool c) => (float y) {
        a = Novel(x)
        y = If(c) <then_branch = t () => (float u) { u = Novel(a) },
            else_branch = e () => (float v) { v = Relu(a) }> }"""
    onnx.save(onnx.parser.parse_model(text), path)

    done = subprocess.run([scull.binary, "inspect", path], capture_output=True, check=False)

    lines = {line.strip() for line in done.stdout.decode().splitlines()}
    assert {"x: f32 [?, 3]", "2 Novel", "1 Relu", "Novel 'a'", "Novel 'u'"} <= lines
    assert done.returncode == 1


def test_profile_totals_its_steps_by_operator(scull, model):
    report = scull.report("profile", model, "--shape", "x=64x3")
    totals = {total["name"]: total["us"] for total in report["operators"]}
    assert totals == {step["node"].split()[0]: step["us"] for step in report["steps"]}
    assert list(totals.values()) == sorted(totals.values(), reverse=True)


def test_bench_reports_its_figures(scull, model):
    report = scull.report("bench", model, "--shape", "x=5x3", "--runs", "20")
    assert 0 < report["min_ms"] <= report["median_ms"] <= report["p99_ms"]
    assert min(report["load_ms"], report["first_ms"]) > 0
    assert report["peak_mb"] > report["idle_mb"] > 0
    assert "resident_ms" not in report


def test_bench_times_shapes_that_never_repeat(scull, model):
    report = scull.report("bench", model, "--shape", "1..50x3", "--runs", "20")
    assert report["shapes"] == 20
    assert report["warm_median_ms"] > 0


def test_inspect_shows_ports_and_fusions(scull, tmp_path):
    nodes = [helper.make_node("MatMul", ["x", "w"], ["p"]), helper.make_node("Relu", ["p"], ["y"])]
    report = scull.report("inspect", save_model(tmp_path / "m.onnx", nodes))
    assert report["inputs"] == [
        {"name": "x", "dtype": "f32", "shape": [None, 3], "axis_names": ["n", None]}
    ]
    assert report["operators"] == {"MatMul": 1, "Relu": 1}
    assert (report["steps"], report["fallbacks"]) == ({"MatMul + Relu": 1}, [])


def test_profile_writes_a_trace_of_its_steps(scull, model, tmp_path):
    report = scull.report("profile", model, "--shape", "x=64x3", "--trace", tmp_path / "t.json")
    events = json.loads((tmp_path / "t.json").read_text())["traceEvents"]
    assert [event["name"] for event in events] == [step["name"] for step in report["steps"]]
    assert events[0]["name"].startswith("MatMul")
    assert events[1]["ts"] == events[0]["dur"] > 0
    assert report["peak_gflops"] > 0


def test_check_names_the_first_tensor_that_differs(scull, fails, npy, tmp_path):
    # With no tolerance, softmax differs from the reference by rounding. The product is exact.
    nodes = [
        helper.make_node("MatMul", ["x", "w"], ["exact"]),
        helper.make_node("Softmax", ["exact"], ["rounded"]),
        helper.make_node("Tanh", ["rounded"], ["y"]),
    ]
    x = np.random.default_rng(0).integers(-8, 8, (200, 3)).astype(np.float32) / 8
    arguments = ["check", save_model(tmp_path / "m.onnx", nodes), "--input", npy(x)]
    assert scull.call(*arguments).startswith("y: ok")
    assert "the first tensor that does is 'rounded'" in fails(*arguments, "--tolerance", "0")


@pytest.mark.parametrize(
    ("name", "array", "message"),
    [
        ("image", X, "the model has no input 'image': it takes 'x'"),
        ("x", X.astype(np.float64), "input 'x' must be f32, found f64"),
        ("x", X.T, "input 'x' must have shape [?, 3], found [3, 2]"),
        ("x", X[0], "input 'x' must have shape [?, 3], found [3]"),
    ],
)
def test_a_wrong_input_is_named(fails, model, npy, tmp_path, name, array, message):
    assert message in fails("run", model, "--input", f"{name}={npy(array)}", "--output", tmp_path)


def test_a_missing_input_is_named(fails, model, tmp_path):
    assert "input 'x' is missing" in fails("run", model, "--output", tmp_path)
    assert "give its --shape" in fails("bench", model)


def test_bad_model_files_are_named(fails, model, npy, tmp_path):
    cut = tmp_path / "cut.onnx"
    cut.write_bytes(model.read_bytes()[:60])
    assert "truncated" in fails("inspect", cut)
    assert "x=1.npy" in fails("inspect", npy(X))
    assert "absent.onnx" in fails("inspect", tmp_path / "absent.onnx")


def test_missing_parameters_are_named(fails, classifier, tmp_path):
    graph = classifier / "inference.pdmodel"
    (tmp_path / graph.name).write_bytes(graph.read_bytes())
    assert "inference.pdiparams" in fails("inspect", tmp_path)


def test_all_unsupported_operators_are_listed(fails, tmp_path):
    nodes = [
        helper.make_node("Frobnicate", ["x"], ["a"]),
        helper.make_node("Relu", ["a"], ["b"]),
        helper.make_node("Twiddle\x1b[2J", ["b"], ["y"]),
    ]
    message = fails("inspect", save_model(tmp_path / "m.onnx", nodes))
    assert "Frobnicate" in message
    assert "Twiddle" in message
    assert "\x1b" not in message


def test_an_unusable_gpu_is_an_error_not_a_fallback(scull, fails, model):
    report = scull.report("devices")
    message = fails("inspect", model, "--device", f"gpu:{len(report['gpus'])}")
    driver = report["libraries"][0]
    if driver["path"] is None:
        assert "libcuda.so.1" in message
        assert driver["tried"]
    else:
        assert "GPU" in message


def test_tune_fails_at_once_if_it_could_not_save(fails, model, tmp_path):
    file = tmp_path / "tuning.json"
    file.touch(0o444)
    assert "read-only" in fails("tune", model, "--shape", "x=2x3", "--output", file)


def test_bad_usage_and_bad_flags(fails, model):
    assert "unknown device 'tpu'" in fails("inspect", model, "--device", "tpu", code=2)
    assert "1x3x640x640" in fails("bench", model, "--shape", "x=big", code=2)
    assert "unknown flag 'nope'" in fails("inspect", model, "--flag", "nope=1")
    message = fails("inspect", model, FLAGS_conv_workspace_size_limit="lots")
    assert "FLAGS_conv_workspace_size_limit must be a whole number of MiB" in message
