"""`scull.dropin`, always in a process of its own."""

import os

import pytest

CLIENT = """
import importlib.util, sys
import paddle, paddle.inference, paddle.device.cuda, scull.inference, sibling
from paddle.inference import Config
assert Config is scull.inference.Config is paddle.inference.Config
assert importlib.util.find_spec("paddle")
assert paddle.is_compiled_with_cuda() == (paddle.device.cuda.device_count() > 0)
assert not paddle.device.is_compiled_with_rocm()
paddle.set_device("cpu")
print(__name__, paddle.__version__, paddle.device.get_device(), *sys.argv[1:])
sys.exit(3)
"""
INSTALL = "import scull.dropin; scull.dropin.install(); "
TRAINING = """
import paddle, paddle.nn.functional as F
from paddle import nn
from paddle.io import Dataset

class Network(nn.Layer):
    def __init__(self, act=nn.ReLU()): ...

class Pages(Dataset): ...

@paddle.no_grad()
def plain(x): return x + 1

@paddle.jit.not_to_static
def wrapped(): ...

ones = paddle.ones([2])
"""
WORKERS = """
import multiprocessing

def names():
    import onnxruntime, paddle.inference
    return onnxruntime.InferenceSession.__module__.split(".")[0], paddle.inference.__name__

if __name__ == "__main__":
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        print(*pool.apply(names), *names())
"""


@pytest.fixture
def real_paddle(tmp_path):
    """Something importable as `paddle`."""
    (tmp_path / "paddle").mkdir()
    (tmp_path / "paddle/__init__.py").write_text("from . import inference; print('the real one')")
    (tmp_path / "paddle/inference.py").write_text("")
    (tmp_path / "paddle/nn.py").write_text("answer = 42")


@pytest.mark.usefixtures("real_paddle")
def test_a_script_or_module_runs_as_under_python(python, tmp_path):
    (tmp_path / "app").mkdir()
    (tmp_path / "app/client.py").write_text(CLIENT)
    (tmp_path / "app/sibling.py").write_text("")
    expected, dropin = "__main__ 3.3.1 cpu -m --help\n", ["-m", "scull.dropin", "--without-paddle"]
    assert python(*dropin, "app/client.py", "-m", "--help", code=3).stdout == expected
    path = os.pathsep.join(filter(None, ["app", os.environ.get("PYTHONPATH")]))
    assert (
        python(*dropin, "-m", "client", "-m", "--help", code=3, PYTHONPATH=path).stdout == expected
    )
    assert python("-c", "import paddle").stdout == "the real one\n"


@pytest.mark.usefixtures("real_paddle")
def test_of_a_real_paddle_only_inference_is_replaced(python):
    use = "from paddle.inference import Config; import paddle.nn; "
    use += "print(Config.__module__[:5], paddle.inference.__name__, paddle.nn.answer)"
    assert python("-c", INSTALL + use).stdout == "the real one\nscull scull.inference 42\n"


@pytest.mark.parametrize(
    ("use", "name"),
    [
        ("paddle.to_tensor([1])", "paddle.to_tensor"),
        ("F.softmax(1)", "paddle.nn.functional.softmax"),
        ("Network()", "paddle.nn.Layer"),
        ("wrapped()", "paddle.jit.not_to_static"),
        ("ones + 1", "paddle.ones"),
        ("bool(ones)", "paddle.ones"),
    ],
)
def test_training_code_imports_and_its_use_is_explained(python, tmp_path, use, name):
    (tmp_path / "training.py").write_text(TRAINING)
    start = INSTALL.replace("()", "(without_paddle=True)") + "from training import *; "
    done = python("-c", f"{start}print(plain(1), isinstance(1, paddle.Tensor)); {use}", code=1)
    assert done.stdout == "2 False\n"
    assert f"'{name}' needs Paddle itself" in done.stderr


@pytest.mark.usefixtures("real_paddle")
def test_installing_is_repeatable_but_never_replaces_an_imported_paddle(python):
    python("-c", INSTALL + "import paddle; " + INSTALL)
    assert "imported already" in python("-c", "import paddle; " + INSTALL, code=1).stderr


def test_onnxruntime_is_replaced_only_when_asked_and_in_workers_too(python, tmp_path):
    pytest.importorskip("onnxruntime")
    (tmp_path / "workers.py").write_text(WORKERS)
    for options, owner in [([], "onnxruntime"), (["--onnxruntime"], "scull")]:
        done = python("-m", "scull.dropin", "--without-paddle", *options, "workers.py")
        assert done.stdout.split() == [owner, "scull.inference"] * 2


def test_onnxruntimes_tools_come_from_the_real_package_if_there_is_one(python, product, tmp_path):
    pytest.importorskip("onnxruntime")
    start = INSTALL.replace("()", "(onnxruntime=True)")
    use = "from onnxruntime.capi import _pybind_state as C; import onnxruntime.quantization as q; "
    use += f"q.quantize_dynamic({str(product)!r}, 'small.onnx'); "
    use += "print(C.InferenceSession('small.onnx').run(['y'], {'x': [[0, 0, 1]]})[0].round())"
    assert python("-c", start + use).stdout == "[[2. 3. 4. 5.]]\n"
    hide = "import numpy, sys; sys.path = [p for p in sys.path if 'site-packages' not in p]; "
    done = python("-c", f"{start}{hide}import onnxruntime; import onnxruntime.quantization", code=1)
    assert "No module named 'onnxruntime.quantization'" in done.stderr


@pytest.mark.parametrize("arguments", [[], ["-m"], ["-x"], ["absent.py"]])
def test_bad_usage(python, arguments):
    assert "Traceback" not in python("-m", "scull.dropin", *arguments, code=2).stderr
