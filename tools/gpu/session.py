"""What the stages of run.py share: the bundle's paths, the log and the results."""

import json
import os
import re
import subprocess
import sys
import time
from concurrent.futures import Future
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

BUNDLE = Path(__file__).resolve().parents[2]
SCULL, MODELS = BUNDLE / "bin/scull", BUNDLE / "models"
PEER = [sys.executable, str(BUNDLE / "benchmarks/gpu/torch_peer.py")]
F16 = ["--device", "gpu", "--precision", "f16"]
# For a process that imports the bundle's Python package, or its modules.
PACKAGE = os.pathsep.join([str(BUNDLE / "python"), str(BUNDLE), os.environ.get("PYTHONPATH", "")])


def bundled() -> list[str]:
    """The paths that bundle.sh put in the models' folder."""
    return (MODELS / "bundled.txt").read_text().splitlines()


@dataclass
class Session:
    out: Path
    exports: Path
    only: list[str]
    timeout: float
    random_seconds: float = 0
    peer_mode: str = "max-autotune"
    peer_wait: float = 0
    peer_cache: Path | None = None
    baseline: Path | None = None
    pages: Path | None = None
    precisions: list[str] = field(default_factory=lambda: ["f32", "f16"])
    export: Future[str | None] | None = None
    results: dict[str, Any] = field(default_factory=dict)
    failures: list[str] = field(default_factory=list)

    def call(self, *parts: str | Path, **variables: str) -> str | None:
        """The command's output, or None after noting its failure."""
        command, start = [str(part) for part in parts], time.monotonic()
        limited = ["timeout", "-s", "KILL", str(self.timeout), *command]
        environment = os.environ | variables
        done = subprocess.run(limited, capture_output=True, text=True, env=environment, check=False)
        title = f"{' '.join(command)}: exit {done.returncode} in {time.monotonic() - start:.1f} s"
        with (self.out / "log.txt").open("a") as log:
            log.write(f"$ {title}\n{done.stderr}{done.stdout}\n")
        if done.returncode != 0:
            self.fail(f"{title}\n{(done.stdout + done.stderr)[-400:]}")
        return done.stdout if done.returncode == 0 else None

    def pytest(self, name: str, *arguments: str | Path, **variables: str) -> None:
        """Notes how many tests passed and were skipped. It is a failure if none passed."""
        options = [f"--scull={SCULL}", f"--models={MODELS}", "--device=gpu", "-q"]
        options += [f"--require={path}" for path in bundled()]
        output = self.call(sys.executable, "-m", "pytest", *arguments, *options, **variables)
        if output is not None:
            found = re.findall(r"(\d+) (passed|skipped)", output.splitlines()[-1])
            counts = {"passed": 0, "skipped": 0} | {kind: int(count) for count, kind in found}
            self.note(name, counts, *counts)
            if not counts["passed"]:
                self.fail(f"{name}: every test was skipped")

    def fail(self, message: str) -> None:
        self.failures.append(message)
        print(f"FAILED {message}", flush=True)

    def report(self, *arguments: str | Path, **variables: str) -> dict[str, Any]:
        output = self.call(SCULL, *arguments, "--json", **variables)
        return json.loads(output) if output else {}

    def module(self, name: str, *arguments: str | Path) -> dict[str, Any]:
        """What a module of `benchmarks` reports."""
        command = [sys.executable, "-m", f"benchmarks.{name}"]
        output = self.call(*command, *arguments, PYTHONPATH=PACKAGE)
        return json.loads(output.splitlines()[-1]) if output else {}

    def note(self, name: str, figures: dict[str, Any], *shown: str) -> None:
        self.results[name] = figures
        (self.out / "results.json").write_text(json.dumps(self.results, indent=1))
        cells = (f"{key} {figures[key]:.6g}" for key in shown if key in figures)
        print(f"{name:<38}", "  ".join(cells), flush=True)

    def wanted(self, names: list[str]) -> list[str]:
        return [name for name in names if not self.only or any(part in name for part in self.only)]

    def await_exports(self) -> None:
        if self.export:
            self.export.result()

    def model(self, name: str) -> str:
        return str(MODELS / name if name.startswith("ppocr") else self.exports / f"{name}.onnx")

    def onnx_model(self, name: str) -> str:
        is_paddles = name.startswith("ppocr")
        return str(MODELS / f"{name}-onnx/model.onnx") if is_paddles else self.model(name)

    def tuning(self) -> list[str]:
        """Flags that share one tuning file, so that a profile shows the kernels that were timed."""
        settings = [f"file={self.out / 'tuning.json'}", "file_writeback=1"]
        return [
            f"--flag={kind}_autotune_{item}" for kind in ("conv", "matmul") for item in settings
        ]
