"""The stages of run.py that check results."""

import os
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import count

from tools.gpu.session import BUNDLE, F16, MODELS, Session, bundled
from tools.harness import rust_tests

GPU_TESTS = BUNDLE / "bin/gpu-tests"
GRAPHS_PER_SEED = 159
# Between them these reach every kernel that uses shared memory, barriers or bulk copies.
SANITIZED_TESTS = [
    *(f"candidates::{name}" for name in ("split_sums", "persistent_products", "attention_grids")),
    *(f"candidates::{name}" for name in ("persistent_convolutions", "stems_and_patches")),
    "candidates::attention_by_warpgroups",
    *(f"quantized::{name}" for name in ("a_stem_is_exact", "every_candidate_is_exact")),
    *(f"f16x3::{name}" for name in ("convolutions", "operands_of_any_size")),
    "f16x3::attention_in_tf32_parts",
    "pieces::a_fault_in_one_piece_fails_the_batch_and_no_later_run",
    "candidates::reductions_in_parts_and_over_many_slots",
    "operators::large_cells",
    "sorting::many_runs_merge_stably",
    "operators::own_kernels_stand_in_for_missing_libraries",
    "operators::phases_with_few_taps_groups_and_extended_outputs",
    *(f"in_f16::{name}" for name in ("conv", "depthwise", "norm", "reduce", "pool", "movement")),
    *(f"in_f16::{name}" for name in ("order", "sequence", "boxes", "pictures")),
    *(f"in_f32::{name}" for name in ("attention", "conv_transpose", "resize")),
]
# The kernels whose threads pass values through shared memory between plain barriers.
RACE_TESTS = [
    *(f"in_f16::{name}" for name in ("norm", "reduce", "attention", "order", "sequence", "boxes")),
    "in_f32::matmul",
    "candidates::stems_and_patches",
    "sorting::many_runs_merge_stably",
    "operators::own_kernels_stand_in_for_missing_libraries",
]


def passes(session: Session, command: list[str], proof: str = "", **variables: str) -> bool:
    """Whether a command runs one Rust test, which passes, and prints `proof`."""
    output = session.call(*command, **variables)
    if output is None:
        return False
    if not rust_tests.ran_one(output) or proof not in output:
        session.fail(f"{' '.join(command)} checked nothing\n{output[-400:]}")
        return False
    return True


def count_passes(session: Session, name: str, commands: list[list[str]], proof: str = "") -> None:
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        passed = sum(pool.map(lambda command: passes(session, command, proof), commands))
    if commands:
        session.note(name, {"passed": passed, "of": len(commands)}, "passed", "of")


def tests(session: Session) -> None:
    """The Rust tests, each in a process of its own, since a kernel's fault ends its process."""
    commands = []
    others = [(BUNDLE / "bin/device-tests", "gpu::"), (BUNDLE / "bin/api-tests", "")]
    for binary, prefix in [(GPU_TESTS, "tests::"), *others]:
        # scripts/check_kernels.py compiles for other cards, which needs no GPU.
        listing = session.call(binary, "--list", "--ignored", "--skip=amd_", "--skip=compile_for_")
        names = [name for name in rust_tests.listed(listing or "") if name.startswith(prefix)]
        if not names:
            session.fail(f"{binary} lists no tests")
        commands += [rust_tests.command(binary, name) for name in session.wanted(names)]
    count_passes(session, "tests", commands)


def parity(session: Session) -> None:
    """The bundled core models on real pictures, against Paddle Inference and ONNX Runtime."""
    session.pytest("parity", BUNDLE / "tests/test_parity.py", "-n8")


def coverage(session: Session) -> None:
    """The bundled coverage models against their peers' records."""
    if any(path.startswith("coverage-") for path in bundled()):
        session.pytest("coverage", BUNDLE / "tests/test_coverage.py", "-n8")


def fallbacks(session: Session) -> None:
    """No node of a bundled or exported model may run in the reference interpreter."""
    graphs = [file for ending in ("pdmodel", "onnx") for file in MODELS.rglob(f"*.{ending}")]
    graphs += [*MODELS.rglob("inference.json"), *session.exports.glob("*.onnx")]
    for path in bundled():
        if not (MODELS / path).exists():
            session.fail(f"{MODELS / path} is missing")
    loads = [(graph, *options) for graph in graphs for options in (["--device", "gpu"], F16)]
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        reports = list(pool.map(lambda load: session.report("inspect", *load), loads))
    for load, report in zip(loads, reports, strict=True):
        if report.get("fallbacks"):
            session.fail(f"{load[0]} falls back: {report['fallbacks'][0]}")
    clean = sum(report.get("fallbacks") == [] for report in reports)
    if loads:
        session.note("without fallbacks", {"loads": clean, "of": len(loads)}, "loads", "of")


def sanitize(session: Session, tool: str, names: list[str]) -> None:
    options = [f"--tool={tool}", "--error-exitcode=1", "--report-api-errors=no"]
    commands = [
        ["compute-sanitizer", *options, *rust_tests.command(GPU_TESTS, f"tests::{name}")]
        for name in session.wanted(names)
    ]
    # The tool sums up only a process that it has watched.
    count_passes(session, tool, commands, "SUMMARY: ")


def sanitizer(session: Session) -> None:
    """compute-sanitizer's memory check over the kernel tests."""
    sanitize(session, "memcheck", SANITIZED_TESTS)


def races(session: Session) -> None:
    """compute-sanitizer's search for races in shared memory."""
    sanitize(session, "racecheck", RACE_TESTS)


def random(session: Session) -> None:
    """Random graphs against the reference, on all cores, for --random-seconds."""
    command = rust_tests.command(GPU_TESTS, "tests::operators::many_random_graphs")
    # The other tests have the seeds before these.
    seeds, deadline = count(4), time.monotonic() + session.random_seconds

    def search(_: int) -> int:
        passed = 0
        while time.monotonic() < deadline:
            seed = next(seeds)
            passed += passes(session, command, SCULL_RANDOM_SEEDS=f"{seed}..{seed + 1}")
        return passed

    workers = os.cpu_count() or 1
    with ThreadPoolExecutor(workers) as pool:
        agreeing = sum(pool.map(search, range(workers))) * GRAPHS_PER_SEED
    figures = {"agree": agreeing, "of": (next(seeds) - 4) * GRAPHS_PER_SEED}
    if figures["of"]:
        session.note("random graphs", figures, *figures)
