#!/usr/bin/env python3
"""Shows how time and memory grow with the size of a graph and of an input. Needs onnx.

A growth of 1 is linear: from 5,000 to 50,000 operators for a graph, and in proportion to the
arithmetic or the live tensors for an input of ten times the usual size.
"""

import argparse
import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np
import onnx

from architectures.graph import Graph
from harness.cache import models_folder
from harness.command import Scull, build_path

OPERATORS = (5_000, 50_000)
INPUTS = {
    "ppocrv4-det": ("1x3x640x640", "1x3x2048x2016"),
    "ppocrv4-rec": ("1x3x48x320", "1x3x48x3200"),
    "resnet50-onnx": ("1x3x224x224", "10x3x224x224"),
}


def residual(graph: Graph, x: str, operators: int) -> str:
    weight, bias = np.full((4, 4, 3, 3), 0.01, np.float32), np.ones(4, np.float32)
    for _ in range(operators // 3):
        x = graph.op("Add", x, graph.op("Relu", graph.conv(x, weight, bias)))
    return x


def elementwise(graph: Graph, x: str, operators: int) -> str:
    for index in range(operators // 2):
        x = graph.op("Tanh", graph.op("Add", x, graph.constant(index)))
    return x


def branches(graph: Graph, x: str, operators: int) -> str:
    """All branches are alive at once."""
    parts = [
        graph.op("Softmax", graph.op("Mul", x, graph.constant(n))) for n in range(operators // 2)
    ]
    return graph.op("Concat", *parts, axis=1)


def skips(graph: Graph, x: str, operators: int) -> str:
    """Each tensor of the first half is read again in the second, as in a U-Net."""
    down = [x := graph.op("Softmax", x) for _ in range(operators // 3)]
    for skip in reversed(down):
        x = graph.op("Softmax", graph.op("Add", x, skip))
    return x


def reshapes(graph: Graph, x: str, operators: int) -> str:
    """Shape arithmetic, which gives each layer a size of its own."""
    for _ in range(operators // 4):
        padded = graph.op("Pad", x, graph.constant([0, 0, 0, 0, 0, 0, 0, 1], "int64"))
        x = graph.op("Reshape", graph.op("Softmax", padded, axis=1), graph.op("Shape", padded))
    return x


def segments(graph: Graph, x: str, operators: int) -> str:
    """Sizes read from data, each of which ends a segment."""
    for _ in range(operators // 4):
        found = graph.op("Cast", graph.op("NonZero", x), to=onnx.TensorProto.FLOAT)
        x = graph.op("Max", x, graph.op("ReduceMax", found, keepdims=0))
    return x


GRAPHS: list[Callable[[Graph, str, int], str]] = [
    residual,
    elementwise,
    branches,
    skips,
    reshapes,
    segments,
]


def row(name: str, figures: dict[str, tuple[float, float, float]]) -> str:
    """Each figure is its small and large values, and the ratio that would be linear."""
    cells = (
        f"{title} {small:.0f} to {large:.0f} (growth {large / small / linear:.2f})"
        for title, (small, large, linear) in figures.items()
    )
    return f"{name:<14} {', '.join(cells)}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="graphs or models (default: all)")
    parser.add_argument("--scull", type=Path, default=build_path("release"))
    arguments = parser.parse_args()
    scull, once = Scull(arguments.scull), ["--threads=1", "--runs=1", "--warmup=0"]
    for build in (
        build for build in GRAPHS if build.__name__ in (arguments.names or [build.__name__])
    ):
        reports = []
        for operators in OPERATORS:
            graph = Graph(build.__name__)
            y = build(graph, graph.input("x", "float32", ["n", 4, "h", "w"]), operators)
            with tempfile.NamedTemporaryFile(suffix=".onnx") as file:
                onnx.save(graph.model({y: None}), file.name)
                reports.append(scull.report("bench", file.name, "--shape=1x4x1x2", *once))
        small, large = reports
        keys = ("load_ms", "first_ms", "peak_mb")
        print(row(build.__name__, {key: (small[key], large[key], 10) for key in keys}), flush=True)
    for name in (name for name in INPUTS if name in (arguments.names or [name])):
        reports = []
        for shape in INPUTS[name]:
            given = [str(models_folder() / name), f"--shape={shape}", "--threads=1"]
            steps = scull.report("profile", *given, "--runs=1")["steps"]
            report = scull.report("bench", *given, "--runs=5", "--warmup=0") | scull.report(
                "inspect", *given
            )
            reports.append(report | {"flops": sum(step["gflops"] * step["ms"] for step in steps)})
        small, large = reports
        pairs = {"median_ms": "flops", "arena_mb": "live_bytes"}
        figures = {
            key: (small[key], large[key], large[by] / small[by]) for key, by in pairs.items()
        }
        print(row(name, figures), flush=True)


if __name__ == "__main__":
    main()
