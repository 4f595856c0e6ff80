"""Counts the lines on which two readings of some pages agree."""

import json
from collections import Counter
from pathlib import Path

LEAST_SAME = 0.98
# The lines of each page, by its file's name.
Reading = dict[str, list[str]]


def pictures(folder: Path) -> list[Path]:
    return sorted(path for path in folder.iterdir() if path.suffix in (".jpg", ".jpeg", ".png"))


def shared(a: Reading, b: Reading) -> int:
    return sum((Counter(a[name]) & Counter(b.get(name, []))).total() for name in a)


def without_spaces(reading: Reading) -> Reading:
    return {name: [line.replace(" ", "") for line in lines] for name, lines in reading.items()}


def agreement(folder: Path, ours: Reading, paddleocr: Reading) -> dict[str, float]:
    """`same` is a share of PaddleOCR's lines. A truth.json in the folder adds who is right."""
    found, lines = (sum(map(len, reading.values())) for reading in (ours, paddleocr))
    figures = {"lines": lines, "same": shared(paddleocr, ours) / max(lines, 1), "found": found}
    if (folder / "truth.json").exists():
        truth = json.loads((folder / "truth.json").read_text())
        for name, reading in {"right": ours, "paddleocr_right": paddleocr}.items():
            figures[name] = shared(reading, truth)
            figures[f"{name}_but_spaces"] = shared(without_spaces(reading), without_spaces(truth))
    return figures
