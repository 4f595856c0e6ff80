"""After an error in the middle of a run, the same model and the same context still work."""

from pathlib import Path

import onnx
import pytest

MODEL = """
    <ir_version: 9, opset_import: ["": 19]>
    test (float[n, 1] x, int64 trips) => (float[t] y) {
        y = Loop(trips, ) <body = body (int64 i, bool go) => (bool more, float each) {
            more = Identity(go)
            row = Gather(x, i)
            turned = Transpose(x)
            square = MatMul(x, turned)
            weights = Softmax(square)
            total = Add(weights, row)
            each = ReduceMax <keepdims = 0> (total)
        }>
    }"""

PROGRAM = """
import resource, sys
from pathlib import Path
import numpy as np
import scull

model = scull.Model("model.onnx", device=sys.argv[1], threads=1)
held = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (held + (1 << 30),) * 2)
for runner in (model, model.context()):
    def run(rows, trips):
        return runner.run({"x": np.ones((rows, 1), np.float32), "trips": np.array(trips)})["y"]
    for rows, trips in [(2, 3), (20, 11), (1_000_000, 1), (30_000, 1)]:
        try:
            run(rows, trips)
        except scull.Error as error:
            print(error)
        assert run(4, 3).tolist() == [1.25] * 3
"""


@pytest.mark.skipif(not Path("/proc/self").exists(), reason="needs /proc")
@pytest.mark.parametrize("device", ["cpu", "reference"])
def test_a_bad_index_a_limit_and_a_failed_allocation_do_no_harm(python, tmp_path, device):
    onnx.save(onnx.parser.parse_model(MODEL), tmp_path / "model.onnx")
    messages = python("-c", PROGRAM, device, SCULL_MAX_LOOP_TRIPS=10).stdout.splitlines()
    causes = ["out of range", "SCULL_MAX_LOOP_TRIPS", "SCULL_MAX_TENSOR_BYTES", "cannot allocate"]
    for cause, message in zip(causes * 2, messages, strict=True):
        assert cause in message
