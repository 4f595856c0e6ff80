"""Times Scull beside OpenVINO and ONNX Runtime on a CPU of many cores, in f32, bf16 and int8.

It makes its models with seeded weights, so it needs PyTorch, timm, transformers and onnxscript, and
it fetches PP-OCRv4. The runtimes take turns as in cpu_benchmark.py. Only OpenVINO has bf16, and
int8 means a file that ONNX Runtime's quantiser wrote.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from itertools import repeat
from multiprocessing import get_context
from pathlib import Path
from unittest.mock import patch

import numpy as np
import onnx

from benchmarks.cpu import processor, take_turns
from benchmarks.f64 import MOST_ERROR_RATIO, in_f64
from benchmarks.timing.report import Result, Row, markdown
from benchmarks.timing.runtimes import Job, python_with, start_peer, start_scull
from tools.fetch_models import FILES, fetch_all
from tools.harness import agreement
from tools.harness.cache import REPOSITORY, models_folder
from tools.harness.command import Scull, build_path, save_inputs
from tools.harness.peers import Inputs, onnxruntime_runner

SHAPES = {
    "ppocrv4-det": (1, 3, 640, 640),
    "ppocrv4-rec": (6, 3, 48, 320),
    "resnet50": (1, 3, 224, 224),
    "convnext_tiny": (1, 3, 224, 224),
    "bert": (1, 128),
}
PAGE = "pictures/page.png"
QUANTISED = ("resnet50", "bert")
PEERS = {
    "f32": ["openvino", "onnxruntime"],
    "bf16": ["openvino"],
    "int8": ["openvino", "onnxruntime"],
}
# Below f32, from the f32 result of the same file.
LEAST_COSINE = 0.99


def sample(name: str, seed: int = 0) -> Inputs:
    random, shape = np.random.default_rng(seed), SHAPES[name]
    if name == "bert":
        return {"x": random.integers(30000, size=shape)}
    if name.startswith("ppocr"):
        from PIL import Image

        page = Image.open(models_folder() / PAGE).convert("RGB")
        part = page.crop((0, 0, page.width, page.height if name.endswith("det") else 40))
        pixels = np.array(part.resize((shape[3], shape[2])), np.float32).transpose(2, 0, 1)
        return {"x": np.tile(pixels / 127.5 - 1, (shape[0], 1, 1, 1))}
    return {"x": random.uniform(-1, 1, shape).astype(np.float32)}


def model_file(folder: Path, name: str, precision: str) -> Path:
    if name.startswith("ppocr"):
        return models_folder() / f"{name}-onnx/model.onnx"
    return folder / f"{name}{'-int8' * (precision == 'int8')}.onnx"


def quantise(folder: Path, name: str) -> None:
    from onnxruntime import quantization

    class Batches(quantization.CalibrationDataReader):  # type: ignore[misc]
        left = iter([sample(name, seed) for seed in range(3)])

        def get_next(self) -> Inputs | None:
            return next(self.left, None)

    quantization.quantize_static(
        model_file(folder, name, "f32"),
        model_file(folder, name, "int8"),
        Batches(),
        op_types_to_quantize=["MatMul", "Gemm"] if name == "bert" else None,
        per_channel=True,
        activation_type=quantization.QuantType.QUInt8,
        extra_options={"MatMulConstBOnly": True},
    )


def make_models(folder: Path) -> None:
    published = [f"{name}-onnx/model.onnx" for name in SHAPES if name.startswith("ppocr")]
    fetch_all({name: FILES[name] for name in [*published, PAGE]}, models_folder())
    if missing := [name for name in SHAPES if not model_file(folder, name, "f32").exists()]:
        command = [
            sys.executable,
            "-m",
            "benchmarks.gpu.torch_peer",
            "export",
            str(folder),
            *missing,
        ]
        subprocess.run(command, cwd=REPOSITORY, check=True, stdout=subprocess.DEVNULL)
    missing = [name for name in QUANTISED if not model_file(folder, name, "int8").exists()]
    with ProcessPoolExecutor(2, get_context("spawn")) as pool:
        list(pool.map(quantise, [folder] * len(missing), missing))


def measure(name: str, precision: str, threads: int, options: argparse.Namespace) -> Row:
    model, inputs = model_file(options.exports, name, precision), sample(name)
    expected = onnxruntime_runner(model, threads=4, optimise=False)(inputs)[0]
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        # All runtimes get the same cores: on a shared host, one can be half as fast as the next.
        cores = os.sched_getaffinity(0)
        stack.callback(os.sched_setaffinity, 0, cores)
        os.sched_setaffinity(0, sorted(cores)[-threads:])
        job = Job(inputs, folder, threads, 2, options.runs, precision.replace("int8", "f32"))
        ready = {"scull": start_scull(Scull(options.scull), model, job)}
        for peer in PEERS[precision]:
            if python := python_with(peer):
                ready[peer] = stack.enter_context(start_peer(peer, python, model, job))
        results = {peer: Result("none") for peer in ("scull", "openvino", "onnxruntime")}
        for runtime, started in ready.items():
            cosine = agreement.least_cosine(started.output.ravel(), expected.ravel())
            fault = None if cosine >= LEAST_COSINE else f"the cosine is {cosine:.4f}"
            fault = agreement.f32_fault(started.output, expected) if precision == "f32" else fault
            status = "wrong output" if fault and runtime == "scull" else "timed"
            results[runtime] = Result(status, started.version, fault)
        take_turns(ready, results, options.rounds)
    return Row(f"{name}, {precision}", "x".join(map(str, SHAPES[name])), threads, results)


def error_ratio(name: str, options: argparse.Namespace) -> float:
    """The error of f32 against f64, over that of f32 on the vector units."""
    model, inputs, scull = (
        model_file(options.exports, name, "f32"),
        sample(name),
        Scull(options.scull),
    )
    wide = {key: x.astype(np.float64) if x.dtype == np.float32 else x for key, x in inputs.items()}
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        found = scull.run(model, save_inputs(inputs, folder), folder / "f32")[0]
        with patch.dict(os.environ, SCULL_CPU_ISA="avx512"):
            plain = scull.run(model, save_inputs(inputs, folder), folder / "plain")[0]
        (folder / "f64.onnx").write_bytes(in_f64(onnx.load(model)))
        exact = scull.run(folder / "f64.onnx", save_inputs(wide, folder), folder / "f64")[0]
    return float(np.linalg.norm(found - exact) / np.linalg.norm(plain - exact))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("exports", type=Path, help="a folder for the models, which is kept")
    parser.add_argument("--scull", type=Path, default=build_path("release"))
    parser.add_argument("--models", nargs="*", choices=SHAPES, default=[*SHAPES])
    parser.add_argument("--precisions", nargs="+", choices=PEERS, default=[*PEERS])
    parser.add_argument("--threads", nargs="+", type=int, default=[1, 8, 16])
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--runs", type=int, default=5)
    parser.add_argument(
        "--accuracy", action="store_true", help="first check the error of f32 on AMX"
    )
    options = parser.parse_args()
    options.exports.mkdir(parents=True, exist_ok=True)
    make_models(options.exports)
    if options.accuracy:
        with ProcessPoolExecutor(mp_context=get_context("spawn")) as pool:
            errors = pool.map(error_ratio, options.models, repeat(options))
        for name, error in zip(options.models, errors, strict=True):
            print(f"{name}: f32 has {error:.2f} times the plain error", flush=True)
            if not error <= MOST_ERROR_RATIO:
                sys.exit(f"error: it may have at most {MOST_ERROR_RATIO}")
    for precision in options.precisions:
        rows = []
        for name in (own for own in options.models if precision != "int8" or own in QUANTISED):
            for threads in options.threads:
                rows.append(measure(name, precision, threads, options))
                times = {own: it.median_ms for own, it in rows[-1].results.items() if it.rounds}
                print(name, precision, threads, json.dumps(times), file=sys.stderr, flush=True)
        if ratios := [ratio for row in rows if (ratio := row.speedup(PEERS[precision]))]:
            mean = statistics.geometric_mean(ratios)
            print(markdown(rows, f"{processor()}. The geometric mean is {mean:.2f}x."), flush=True)
        if any(row.results["scull"].fault for row in rows):
            sys.exit(f"error: Scull gave a wrong output: {rows}")


if __name__ == "__main__":
    main()
