"""Scull and its peers, each started on one workload and then timed a round at a time."""

import importlib.util
import json
import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tools.harness.cache import REPOSITORY, environment_folder
from tools.harness.command import CommandError, Scull, save_inputs
from tools.harness.peers import Inputs

# The format that each peer runs.
PEER_FORMATS = {"onnxruntime": "onnx", "openvino": "onnx", "paddle": "paddle"}
# Intel's OpenMP, which Paddle uses, spins for 200 ms after its last task.
SETTLE_SECONDS = {"onnxruntime": 0.05, "openvino": 0.05, "paddle": 0.25}

Figures = dict[str, float]


@dataclass(frozen=True)
class Job:
    inputs: Inputs
    folder: Path
    threads: int
    warmup: int
    runs: int
    precision: str = "f32"


@dataclass(frozen=True)
class Started:
    version: str
    output: NDArray[Any]
    time_round: Callable[[], Figures]


def start_scull(scull: Scull, model: Path, job: Job) -> Started:
    arguments = [*save_inputs(job.inputs, job.folder), "--threads", str(job.threads)]
    arguments += ["--precision", job.precision]
    output = scull.run(model, arguments, job.folder / "scull")[0]
    arguments += ["--warmup", str(job.warmup), "--runs", str(job.runs)]
    version = scull.call("--version").split()[-1]

    def time_round() -> Figures:
        figures: Figures = scull.report("bench", model, *arguments)
        # As for a peer, what the process held before the load is left out.
        return figures | {"peak_mb": figures["peak_mb"] - figures["idle_mb"]}

    return Started(version, output, time_round)


def python_with(peer: str) -> Path | None:
    """An interpreter that can import the peer."""
    timing_paddle = environment_folder("paddle-timing") / "bin" / "python"
    if peer == "paddle" and timing_paddle.exists():
        return timing_paddle
    return Path(sys.executable) if importlib.util.find_spec(peer) else None


@contextmanager
def start_peer(peer: str, python: Path, model: Path, job: Job) -> Iterator[Started]:
    np.savez(job.folder / "inputs.npz", allow_pickle=False, **job.inputs)
    command = [python, "-m", "benchmarks.timing.worker", peer, model, job.folder, str(job.threads)]
    command.append(job.precision)
    settings = {
        "ORT_DISABLE_TELEMETRY": "1",
        "OMP_NUM_THREADS": str(job.threads),
        "OPENBLAS_NUM_THREADS": "1",
    }
    log_file = job.folder / f"{peer}.log"
    with (
        log_file.open("w") as log,
        subprocess.Popen(
            list(map(str, command)),
            cwd=REPOSITORY,
            env=os.environ | settings,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=log,
            text=True,
        ) as worker,
    ):

        def reply() -> Any:
            assert worker.stdout
            line = worker.stdout.readline()
            if not line:
                last_words = log_file.read_text(errors="replace").strip().rpartition("\n")[2]
                raise CommandError(f"{last_words} (exit {worker.wait()})")
            if job.threads > 1:
                time.sleep(SETTLE_SECONDS[peer])
            return json.loads(line)

        def time_round() -> Figures:
            print(job.warmup, job.runs, file=worker.stdin, flush=True)
            figures: Figures = reply()
            return figures

        version = reply()["version"]
        yield Started(version, np.load(job.folder / f"{peer}.npy"), time_round)
