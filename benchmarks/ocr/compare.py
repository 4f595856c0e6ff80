"""Reads a folder of pages on the CPU: with Scull, PaddleOCR, and rapidocr on its two runtimes.

Needs scripts/install-clients and `scripts/environment.py peers`. It fails if under 98% of the lines
are PaddleOCR's. The programs then take turns at each page, and the times are means in ms.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from benchmarks.ocr.lines import LEAST_SAME, Reading, agreement, pictures
from tools.harness.cache import REPOSITORY, environment_folder, models_folder
from tools.harness.clients import Reader, python_of

# rapidocr turns ONNX Runtime's arena off by default.
RAPIDOCR_ENGINES = ("onnxruntime", "onnxruntime-arena", "openvino")
# The peers' threads spin for a while after a run.
PAUSE_SECONDS = 0.3


@contextmanager
def started(program: str, version: str, threads: int) -> Iterator[Reader]:
    folders = [environment_folder(name) for name in ("clients", "peers")]
    packages = [path for folder in folders for path in folder.glob("lib/python*/site-packages")]
    paths = [os.environ.get("PYTHONPATH", REPOSITORY), REPOSITORY, *packages]
    variables = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, paths))}
    variables |= {"PADDLE_PDX_DISABLE_MODEL_SOURCE_CHECK": "True", "ORT_DISABLE_TELEMETRY": "1"}
    models = [str(models_folder() / f"ppocr{version}-{kind}-onnx") for kind in ("det", "rec")]
    command = [
        str(python_of("clients")),
        "-m",
        "benchmarks.ocr.peer",
        program,
        *models,
        str(threads),
    ]
    pipe = subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True, env=variables) as process:
        yield Reader(process)


def reading(program: str, version: str, folder: Path) -> Reading:
    with started(program, version, os.cpu_count() or 1) as reader:
        return {page.name: reader.read(page)[0] for page in pictures(folder)}


def times(version: str, pages: list[Path], threads: int) -> dict[str, float]:
    with ExitStack() as stack:
        programs = ("scull", *RAPIDOCR_ENGINES)
        readers = {name: stack.enter_context(started(name, version, threads)) for name in programs}
        spent: dict[str, list[float]] = {name: [] for name in programs}
        for page in [pages[-1], *pages]:
            for name, reader in readers.items():
                spent[name].append(reader.read(page)[1])
                time.sleep(PAUSE_SECONDS)
    ms = {name: statistics.mean(each[1:]) for name, each in spent.items()}
    ratios = {f"{name} ratio": round(ms[name] / ms["scull"], 2) for name in RAPIDOCR_ENGINES}
    return {name: round(each) for name, each in ms.items()} | ratios


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="of pictures, and perhaps their truth.json")
    parser.add_argument("--version", choices=["v4", "v6"], default="v6", help="of PP-OCR")
    parser.add_argument("--threads", type=int, nargs="*", default=[1, 2], help="to time with")
    parser.add_argument("--timed", type=int, default=6, help="how many pages")
    options = parser.parse_args()
    folder, version = options.folder, options.version
    # The GPU benchmark compares with this record too.
    record = folder / f"paddleocr-{version}.json"
    if not record.exists():
        record.write_text(json.dumps(reading("paddleocr", version, folder)))
    figures = agreement(folder, reading("scull", version, folder), json.loads(record.read_text()))
    print(json.dumps(figures), flush=True)
    if figures["same"] < LEAST_SAME:
        sys.exit("error: too many lines differ from PaddleOCR's")
    for threads in options.threads:
        figures = times(version, pictures(folder)[: options.timed], threads)
        print(json.dumps({"threads": threads, **figures}), flush=True)


if __name__ == "__main__":
    main()
