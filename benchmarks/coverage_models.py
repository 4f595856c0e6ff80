"""Times Scull on the coverage models, on the CPU in f32, beside each format's own runtime.

Those are Paddle with oneDNN and ONNX Runtime, and each gets a table and a geometric mean.
With --openvino, the speed-up of an ONNX model is on the faster of ONNX Runtime and OpenVINO.
Run prepare_coverage.py first. Each model is timed on its first graph and case, once Scull's
outputs have matched the record. The peer gets its best time over all the model's graphs. The
runtimes take turns, as in cpu_benchmark.py.
"""

import argparse
import math
import statistics
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

from benchmarks.cpu import positive, processor, take_turns
from benchmarks.timing.report import TITLES, Result, Row, ratio_cell, table, time_cell
from benchmarks.timing.runtimes import Job, python_with, start_peer, start_scull
from tools.harness import records, seeded
from tools.harness.cache import models_folder
from tools.harness.command import CommandError, Scull, build_path, save_inputs
from tools.harness.coverage import Model, chosen_models, output_fault

SUITES = (
    "paddle_trained",
    "paddle_lac",
    "paddle_ocr",
    "paddle_vision",
    "onnx_models",
    "onnx_packages",
    "quantized",
)


def peer_of(model: Model) -> str:
    return "onnxruntime" if model.graphs[0].endswith(".onnx") else "paddle"


def measure(model: Model, options: argparse.Namespace) -> Row:
    peer = peer_of(model)
    if not (python := python_with(peer)):
        raise CommandError(f"{TITLES[peer]} is missing: scripts/benchmark installs it")
    models, scull = models_folder().absolute(), Scull(options.scull.absolute())
    graph, record_file = (
        models / model.graphs[0],
        model.record_file(models, next(iter(model.cases))),
    )
    others = ["openvino"] if options.openvino and peer == "onnxruntime" else []
    results = {name: Result("no model") for name in ("scull", peer, *others)}
    if not (graph.exists() and record_file.exists()):
        return Row(model.name, "-", options.threads, results)
    seeded.restore(graph.parent)
    record, ready = records.load_run(record_file), {}
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        job = Job(record.inputs, folder, options.threads, options.warmup, options.runs)
        outputs = scull.run(graph, save_inputs(record.inputs, folder), folder / "checked")
        fault = model.judge(outputs, record.outputs, "f32")
        ready["scull"] = start_scull(scull, graph, job)
        results["scull"] = Result("wrong output" if fault else "timed", fault=fault)
        # Paddle's two formats go through different passes and executors, so it is timed on each.
        runs = {name: (peer, models / name) for name in model.graphs}
        for name, (runtime, file) in (runs | {own: (own, graph) for own in others}).items():
            try:
                ready[name] = stack.enter_context(start_peer(runtime, python, file, job))
                fault = output_fault(ready[name].output, record.outputs[0], "f32")
                results[name] = Result(fault=fault)
            except CommandError as error:
                results[name] = Result("failed", fault=str(error))
        take_turns(ready, results, options.rounds)
    tries = [results.pop(name) for name in model.graphs]
    results[peer] = min(tries, key=lambda result: result.median_ms if result.rounds else math.inf)
    shape = "x".join(map(str, next(iter(record.inputs.values())).shape))
    return Row(model.name, shape, options.threads, results)


def speedup(row: Row) -> float | None:
    return row.speedup([name for name in row.results if name != "scull"])


def cells(row: Row) -> list[str]:
    times = map(time_cell, row.results.values())
    peaks = (f"{it.rounds[0]['peak_mb']:.0f}" if it.rounds else "-" for it in row.results.values())
    return [row.workload, row.shape, *times, ratio_cell(speedup(row)), " / ".join(peaks)]


def summary(rows: list[Row]) -> str:
    titles = ["Model", "Input", *(TITLES[name] for name in rows[0].results), "Speed-up", "Peak MB"]
    text = table(titles, [*map(cells, rows)])
    if ratios := [ratio for row in rows if (ratio := speedup(row))]:
        mean = statistics.geometric_mean(ratios)
        text += f"\n\nGeometric mean of {len(ratios)}: {mean:.2f}x. Least: {min(ratios):.2f}x."
    return text


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", default=SUITES, help="suites or models")
    parser.add_argument("--scull", type=Path, default=build_path("release"))
    parser.add_argument("--threads", type=positive, default=1)
    parser.add_argument("--openvino", action="store_true", help="time it too")
    parser.add_argument("--rounds", type=positive, default=3)
    parser.add_argument("--warmup", type=positive, default=3)
    parser.add_argument("--runs", type=positive, default=5)
    options = parser.parse_args()
    rows = []
    try:
        for model in chosen_models(options.names):
            rows.append(measure(model, options))
            print(*cells(rows[-1]), file=sys.stderr)
    except (CommandError, ValueError) as error:
        sys.exit(f"error: {error}")
    print(f"{processor()}, threads: {options.threads}. Medians in ms.")
    for peer in ("paddle", "onnxruntime"):
        if its_rows := [row for row in rows if peer in row.results]:
            print(f"\n{summary(its_rows)}")
    if any(row.results["scull"].fault for row in rows):
        sys.exit("error: Scull's output is wrong on some model")


if __name__ == "__main__":
    main()
