"""The stages of run.py that check results."""

import os
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import count

from session import BUNDLE, F16, MODELS, SCULL, Session

GPU_TESTS = BUNDLE / "bin/gpu-tests"
GRAPHS_PER_SEED = 46
# Between them these reach every kernel that uses shared memory, barriers or bulk copies.
SANITIZED_TESTS = [
    *(f"candidates::{name}" for name in ("split_sums", "persistent_products", "attention_grids")),
    "candidates::persistent_convolutions",
    "candidates::reductions_in_parts_and_over_many_slots",
    "operators::large_cells",
    "operators::own_kernels_stand_in_for_missing_libraries",
    "operators::phases_with_few_taps_groups_and_extended_outputs",
    *(f"in_f16::{name}" for name in ("conv", "depthwise", "norm", "reduce", "pool", "movement")),
    *(f"in_f16::{name}" for name in ("order", "sequence", "boxes")),
    *(f"in_f32::{name}" for name in ("attention", "conv_transpose", "resize")),
]
# The kernels whose threads pass values through shared memory between plain barriers.
RACE_TESTS = [
    *(f"in_f16::{name}" for name in ("norm", "reduce", "attention", "order", "sequence", "boxes")),
    "in_f32::matmul",
    "operators::own_kernels_stand_in_for_missing_libraries",
]


def tests(session: Session) -> None:
    """The Rust tests, each in a process of its own, since a kernel's fault ends its process."""
    found = []
    for binary in (GPU_TESTS, BUNDLE / "bin/device-tests"):
        listing = session.call(binary, "--list", "--ignored", "--skip", "amd_") or ""
        names = [line.removesuffix(": test") for line in listing.splitlines() if ": test" in line]
        names = [name for name in names if binary.name == "gpu-tests" or name.startswith("gpu::")]
        found += [(binary, "--ignored", "--exact", name) for name in session.wanted(names)]
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        passed = sum(out is not None for out in pool.map(lambda test: session.call(*test), found))
    session.note("tests", {"passed": passed, "of": len(found)}, "passed", "of")


def pytest(session: Session, name: str) -> None:
    options = [f"--scull={SCULL}", f"--models={MODELS}", "--device=gpu", "-q", "-n8", "--tb=short"]
    file = BUNDLE / f"tests/test_{name}.py"
    if output := session.call(sys.executable, "-m", "pytest", file, *options):
        print(f"{name}:", output.splitlines()[-1], flush=True)


def parity(session: Session) -> None:
    """The bundled core models on real pictures, against Paddle Inference and ONNX Runtime."""
    pytest(session, "parity")


def coverage(session: Session) -> None:
    """The bundled coverage models against their peers' records."""
    pytest(session, "coverage")


def fallbacks(session: Session) -> None:
    """No node of a bundled or exported model may run in the reference interpreter."""
    graphs = [file for ending in ("pdmodel", "onnx") for file in MODELS.rglob(f"*.{ending}")]
    graphs += [*MODELS.rglob("inference.json"), *session.exports.glob("*.onnx")]
    loads = [(graph, *options) for graph in graphs for options in (["--device", "gpu"], F16)]
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        reports = list(pool.map(lambda load: session.report("inspect", *load), loads))
    for load, report in zip(loads, reports, strict=True):
        if report.get("fallbacks"):
            session.fail(f"{load[0]} falls back: {report['fallbacks'][0]}")
    clean = sum(report.get("fallbacks") == [] for report in reports)
    session.note("without fallbacks", {"loads": clean, "of": len(loads)}, "loads", "of")


def sanitize(session: Session, tool: str, names: list[str]) -> None:
    options = [f"--tool={tool}", "--error-exitcode=1", "--report-api-errors=no"]
    command = ["compute-sanitizer", *options, str(GPU_TESTS), "--ignored", "--exact"]
    names = session.wanted(names)
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        outputs = list(pool.map(lambda name: session.call(*command, f"tests::{name}"), names))
    clean = sum("1 passed" in (output or "") for output in outputs)
    session.note(tool, {"clean": clean, "of": len(names)}, "clean", "of")


def sanitizer(session: Session) -> None:
    """compute-sanitizer's memory check over the kernel tests."""
    sanitize(session, "memcheck", SANITIZED_TESTS)


def races(session: Session) -> None:
    """compute-sanitizer's search for races in shared memory."""
    sanitize(session, "racecheck", RACE_TESTS)


def random(session: Session) -> None:
    """Random graphs against the reference, on all cores, for --random-seconds."""
    command = [str(GPU_TESTS), "--ignored", "--exact", "tests::operators::many_random_graphs"]
    # The other tests have the seeds before these.
    seeds, deadline = count(4), time.monotonic() + session.random_seconds

    def search(_: int) -> int:
        passed = 0
        while time.monotonic() < deadline:
            seed = next(seeds)
            output = session.call(*command, SCULL_RANDOM_SEEDS=f"{seed}..{seed + 1}")
            passed += "1 passed" in (output or "")
        return passed

    workers = os.cpu_count() or 1
    with ThreadPoolExecutor(workers) as pool:
        agreeing = sum(pool.map(search, range(workers))) * GRAPHS_PER_SEED
    figures = {"agree": agreeing, "of": (next(seeds) - 4) * GRAPHS_PER_SEED}
    session.note("random graphs", figures, *figures)
