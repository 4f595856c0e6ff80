"""Compares Scull's resizing with the format's own runtime, in each mode and for each pair of sizes.

Needs the scull package. For `paddle`, the Paddle that this Python has writes the models and runs
them: version 3 in PIR, and version 2 in the legacy format.
"""

import argparse
import functools
import itertools
import multiprocessing
import os
import re
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

import scull
from tools.harness.peers import Inputs, plain_peer

# A few roundings of a sum of values up to 1. The last bit of a position past 256 is more than this,
# and another nearest pixel is at least 1 / 700 away.
TOLERANCE = 1e-5
SCALES = (0.1, 0.29, 1 / 3, 0.57, 0.6, 0.7, 0.9, 0.999, 1.001, 1.1, 1.3, 1.5, 1.7, 2.0, 10 / 3, 7.0)
FIXED_PAIRS = ((640, 384), (14, 46), (600, 84), (3, 700), (700, 1), (9, 9), (663, 595), (26, 6))
MAPPINGS = """half_pixel pytorch_half_pixel asymmetric align_corners half_pixel_symmetric
    tf_half_pixel_for_nn tf_crop_and_resize""".split()  # noqa: SIM905

Pair = tuple[int, int]
Attributes = dict[str, Any]


@dataclass(frozen=True)
class Mode:
    """Resizes `axis` of an image with `axes` spatial axes. The others have size 1."""

    attributes: Attributes
    axes: int
    axis: int

    def shape(self, size: Any, other: Any = 1) -> list[Any]:
        return [size if axis == self.axis else other for axis in range(self.axes)]

    def __str__(self) -> str:
        settings = " ".join(f"{name}={value}" for name, value in self.attributes.items())
        return f"{settings} axis {self.axis} of {self.axes}"


@dataclass(frozen=True)
class Request:
    """How a model states its output's size. By default, both sizes are open."""

    fixed: Pair | None = None
    scale: float | None = None
    # For the axes of size 1: see `onnx_model`.
    other_scale: float = 1.0
    scale_is_data: bool = False

    def __str__(self) -> str:
        if self.scale:
            return f"scale {self.scale:.4g} beside {self.other_scale}"
        return "fixed sizes" if self.fixed else "scale as data" if self.scale_is_data else "sizes"


def onnx_modes() -> list[Mode]:
    roundings = ("round_prefer_floor", "round_prefer_ceil", "floor", "ceil")
    filters: list[Attributes] = [{"mode": "nearest", "nearest_mode": name} for name in roundings]
    filters += [{"mode": "linear"}, {"mode": "linear", "antialias": 1}, {"mode": "cubic"}]
    filters += [{"mode": "cubic", "antialias": 1, "cubic_coeff_a": -0.5}]
    modes = []
    for index, (own, mapping) in enumerate(itertools.product(filters, MAPPINGS)):
        # Every axis has the same arithmetic, so they take turns. Cubic filters need two.
        places = [(2, 0), (2, 1)] + [(1, 0), (3, 0), (3, 1), (3, 2)] * (own["mode"] != "cubic")
        attributes = own | {"coordinate_transformation_mode": mapping}
        # Far outside, the weights that remain cancel, and dividing by their sum magnifies rounding.
        may_exclude = own["mode"] == "cubic" or "antialias" in own
        if may_exclude and mapping in ("half_pixel", "align_corners"):
            attributes["exclude_outside"] = 1
        modes.append(Mode(attributes, *places[index % len(places)]))
    return modes


def onnx_model(modes: Sequence[Mode], request: Request, folder: Path) -> Path:
    """A scale that changes no size makes a copy, unless `other_scale` changes another."""
    import onnx
    import onnxruntime

    from tools.architectures.graph import Graph

    # It warns that a mapping is old.
    onnxruntime.set_default_logger_severity(3)
    graph, outputs = Graph("resizing"), []
    x = graph.input("x", "float32", [request.fixed[0] if request.fixed else "n"])
    target = graph.input("target", "float32" if request.scale_is_data else "int64", [1])
    target = graph.constant([request.fixed[1]], "int64") if request.fixed else target
    for mode in modes:
        image = graph.op("Reshape", x, graph.constant([1, 1, *mode.shape(-1)], "int64"))
        axes, region = [2 + mode.axis], [-0.1, 0.83]
        operands = [target] if request.scale_is_data else ["", target]
        if request.scale:
            axes, region = list(range(2, 2 + mode.axes)), mode.shape(-0.1, 0) + mode.shape(0.83)
            operands = [graph.constant(mode.shape(request.scale, request.other_scale))]
        operands.insert(0, graph.constant(region))
        outputs.append(graph.op("Resize", image, *operands, axes=axes, **mode.attributes))
    model = graph.model(dict.fromkeys(outputs))
    model.opset_import[0].version = 19
    onnx.save(model, folder / "model.onnx")
    return folder / "model.onnx"


def paddle_modes() -> list[Mode]:
    import paddle

    corners, centres = {"align_corners": True}, {"align_corners": False, "align_mode": 0}
    linear = (corners, centres, {"align_corners": False, "align_mode": 1})
    kinds: list[tuple[str, int, Sequence[dict[str, Any]]]]
    kinds = [("linear", 1, linear), ("bilinear", 2, linear), ("trilinear", 3, linear)]
    kinds += [(name, axes, (corners, centres)) for name, axes in (("nearest", 2), ("bicubic", 2))]
    is_legacy, modes = paddle.__version__.startswith("2."), []
    for method, axes, placings in [*kinds, ("nearest", 3, (corners, centres))]:
        names = [f"{method}_interp_v2"] if is_legacy else []
        names += [f"{method}_interp"] if not is_legacy or (method, axes) != ("nearest", 3) else []
        if method.startswith("bi") and hasattr(paddle._C_ops, "interp_antialias"):
            names.append("interp_antialias")
        for name, placing, axis in itertools.product(names, placings, range(axes)):
            modes.append(Mode({"operator": name, "interp_method": method} | placing, axes, axis))
    return modes + [Mode({"operator": "area"}, 2, axis) for axis in range(2)]


def paddle_resize(mode: Mode, image: Any, sizes: list[Any] | None, scales: list[float]) -> Any:
    """Paddle's Python functions refuse some of what its operators take."""
    import paddle

    own: dict[str, Any] = {"align_mode": 1} | mode.attributes
    if (operator := own.pop("operator")) == "area":
        return paddle.nn.functional.interpolate(image, sizes, mode="area")
    given = paddle.concat(sizes) if sizes else None
    if not paddle.__version__.startswith("2."):
        settings = [own[name] for name in ("interp_method", "align_corners", "align_mode")]
        apply = getattr(paddle._C_ops, operator)
        return apply(image, given, None, None, "NCHW", -1, -1, -1, scales, *settings)
    block = paddle.static.default_main_program().current_block()
    own |= {"scale": scales if operator.endswith("_v2") else scales[mode.axis]} if scales else {}
    inputs, result = {"X": image} | ({"OutSize": given} if sizes else {}), block.create_var()
    block.append_op(type=operator, inputs=inputs, outputs={"Out": result}, attrs=own)
    return result


def paddle_model(modes: Sequence[Mode], request: Request, folder: Path) -> Path:
    import paddle

    paddle.enable_static()
    with paddle.static.program_guard(program := paddle.static.Program()):
        inputs = [paddle.static.data("x", [request.fixed[0] if request.fixed else -1])]
        target, one = None, paddle.full([1], 1, "int32")
        if request.fixed:
            target = paddle.full([1], request.fixed[1], "int32")
        elif not request.scale:
            inputs.append(paddle.static.data("target", [1], "int64"))
            target = inputs[1].astype("int32")
        outputs = []
        for mode in modes:
            image = inputs[0].reshape([1, 1, *mode.shape(-1)])
            scales = mode.shape(request.scale, request.other_scale) if request.scale else []
            sizes = None if request.scale else mode.shape(target, one)
            outputs.append(paddle_resize(mode, image, sizes, scales))
        executor = paddle.static.Executor(paddle.CPUPlace())
        prefix = str(folder / "model")
        paddle.static.save_inference_model(prefix, inputs, outputs, executor, program=program)
    return next(path for path in folder.iterdir() if path.suffix in (".json", ".pdmodel"))


Writer = Callable[[Sequence[Mode], Request, Path], Path]
FORMATS: dict[str, tuple[Callable[[], list[Mode]], Writer]] = {
    "onnx": (onnx_modes, onnx_model),
    "paddle": (paddle_modes, paddle_model),
}


@dataclass(frozen=True)
class Job:
    model_format: str
    request: Request
    pairs: Sequence[Pair]
    modes: str
    device: str


def difference(actual: NDArray[Any], expected: NDArray[Any]) -> str | None:
    if actual.shape != expected.shape:
        return f"the shape is {list(actual.shape)}, not {list(expected.shape)}"
    errors = np.abs(actual - expected).ravel()
    if errors.max(initial=0) <= TOLERANCE:
        return None
    at = int(errors.argmax())
    return f"output {at} is {actual.flat[at]}, not {expected.flat[at]}"


@functools.cache
def open_gpu() -> scull.gpu.Gpu:
    """While this is held, the driver does not start afresh for each model."""
    return scull.gpu.Gpu()


def check(job: Job) -> tuple[int, list[str]]:
    """The number of results compared, and the first difference in each mode that has one."""
    listed, write = FORMATS[job.model_format]
    modes = [mode for mode in listed() if re.search(job.modes, str(mode))]
    # Areas take no scale.
    modes = [mode for mode in modes if not (job.request.scale and "area" in str(mode))]
    if not modes:
        return 0, []
    if job.device == "gpu":
        open_gpu()
    faults: dict[str, str] = {}
    # No two pixels are alike, and neighbours differ widely.
    most = max(size for size, _ in job.pairs)
    signal = (np.random.default_rng(0).permutation(most) / most).astype(np.float32)
    with tempfile.TemporaryDirectory() as folder:
        path = write(modes, job.request, Path(folder))
        (_, peer), model = plain_peer(path), scull.Model(path, device=job.device, threads=1)
        for size, output in job.pairs:
            target = np.array([output], np.int64)
            if job.request.scale_is_data:
                target = np.array([(output + size % 3 / 3) / size], np.float32)
            given: Inputs = {"x": signal[:size], "target": target}
            given = {port.name: given[port.name] for port in model.inputs}
            results = zip(modes, model.run(given).values(), peer(given), strict=True)
            for mode, actual, expected in results:
                if found := difference(np.asarray(actual), expected):
                    faults.setdefault(str(mode), f"{job.request}, {size} to {output}: {found}")
    return len(modes) * len(job.pairs), [f"{mode}, {fault}" for mode, fault in faults.items()]


def jobs(first: Job, largest: int, every: int) -> Iterator[Job]:
    sizes = range(1, largest + 1)
    for pair in FIXED_PAIRS:
        yield replace(first, request=Request(fixed=pair), pairs=[pair])
    for scale, other in itertools.product(SCALES, (1.0, 2.0)):
        kept = [size for size in sizes if size * min(scale, other) > 1.001]
        pairs = [(size, int(size * scale)) for size in kept[:12] + kept[12::every]]
        yield replace(first, request=Request(scale=scale, other_scale=other), pairs=pairs)
    pairs = list(itertools.product(sizes, sizes))[::every]
    for start in range(0, len(pairs), 10_000):
        yield replace(first, pairs=pairs[start : start + 10_000])
        if first.model_format == "onnx":
            request = Request(scale_is_data=True)
            yield replace(first, request=request, pairs=pairs[start : start + 10_000])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("format", choices=FORMATS)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--largest", type=int, default=700)
    parser.add_argument("--every", type=int, default=1, help="takes only one pair in so many")
    parser.add_argument("--modes", default="", help="a regular expression for their attributes")
    parser.add_argument("--jobs", type=int, default=len(os.sched_getaffinity(0)))
    options = parser.parse_args()
    os.environ |= {"GLOG_minloglevel": "2", "OMP_NUM_THREADS": "1"}
    first, total, failed = Job(options.format, Request(), [], options.modes, options.device), 0, 0
    with ProcessPoolExecutor(options.jobs, multiprocessing.get_context("spawn")) as pool:
        for count, faults in pool.map(check, jobs(first, options.largest, options.every)):
            print(*faults, sep="\n", end="\n" * bool(faults), flush=True)
            total, failed = total + count, failed + len(faults)
    print(f"{total} results compared, {failed} faults")
    sys.exit(bool(failed))


if __name__ == "__main__":
    main()
