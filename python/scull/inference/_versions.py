"""The version calls."""

from __future__ import annotations

from scull._native import VERSION_TEXT


def get_version() -> str:
    return VERSION_TEXT


def get_trt_compile_version() -> tuple[int, int, int]:
    """Zeros, as from a Paddle without TensorRT."""
    return (0, 0, 0)


def get_trt_runtime_version() -> tuple[int, int, int]:
    """Zeros, as from a Paddle without TensorRT."""
    return (0, 0, 0)
