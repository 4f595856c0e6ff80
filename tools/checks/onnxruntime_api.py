"""Runs ONNX Runtime's own tests of its Python API on Scull's drop-in, and counts the outcomes.

They are fetched from Debian's copy of its source, which has no models. The few small ones are made
here from what the tests say of them. A test applies unless it is listed below with its reason.
"""

import argparse
import hashlib
import io
import os
import re
import sys
import tarfile
import tempfile
import types
import unittest
import urllib.request
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import onnx

from tools.harness.cache import models_folder, staged

ARCHIVE = "onnxruntime_1.21.0+dfsg.orig.tar.xz"
URL = f"https://deb.debian.org/debian/pool/main/o/onnxruntime/{ARCHIVE}"
SHA256 = "32df1f82bd6b07b18372c0f387133214905cbde7a586b3ad83f0ed0075f80273"
MODULES = [f"onnxruntime_test_python{own}" for own in ("", "_iobinding", "_nested_control_flow_op")]
PRODUCT = "<float[2,1] W = {1, 2}> { Y = MatMul(X, W) }"
MODELS = {
    "mul_1": "(float[3,2] X) => (float[3,2] Y) <float[3,2] W = {1,2,3,4,5,6}> { Y = Mul(X, W) }",
    "matmul_1": f"(float[3,2] X) => (float[3,1] Y) {PRODUCT}",
    "matmul_2": f"(float[None,2] X) => (float[None,1] Y) {PRODUCT}",
    "logicaland": '(bool[2,2] "input1:0", bool[2,2] "input:0") => (bool[2,2] "output:0") '
    '{ "output:0" = And("input:0", "input1:0") }',
    "abs_free_dimensions": "(float[Dim1,Dim2,5] x) => (float[Dim1,Dim2,5] y) { y = Abs(x) }",
}
LEFT_OUT = {
    "strings, sequences or sparse tensors": "string|input_(bytes|object|void)|sequence|sparse",
    "a feature that is refused": "add_(external_)?initializer|custom|adapter|adater|base_model",
    "the peer's inner classes": "test_ort_value(_dlpack)?$|bind_input_types|bind_onnx_types",
    "the peer's optimiser, tuner or options": "serialization_with|tuning|providers_with|denotation",
    "a model that the archive lacks": "model_meta|from_model|issue9799|copy_stream|multiple_dev",
    "another provider": "tvm",
}


def unpack(folder: Path) -> None:
    archive = models_folder() / ARCHIVE
    if not archive.exists():
        with staged(archive) as partial, urllib.request.urlopen(URL, timeout=300) as reply:
            partial.write_bytes(reply.read())
    if hashlib.sha256(archive.read_bytes()).hexdigest() != SHA256:
        sys.exit(f"error: {archive} is not the file that is pinned")
    wanted = {f"{name}.py" for name in [*MODULES, "helper"]}
    with tarfile.open(archive) as files:
        for member in files:
            path = Path(member.name)
            is_wanted = path.parent.match("onnxruntime/test/python") and path.name in wanted
            if is_wanted and (file := files.extractfile(member)):
                (folder / path.name).write_bytes(file.read())
    for name, text in MODELS.items():
        model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["" : 17]> test {text}')
        onnx.save(model, folder / f"{name}.onnx")


def supply_imports() -> None:
    """The modules import these at their tops, for tests that are left out."""
    from onnxruntime.capi import _pybind_state, onnxruntime_pybind11_state

    device = types.SimpleNamespace(cuda=None, dml=None)
    vars(_pybind_state).update(OrtValueVector=None, SessionIOBinding=None, OrtDevice=device)
    vars(onnxruntime_pybind11_state).update(OrtValueVector=None)
    sys.modules["onnx.mapping"] = types.ModuleType("onnx.mapping")
    vars(sys.modules["onnx.mapping"]).update(TENSOR_TYPE_MAP={})


def cases(suite: unittest.TestSuite) -> Iterator[unittest.TestCase]:
    for item in suite:
        yield from cases(item) if isinstance(item, unittest.TestSuite) else [item]


def outcome(case: unittest.TestCase) -> str:
    name = case.id().rpartition(".")[2].replace("version_string", "version")
    if reason := next((own for own, names in LEFT_OUT.items() if re.search(names, name)), None):
        return f"left out for {reason}"
    result = unittest.TextTestRunner(io.StringIO(), warnings="ignore").run(case)
    for _, text in result.errors + result.failures:
        print(f"{case.id()}:\n{text}")
    if not result.wasSuccessful():
        return "failed"
    # Those of IO binding have a part for CUDA and one for DirectML.
    reasons = [reason for _, reason in result.skipped if "DML" not in reason]
    return "skipped without a GPU" if reasons else "passed"


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    import scull.dropin

    scull.dropin.install(onnxruntime=True)
    supply_imports()
    with tempfile.TemporaryDirectory() as folder:
        unpack(Path(folder))
        os.chdir(folder)
        sys.path.append(folder)
        counts = Counter(
            map(outcome, cases(unittest.defaultTestLoader.loadTestsFromNames(MODULES)))
        )
    print(*(f"{count} {name}" for name, count in counts.most_common()), sep="\n")
    sys.exit(bool(counts["failed"]) or not counts["passed"])


if __name__ == "__main__":
    main()
