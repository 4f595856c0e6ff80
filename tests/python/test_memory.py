"""Short forms of the checks in `scripts/soak.py`, each in a process of its own."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

SOAK = Path(__file__).parents[2] / "scripts/soak.py"
SHORT = ["--shapes=300", "--side=256", "--batch=2", "--width=160", "--loads=60"]


@pytest.mark.parametrize("check", ["shapes", "shapes --predictor", "loads", "shrink"])
def test_memory_stays_flat(models, check):
    if not (models / "ppocrv4-det").exists():
        pytest.skip("needs PP-OCRv4: run fetch_models.py")
    command = [sys.executable, SOAK, *check.split(), *SHORT, "--models", models]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    assert json.loads(done.stdout)["flat"]
