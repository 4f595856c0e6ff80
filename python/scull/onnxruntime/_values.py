"""Tensors on either device, and their types."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from scull import gpu
from scull._arrays import is_on_gpu
from scull._errors import Error
from scull.onnxruntime._errors import InvalidArgument, failure, refusal, translated

# By NumPy's name: ONNX's number and name.
TYPES = {
    "float32": (1, "float"),
    "uint8": (2, "uint8"),
    "int8": (3, "int8"),
    "uint16": (4, "uint16"),
    "int16": (5, "int16"),
    "int32": (6, "int32"),
    "int64": (7, "int64"),
    "bool": (9, "bool"),
    "float16": (10, "float16"),
    "float64": (11, "double"),
    "uint32": (12, "uint32"),
    "uint64": (13, "uint64"),
    "bfloat16": (16, "bfloat16"),
}
_BY_NUMBER = {number: name for name, (number, _) in TYPES.items()}


def _type_name(element_type: Any) -> str:
    """Of a NumPy type or of ONNX's number."""
    is_number = isinstance(element_type, int)
    name = _BY_NUMBER.get(element_type, "") if is_number else np.dtype(element_type).name
    if name not in TYPES:
        raise refusal(f"the element type {element_type}")
    return name


def _carrier(dtype: str) -> str:
    return "uint16" if dtype == "bfloat16" else dtype


def gpu_named(device_type: str, device_id: int) -> gpu.Gpu | None:
    if device_type == "cpu":
        return None
    if device_type not in ("cuda", "gpu"):
        raise refusal(f"the device '{device_type}'")
    try:
        return gpu.Gpu(device_id)
    except Error as error:
        raise translated(error) from None


class OrtDevice:
    def __init__(self, name: str, ordinal: int) -> None:
        self._name, self._ordinal = name, ordinal

    @staticmethod
    def make(ort_device_name: str, device_id: int, vendor_id: int = -1) -> OrtDevice:
        return OrtDevice(ort_device_name, device_id)

    def device_id(self) -> int:
        return self._ordinal

    def device_type(self) -> int:
        return int(self._name != "cpu")


class OrtValue:
    """A dense tensor. On the host it shares its array's memory."""

    def __init__(self, data: NDArray[Any] | gpu.Tensor, dtype: str | None = None) -> None:
        self._data = data
        self._dtype = dtype or (
            data.dtype if isinstance(data, gpu.Tensor) else _type_name(data.dtype)
        )

    @classmethod
    def ortvalue_from_numpy(
        cls,
        numpy_obj: NDArray[Any],
        /,
        device_type: str = "cpu",
        device_id: int = 0,
        vendor_id: int = -1,
    ) -> OrtValue:
        device, array = gpu_named(device_type, device_id), np.asarray(numpy_obj, order="C")
        return cls(device.from_host(array) if device else array)

    @classmethod
    def ortvalue_from_numpy_with_onnx_type(
        cls, data: NDArray[Any], /, onnx_element_type: int
    ) -> OrtValue:
        dtype = _type_name(onnx_element_type)
        if np.dtype(_carrier(dtype)).itemsize != data.itemsize:
            raise failure(InvalidArgument, f"{data.dtype} and {dtype} differ in size")
        return cls(np.asarray(data, order="C").view(_carrier(dtype)), dtype)

    @classmethod
    def ortvalue_from_shape_and_type(
        cls,
        shape: Sequence[int],
        element_type: Any,
        device_type: str = "cpu",
        device_id: int = 0,
        vendor_id: int = -1,
    ) -> OrtValue:
        device, dtype = gpu_named(device_type, device_id), _type_name(element_type)
        return cls(
            device.zeros(shape, dtype) if device else np.zeros(shape, _carrier(dtype)), dtype
        )

    @classmethod
    def from_dlpack(cls, data: Any, /) -> OrtValue:
        return cls(gpu.from_dlpack(data) if is_on_gpu(data) else np.from_dlpack(data))

    @classmethod
    def _at(
        cls, device: gpu.Gpu | None, element_type: Any, shape: Sequence[int], address: int
    ) -> OrtValue:
        """The caller's memory, which it must keep alive."""
        dtype, sizes = _type_name(element_type), [*map(int, shape)]
        if min(sizes, default=0) < 0 or not (address or 0 in sizes):
            raise failure(InvalidArgument, f"no tensor of shape {sizes} lies at {address}")
        if 0 in sizes:
            return cls(
                device.zeros(sizes, dtype) if device else np.empty(sizes, _carrier(dtype)), dtype
            )
        if device:
            return cls(device._borrow(address, sizes, dtype))
        carrier = np.dtype(_carrier(dtype))
        memory = (ctypes.c_char * (math.prod(sizes) * carrier.itemsize)).from_address(address)
        return cls(np.frombuffer(memoryview(memory), carrier).reshape(sizes), dtype)

    def data_ptr(self) -> int:
        return self._data._address if isinstance(self._data, gpu.Tensor) else self._data.ctypes.data

    def device_name(self) -> str:
        return "cuda" if isinstance(self._data, gpu.Tensor) else "cpu"

    def shape(self) -> list[int]:
        return [*self._data.shape]

    def data_type(self) -> str:
        return f"tensor({TYPES[self._dtype][1]})"

    def element_type(self) -> int:
        return TYPES[self._dtype][0]

    def tensor_size_in_bytes(self) -> int:
        return math.prod(self._data.shape) * np.dtype(_carrier(self._dtype)).itemsize

    def has_value(self) -> bool:
        return True

    def is_tensor(self) -> bool:
        return True

    def is_sparse_tensor(self) -> bool:
        return False

    def is_tensor_sequence(self) -> bool:
        return False

    def numpy(self) -> NDArray[Any]:
        return self._data.numpy() if isinstance(self._data, gpu.Tensor) else self._data

    def update_inplace(self, data: NDArray[Any] | OrtValue) -> None:
        source = data if isinstance(data, OrtValue) else OrtValue.ortvalue_from_numpy(data)
        if (source._dtype, math.prod(source.shape())) != (self._dtype, math.prod(self.shape())):
            raise failure(
                InvalidArgument, "update_inplace needs a tensor of the same type and size"
            )
        if not isinstance(self._data, gpu.Tensor):
            self._data[...] = source.numpy().reshape(self._data.shape)
        elif isinstance(source._data, gpu.Tensor) and source.shape() == self.shape():
            self._data.copy_from(source._data)
        else:
            self._data.copy_from(self._data.gpu.from_host(source.numpy().reshape(self._data.shape)))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        array = self.numpy()
        return array.astype(dtype or array.dtype, copy=bool(copy))

    def __dlpack__(self, **options: Any) -> Any:
        return self._data.__dlpack__(**options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return self._data.__dlpack_device__()


def copy_tensors(src: Sequence[OrtValue], dst: Sequence[OrtValue], stream: object = None) -> None:
    if len(src) != len(dst):
        raise failure(InvalidArgument, "copy_tensors needs as many targets as sources")
    for source, target in zip(src, dst):
        target.update_inplace(source)
