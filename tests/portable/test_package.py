"""Each face of the package once, for the systems and Pythons that the other tests do not reach."""

import asyncio
import importlib
import pickle
import pkgutil
import subprocess
import sys

import numpy as np
import onnx
import pytest

scull = pytest.importorskip("scull")
TEXT = """<ir_version: 9, opset_import: ["" : 18]> graph (float[n,3,h,w] x) => (float[n,8,?,?] y)
    { c = Conv<pads = [1, 1, 1, 1]>(x, k) y = Relu(c) }"""
X = np.random.default_rng(0).standard_normal((2, 3, 20, 31), np.float32)


@pytest.fixture
def path(tmp_path):
    model = onnx.parser.parse_model(TEXT)
    weights = np.random.default_rng(1).standard_normal((8, 3, 3, 3), np.float32)
    model.graph.initializer.append(onnx.numpy_helper.from_array(weights, "k"))
    (tmp_path / "模型.onnx").write_bytes(model.SerializeToString())
    return tmp_path / "模型.onnx"


def check(path, actual):
    expected = scull.Model(path, "reference").run({"x": X})["y"]
    np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-5)


def test_every_module_imports():
    names = [own.name for own in pkgutil.walk_packages(scull.__path__, "scull.")]
    # These replace a package when they are imported.
    plain = [name for name in names if not name.endswith(("paddle.paddle", "runtime.onnxruntime"))]
    assert len([*map(importlib.import_module, plain)]) > 30


def test_a_model_runs_in_each_way(path):
    model = pickle.loads(pickle.dumps(scull.Model(path, threads=2)))
    check(path, model.run({"x": X})["y"])

    async def awaited():
        return await model.submit({"x": X})

    check(path, asyncio.run(awaited())["y"])
    prepared = scull.Model(path, prepare={"x": scull.Preparation()}, reduce={0: scull.ArgMax(1)})
    assert prepared.run({"x": np.ones((1, 5, 6, 3), np.uint8)})["y.indices"].shape == (1, 5, 6)
    with pytest.raises(scull.Error, match="'x' is missing"):
        model.run({})


def test_paddles_api(path):
    inference = importlib.import_module("scull.inference")
    predictor = inference.create_predictor(inference.Config(str(path), ""))
    predictor.get_input_handle("x").copy_from_cpu(X)
    predictor.run()
    check(path, predictor.get_output_handle("y").copy_to_cpu())


def test_the_command_and_the_drop_in(path, tmp_path):
    np.save(tmp_path / "x.npy", X)
    run = ["-m", "scull", "run", str(path), "--input", "x=x.npy", "--output", "."]
    subprocess.run([sys.executable, *run], cwd=tmp_path, check=True)
    check(path, np.load(tmp_path / "output_0.npy"))
    (tmp_path / "program.py").write_text("import onnxruntime as o; print(o.get_build_info())")
    run = ["-m", "scull.dropin", "--onnxruntime", "program.py"]
    assert b"Scull" in subprocess.check_output([sys.executable, *run], cwd=tmp_path)
