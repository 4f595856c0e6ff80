"""How far an ONNX model in f32 is from itself in f64, on tensor cores and in plain arithmetic.

Prints one JSON object. An error is the root mean square over all outputs, beside theirs.
"""

import argparse
import json
from pathlib import Path
from typing import Any

import numpy as np
import onnx

import scull
from benchmarks.f64 import in_f64
from benchmarks.gpu.inputs import seeded_input


def flat(outputs: dict[str, Any]) -> Any:
    return np.concatenate([y.ravel() for y in outputs.values()])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("shape")
    options = parser.parse_args()
    model, x = scull.Model(options.model, "gpu"), seeded_input(options.shape)
    name, plain = model.inputs[0].name, model.context()
    plain.set_context_option("tensor_cores", False)
    wide = x.astype(np.float64) if x.dtype == np.float32 else x
    exact = flat(scull.Model(in_f64(onnx.load(options.model)), "gpu").run({name: wide}))
    errors = {
        key: float(np.linalg.norm(flat(run({name: x})) - exact) / np.linalg.norm(exact))
        for key, run in {"error": model.run, "plain_error": plain.run}.items()
    }
    print(json.dumps(errors | {"ratio": errors["error"] / errors["plain_error"]}))


if __name__ == "__main__":
    main()
