"""Fixtures of the tests of `scull serve`."""

import time
from contextlib import ExitStack

import onnx
import pytest

from tools.harness.serving import serving

# For each of `trips` it multiplies by the identity, and at last it adds 1.
SLOW = """(float[n,300] x, int64[1] trips) => (float[n,300] y) {
    size = Constant<value = int64[2] {300, 300}>() zeros = ConstantOfShape(size)
    eye = EyeLike(zeros)
    same = Loop(trips, , x) <body = body (int64 i, bool go, float[n,300] a)
        => (bool more, float[n,300] b) { more = Identity(go) b = MatMul(a, eye) }>
    one = Constant<value_float = 1.0>() y = Add(same, one) }"""


@pytest.fixture
def save(tmp_path):
    def call(name, text=SLOW):
        model = onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["" : 18]> graph {text}')
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        onnx.save(model, tmp_path / name)
        return tmp_path / name

    return call


@pytest.fixture
def start(scull):
    with ExitStack() as stack:
        yield lambda *arguments, **variables: stack.enter_context(
            serving(scull.binary, *arguments, **variables)
        )


@pytest.fixture
def eventually():
    def wait(holds):
        deadline = time.monotonic() + 60
        while not (result := holds()):
            assert time.monotonic() < deadline
            time.sleep(0.02)
        return result

    return wait
