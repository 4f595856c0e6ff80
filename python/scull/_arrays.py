"""Turns what callers pass into NumPy arrays."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from scull._errors import Error

# DLPack's device types that the CPU can read: plain, and pinned by CUDA or ROCm.
_HOST_MEMORY = (1, 3, 11)


def as_array(name: str, value: Any) -> NDArray[Any]:
    """The input `name` as an array, which shares its memory if it has any."""
    if isinstance(value, np.ndarray):
        return np.asarray(value)
    has_dlpack = hasattr(value, "__dlpack_device__")
    if has_dlpack and value.__dlpack_device__()[0] not in _HOST_MEMORY:
        raise Error(f"input '{name}' is in device memory: copy it to the host first", "input")
    try:
        return np.from_dlpack(value) if has_dlpack else np.asarray(value)
    except (BufferError, RuntimeError, TypeError, ValueError) as cause:
        raise Error(f"input '{name}' cannot be read as an array: {cause}", "input") from cause


def dense_array(name: str, value: Any) -> NDArray[Any]:
    """The same in row-major order and the machine's byte order."""
    array = as_array(name, value)
    dtype = array.dtype if array.dtype.isnative else array.dtype.newbyteorder("=")
    return array.astype(dtype, order="C", copy=False)
