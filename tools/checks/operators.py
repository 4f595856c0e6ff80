"""Runs the models that record_operators.py wrote, and compares Scull's results with Paddle's.

Also fails if the manual lists a Paddle operator that no record holds. Needs only NumPy.
"""

import argparse
import json
import os
import re
import sys
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tools.harness.cache import REPOSITORY, models_folder
from tools.harness.command import CommandError, Scull, build_path, save_inputs

# Sums in another order, and other approximations of exp and the like, move an f32 result by some
# units in the last place of its terms. So the bound follows the value, and the output's largest.
RELATIVE = 1e-4
OF_LARGEST = 1e-5
# Neither version of Paddle can run these on a CPU. The importer's own tests have them.
WITHOUT_KERNEL = {
    "pad2d",
    "flash_attn_qkvpacked",
    "flash_attn_unpadded",
    "depthwise_conv2d_bias",
    "depthwise_conv3d_bias",
}


def summary(folder: Path) -> dict[str, Any]:
    record: dict[str, Any] = json.loads((folder / "record.txt").read_text())
    return record


def difference(actual: NDArray[Any], expected: NDArray[Any]) -> str | None:
    if (actual.dtype, actual.shape) != (expected.dtype, expected.shape):
        return f"{actual.dtype}{list(actual.shape)}, not {expected.dtype}{list(expected.shape)}"
    if expected.dtype.kind == "f":
        largest = float(np.abs(expected[np.isfinite(expected)]).max(initial=0))
        same = np.isclose(actual, expected, RELATIVE, OF_LARGEST * largest, equal_nan=True)
    else:
        same = actual == expected
    if same.all():
        return None
    first = tuple(np.argwhere(~same)[0].tolist())
    count = f"{np.count_nonzero(~same)} of {list(same.shape)} differ"
    return f"{count}; at {list(first)}: {actual[first]}, not {expected[first]}"


def replay(folder: Path, scull: Scull, options: Sequence[str]) -> list[str]:
    """The differences from Paddle."""
    record = summary(folder)
    with np.load(folder / "arrays.npz") as arrays, tempfile.TemporaryDirectory() as scratch:
        inputs = save_inputs({name: arrays[name] for name in record["inputs"]}, Path(scratch))
        graph = folder / ("model.json" if record["format"] == "paddle-pir" else "model.pdmodel")
        try:
            outputs = scull.run(graph, [*inputs, *options], Path(scratch) / "outputs")
        except CommandError as error:
            return [f"{folder.name}: {str(error).splitlines()[0]}"]
        labels = {f"output_{index}": label for index, label in enumerate(record["outputs"])}
        if len(outputs) > len(labels):
            # Each further output is the LoD of the one that it is named after.
            names = [port["name"] for port in scull.report("inspect", graph)["outputs"]]
            for index in [names.index(name.removesuffix(".lod")) for name in names[len(labels) :]]:
                labels[f"output_{index}.lod"] = f"{record['outputs'][index]}, LoD"
        return [
            f"{folder.name}, {label}: {found}"
            for (key, label), output in zip(labels.items(), outputs, strict=True)
            if (found := difference(output, arrays[key]) if key in arrays else "Paddle has none")
        ]


def untested(folders: Sequence[Path]) -> list[str]:
    manual = (REPOSITORY / "docs" / "operators.md").read_text()
    records = [summary(folder) for folder in folders]
    faults = []
    for model_format in ("paddle-legacy", "paddle-pir"):
        section = manual.split(f"\n## `{model_format}`\n")[1].split("\n## ")[0]
        names = set(re.findall(r"`(\w+)`", section)) - WITHOUT_KERNEL
        for record in records:
            names -= set(record["operators"] if record["format"] == model_format else ())
        faults += [f"{model_format}: no case has {', '.join(sorted(names))}"] if names else []
    return faults


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path, default=models_folder() / "operators")
    parser.add_argument("--scull", type=Path, default=build_path("release"))
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--jobs", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--cases", default="", help="a regular expression for the records' names")
    options = parser.parse_args()

    folders = sorted(path.parent for path in options.folder.glob("*/record.txt"))
    folders = [folder for folder in folders if re.search(options.cases, folder.name)]
    if not folders:
        sys.exit(f"error: no such records in {options.folder}: run record_operators.py")
    scull, arguments = Scull(options.scull.absolute()), ["--device", options.device]
    with ThreadPoolExecutor(options.jobs) as pool:
        results = list(pool.map(lambda folder: replay(folder, scull, arguments), folders))
    faults = [fault for found in results for fault in found]
    faults += [] if options.cases else untested(folders)
    outputs = sum(len(summary(folder)["outputs"]) for folder in folders)
    passed = f"{results.count([])} of {len(folders)} models match Paddle ({outputs} outputs)"
    print(*faults, passed, sep="\n")
    sys.exit(bool(faults))


if __name__ == "__main__":
    main()
