"""Checks the GPU's kernels without a GPU. A pass here is not a GPU pass.

NVRTC compiles every kernel for several cards, and a sample of the kernel tests runs on the
emulator. Needs x86-64, g++ and pip.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from tools.environment import ensure_environment
from tools.harness import rust_tests
from tools.harness.cache import REPOSITORY

EMULATE = str(REPOSITORY / "scripts/gpu/emulate.sh")
KERNELS = REPOSITORY / "crates/scull-gpu/kernels"
GPU, DEVICE, DEVICE_API = "scull_gpu", "scull_device", "device"

SAMPLE = "tests::sample::every_family_and_kernel"
SORTS = "tests::sorting::many_runs_merge_stably"
CLUSTERS = "tests::cards::clusters_are_as_large_as_the_driver_allows"
TF32 = "tests::tf32::operands_are_rounded"
F16X3 = "tests::f16x3::operands_of_any_size"
BYTES = "tests::quantized::a_block_is_exact_in_every_precision"
NEW_SHAPES = "tests::ordering::new_shapes_run_in_updated_graphs"
TF32_FLAGS = "tests::tf32::each_flag_changes_the_results_of_its_own_operators"
NEED_TENSOR_CORES = (
    "attention_flash",
    "attention_warpgroup",
    "cells",
    "f16x3_weights",
    "gemm_persistent",
    "stem",
)

# By NVRTC's folder in its environment: the tests' binaries and names.
COMPILED = {
    "cuda_nvrtc": [
        (GPU, "tests::cards::compile_for_the_oldest_card"),
        (GPU, "tests::cards::compile_for_hopper"),
        (GPU, "tests::cards::compile_for_a_card_that_nvrtc_does_not_know"),
        (DEVICE, "sys::headers::driver_and_compiler_declarations_match_the_headers"),
        (DEVICE_API, "compiling::an_architecture_newer_than_nvrtc_gets_ptx"),
    ],
    "cu13": [
        (GPU, "tests::cards::compile_for_turing"),
        (GPU, "tests::cards::compile_for_ampere"),
        (GPU, "tests::cards::compile_for_hopper"),
        (GPU, "tests::cards::compile_for_blackwell"),
        (GPU, "tests::lowering::no_hot_kernel_spills_registers_or_serialises_its_products"),
    ],
}


@dataclass(frozen=True)
class Card:
    name: str
    # Of emulate.sh, without SCULL_EMULATED_.
    settings: dict[str, str]
    tests: list[str]
    # If set, every kernel but these must have been launched. `solved` only follows cuSOLVER.
    never_launched: tuple[str, ...] | None = None


CARDS = [
    Card(
        "Hopper",
        {},
        [SAMPLE, SORTS, CLUSTERS, TF32, TF32_FLAGS, F16X3, BYTES, NEW_SHAPES],
        ("solved",),
    ),
    Card(
        "AMD with 64 lanes",
        {"AMD": "gfx942"},
        [SAMPLE, SORTS],
        ("solved", *NEED_TENSOR_CORES),
    ),
    Card("Maxwell", {"CAPABILITY": "50", "CUDA": "12000"}, [SAMPLE]),
    Card("a slice of Hopper on CUDA 12.2", {"CLUSTER": "3", "CUDA": "12020"}, [CLUSTERS]),
    Card("Blackwell without clusters", {"CAPABILITY": "120", "CLUSTER": "0"}, [CLUSTERS, TF32]),
]


@dataclass(frozen=True)
class Check:
    title: str
    command: list[str]
    variables: dict[str, str]

    def passes(self) -> bool:
        start, variables = time.monotonic(), os.environ | self.variables
        limited = ["timeout", "900", *self.command]
        done = subprocess.run(limited, capture_output=True, text=True, env=variables, check=False)
        passed = done.returncode == 0 and rust_tests.ran_one(done.stdout)
        verdict = f"{'ok' if passed else 'FAILED'} in {time.monotonic() - start:.0f} s"
        details = "" if passed else f"\n{done.stdout}{done.stderr}"
        print(f"{self.title}: {verdict}{details}", flush=True)
        return passed


def test_binaries() -> dict[str, Path]:
    """Built as scripts/test builds them, so that nothing is compiled twice."""
    build = ["cargo", "build", "--workspace", "--locked", "--lib", "--bins", "--tests"]
    build.append("--message-format=json-render-diagnostics")
    output = subprocess.run(build, cwd=REPOSITORY, stdout=subprocess.PIPE, text=True, check=True)
    messages = map(json.loads, output.stdout.splitlines())
    return {
        message["target"]["name"]: Path(message["executable"])
        for message in messages
        if message.get("executable") and message["profile"]["test"]
    }


def compiler_checks(binaries: dict[str, Path]) -> list[Check]:
    (packages,) = ensure_environment("nvrtc").parents[1].glob("lib/*/site-packages/nvidia")
    return [
        Check(
            f"NVRTC in {folder}: {name}",
            rust_tests.command(binaries[binary], name),
            {"FLAGS_cuda_dir": str(packages / folder)},
        )
        for folder, tests in COMPILED.items()
        for binary, name in tests
    ]


def emulator_checks(card: Card, binary: Path, launches: Path) -> list[Check]:
    launches.mkdir()
    settings = card.settings | {"LAUNCHES": str(launches)}
    variables = {f"SCULL_EMULATED_{name}": value for name, value in settings.items()}
    # The emulator is built here, before several tests would each start to.
    subprocess.run([EMULATE, "true"], env=os.environ | variables, check=True)
    return [
        Check(f"{card.name}: {name}", [EMULATE, *rust_tests.command(binary, name)], variables)
        for name in card.tests
    ]


def launched_all(card: Card, launches: Path) -> bool:
    expected = {file.stem for file in KERNELS.glob("*.cu")} - set(card.never_launched or ())
    missing = sorted(expected - {file.name for file in launches.iterdir()})
    verdict = f"FAILED, never ran {', '.join(missing)}" if missing else "ok"
    print(f"{card.name}: launching {len(expected)} kernels: {verdict}")
    return bool(expected) and not missing


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    binaries, checks = test_binaries(), []
    with tempfile.TemporaryDirectory() as scratch:
        folders = [(card, Path(scratch, card.name)) for card in CARDS]
        for card, launches in folders:
            checks += emulator_checks(card, binaries[GPU], launches)
        with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
            results = list(pool.map(Check.passes, checks + compiler_checks(binaries)))
        results += [launched_all(*pair) for pair in folders if pair[0].never_launched is not None]
    print(f"kernels: {results.count(True)} passed, {results.count(False)} failed")
    sys.exit(not all(results))


if __name__ == "__main__":
    main()
