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


@pytest.fixture
def real_paddle(tmp_path):
    """Something importable as `paddle`, which the drop-in must leave alone."""
    (tmp_path / "paddle").mkdir()
    (tmp_path / "paddle/__init__.py").write_text("print('the real one')")
    (tmp_path / "paddle/nn.py").write_text("")


@pytest.mark.usefixtures("real_paddle")
def test_a_script_or_module_runs_as_under_python(python, tmp_path):
    (tmp_path / "app").mkdir()
    (tmp_path / "app/client.py").write_text(CLIENT)
    (tmp_path / "app/sibling.py").write_text("")
    expected = "__main__ 3.3.1 cpu -m --help\n"
    assert python("-m", "scull.dropin", "app/client.py", "-m", "--help", code=3).stdout == expected
    path = os.pathsep.join(filter(None, ["app", os.environ.get("PYTHONPATH")]))
    done = python("-m", "scull.dropin", "-m", "client", "-m", "--help", code=3, PYTHONPATH=path)
    assert done.stdout == expected
    assert python("-c", "import paddle").stdout == "the real one\n"


@pytest.mark.usefixtures("real_paddle")
@pytest.mark.parametrize(
    "use", ["import paddle.nn", "from paddle import nn", "import paddle; paddle.nn"]
)
def test_other_names_are_explained(python, use):
    assert "'paddle.nn' is not available: Scull" in python("-c", INSTALL + use, code=1).stderr


@pytest.mark.usefixtures("real_paddle")
def test_installing_is_repeatable_but_never_replaces_an_imported_paddle(python):
    python("-c", INSTALL + INSTALL)
    assert "imported already" in python("-c", "import paddle; " + INSTALL, code=1).stderr


@pytest.mark.parametrize("arguments", [[], ["-m"], ["-x"], ["absent.py"]])
def test_bad_usage(python, arguments):
    assert "Traceback" not in python("-m", "scull.dropin", *arguments, code=2).stderr
