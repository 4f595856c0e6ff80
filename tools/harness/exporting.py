"""Runs `paddle_networks` in the environment of one version of Paddle, once for many models."""

import os
import subprocess
import sys
from collections.abc import Iterable, Mapping
from pathlib import Path

import numpy as np

from tools.environment import ensure_environment
from tools.harness.agreement import Array
from tools.harness.cache import REPOSITORY

PIR_WRITER, LEGACY_WRITER = "peers", "paddle-2"
CALIBRATION = "calibration.npy"


def packages_of(environment: str) -> Path:
    return next(ensure_environment(environment).parents[1].glob("lib/python*/site-packages"))


def run_paddle(
    environment: str, job: str, models: Iterable[tuple[str, Path]], *packages: Path
) -> None:
    command = [str(ensure_environment(environment)), "-m", "tools.paddle_networks", job]
    command += [f"{name}={path}" for name, path in models]
    folders = os.pathsep.join(map(str, [REPOSITORY, *packages]))
    variables = os.environ | {"PYTHONPATH": folders, "GLOG_minloglevel": "2"}
    if subprocess.run(command, env=variables, check=False).returncode != 0:
        sys.exit(f"error: Paddle's {job} job failed in the {environment} environment")


def seed_weights(pictures: Mapping[Path, Array]) -> None:
    """Gives the PIR graph in each folder seeded weights, calibrated on its pictures."""
    for folder, batch in pictures.items():
        np.save(folder / CALIBRATION, batch)
    run_paddle(PIR_WRITER, "weights", [(CALIBRATION, folder) for folder in pictures])
    for folder in pictures:
        (folder / CALIBRATION).unlink()
