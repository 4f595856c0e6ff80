"""The benchmark's results, and their Markdown tables."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field

TITLES = {
    "scull": "Scull",
    "onnxruntime": "ONNX Runtime",
    "openvino": "OpenVINO",
    "paddle": "Paddle + oneDNN",
}


@dataclass
class Result:
    """One runtime on one workload. With no rounds, `status` says why."""

    status: str = "timed"
    version: str = ""
    fault: str | None = None
    rounds: list[dict[str, float]] = field(default_factory=list)

    @property
    def median_ms(self) -> float:
        return statistics.median(figures["median_ms"] for figures in self.rounds)


@dataclass
class Row:
    workload: str
    shape: str
    threads: int
    results: dict[str, Result]

    def speedup(self, peers: Sequence[str]) -> float | None:
        """The time of the fastest of `peers` over Scull's."""
        timed = {name: result.median_ms for name, result in self.results.items() if result.rounds}
        times = [timed[peer] for peer in peers if peer in timed]
        return min(times) / timed["scull"] if times and "scull" in timed else None


def table(header: Sequence[str], lines: Sequence[Sequence[str]]) -> str:
    rule = ["---", "---"] + ["---:"] * (len(header) - 2)
    return "\n".join(f"| {' | '.join(cells)} |" for cells in (header, rule, *lines))


def time_cell(result: Result) -> str:
    if not result.rounds:
        return result.status
    return f"{result.median_ms:.2f}" + (" (differs)" if result.fault else "")


def start_cell(result: Result) -> str:
    if not result.rounds:
        return result.status
    first = result.rounds[0]
    return f"{first['load_ms'] + first['first_ms']:.0f} ms, {first['peak_mb']:.0f} MB"


def ratio_cell(ratio: float | None) -> str:
    return "-" if ratio is None else f"{ratio:.2f}x"


def markdown(rows: Sequence[Row], method: str) -> str:
    runtimes = list(rows[0].results)
    peers = [name for name in runtimes if name != "scull"]
    header = ["Model", "Input", "Threads", *(TITLES[name] for name in runtimes)]
    times, starts, faults, versions = [], [], [], {}
    for row in rows:
        lead = [row.workload, row.shape, str(row.threads)]
        ratios = row.speedup(["onnxruntime"]), row.speedup(peers)
        times.append([*lead, *map(time_cell, row.results.values()), *map(ratio_cell, ratios)])
        starts.append([*lead, *map(start_cell, row.results.values())])
        for name, result in row.results.items():
            if result.version:
                versions[name] = f"{TITLES[name]} {result.version}"
            if result.fault:
                reason = result.fault.partition("\n")[0]
                faults.append(f"- {TITLES[name]}, {row.workload}, {row.threads} threads: {reason}")
    parts = [
        f"{method} {', '.join(versions.values())}.",
        "Times in ms. A speed-up is the peer's time over Scull's: above 1, Scull is faster.",
        table([*header, "Speed-up on ONNX Runtime", "On the fastest peer"], times),
        "From load to first result, and peak memory beyond what was held before the load:",
        table(header, starts),
        "\n".join(faults),
    ]
    return "\n\n".join(filter(None, parts))
