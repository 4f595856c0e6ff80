"""Turns what callers pass into NumPy arrays."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from scull._errors import Error

# DLPack's device types that the CPU can read: plain, and pinned by CUDA or ROCm.
_HOST_MEMORY = (1, 3, 11)


def is_on_gpu(value: Any) -> bool:
    if isinstance(value, np.ndarray) or not hasattr(value, "__dlpack_device__"):
        return False
    return value.__dlpack_device__()[0] not in _HOST_MEMORY


def as_array(name: str, value: Any) -> NDArray[Any]:
    """The input `name` as an array, which shares its memory if it has any."""
    if isinstance(value, np.ndarray):
        return np.asarray(value)
    if is_on_gpu(value):
        raise Error(f"input '{name}' is in device memory: copy it to the host first", "input")
    try:
        return np.from_dlpack(value) if hasattr(value, "__dlpack_device__") else np.asarray(value)
    except (BufferError, RuntimeError, TypeError, ValueError) as cause:
        raise Error(f"input '{name}' cannot be read as an array: {cause}", "input") from cause


def as_input(name: str, value: Any) -> Any:
    """As `as_array`, but a tensor on a GPU stays as it is."""
    return value if is_on_gpu(value) else as_array(name, value)


def as_output(name: str, value: Any) -> NDArray[Any]:
    """The caller's tensor for the output `name`, as an array on the same memory."""
    if is_on_gpu(value):
        raise Error(f"output '{name}' is in device memory, and the model is not", "input")
    if not hasattr(value, "__dlpack_device__"):
        raise TypeError(f"output '{name}' needs an array, not {type(value).__name__}")
    try:
        return np.from_dlpack(value)
    except (BufferError, RuntimeError, TypeError, ValueError) as cause:
        raise Error(f"output '{name}' cannot be written as an array: {cause}", "input") from cause


def _as_declared(name: str, numbers: NDArray[Any], declared: str) -> NDArray[Any]:
    """Floats may round. Any other type must hold the numbers exactly."""
    dtype = np.dtype(declared)
    with np.errstate(invalid="ignore"):
        array = numbers.astype(dtype)
    if dtype.kind != "f" and not np.array_equal(array, numbers):
        raise Error(f"input '{name}' has a number that {declared} cannot hold", "input")
    return array


def dense_array(name: str, value: Any, declared: str | None = None) -> NDArray[Any]:
    """An input in row-major order and the machine's byte order.

    Python's own numbers, and lists of them, have no width, and so take the `declared` type.
    """
    array = as_array(name, value)
    is_plain = type(value) in (list, tuple, int, float, bool) and array.dtype.kind in "biuf"
    if is_plain and declared and declared != "bfloat16":
        array = _as_declared(name, array, declared)
    dtype = array.dtype if array.dtype.isnative else array.dtype.newbyteorder("=")
    return array.astype(dtype, order="C", copy=False)
