"""Memory stays flat: short forms of `scripts/soak.py`, and more. Each has a process of its own."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
from onnx import TensorProto

SOAK = Path(__file__).parents[2] / "scripts/soak.py"
SHORT = ["--shapes=300", "--side=256", "--batch=2", "--width=160", "--loads=60"]


@pytest.mark.parametrize("check", ["shapes", "shapes --predictor", "loads", "shrink"])
def test_memory_stays_flat(needed, check):
    models = needed("ppocrv4-det").parent
    command = [sys.executable, SOAK, *check.split(), *SHORT, "--models", models]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    assert json.loads(done.stdout)["flat"]


LARGE_TENSORS = """
import mmap, random, resource, sys
import numpy as np
from scull.inference import Config, create_predictor
predictor, data = create_predictor(Config(sys.argv[1])), np.ones(3 << 20, np.float32)
x, y = predictor.get_input_handle("x"), predictor.get_output_handle("y")
def run(length):
    x.copy_from_cpu(data[:length])
    predictor.run()
    result = y.copy_to_cpu()
    assert result.shape == (length,) and result[-1] == -1
    return int(open("/proc/self/statm").read().split()[1]) * mmap.PAGESIZE
def faults():
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt
level, before = run(len(data)), faults()
highest = max(map(run, random.Random(0).sample(range(1, len(data)), 100)))
print(highest - level, faults() - before)
"""


def test_handles_reuse_the_memory_of_large_copies(python, make_model):
    model = make_model([("Neg", "x", "y")], {"x": (TensorProto.FLOAT, ["n"])}, ["y"])
    growth, faults = map(int, python("-c", LARGE_TENSORS, model).stdout.split())
    # The largest tensor has 12 MiB, or 3,072 pages.
    assert growth < 2 << 20
    assert faults < 500
