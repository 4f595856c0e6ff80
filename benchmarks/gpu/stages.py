"""The stages of run.py that take times."""

import json
import re
import statistics
import tempfile
from concurrent.futures import ThreadPoolExecutor
from itertools import product
from pathlib import Path

import numpy as np

from benchmarks.f64 import MOST_ERROR_RATIO
from benchmarks.gpu.inputs import seeded_input
from benchmarks.gpu.peer import Peer
from benchmarks.ocr.lines import LEAST_SAME
from tools.gpu.session import F16, MODELS, PEER, SCULL, Session

MIN_COSINE = 0.999

# The fastest of PyTorch 2.11 eager and torch.compile, with and without max-autotune, each in a
# CUDA graph, recorded on an H100 in ms. The `peer` stage measures them afresh.
RECORDED_PEER_MS = {
    "resnet50:1": 0.368,
    "mobilenetv3_large_100:1": 0.356,
    "vit_base_patch16_224:1": 0.586,
    "bert:1": 0.601,
    "minilm:1": 0.221,
    "resnet50:64": 2.73,
    "vit_base_patch16_224:64": 6.17,
    "bert:32": 2.83,
}
# ONNX Runtime's CUDA provider on an H100, in ms from host to host and resident, by default and in
# f16. The `onnxruntime` stage measures them afresh.
RECORDED_ORT_MS = {
    "resnet50:1": {"f32": (1.36, 0.57), "f16": (1.64, 0.44)},
    "mobilenetv3_large_100:1": {"f32": (1.17, 0.40), "f16": (1.46, 0.35)},
    "vit_base_patch16_224:1": {"f32": (2.63, 1.34), "f16": (2.28, 1.05)},
    "bert:1": {"f32": (2.64, 1.21), "f16": (2.54, 0.88)},
    "minilm:1": {"f32": (1.42, 0.52), "f16": (1.28, 0.37)},
    "ppocrv4-det:1": {"f32": (4.95, 2.09), "f16": (5.32, 1.69)},
    "resnet50:64": {"f32": (14.1, 6.69), "f16": (11.0, 3.62)},
    "vit_base_patch16_224:64": {"f32": (25.9, 22.3), "f16": (17.9, 14.6)},
    "bert:32": {"f32": (7.83, 7.69), "f16": (5.01, 4.41)},
}
# Those that are also submitted, and run through Paddle's handles.
EVERY_WAY = ("resnet50:64", "ppocrv4-det:1")
# For each model, one usual shape and the ranges that shapes which never repeat are drawn from.
SHAPES = {
    "ppocrv4-det": ("1x3x960x736", "1x3x256..1088/32x256..1088/32"),
    "ppocrv4-rec": ("1x3x48x320", "1x3x48x100..1200"),
    "resnet50": ("1x3x224x224", "1x3x160..320x160..320"),
}


def usual_shape(case: str) -> str:
    name, batch = case.split(":")
    if name in SHAPES:
        return batch + SHAPES[name][0].removeprefix("1")
    return f"{batch}x128" if name in ("bert", "minilm") else f"{batch}x3x224x224"


def least_cosine(session: Session, case: str) -> float:
    """Between the outputs of f32 and of f16 with the tuned kernels, on seeded inputs."""
    name = case.split(":")[0]
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        np.save(folder / "x.npy", seeded_input(usual_shape(case)))
        run = [str(SCULL), "run", session.model(name), f"--input={folder}/x.npy", "--output"]
        # A single run uses tuned kernels only under exhaustive search, which accepts the choices
        # that the speed stage timed if they are marked as its own.
        timed = session.out / "tuning.json"
        choices = timed.read_text() if timed.exists() else ""
        (folder / "tuning.json").write_text(re.sub(r'"level": ?1', '"level": 2', choices))
        files = [f"--flag={kind}_autotune_file={folder}/tuning.json" for kind in ("conv", "matmul")]
        tuned = [*F16, *files, "--flag=cudnn_exhaustive_search=1"]
        session.call(*run, folder / "f32", "--device", "gpu")
        session.call(*run, folder / "f16", *tuned)
        cosines = []
        for file in (folder / "f16").glob("*.npy"):
            a, b = (np.load(path).astype("f8") for path in (file, folder / "f32" / file.name))
            lengths = np.linalg.norm(a, axis=-1) * np.linalg.norm(b, axis=-1)
            cosines.append(((a * b).sum(-1) / lengths).min())
        return float(np.min(cosines)) if cosines else float("nan")


def accuracy(session: Session) -> None:
    """The benchmark's models in f32 against f64, and in f16 against f32."""

    def f32_error(case: str) -> dict[str, float]:
        model = session.onnx_model(case.split(":")[0])
        return session.module("gpu.f32_error", model, usual_shape(case))

    wide = timed_cases(session) if "f32" in session.precisions else []
    narrow = session.wanted(list(RECORDED_PEER_MS)) if "f16" in session.precisions else []
    with ThreadPoolExecutor(len(wide) + 1) as pool:
        errors = pool.map(f32_error, wide)
        cosines = pool.map(lambda case: least_cosine(session, case), narrow)
    for case, figures in zip(wide, errors, strict=True):
        session.note(f"accuracy f32 {case}", figures, *figures)
        if figures and not figures["ratio"] <= MOST_ERROR_RATIO:
            session.fail(f"{case}: f32 has {figures['ratio']:.1f} times the plain error")
    for case, cosine in zip(narrow, cosines, strict=True):
        session.note(f"accuracy f16 {case}", {"cosine": cosine}, "cosine")
        if not cosine >= MIN_COSINE:
            session.fail(f"{case}: the cosine to f32 is {cosine}")


def peer(session: Session) -> None:
    """Times PyTorch, eager and compiled, which takes minutes. Not run by default."""
    with Peer(session, session.wanted(list(RECORDED_PEER_MS))) as cases:
        cases.compile()
        session.await_exports()
        cases.time()


def timed_cases(session: Session) -> list[str]:
    return session.wanted([*RECORDED_PEER_MS, "ppocrv4-det:1", "ppocrv4-rec:1"])


def peer_times(session: Session, case: str) -> dict[str, float]:
    """A peer's recorded time counts unless this run measured it at its best setting."""
    measured = session.results.get(f"peer {case}", {}).values()
    times = {"peer_ms": min(measured)} if measured else {}
    ort = session.results.get(f"onnxruntime f16 {case}", {})
    times["onnxruntime_ms"] = ort.get("resident_ms", RECORDED_ORT_MS[case]["f16"][1])
    if not measured or session.peer_mode != "max-autotune":
        times["recorded_peer_ms"] = RECORDED_PEER_MS[case]
    return times


def beside_baseline(session: Session, arguments: list[str]) -> dict[str, float]:
    """This build's times over those of --baseline: the better of two turns each."""
    if not session.baseline:
        return {}
    outputs = [session.call(binary, *arguments) for binary in (session.baseline, SCULL) * 2]
    reports = [json.loads(output or "{}") for output in outputs]
    best = [
        {key: min(report[f"{key}_ms"] for report in side) for key in ("resident", "median")}
        for side in (reports[::2], reports[1::2])
        if all("resident_ms" in report for report in reports)
    ]
    return {f"{key}_ratio": best[1][key] / best[0][key] for key in best[0]} if best else {}


def on_gpu(session: Session, case: str, precision: str) -> list[str]:
    model, shape = session.model(case.split(":")[0]), usual_shape(case)
    return [model, "--shape", shape, "--device=gpu", f"--precision={precision}", *session.tuning()]


def note_means(session: Session, name: str, ratios: dict[str, list[float]]) -> None:
    for group, values in ratios.items():
        means = {"models": len(values), "mean_speedup": statistics.geometric_mean(values)}
        means["least"] = min(values)
        session.note(f"{name} {group}", means, *means)


def speed(session: Session) -> None:
    """Repeated shapes by `scull bench`, in f16 beside the peers' measured or recorded times."""
    speedups: dict[str, list[float]] = {}
    for precision, case in product(session.precisions, timed_cases(session)):
        runs = "300" if case.endswith(":1") else "40"
        arguments = [*on_gpu(session, case, precision), "--runs", runs]
        figures = session.report("bench", *arguments, "-vv")
        figures |= beside_baseline(session, ["bench", *arguments, "--json"])
        if "resident_ms" in figures and case in RECORDED_PEER_MS and precision == "f16":
            peers = peer_times(session, case)
            figures |= peers | {"speedup": min(peers.values()) / figures["resident_ms"]}
            group = "batch 1" if case.endswith(":1") else "large batch"
            speedups.setdefault(group, []).append(figures["speedup"])
        shown = "resident_ms", "median_ms", "peer_ms", "recorded_peer_ms", "onnxruntime_ms"
        ratios = "speedup", "resident_ratio", "median_ratio"
        session.note(f"speed {precision} {case}", figures, *shown, *ratios)
    note_means(session, "speed f16", speedups)


def first_output(session: Session, runtime: str, precision: str, case: str) -> Path:
    return session.exports / f"{runtime} {precision} {case}.npy"


def onnxruntime(session: Session) -> None:
    """Times ONNX Runtime's CUDA provider, from `onnxruntime-gpu`. Not run by default."""
    for precision, case in product(session.precisions, session.wanted(list(RECORDED_ORT_MS))):
        model, shape = session.onnx_model(case.split(":")[0]), usual_shape(case)
        output = first_output(session, "onnxruntime", precision, case)
        figures = session.module("gpu.ort_peer", model, shape, precision, f"--output={output}")
        session.note(f"onnxruntime {precision} {case}", figures, *figures)


def calls(session: Session) -> None:
    """Whole calls from Python, beside ONNX Runtime's measured or else recorded times."""
    speedups: dict[str, list[float]] = {}
    for precision, case in product(session.precisions, session.wanted(list(RECORDED_ORT_MS))):
        ours, theirs = (first_output(session, n, precision, case) for n in ("scull", "onnxruntime"))
        arguments = [session.model(case.split(":")[0]), usual_shape(case), precision]
        arguments += [*session.tuning(), f"--output={ours}", *["--all"] * (case in EVERY_WAY)]
        if not (figures := session.module("gpu.calls", *arguments)):
            continue
        recorded = zip(("host_ms", "resident_ms"), RECORDED_ORT_MS[case][precision], strict=True)
        peer_ms = session.results.get(f"onnxruntime {precision} {case}") or dict(recorded)
        if theirs.exists():
            a, b = (np.load(path).astype("f8").ravel() for path in (ours, theirs))
            if not a @ b >= MIN_COSINE * np.linalg.norm(a) * np.linalg.norm(b):
                session.fail(f"{case} in {precision} differs from ONNX Runtime")
        if resident := session.results.get(f"speed {precision} {case}", {}).get("resident_ms"):
            figures["resident_ms"] = resident
            figures["allowed_ms"] = resident + 2 * figures["bus_ms"] + 0.03
        for way in ("host", "resident") if resident else ("host",):
            figures[f"{way}_speedup"] = ratio = peer_ms[f"{way}_ms"] / figures[f"{way}_ms"]
            speedups.setdefault(f"{precision} {way}", []).append(ratio)
        session.note(f"calls {precision} {case}", figures, *figures)
    note_means(session, "calls", speedups)


def pages(session: Session) -> None:
    """`rapidocr-paddle` on the .jpg files of --pages. Not run by default."""
    if session.pages and (figures := session.module("gpu.pages", session.pages)):
        session.note("pages", figures, *figures)
        if figures["differing"]:
            session.fail("the GPU reads other text than the CPU")


def ocr(session: Session) -> None:
    """`scull.ocr` with PP-OCRv6 on 10,000 of the pages in --pages. Not run by default."""
    models = [MODELS / f"ppocrv6-{kind}-onnx" for kind in ("det", "rec")]
    for precision, folder in product(session.precisions, filter(None, [session.pages])):
        count = "--pages=10000" if precision == "f16" else "--pages=2000"
        if not (figures := session.module("ocr.rate", folder, *models, precision, count)):
            continue
        session.note(f"ocr {precision}", figures, *figures)
        if figures["same"] < LEAST_SAME or figures["differing"]:
            session.fail("it reads other text than PaddleOCR, or than it did before")
        if any(
            figures[f"late_{it}_mb"] > 1.1 * figures[f"early_{it}_mb"] for it in ("host", "device")
        ):
            session.fail("its memory grows")


def profile(session: Session) -> None:
    """Each step's time, in the log. Not run by default."""
    for precision, case in product(session.precisions, timed_cases(session)):
        if output := session.call(SCULL, "profile", *on_gpu(session, case, precision), "--runs=5"):
            session.note(f"profile {precision} {case}", {"lines": output.count("\n")}, "lines")


def shapes(session: Session) -> None:
    """500 shapes that never repeat, against the same shapes warm, from host to host."""
    for name in session.wanted(list(SHAPES)):
        arguments = [session.model(name), "--shape", SHAPES[name][1], "--runs", "500", *F16]
        # Enough for a shape to get its graph from a full cache, and too few to start tuning.
        arguments.append("--warmup=12")
        shown = "median_ms", "p99_ms", "warm_median_ms", "median_over_warm", "p99_over_warm"
        session.note(f"shapes {name}", session.report("bench", *arguments), *shown, "arena_mb")


def startup(session: Session) -> None:
    """From load to first result, with an empty kernel cache and then a full one."""
    for name in session.wanted([*SHAPES, "bert"]):
        arguments = [session.model(name), "--shape", usual_shape(f"{name}:1"), "--runs", "20", *F16]
        with tempfile.TemporaryDirectory() as cache:
            for state in ("cold", "warm"):
                untuned = "--flag=cudnn_deterministic=1"
                caches = {"SCULL_CACHE_DIR": cache, "CUDA_CACHE_PATH": cache}
                figures = session.report("bench", *arguments, untuned, **caches)
                session.note(
                    f"startup {name} {state}", figures, "load_ms", "first_ms", "resident_ms"
                )


def attention(session: Session) -> None:
    """Attention over 8,192 tokens beside PyTorch, and the memory at half the length."""
    flops = 4 * 16 * 8192**2 * 64
    model = [session.model("attention"), *F16]
    for length in (4096, 8192):
        inputs = [f"--shape={name}=1x16x{length}x64" for name in "qkv"]
        figures = session.report("bench", *model, *inputs, "--runs=10", *session.tuning(), "-vv")
        if length == 8192 and "resident_ms" in figures:
            figures["tflops"] = flops / figures["resident_ms"] / 1e9
        session.note(f"attention {length}", figures, "resident_ms", "tflops", "arena_mb")
    if output := session.call(*PEER, "attention"):
        ms = json.loads(output)["eager_ms"]
        session.note("attention PyTorch", {"ms": ms, "tflops": flops / ms / 1e9}, "ms", "tflops")
