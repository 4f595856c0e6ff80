"""Times packages that use ONNX Runtime, unmodified, on it and on Scull's drop-in.

Needs scripts/install-clients, and the coverage models `piper` and `slanet-plus`. The two take
turns, and each package keeps its own settings. It fails if their answers differ.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.clients import programs
from tools.harness.cache import models_folder
from tools.harness.clients import python_of

# Longer than either runtime's threads spin.
REST_SECONDS = 0.25


def agree(ours: Any, theirs: Any) -> bool:
    """Text and whole numbers are equal, and floats within 1e-3 of the largest."""
    if isinstance(theirs, dict):
        return [*ours] == [*theirs] and agree([*ours.values()], [*theirs.values()])
    flat = theirs
    while isinstance(flat, list) and flat and all(type(own) is type(flat[0]) for own in flat):
        flat = flat[0]
    if isinstance(flat, float):
        one, other = np.array(ours), np.array(theirs)
        return one.shape == other.shape and bool(abs(one - other).max() <= 1e-3 * abs(other).max())
    if isinstance(theirs, list):
        return len(ours) == len(theirs) and all(map(agree, ours, theirs))
    return bool(ours == theirs)


@contextmanager
def program(name: str, folders: tuple[Path, str], *dropin: str) -> Iterator[subprocess.Popen[str]]:
    command = [*map(str, [python_of("clients"), *dropin, programs.__file__, name, *folders])]
    with (
        tempfile.TemporaryFile("w+") as log,
        subprocess.Popen(command, stdin=-1, stdout=-1, stderr=log, text=True) as process,
    ):
        try:
            yield process
        except EOFError:
            log.seek(0)
            sys.exit(f"error: {name} ended early:\n{log.read()[-3000:]}")


def call(process: subprocess.Popen[str]) -> Any:
    assert process.stdin
    assert process.stdout
    print(file=process.stdin, flush=True)
    for line in process.stdout:
        if line.startswith('{"ms"'):
            return json.loads(line)
    raise EOFError


def compare(name: str, models: Path, rounds: int) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as shared, program(name, (models, shared)) as peer:
        expected = call(peer)["answer"]
        with program(name, (models, shared), "-m", "scull.dropin", "--onnxruntime") as scull:
            actual = call(scull)["answer"]
            if not expected or not agree(actual, expected):
                sys.exit(f"error: {name} gives {actual!s:.600}\nand not {expected!s:.600}")
            times: dict[str, list[float]] = {"onnxruntime_ms": [], "scull_ms": []}
            for _ in range(rounds):
                for process, own in zip((peer, scull), times.values(), strict=True):
                    time.sleep(REST_SECONDS)
                    own += [call(process)["ms"] for _ in range(4)][1:]
    medians = {key: round(statistics.median(own), 2) for key, own in times.items() if own}
    ratio = {"ratio": round(medians["onnxruntime_ms"] / medians["scull_ms"], 2)} if rounds else {}
    return {"client": name, **medians, **ratio}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("clients", nargs="*", help=f"of {', '.join(programs.PROGRAMS)}")
    parser.add_argument("--rounds", type=int, default=5, help="0 only compares the answers")
    parser.add_argument("--models", type=Path, default=models_folder())
    arguments = parser.parse_args()
    for name in arguments.clients or programs.PROGRAMS:
        print(json.dumps(compare(name, arguments.models, arguments.rounds)), flush=True)


if __name__ == "__main__":
    main()
