"""`scull.onnxruntime`. This folder needs only the wheel, onnx and pytest, on any system."""

import json
import queue
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx
import pytest

ort = pytest.importorskip("scull.onnxruntime")
errors = pytest.importorskip("scull.onnxruntime.capi.onnxruntime_pybind11_state")

CPU, CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"
X = np.arange(6, dtype=np.float32).reshape(3, 2)
PAIR = "(float[batch,2] x) => (float[batch,2] square, float[?,2] minus)"
PAIR += " { square = Mul(x, x) minus = Neg(x) }"


def saved(text, **fields):
    model = onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["" : 18]> graph {text}')
    model.MergeFrom(onnx.ModelProto(**fields))
    return model.SerializeToString()


def same(actual, expected):
    assert len(actual) == len(expected)
    for one, other in zip(actual, expected):  # noqa: B905
        np.testing.assert_array_equal(one, other, strict=True)


@pytest.fixture(params=["cpu", "cuda"], ids=["cpu", "gpu"])
def place(request):
    if request.param == "cuda" and CUDA not in ort.get_available_providers():
        pytest.skip("needs a GPU")
    return request.param


@pytest.fixture
def session(place):
    provider = CPU if place == "cpu" else CUDA
    made = ort.InferenceSession(saved(PAIR), None, [provider], enable_fallback=False)
    assert made.get_providers()[0] == provider
    return made


def test_outputs_come_in_the_order_asked_for(session):
    same(session.run(None, {"x": X}), [X * X, -X])
    same(session.run([], {"x": X.tolist()}), [X * X, -X])
    same(
        session.run(["minus", "square", "minus"], {"x": X[::-1]}),
        [-X[::-1], X[::-1] ** 2, -X[::-1]],
    )
    with ThreadPoolExecutor(4) as pool:
        same(
            [*pool.map(lambda n: session.run(["minus"], {"x": X * n})[0], range(20))],
            [-X * n for n in range(20)],
        )


def test_a_model_is_described_as_its_file_does(tmp_path):
    text = """(float[n,?,3] x, int64[2] to, optional(float[2]) more, float[1] w)
        => (float[rows,6] y) <float[1] w = {2}> { p = Mul(x, w) y = Reshape(p, to) }"""
    notes = [onnx.StringStringEntryProto(key="character", value="甲\n乙")]
    path = tmp_path / "模型.onnx"
    path.write_bytes(saved(text, producer_name="maker", model_version=7, metadata_props=notes))
    options = ort.SessionOptions()
    options.add_free_dimension_override_by_name("n", 4)
    assert ort.InferenceSession(str(path), options).get_inputs()[0].shape == [4, None, 3]
    session = ort.InferenceSession(path)
    ports = session.get_inputs() + session.get_outputs() + session.get_overridable_initializers()
    assert [(own.name, own.type, own.shape) for own in ports] == [
        ("x", "tensor(float)", ["n", None, 3]),
        ("to", "tensor(int64)", [2]),
        ("more", "optional(tensor(float))", [2]),
        ("y", "tensor(float)", ["rows", 6]),
        ("w", "tensor(float)", [1]),
    ]
    meta = session.get_modelmeta()
    assert (meta.producer_name, meta.graph_name, meta.version) == ("maker", "graph", 7)
    assert meta.custom_metadata_map == {"character": "甲\n乙"}
    feed = {"x": X.reshape(1, 2, 3), "to": [1, 6], "more": None}
    same(session.run(None, feed), [2 * X.reshape(1, 6)])
    same(session.run(None, feed | {"w": [3.0]}), [3 * X.reshape(1, 6)])


def test_errors_have_the_peers_classes(session, tmp_path):
    for source, kind, words in [
        (tmp_path / "absent.onnx", errors.NoSuchFile, "absent.onnx"),
        (saved(PAIR)[:30], errors.InvalidProtobuf, "damaged"),
        (b"plain words", errors.InvalidProtobuf, "Scull"),
        (saved("(float[2] x) => (float[2] y) { y = Novel(x) }"), errors.NotImplemented, "Novel"),
        (saved("(float[2] x) => (float[2] y) { y = Neg(z) }"), errors.InvalidGraph, "'z'"),
        (3, TypeError, "int"),
    ]:
        with pytest.raises(kind, match=words):
            ort.InferenceSession(source)
    for names, feed, kind, words in [
        (None, {}, ValueError, r"Required inputs \(\['x'\]\)"),
        (None, {"x": X.astype(np.float64)}, errors.InvalidArgument, "INVALID_ARGUMENT.*float64"),
        (None, {"x": X.T}, errors.InvalidArgument, "'x'"),
        (None, {"x": X, "z": X}, errors.InvalidArgument, "'z'"),
        (["cube"], {"x": X}, errors.InvalidArgument, "'cube'"),
    ]:
        with pytest.raises(kind, match=words):
            session.run(names, feed)
    same(session.run(["minus"], {"x": X}), [-X])


def test_providers_that_are_absent_are_passed_over_aloud():
    with pytest.warns(UserWarning, match="OpenVINO"):
        session = ort.InferenceSession(saved(PAIR), providers=[("OpenVINOExecutionProvider", {})])
    assert session.get_provider_options() == {CPU: {}}
    with pytest.raises(ValueError, match="one dict for each"):
        session.set_providers([CPU], [])
    with pytest.warns(UserWarning, match="Novel"), pytest.raises(RuntimeError, match="Unknown"):
        session.set_providers(["Novel"])


def test_a_session_moves_and_its_gpu_options_are_checked(session, place):
    session.set_providers([CPU])
    assert session.get_providers() == [CPU]
    if place == "cuda":
        for options, kind in [
            ({"novel": 1}, errors.InvalidArgument),
            ({"device_id": "a"}, errors.InvalidArgument),
            ({"device_id": 99}, errors.EPFail),
            ({"gpu_external_alloc": 8}, errors.NotImplemented),
        ]:
            with pytest.raises(kind):
                session.set_providers([CUDA], [options])
        session.set_providers([("TensorrtExecutionProvider", {"trt_fp16_enable": True})])
        assert "f16" in repr(session._model)
        stream = session._model.gpu.stream()
        session.set_providers([(CUDA, {"user_compute_stream": stream.handle})])
    same(session.run(None, {"x": X}), [X * X, -X])


def test_session_options(tmp_path):
    options = ort.SessionOptions()
    with pytest.raises(AttributeError, match="intra_op_threads"):
        options.intra_op_threads = 1
    with pytest.raises(errors.NotImplemented, match="register_custom_ops_library"):
        options.register_custom_ops_library("ops.so")
    options.intra_op_num_threads, options.enable_profiling = 3, True
    options.profile_file_prefix = str(tmp_path / "trace")
    options.optimized_model_filepath = str(tmp_path / "copy.onnx")
    session = ort.InferenceSession(saved(PAIR), options)
    copy = ort.InferenceSession(options.optimized_model_filepath, options)
    same(session.run(None, {"x": X}), copy.run(None, {"x": X}))
    pool = session._model._arguments["threads"]
    assert (pool.threads, pool) == (3, copy._model._arguments["threads"])
    events = json.loads(Path(session.end_profiling()).read_text())
    assert [event["name"] for event in events] == ["session_initialization", "model_run"]


def test_terminate_ends_a_run_and_refuses_the_next():
    text = """(float[400,400] x, int64 trips) => (float[400,400] y) {
        y = Loop(trips, , x) <body = body (int64 i, bool go, float[400,400] a)
            => (bool more, float[400,400] b) { more = Identity(go) b = MatMul(a, a) }> }"""
    session, options = ort.InferenceSession(saved(text)), ort.RunOptions()
    feed = {"x": np.eye(400, dtype=np.float32), "trips": 900_000}

    def stop():
        while not options._runs:
            time.sleep(0.01)
        options.terminate = True

    threading.Thread(target=stop, daemon=True).start()
    for _ in range(2):
        with pytest.raises(errors.Fail, match="terminate"):
            session.run(None, feed, options)
    options.terminate = False
    options.add_run_config_entry("memory.enable_memory_arena_shrinkage", "cpu:0")
    same(session.run(None, feed | {"trips": 2}, options), [feed["x"]])
    assert session._model.shrink() == 0


def test_run_async_calls_back(session):
    answers = queue.Queue()
    session.run_async(["minus"], {"x": X}, lambda *answer: answers.put(answer), 5)
    outputs, *rest = answers.get(timeout=120)
    same(outputs, [-X])
    assert rest == [5, ""]
    session.run_async(None, {}, lambda *answer: answers.put(answer), 6)
    assert "missing" in answers.get(timeout=120)[2]


def test_bound_tensors_stay_where_they_are(session, place):
    binding, x = session.io_binding(), ort.OrtValue.ortvalue_from_numpy(X.copy(), place)
    binding.bind_ortvalue_input("x", x)
    binding.bind_output("minus", place)
    binding.bind_output("square")
    session.run_with_iobinding(binding)
    first = binding.get_outputs()
    assert [own.device_name() for own in first] == [place, "cpu"]
    x.update_inplace(X + 1)
    session.run_with_iobinding(binding)
    same(binding.copy_outputs_to_cpu(), [-(X + 1), (X + 1) ** 2])
    same([own.numpy() for own in first], [-X, X * X])
    same(session.run(["minus"], {"x": first[0]}), [X])
    same([np.asarray(session.run_with_ort_values(["minus"], {"x": first[0]})[0])], [X])
    binding.bind_cpu_input("x", X[:1])
    session.run_with_iobinding(binding)
    assert binding.get_outputs()[0].device_name() == place
    same(binding.copy_outputs_to_cpu(), [-X[:1], X[:1] ** 2])


def test_tensors_are_bound_by_address(session, place):
    x = ort.OrtValue.ortvalue_from_numpy(X, place)
    y = ort.OrtValue.ortvalue_from_shape_and_type([3, 2], onnx.TensorProto.FLOAT, place)
    binding = session.io_binding()
    binding.bind_input("x", place, 0, np.float32, X.shape, x.data_ptr())
    binding.bind_output("square", place, 0, np.float32, X.shape, y.data_ptr())
    session.run_with_iobinding(binding)
    same([y.numpy()], [X * X])
    binding.bind_output("square", place, 0, np.float32, [2, 2], y.data_ptr())
    with pytest.raises(errors.InvalidArgument, match="square"):
        session.run_with_iobinding(binding)
    with pytest.raises(errors.InvalidArgument, match="lies at 0"):
        binding.bind_input("x", place, 0, np.float32, X.shape, 0)
