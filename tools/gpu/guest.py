"""The stages that run Scull inside other programs, through its Python package and its C library."""

import json
import re
import sys
from concurrent.futures import ThreadPoolExecutor

from tools.gpu.session import BUNDLE, MODELS, PACKAGE, Session

TESTS = ["python/test_gpu.py", "python/test_torch.py", "test_arena.py", "test_c_api.py"]
TESTS += ["python/test_arithmetic.py", "python/test_independence.py"]
TESTS += ["python/test_submit.py", "python/test_precision.py", "python/test_resizing.py"]
TESTS += ["python/test_processing.py", "python/test_ocr.py"]


def guest(session: Session) -> None:
    """GPU tensors, streams and memory from Python, PyTorch and C++, and the arenas' sizes."""
    # pytest loses a folder's fixtures when its files are not named together.
    files = [BUNDLE / "tests" / name for name in sorted(TESTS)]
    # Verbose, so that the log of a run that is cut short names the tests that were under way.
    session.pytest("guest", *files, "-vv", "-n6", "-k", "gpu or torch", PYTHONPATH=PACKAGE)


def memory(session: Session) -> None:
    """The checks of soak.py and the one from Rust, side by side."""
    checks = ["shapes", "shapes --predictor", "bursts --shapes=300", "loads", "shrink"]
    soak = [sys.executable, str(BUNDLE / "scripts/soak.py"), "--device=gpu", f"--models={MODELS}"]
    checks = session.wanted(checks)
    test = [str(BUNDLE / "bin/memory-test"), "--ignored", "--nocapture", "--quiet"]
    variables = {"SCULL_TEST_MODELS": str(MODELS), "SCULL_TEST_DEVICE": "gpu"}
    with ThreadPoolExecutor(len(checks) + 1) as pool:
        from_rust = pool.submit(lambda: session.call(*test, **variables))
        lines = pool.map(
            lambda check: session.call(*soak, *check.split(), PYTHONPATH=PACKAGE), checks
        )
    if (output := from_rust.result()) is not None:
        if levels := re.search(r"from (\d+) to at most (\d+) MiB", output):
            session.note(
                "memory from Rust", {"from": int(levels[1]), "to": int(levels[2])}, "from", "to"
            )
        else:
            session.fail("the memory test from Rust measured nothing")
    for check, line in zip(checks, lines, strict=True):
        if line:
            rows = {name: row for name, row in json.loads(line).items() if isinstance(row, dict)}
            figures = {f"{name} {key}": mb for name, row in rows.items() for key, mb in row.items()}
            session.note(f"memory {check}", figures, *figures)


def embedding(session: Session) -> None:
    """Eight contexts beside one, tensors in place, and the effect of fast memory."""
    session.await_exports()
    script, models = BUNDLE / "benchmarks/gpu/embedding.py", ["resnet50", "ppocrv4-det"]
    output = session.call(sys.executable, script, *map(session.model, models), PYTHONPATH=PACKAGE)
    for figures in map(json.loads, (output or "").splitlines()):
        name = figures.pop("name")
        session.note(name, figures, *figures)
        if name == "contexts f16" and figures["ratio"] < 2:
            session.fail("eight contexts do not double one's throughput")
