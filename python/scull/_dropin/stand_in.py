"""The stand-in for the `paddle` package: `inference`, and what its clients ask about devices."""

from __future__ import annotations

import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from types import ModuleType, SimpleNamespace
from typing import Any

from scull import _native, inference
from scull._dropin.absent import Finder, StandIn
from scull._native import PADDLE_VERSION
from scull.inference._predictor import PREDICTORS


class _CurrentDevice:
    """Only remembered: as in Paddle, a predictor runs where its `Config` says."""

    def __init__(self) -> None:
        self.chosen: str | None = None

    def get(self) -> str:
        return self.chosen or ("gpu:0" if _has_gpu() else "cpu")

    def set(self, device: str) -> None:
        if device != "cpu":
            device = f"gpu:{_ordinal(device)}"
        self.chosen = device


def _gpu_count() -> int:
    return len(_native.gpus())


def _has_gpu() -> bool:
    return _gpu_count() > 0


def _never(device_type: str = "") -> bool:
    return False


def _ordinal(device: int | str | None) -> int:
    match = re.fullmatch(r"gpu|(?:gpu:)?([0-9]+)", str(device or 0))
    if not match or int(match[1] or 0) >= _gpu_count():
        raise ValueError(f"no device {device!r}: there is the cpu, and {_gpu_count()} GPUs")
    return int(match[1] or 0)


def _gpu_name(device: int | str | None = None) -> str:
    ordinal = _ordinal(device)
    return _native.gpus()[ordinal][0]


def _gpu_capability(device: int | str | None = None) -> tuple[int, int]:
    ordinal = _ordinal(device)
    return _native.gpus()[ordinal][1]


def _wait(device: object = None) -> None:
    """Only a run on a caller's stream returns before it is done."""
    for predictor in list(PREDICTORS):
        predictor._native.synchronize()


def _nothing(*arguments: object) -> None:
    """Only Paddle's own tensors have a mode."""


@contextmanager
def _no_context() -> Iterator[None]:
    yield


def _no_grad(function: Any = None) -> Any:
    return function or _no_context()


def _try_import(module_name: str, err_msg: str | None = None) -> ModuleType:
    try:
        return import_module(module_name)
    except ImportError as cause:
        raise ImportError(err_msg or f"this needs the package '{module_name}'") from cause


def _modules() -> list[StandIn]:
    builds = {
        f"is_compiled_with_{part}": _never
        for part in ("cinn", "custom_device", "distribute", "ipu", "rocm", "xpu")
    }
    current = _CurrentDevice()
    common: dict[str, object] = {
        **builds,
        "is_compiled_with_cuda": _has_gpu,
        "get_device": current.get,
        "set_device": current.set,
    }
    cuda = StandIn(
        "paddle.device.cuda",
        device_count=_gpu_count,
        get_device_name=_gpu_name,
        get_device_capability=_gpu_capability,
        synchronize=_wait,
    )
    device = StandIn(
        "paddle.device",
        **common,
        cuda=cuda,
        get_available_device=lambda: [f"gpu:{ordinal}" for ordinal in range(_gpu_count())],
        get_all_custom_device_type=list,
        get_available_custom_device=list,
        synchronize=_wait,
    )
    major, minor, patch = PADDLE_VERSION.split(".")
    version = StandIn(
        "paddle.version",
        full_version=PADDLE_VERSION,
        major=major,
        minor=minor,
        patch=patch,
        rc="0",
        # Paddle's answer when it was built against neither, as Scull is.
        cuda=lambda: "False",
        cudnn=lambda: "False",
    )
    alone = SimpleNamespace(rank=0, local_rank=0, world_size=1, nranks=1, device_id=0, dev_id=0)
    distributed = StandIn(
        "paddle.distributed",
        get_rank=lambda: 0,
        get_world_size=lambda: 1,
        ParallelEnv=lambda: alone,
    )
    framework = StandIn("paddle.framework", use_pir_api=lambda: True)
    utils = StandIn("paddle.utils", try_import=_try_import)
    paddle = StandIn(
        "paddle",
        **common,
        __version__=PADDLE_VERSION,
        device=device,
        disable_signal_handler=_nothing,
        disable_static=_nothing,
        distributed=distributed,
        enable_static=_nothing,
        framework=framework,
        get_flags=inference.get_flags,
        inference=inference,
        no_grad=_no_grad,
        set_flags=inference.set_flags,
        utils=utils,
        version=version,
    )
    return [paddle, device, cuda, version, distributed, framework, utils]


def install() -> None:
    sys.modules.update({module.__name__: module for module in _modules()})
    sys.modules["paddle.inference"] = inference
    sys.meta_path.insert(0, Finder())
