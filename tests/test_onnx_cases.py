"""Models in the layout of ONNX's test data, from the folder given with --onnx-cases."""

import numpy as np
import onnx
import pytest

from harness.command import save_inputs

# A row's mean of 1e4 leaves f32 three decimal places, whichever stable method computes the norm.
ABSOLUTE_TOLERANCES = {"layernorm_large_mean": 1e-2}


def arrays(folder, prefix):
    paths = [folder / f"{prefix}_{i}.pb" for i in range(len(list(folder.glob(f"{prefix}_*.pb"))))]
    return [onnx.numpy_helper.to_array(onnx.load_tensor(path)) for path in paths]


def test_outputs_match(onnx_case, target, options, scull, tmp_path):
    if target[1] != "f32":
        pytest.skip("the expected outputs are those of f32")
    model = onnx_case / "model.onnx"
    names = [port["name"] for port in scull.report("inspect", model)["inputs"]]
    data = onnx_case / "test_data_set_0"
    inputs = save_inputs(dict(zip(names, arrays(data, "input"), strict=True)), tmp_path)

    outputs = scull.run(model, [*inputs, *options], tmp_path / "outputs")

    atol = ABSOLUTE_TOLERANCES.get(onnx_case.name, 1e-5)
    for actual, expected in zip(outputs, arrays(data, "output"), strict=True):
        np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=atol, strict=True)
