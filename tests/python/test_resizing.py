"""A sample of `scripts/check_resizing.py`."""

from importlib.util import find_spec

import pytest

from tools.harness.cache import REPOSITORY


@pytest.mark.parametrize(("form", "peer"), [("onnx", "onnxruntime"), ("paddle", "paddle")])
def test_the_same_pixels_are_read_as_by_the_formats_own_runtime(python, device, form, peer):
    if not find_spec(peer):
        pytest.skip(f"needs {peer}: run scripts/test-full")
    if peer == "onnxruntime":
        # Version 1.30 overruns its stack on these models.
        pytest.importorskip(peer, minversion="1.32")
    options = ["--every=9973", "--jobs=1", f"--device={device}"]
    assert " 0 faults" in python(REPOSITORY / "scripts/check_resizing.py", form, *options).stdout
