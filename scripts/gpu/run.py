#!/usr/bin/env python3
"""Runs the GPU tests and benchmarks of a bundle made by bundle.sh.

Needs NumPy and pytest with xdist; the benchmarks also need PyTorch, timm, transformers, onnx and
onnxscript. A summary is printed, and the details go to log.txt and results.json in --out.
"""

import argparse
import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

BUNDLE = Path(__file__).resolve().parents[2]
SCULL, MODELS = BUNDLE / "bin/scull", BUNDLE / "models"
PEER = [sys.executable, str(BUNDLE / "scripts/gpu/torch_peer.py")]
F16 = ["--device", "gpu", "--precision", "f16"]
MIN_COSINE = 0.999

# The faster of PyTorch 2.11 eager and torch.compile, each in a CUDA graph, recorded on an H100
# in ms. The `peer` stage measures them afresh.
RECORDED_PEER_MS = {
    "resnet50:1": 0.480,
    "mobilenetv3_large_100:1": 0.456,
    "vit_base_patch16_224:1": 0.649,
    "bert:1": 0.612,
    "minilm:1": 0.221,
    "resnet50:64": 2.88,
    "vit_base_patch16_224:64": 6.47,
    "bert:32": 2.97,
}
# For each model, one usual shape and the ranges that shapes which never repeat are drawn from.
SHAPES = {
    "ppocrv4-det": ("1x3x640x640", "1x3x256..1088/32x256..1088/32"),
    "ppocrv4-rec": ("1x3x48x320", "1x3x48x100..1200"),
    "resnet50": ("1x3x224x224", "1x3x160..320x160..320"),
}
# Between them these reach every kernel that uses shared memory, barriers or bulk copies.
SANITIZED_TESTS = [
    *(f"candidates::{name}" for name in ("split_sums", "persistent_products", "attention_grids")),
    "candidates::persistent_convolutions",
    "candidates::reductions_in_parts_and_over_many_slots",
    *(f"in_f16::{name}" for name in ("conv", "depthwise", "norm", "reduce", "pool", "movement")),
    *(f"in_f32::{name}" for name in ("attention", "conv_transpose", "resize")),
]


@dataclass
class Session:
    out: Path
    exports: Path
    only: list[str]
    timeout: float
    results: dict[str, Any] = field(default_factory=dict)
    failures: list[str] = field(default_factory=list)
    peer: subprocess.Popen[bytes] | None = None

    def call(self, *parts: str | Path, **variables: str) -> str | None:
        """The command's output, or None after noting its failure."""
        command, start = [str(part) for part in parts], time.monotonic()
        limited = ["timeout", "-s", "KILL", str(self.timeout), *command]
        environment = os.environ | variables
        done = subprocess.run(limited, capture_output=True, text=True, env=environment, check=False)
        title = f"{' '.join(command)}: exit {done.returncode} in {time.monotonic() - start:.1f} s"
        with (self.out / "log.txt").open("a") as log:
            log.write(f"$ {title}\n{done.stderr}{done.stdout}\n")
        if done.returncode != 0:
            self.fail(f"{title}\n{(done.stdout + done.stderr)[-400:]}")
        return done.stdout if done.returncode == 0 else None

    def fail(self, message: str) -> None:
        self.failures.append(message)
        print(f"FAILED {message}", flush=True)

    def report(self, *arguments: str | Path, **variables: str) -> dict[str, Any]:
        output = self.call(SCULL, *arguments, "--json", **variables)
        return json.loads(output) if output else {}

    def note(self, name: str, figures: dict[str, Any], *shown: str) -> None:
        self.results[name] = figures
        (self.out / "results.json").write_text(json.dumps(self.results, indent=1))
        cells = (f"{key} {figures[key]:.6g}" for key in shown if key in figures)
        print(f"{name:<38}", "  ".join(cells), flush=True)

    def wanted(self, names: list[str]) -> list[str]:
        return [name for name in names if not self.only or any(part in name for part in self.only)]

    def model(self, name: str) -> str:
        return str(MODELS / name if name.startswith("ppocr") else self.exports / f"{name}.onnx")

    def tuning(self) -> list[str]:
        """Flags that share one tuning file, so that a profile shows the kernels that were timed."""
        settings = [f"file={self.out / 'tuning.json'}", "file_writeback=1"]
        return [
            f"--flag={kind}_autotune_{item}" for kind in ("conv", "matmul") for item in settings
        ]


def usual_shape(case: str) -> str:
    name, batch = case.split(":")
    if name in SHAPES:
        return batch + SHAPES[name][0].removeprefix("1")
    return f"{batch}x128" if name in ("bert", "minilm") else f"{batch}x3x224x224"


def tests(session: Session) -> None:
    """The Rust tests, each in a process of its own, since a kernel's fault ends its process."""
    found = []
    for binary in (BUNDLE / "bin/gpu-tests", BUNDLE / "bin/device-tests"):
        listing = session.call(binary, "--list", "--ignored") or ""
        names = [line.removesuffix(": test") for line in listing.splitlines() if ": test" in line]
        names = [name for name in names if binary.name == "gpu-tests" or name.startswith("gpu::")]
        found += [(binary, "--ignored", "--exact", name) for name in session.wanted(names)]
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        passed = sum(out is not None for out in pool.map(lambda test: session.call(*test), found))
    session.note("tests", {"passed": passed, "of": len(found)}, "passed", "of")


def parity(session: Session) -> None:
    """The bundled models on real pictures, against Paddle Inference and ONNX Runtime."""
    options = [f"--scull={SCULL}", f"--models={MODELS}", "--device=gpu", "-q", "-n8"]
    if output := session.call(sys.executable, "-m", "pytest", BUNDLE / "tests", *options):
        print("parity:", output.splitlines()[-1], flush=True)


def sanitizer(session: Session) -> None:
    """compute-sanitizer's memory check over the kernel tests."""
    tool = ["compute-sanitizer", "--error-exitcode=1", "--report-api-errors=no"]
    command = [*tool, str(BUNDLE / "bin/gpu-tests"), "--ignored", "--exact"]
    names = session.wanted(SANITIZED_TESTS)
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        outputs = list(pool.map(lambda name: session.call(*command, f"tests::{name}"), names))
    clean = sum("1 passed" in (output or "") for output in outputs)
    session.note("sanitizer", {"clean": clean, "of": len(names)}, "clean", "of")


def least_cosine(session: Session, case: str) -> float:
    """Between the outputs of f32 and of f16 with the tuned kernels, on seeded inputs."""
    name, random = case.split(":")[0], np.random.default_rng(0)
    shape = [int(size) for size in usual_shape(case).split("x")]
    ids, image = random.integers(30000, size=shape), random.uniform(-1, 1, shape).astype("f4")
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        np.save(folder / "x.npy", ids if len(shape) == 2 else image)
        run = [str(SCULL), "run", session.model(name), f"--input={folder}/x.npy", "--output"]
        # A single run uses tuned kernels only under exhaustive search, which accepts the choices
        # that the speed stage timed if they are marked as its own.
        timed = session.out / "tuning.json"
        choices = timed.read_text() if timed.exists() else ""
        (folder / "tuning.json").write_text(re.sub(r'"level": ?1', '"level": 2', choices))
        files = [f"--flag={kind}_autotune_file={folder}/tuning.json" for kind in ("conv", "matmul")]
        tuned = [*F16, *files, "--flag=cudnn_exhaustive_search=1"]
        session.call(*run, folder / "f32", "--device", "gpu")
        session.call(*run, folder / "f16", *tuned)
        cosines = []
        for file in (folder / "f16").glob("*.npy"):
            a, b = (np.load(path).astype("f8") for path in (file, folder / "f32" / file.name))
            lengths = np.linalg.norm(a, axis=-1) * np.linalg.norm(b, axis=-1)
            cosines.append(((a * b).sum(-1) / lengths).min())
        return float(np.min(cosines)) if cosines else float("nan")


def accuracy(session: Session) -> None:
    """The benchmark's models in f16 against f32."""
    for case in session.wanted(list(RECORDED_PEER_MS)):
        cosine = least_cosine(session, case)
        session.note(f"accuracy {case}", {"cosine": cosine}, "cosine")
        if not cosine >= MIN_COSINE:
            session.fail(f"{case}: the cosine to f32 is {cosine}")


def start_peer(session: Session) -> None:
    """PyTorch compiles while the checks run, and times nothing until the peer stage."""
    command = [*PEER, "time", "--compile", "--hold", *session.wanted(list(RECORDED_PEER_MS))]
    with (session.out / "peer.txt").open("w") as log:
        session.peer = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=log, stderr=log)


def peer(session: Session) -> None:
    """Times PyTorch, eager and compiled, which can take over seven minutes. Not run by default."""
    assert session.peer
    session.peer.communicate()
    if session.peer.returncode != 0:
        session.fail("PyTorch could not time every case: see peer.txt")
    for line in (session.out / "peer.txt").read_text().splitlines():
        if line.startswith('{"case"'):
            times = json.loads(line)
            session.note(f"peer {times.pop('case')}", times, "eager_ms", "compiled_ms")


def timed_cases(session: Session) -> list[str]:
    return session.wanted([*RECORDED_PEER_MS, "ppocrv4-det:1", "ppocrv4-rec:1"])


def speed(session: Session) -> None:
    """Repeated shapes in f16, beside PyTorch's measured or else recorded times."""
    speedups: dict[str, list[float]] = {}
    for case in timed_cases(session):
        arguments = [session.model(case.split(":")[0]), "--shape", usual_shape(case), *F16]
        runs = "300" if case.endswith(":1") else "40"
        figures = session.report("bench", *arguments, *session.tuning(), "--runs", runs, "-vv")
        if "resident_ms" in figures and case in RECORDED_PEER_MS:
            measured = session.results.get(f"peer {case}", {}).values()
            key = "peer_ms" if measured else "recorded_peer_ms"
            figures[key] = min(measured, default=RECORDED_PEER_MS[case])
            figures["speedup"] = figures[key] / figures["resident_ms"]
            group = "batch 1" if case.endswith(":1") else "large batch"
            speedups.setdefault(group, []).append(figures["speedup"])
        shown = "resident_ms", "median_ms", "peer_ms", "recorded_peer_ms", "speedup"
        session.note(f"speed {case}", figures, *shown)
    for group, values in speedups.items():
        means = {"models": len(values), "mean_speedup": statistics.geometric_mean(values)}
        session.note(f"speed {group}", means, *means)


def profile(session: Session) -> None:
    """Each step's time, in the log. Not run by default."""
    for case in timed_cases(session):
        arguments = [session.model(case.split(":")[0]), "--shape", usual_shape(case), *F16]
        session.call(SCULL, "profile", *arguments, *session.tuning(), "--runs", "5")


def shapes(session: Session) -> None:
    """500 shapes that never repeat, against the same shapes warm, from host to host."""
    for name in session.wanted(list(SHAPES)):
        arguments = [session.model(name), "--shape", SHAPES[name][1], "--runs", "500", *F16]
        shown = "median_ms", "p99_ms", "warm_median_ms", "median_over_warm", "p99_over_warm"
        session.note(f"shapes {name}", session.report("bench", *arguments), *shown, "arena_mb")


def startup(session: Session) -> None:
    """From load to first result, with an empty kernel cache and then a full one."""
    for name in session.wanted([*SHAPES, "bert"]):
        arguments = [session.model(name), "--shape", usual_shape(f"{name}:1"), "--runs", "20", *F16]
        with tempfile.TemporaryDirectory() as cache:
            for state in ("cold", "warm"):
                untuned = "--flag=cudnn_deterministic=1"
                caches = {"SCULL_CACHE_DIR": cache, "CUDA_CACHE_PATH": cache}
                figures = session.report("bench", *arguments, untuned, **caches)
                session.note(
                    f"startup {name} {state}", figures, "load_ms", "first_ms", "resident_ms"
                )


def attention(session: Session) -> None:
    """Attention over 8,192 tokens beside PyTorch, and the memory at half the length."""
    flops = 4 * 16 * 8192**2 * 64
    model = [session.model("attention"), *F16]
    for length in (4096, 8192):
        inputs = [f"--shape={name}=1x16x{length}x64" for name in "qkv"]
        figures = session.report("bench", *model, *inputs, "--runs=10", *session.tuning(), "-vv")
        if length == 8192 and "resident_ms" in figures:
            figures["tflops"] = flops / figures["resident_ms"] / 1e9
        session.note(f"attention {length}", figures, "resident_ms", "tflops", "arena_mb")
    if output := session.call(*PEER, "attention"):
        ms = json.loads(output)["eager_ms"]
        session.note("attention PyTorch", {"ms": ms, "tflops": flops / ms / 1e9}, "ms", "tflops")


CHECKS = [tests, parity, sanitizer]
BENCHMARKS = [peer, speed, profile, shapes, startup, attention, accuracy]
STAGES: dict[str, Callable[[Session], None]] = {s.__name__: s for s in CHECKS + BENCHMARKS}


def main() -> None:
    stages = "\n".join(f"  {name:<10} {stage.__doc__}" for name, stage in STAGES.items())
    parser = argparse.ArgumentParser(
        description=f"{__doc__}\nStages:\n{stages}", formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("stages", nargs="*", metavar="STAGE", help="some of the above, or `all`")
    parser.add_argument("--out", type=Path, default=BUNDLE / "results")
    parser.add_argument("--exports", type=Path, default=BUNDLE / "exports", help="kept for reuse")
    parser.add_argument("--only", action="append", default=[], help="a part of a test or case name")
    parser.add_argument("--timeout", type=float, default=300, help="seconds for each command")
    arguments = parser.parse_args()
    names = arguments.stages or [name for name in STAGES if name not in ("peer", "profile")]
    names = list(STAGES) if names == ["all"] else names
    if unknown := set(names) - set(STAGES):
        parser.error(f"no stage named {', '.join(unknown)}")
    session = Session(arguments.out, arguments.exports, arguments.only, arguments.timeout)
    for folder in (session.out, session.exports):
        folder.mkdir(parents=True, exist_ok=True)

    chosen = [stage for name, stage in STAGES.items() if name in names]
    models = {"attention", *(case.split(":")[0] for case in RECORDED_PEER_MS)}
    missing = [name for name in models if not Path(session.model(name)).exists()]
    if peer in chosen:
        start_peer(session)
    # The export shares the cores with the checks, and ends before anything is timed.
    with ThreadPoolExecutor(1) as background:
        if missing and set(chosen) & set(BENCHMARKS):
            background.submit(session.call, *PEER, "export", session.exports, *missing)
        for stage in (stage for stage in chosen if stage in CHECKS):
            stage(session)
    for stage in (stage for stage in chosen if stage in BENCHMARKS):
        stage(session)
    print(f"{len(session.failures)} failures; details in {session.out}")
    raise SystemExit(bool(session.failures))


if __name__ == "__main__":
    main()
