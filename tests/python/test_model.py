"""`scull.Model`: arrays, errors, pickles and forks."""

import gc
import json
import multiprocessing
import pickle
import sys
import tracemalloc
from types import MappingProxyType

import ml_dtypes
import numpy as np
import onnx
import pytest
from numpy.testing import assert_array_equal
from onnx import TensorProto, helper

import scull

X = np.array([[1, 0, -1], [2, 1, 0.5]], np.float32)


class OnlyDLPack:
    def __init__(self, array, device=(1, 0)):
        self.__dlpack__ = array.__dlpack__
        self.__dlpack_device__ = lambda: device


def misaligned(array):
    return np.frombuffer(b"\0" + array.tobytes(), array.dtype, offset=1).reshape(array.shape)


def test_outputs_come_by_name_in_the_models_order(product, weights):
    model = scull.Model(product)
    assert model.inputs == [("x", "float32", (None, 3))]
    assert model.outputs == [("y", "float32", (None, 4)), ("p", "float32", (None, 4))]
    outputs = model.run(MappingProxyType({"x": X}))
    assert list(outputs) == ["y", "p"]
    assert_array_equal(outputs["y"], np.maximum(X @ weights, 0), strict=True)


@pytest.mark.parametrize(
    "array",
    [
        np.asfortranarray(X),
        X[::-1, ::-1],
        np.tile(X, 2)[:, ::2],
        np.broadcast_to(X[0], (5, 3)),
        X.astype(">f4"),
        X.astype(">f4")[::-1],
        misaligned(X),
        X[:0],
    ],
)
def test_any_strides_byte_order_and_alignment(product, weights, array):
    assert_array_equal(scull.Model(product).run({"x": array})["p"], array @ weights)


@pytest.mark.parametrize(
    "dtype", ["f2", "f4", "f8", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "?"]
)
@pytest.mark.parametrize("shape", [(), (2, 3)])
def test_every_type_passes_through(make_model, dtype, shape):
    kind = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    model = scull.Model(make_model([("Identity", "x", "y")], {"x": (kind, shape)}, ["y"]))
    x = (np.arange(np.prod(shape, dtype=int)) + 3).reshape(shape).astype(dtype)
    y = model.run({"x": x})["y"]
    assert_array_equal(y, x, strict=True)
    assert not np.shares_memory(x, y)


def test_bf16_travels_as_its_bits(make_model):
    inputs = {"x": (TensorProto.BFLOAT16, [2, 3])}
    model = scull.Model(make_model([("Neg", "x", "y")], inputs, ["y"]))
    x = X.astype(ml_dtypes.bfloat16)
    assert model.inputs[0].dtype == "bfloat16"
    for given in (x, np.asfortranarray(x), x.view(np.uint16)):
        assert_array_equal(model.run({"x": given})["y"], (-x).view(np.uint16), strict=True)


def test_dlpack_goes_in_and_out(product, weights):
    p = scull.Model(product).run({"x": OnlyDLPack(X)})["p"]
    assert_array_equal(p, X @ weights)
    assert np.shares_memory(np.from_dlpack(OnlyDLPack(p)), p)


@pytest.mark.parametrize("wrap", [np.asarray, OnlyDLPack])
def test_numpy_copies_nothing_and_the_input_is_let_go(product, wrap):
    model, x = scull.Model(product), np.ones((100_000, 3), np.float32)
    given = wrap(x)
    model.run({"x": given})
    references = sys.getrefcount(x)
    tracemalloc.start()
    outputs = model.run({"x": given})
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < x.nbytes / 100
    assert not outputs["y"].flags.owndata
    assert sys.getrefcount(x) == references


def test_outputs_are_the_callers_own(make_model, weights):
    nodes = [("Neg", "x", "a"), ("Identity", "a", "b"), ("Identity", "w", "c")]
    path = make_model(nodes, {"x": (TensorProto.FLOAT, [2, 3])}, "abc", w=weights)
    model = scull.Model(path)
    first = model.run({"x": X})
    first["a"][:] = first["c"][:] = 7
    second = model.run({"x": 2 * X})
    del model
    gc.collect()
    assert_array_equal(first["b"], -X)
    assert_array_equal(second["c"], weights)


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({}, "'x' is missing"),
        ({"x": X, "z": X}, "no input 'z'"),
        ({"x": X.astype(np.float64)}, "must be float32, found float64"),
        ({"x": X.astype(np.complex64)}, "complex64"),
        ({"x": None}, "object"),
        ({"x": [[1], [1, 2]]}, "cannot be read as an array"),
        ({"x": X[:, :2]}, "'x'"),
        ({"x": OnlyDLPack(X, device=(2, 0))}, "device memory"),
    ],
)
def test_a_bad_input_is_named_and_does_no_harm(product, weights, inputs, message):
    model = scull.Model(product)
    with pytest.raises(scull.Error, match=message) as caught:
        model.run(inputs)
    copy = pickle.loads(pickle.dumps(caught.value))
    assert (copy.kind, str(copy)) == ("input", str(caught.value))
    assert_array_equal(model.run({"x": X})["p"], X @ weights)


@pytest.mark.parametrize(
    ("options", "kind", "message"),
    [
        ({"path": "absent.onnx"}, "model", "absent.onnx"),
        ({"path": b"\xff junk"}, "model", "."),
        ({"device": "tpu"}, "option", "unknown device 'tpu'"),
        ({"device": "gpu:99"}, "device", "."),
        ({"device": "cuda:99"}, "device", "."),
        ({"precision": "f8"}, "option", "f8"),
        ({"threads": 0}, "option", "threads"),
        ({"threads": -(2**70)}, "option", "threads"),
        ({"params": b""}, "option", "both be paths"),
        ({"flags": {"conv_autotune_file": None}}, "option", "cannot be None"),
        ({"flags": {"cudnn_determinstic": True}}, "option", "unknown flag"),
    ],
)
def test_a_bad_option_is_named(product, options, kind, message):
    with pytest.raises(scull.Error, match=message) as caught:
        scull.Model(**{"path": product} | options)
    assert caught.value.kind == kind


def test_lists_take_the_declared_type_and_axes_have_names():
    text = """<ir_version: 10, opset_import: ["": 18]>
        g (float[batch, 2] x, int32 i) => (float[batch] y) { y = Gather<axis = 1>(x, i) }"""
    model = scull.Model(onnx.parser.parse_model(text).SerializeToString())
    assert model.axis_names == {"x": ("batch", None), "i": (), "y": ("batch",)}
    assert_array_equal(model.run({"x": [[1, 0.1]], "i": 1})["y"], np.float32([0.1]), strict=True)
    for index in 0.5, 2**31:
        with pytest.raises(scull.Error, match="'i' has a number that int32 cannot hold"):
            model.run({"x": [[1, 2]], "i": index})


def test_a_pickle_loads_from_another_folder(product, weights, monkeypatch):
    monkeypatch.chdir(product.parent)
    loaded = [scull.Model(product.name, "reference"), scull.Model(product.read_bytes())]
    monkeypatch.chdir("/")
    for model in loaded:
        copy = pickle.loads(pickle.dumps(model))
        assert repr(copy) == repr(model)
        assert_array_equal(copy.run({"x": X})["p"], X @ weights)


def test_a_models_bytes_are_shared_and_let_go(layers):
    content = layers.read_bytes()
    references = sys.getrefcount(content)
    model = scull.Model(content)
    # One is for pickling, and the other stands in place of a copy.
    assert sys.getrefcount(content) == references + 2
    del model
    assert sys.getrefcount(content) == references


@pytest.mark.filterwarnings("ignore:.*multi-threaded.*:DeprecationWarning")
def test_a_model_whose_threads_have_started_works_after_fork(classifier):
    model = scull.Model(classifier, threads=2)
    inputs = {"x": np.random.default_rng(0).standard_normal((6, 3, 48, 192), np.float32)}
    (expected,) = model.run(inputs).values()
    child = multiprocessing.get_context("fork").Process(
        target=lambda: assert_array_equal(*model.run(inputs).values(), expected), daemon=True
    )
    child.start()
    child.join(60)
    assert child.exitcode == 0


def test_the_command_comes_with_the_package(python, product):
    assert python("-m", "scull", "--version").stdout == f"scull {scull.__version__}\n"
    report = json.loads(python("-m", "scull", "inspect", product, "--json").stdout)
    assert report["inputs"][0]["name"] == "x"
    assert python("-m", "scull", "inspect", "absent", code=1).stderr.startswith("error: ")
    python("-m", "scull", "--nonsense", code=2)
