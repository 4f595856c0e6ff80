"""Times `scull.ocr` on a GPU from file to text, and prints one JSON object.

It reads a folder's pages once and checks them, then one at a time, and then over and over.
Memory is the most in the first and in the last tenth of that, in MiB.
"""

import argparse
import json
import statistics
import time
from itertools import cycle, islice
from pathlib import Path

import scull
from benchmarks.ocr.lines import agreement, pictures
from tools.checks.soak import MIB, resident_mb


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="with the record that ocr_benchmark.py leaves")
    parser.add_argument("det", type=Path)
    parser.add_argument("rec", type=Path)
    parser.add_argument("precision")
    parser.add_argument("--pages", type=int, default=1000)
    parser.add_argument("--threads", type=int)
    options = parser.parse_args()
    reader = scull.ocr.Reader(options.det, options.rec, "gpu", options.precision, options.threads)
    files, gpu, start = pictures(options.folder), scull.gpu.Gpu(), time.perf_counter()
    first = reader.read(files)
    figures = {"first_pages_per_s": len(files) / (time.perf_counter() - start)}
    record = json.loads((options.folder / "paddleocr-v6.json").read_text())
    texts = {file.name: page.rec_texts for file, page in zip(files, first, strict=True)}
    figures |= agreement(options.folder, {name: texts[name] for name in record}, record)

    lone, differing = [], 0
    for file, expected in zip(files[:100], first, strict=False):
        start = time.perf_counter()
        (page,) = reader.read(file)
        lone.append({"lone": time.perf_counter() - start, **page.seconds})
        differing += page != expected
    figures |= {f"{key}_ms": 1e3 * statistics.median(each[key] for each in lone) for key in lone[0]}

    levels, start = [], time.perf_counter()
    pages = reader.pages(list(islice(cycle(files), options.pages)))
    for index, (page, expected) in enumerate(zip(pages, cycle(first))):
        differing += page != expected
        if index % 20 == 0:
            levels.append({"host": resident_mb(), "device": gpu.memory().reserved / MIB})
    figures |= {
        "pages_per_s": options.pages / (time.perf_counter() - start),
        "differing": differing,
    }
    tenth = len(levels) // 10 + 1
    for name, part in {"early": levels[:tenth], "late": levels[-tenth:]}.items():
        figures |= {f"{name}_{key}_mb": max(level[key] for level in part) for key in part[0]}
    print(json.dumps(figures))


if __name__ == "__main__":
    main()
