"""Unmodified packages and tests that were written for ONNX Runtime."""

import json

import pytest

from benchmarks.clients.programs import PROGRAMS
from tools.harness.cache import REPOSITORY


@pytest.mark.parametrize("client", PROGRAMS)
def test_the_answers_are_those_on_onnxruntime(client_python, run, needed, models, client):
    needed("piper-onnx", "prepare_coverage.py piper")
    needed("slanet-plus-onnx", "prepare_coverage.py slanet-plus")
    script = REPOSITORY / "scripts/clients_benchmark.py"
    printed = run(client_python, script, client, "--rounds=0", "--models", models)
    assert json.loads(printed) == {"client": client}
