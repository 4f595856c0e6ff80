"""Runs the GPU tests and benchmarks of a bundle made by bundle.sh.

Needs NumPy and pytest with xdist; the benchmarks also need PyTorch, timm, transformers, onnx and
onnxscript. A summary is printed, and the details go to log.txt and results.json in --out.
"""

import argparse
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.gpu.peer import CHOICES
from benchmarks.gpu.sorting import sorting
from benchmarks.gpu.stages import (
    RECORDED_PEER_MS,
    accuracy,
    attention,
    calls,
    ocr,
    onnxruntime,
    pages,
    peer,
    profile,
    shapes,
    speed,
    startup,
)
from tools.gpu.checks import coverage, fallbacks, parity, races, random, sanitizer, tests
from tools.gpu.guest import embedding, guest, memory
from tools.gpu.session import BUNDLE, PEER, Session

CHECKS = [tests, parity, coverage, guest, memory, sanitizer, races, random]
BENCHMARKS = [peer, onnxruntime, speed, calls, profile, shapes, startup, attention, accuracy]
BENCHMARKS += [embedding, pages, ocr]
ON_REQUEST = ("peer", "onnxruntime", "profile", "pages", "ocr")
STAGES: dict[str, Callable[[Session], None]] = {
    s.__name__: s for s in [*CHECKS, *BENCHMARKS, sorting, fallbacks]
}


def main() -> None:
    stages = "\n".join(f"  {name:<11} {stage.__doc__}" for name, stage in STAGES.items())
    parser = argparse.ArgumentParser(
        description=f"{__doc__}\nStages:\n{stages}", formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("stages", nargs="*", metavar="STAGE", help="some of the above, or `all`")
    parser.add_argument("--out", type=Path, default=BUNDLE / "results")
    parser.add_argument("--exports", type=Path, default=BUNDLE / "exports", help="kept for reuse")
    parser.add_argument("--only", action="append", default=[], help="a part of a test or case name")
    parser.add_argument("--timeout", type=float, default=300, help="seconds for each command")
    parser.add_argument("--random-seconds", type=float, default=30, help="to start graphs for")
    parser.add_argument("--peer-mode", choices=["max-autotune", "default"], default="max-autotune")
    parser.add_argument(
        "--peer-wait", type=float, default=900, help="seconds for PyTorch to compile"
    )
    parser.add_argument("--peer-cache", type=Path, help=f"the {CHOICES} of an earlier run")
    parser.add_argument("--baseline", type=Path, help="another build's scull, to time beside")
    parser.add_argument("--pages", type=Path, help="a folder of pictures of text")
    parser.add_argument("--precision", action="append", choices=["f32", "f16"], help="to time")
    arguments = parser.parse_args()
    names = arguments.stages or [name for name in STAGES if name not in ON_REQUEST]
    names = list(STAGES) if names == ["all"] else names
    if unknown := set(names) - set(STAGES):
        parser.error(f"no stage named {', '.join(unknown)}")
    session = Session(arguments.out, arguments.exports, arguments.only, arguments.timeout)
    session.random_seconds, session.peer_mode = arguments.random_seconds, arguments.peer_mode
    session.peer_wait, session.peer_cache = arguments.peer_wait, arguments.peer_cache
    session.baseline, session.pages = arguments.baseline, arguments.pages
    session.precisions = arguments.precision or session.precisions
    for folder in (session.out, session.exports):
        folder.mkdir(parents=True, exist_ok=True)

    chosen = [stage for name, stage in STAGES.items() if name in names]
    models = {"attention", *(case.split(":")[0] for case in RECORDED_PEER_MS)}
    missing = [name for name in models if not Path(session.model(name)).exists()]
    idle = []
    # The export shares the cores with the checks and the peer's compilation, but no timing.
    with ThreadPoolExecutor(1) as background:
        if missing and set(chosen) & set(BENCHMARKS) - {pages, ocr}:
            session.export = background.submit(
                session.call, *PEER, "export", session.exports, *missing
            )
        for stage in chosen:
            if stage not in (*CHECKS, peer):
                session.await_exports()
            before = len(session.results), len(session.failures)
            stage(session)
            if before == (len(session.results), len(session.failures)):
                idle.append(stage.__name__)
    # A stage that was not named may have nothing to do: no case matches, or no model is bundled.
    may_be_idle = set(names if session.only else ["coverage"]) - set(arguments.stages)
    skipped = [name for name in idle if name in may_be_idle and session.results]
    for name in idle:
        if name not in skipped:
            session.fail(f"the stage {name} ran nothing")
    summary = f"{len(session.failures)} failures, {len(skipped)} stages skipped"
    print(summary + (f" ({', '.join(skipped)})" if skipped else "") + f"; details in {session.out}")
    raise SystemExit(bool(session.failures))


if __name__ == "__main__":
    main()
