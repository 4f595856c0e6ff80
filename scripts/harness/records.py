"""A sample and a peer's output for it, in one small .npz file.

The output is stored as whole multiples of a step, so that the near-zero probabilities that make up
most of it compress to nothing. Comparisons count the rounding against the result under test.
"""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from harness.cache import staged
from harness.cases import Case
from harness.catalogue import Network
from harness.peers import Inputs

VERSION = 1
# The step as a share of the output's largest magnitude: a thousandth of the f32 tolerance.
STEP = 2.0**-20
SAMPLE_PREFIX = "sample_"


@dataclass(frozen=True)
class Record:
    peer: str
    sample: Inputs
    output: NDArray[np.float32]


def record_file(models: Path, network: Network, case: Case) -> Path:
    return models / f"records-v{VERSION}" / network.name / f"{case}.npz"


def save_record(path: Path, record: Record) -> None:
    step = float(np.abs(record.output).max()) * STEP
    arrays = {SAMPLE_PREFIX + name: array for name, array in record.sample.items()}
    arrays["peer"] = np.array(record.peer)
    arrays["step"] = np.array(step)
    arrays["steps"] = np.rint(record.output.astype(np.float64) / step).astype(np.int32)
    with staged(path) as partial:
        np.savez_compressed(partial, allow_pickle=False, **arrays)


def load_record(path: Path) -> Record:
    with np.load(path) as arrays:
        sample = {
            name.removeprefix(SAMPLE_PREFIX): arrays[name]
            for name in arrays.files
            if name.startswith(SAMPLE_PREFIX)
        }
        output = (arrays["steps"] * arrays["step"]).astype(np.float32)
        return Record(str(arrays["peer"]), sample, output)
