"""Every core model, in every format, against what Paddle Inference or ONNX Runtime computed."""

import pytest

from harness import agreement, records
from harness.cases import CASES
from harness.catalogue import CORE
from harness.command import save_inputs
from harness.preprocessing import model_inputs

MODELS = [(network, model_format) for network in CORE for model_format in network.formats]
RUNS = [(*model, case) for model in MODELS for case in CASES[model[0].task]]


def label(value):
    return getattr(value, "name", str(value))


def required(path, scripts):
    if not path.exists():
        pytest.skip(f"needs {path.parent}: run {scripts}")
    return path


@pytest.fixture
def graph_file(network, model_format, models):
    return required(network.graph_file(models, model_format), "fetch_models.py and make_models.py")


@pytest.mark.parametrize(("network", "model_format", "case"), RUNS, ids=label)
def test_output_matches(network, case, target, options, graph_file, scull, models, tmp_path):
    record_file = required(records.record_file(models, network, case), "record_outputs.py")
    record = records.load_record(record_file)
    inputs = save_inputs(model_inputs(network.task, record.sample), tmp_path)

    (output,) = scull.run(graph_file, [*inputs, *options], tmp_path / "outputs")

    if target[1] == "f32":
        fault = agreement.f32_fault(output, record.output, agreement.F32_TOLERANCE - records.STEP)
    else:
        fault = agreement.f16_fault(network.task, output, record.output, graph_file.parent)
    assert fault is None, f"against {record.peer}"


@pytest.mark.parametrize(("network", "model_format"), MODELS, ids=label)
def test_nothing_falls_back(target, options, graph_file, scull):
    if target[0] == "reference":
        pytest.skip("the reference interpreter has nothing to fall back to")
    assert scull.report("inspect", graph_file, *options)["fallbacks"] == []
