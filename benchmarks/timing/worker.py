"""One peer with one model, in a process of its own, so that peers share no threads or libraries.

    python -m timing.worker PEER MODEL FOLDER THREADS PRECISION

Reads FOLDER/inputs.npz, writes FOLDER/PEER.npy and prints one JSON line. Then answers each line
"WARMUP RUNS" on standard input with one more, which has the keys of `scull bench --json`.
"""

import importlib
import json
import os
import resource
import statistics
import sys
import time
from pathlib import Path

import numpy as np

from tools.harness.peers import Inputs, Runner, onnxruntime_runner, openvino_runner, paddle_runner


def load(peer: str, model: Path, threads: int, inputs: Inputs, precision: str) -> Runner:
    if peer == "openvino":
        return openvino_runner(model, threads, inputs, precision)
    make_runner = {"onnxruntime": onnxruntime_runner, "paddle": paddle_runner}[peer]
    return make_runner(model, threads, True)


def milliseconds_since(start: float) -> float:
    return (time.perf_counter() - start) * 1e3


def timed(run: Runner, inputs: Inputs) -> float:
    start = time.perf_counter()
    run(inputs)
    return milliseconds_since(start)


def peak_mb() -> float:
    # On Linux getrusage carries the parent's peak across exec, and VmHWM does not.
    if sys.platform == "linux":
        status = Path("/proc/self/status").read_text()
        return int(status.partition("VmHWM:")[2].split()[0]) / 2**10
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20


def main() -> None:
    peer, model, folder, threads, precision = sys.argv[1:]
    # Peers print to standard output, so replies use a private copy of it.
    replies = os.fdopen(os.dup(sys.stdout.fileno()), "w", buffering=1)
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    inputs = dict(np.load(Path(folder) / "inputs.npz"))
    # Memory and load time count from here, as Scull's do from the start of its load.
    version = importlib.import_module(peer).__version__
    idle_mb = peak_mb()

    start = time.perf_counter()
    run = load(peer, Path(model), int(threads), inputs, precision)
    start_up = {"load_ms": milliseconds_since(start), "first_ms": timed(run, inputs)}
    np.save(Path(folder) / f"{peer}.npy", run(inputs)[0])
    print(json.dumps({"version": version.partition("-")[0]}), file=replies)

    for request in sys.stdin:
        warmup, runs = map(int, request.split())
        times = [timed(run, inputs) for _ in range(warmup + runs)][warmup:]
        figures = {"median_ms": statistics.median(times), "min_ms": min(times)}
        print(json.dumps(start_up | figures | {"peak_mb": peak_mb() - idle_mb}), file=replies)


if __name__ == "__main__":
    main()
