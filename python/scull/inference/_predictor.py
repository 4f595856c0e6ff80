"""Predictors and the handles to their tensors."""

from __future__ import annotations

import math
import operator
import warnings
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, overload

import numpy as np
from numpy.typing import NDArray

from scull import _native, gpu
from scull._arrays import as_input
from scull._errors import Error
from scull._native import OFFSETS_SUFFIX, Copies
from scull.inference._config import Config
from scull.inference._staging import CLONE_ADVICE, Arrays, Lods, Staging, Value
from scull.inference._types import DataType


class Array(np.ndarray[Any, Any]):
    """A NumPy array in the places where Paddle gives a `paddle.Tensor`."""

    def numpy(self) -> NDArray[Any]:
        return np.asarray(self)


Hook = Callable[[str, str, Any], object]

# A run on a caller's stream may still be in progress after it returns.
PREDICTORS: weakref.WeakSet[Predictor] = weakref.WeakSet()
# Below this size the allocator reuses memory well, and is quicker.
_LARGE_BYTES = 1 << 16


def _as_paddles(array: Any) -> Any:
    return array.view(Array) if isinstance(array, np.ndarray) else array


class Tensor:
    """One of a predictor's inputs or outputs, from `get_input_handle` or `get_output_handle`."""

    def __init__(
        self, staging: Staging, name: str, dtype: str, copies: Copies, *, is_input: bool
    ) -> None:
        self._staging = staging
        self._name = name
        self._dtype = dtype
        self._is_input = is_input
        self._copies = copies

    def _copy(self, array: NDArray[Any]) -> NDArray[Any]:
        copy = self._copies.copy(array) if array.nbytes >= _LARGE_BYTES else None
        return np.array(array, order="C") if copy is None else copy

    def _value(self) -> Value | None:
        return (self._staging.input if self._is_input else self._staging.output)(self._name)

    def _input_name(self) -> str:
        if not self._is_input:
            raise Error(f"'{self._name}' is an output, which only a run can set", "input")
        return self._name

    def reshape(self, shape: Sequence[int] | int) -> None:
        """Sets the shape, and keeps the data if it fits. `copy_from_cpu` does not need this."""
        sizes = tuple(map(operator.index, shape if isinstance(shape, Iterable) else [shape]))
        if min(sizes, default=0) < 0:
            raise Error(f"input '{self._name}' cannot have the shape {list(sizes)}", "input")
        before = self._value()
        old_sizes, old = (before.shape, before.array) if before else ((0,), None)
        if sizes != old_sizes:
            fits = math.prod(old_sizes) == math.prod(sizes) and hasattr(old, "reshape")
            array = old.reshape(sizes) if fits and old is not None else None
            self._staging.reshape(self._input_name(), before, sizes, array)

    def copy_from_cpu(self, data: NDArray[Any]) -> None:
        if not isinstance(data, np.ndarray):
            raise TypeError(f"copy_from_cpu takes a NumPy array, not {type(data).__name__}")
        name = self._input_name()
        if data.nbytes >= _LARGE_BYTES:
            self._staging.release(name)
        self._staging.fill(name, data.shape, self._copy(data), [])

    def share_external_data(self, data: Any) -> None:
        """Makes runs read a NumPy array or a DLPack tensor, on a GPU too, without a copy."""
        shared = data._filled() if isinstance(data, Tensor) else data
        name, array = self._input_name(), as_input(self._name, shared)
        self._staging.fill(name, (*array.shape,), array, [])

    def share_external_data_by_ptr_name(self, *arguments: object) -> None:
        """Refused: Scull does not read another process's device memory."""
        raise Error(
            "Tensor.share_external_data_by_ptr_name is not supported: use share_external_data",
            "unsupported",
        )

    def _filled(self) -> Any:
        staging, name = self._staging, self._name
        value = staging.input(name) if self._is_input else staging.output(name, takes=True)
        if value is None or value.array is None:
            remedy = "copy_from_cpu" if self._is_input else "run"
            where = f" on this thread, or {CLONE_ADVICE}" if staging.is_shared else ""
            raise Error(f"'{name}' holds no data yet: call {remedy} first{where}", "input")
        return value.array

    def copy_to_cpu(self) -> NDArray[Any]:
        array = self._filled()
        if isinstance(array, np.ndarray):
            return self._copy(array)
        return self._copies.download(gpu.from_dlpack(array))

    def __dlpack_device__(self) -> Any:
        value = self._value()
        return (
            value.array if value and value.array is not None else self._filled()
        ).__dlpack_device__()

    def __dlpack__(self, **options: Any) -> Any:
        """Shares the data where it lies, as for `torch.from_dlpack(handle)`."""
        return self._filled().__dlpack__(**options)

    def shape(self) -> list[int]:
        value = self._value()
        return list(value.shape) if value else [0]

    def type(self) -> DataType:
        """The type that the model declares."""
        if self._dtype.upper() not in DataType.__members__:
            raise Error(f"'{self._name}' holds {self._dtype}, which has no DataType", "unsupported")
        return DataType[self._dtype.upper()]

    def set_lod(self, lod: Iterable[Iterable[int]]) -> None:
        """Attaches the offsets at which sequences start, for a model's sequence operators."""
        levels = [[operator.index(offset) for offset in level] for level in lod]
        if self._is_input:
            self._staging.fill(self._name + OFFSETS_SUFFIX, (), None, levels)
        elif output := self._value():
            output.lod = levels

    def lod(self) -> list[list[int]]:
        offsets = self._name + OFFSETS_SUFFIX
        value = self._staging.input(offsets) if self._is_input else self._value()
        return [list(level) for level in value.lod] if value else []


class Predictor:
    """A model with handles to its inputs and outputs. Threads may share one."""

    def __init__(self, config: Config) -> None:
        if not isinstance(config, Config):
            raise TypeError(f"a predictor is made from a Config, not {type(config).__name__}")
        native, warning = _native.Predictor.load(config._native)
        if warning:
            warnings.warn(warning, RuntimeWarning, stacklevel=2)
        self._start(native, _native.Config(config._native))

    def _start(self, native: _native.Predictor, lender: object) -> None:
        self._native = native
        # Keeps the stream of a library that would destroy it.
        self._lender = lender
        self._staging = staging = Staging()
        self._inputs, self._outputs = (
            [Tensor(staging, *port[:2], native.copies(role), is_input=role) for port in ports]
            for role, ports in ((True, native.inputs()), (False, native.outputs()))
        )
        self._input_hooks: list[Hook] = []
        self._output_hooks: list[Hook] = []
        PREDICTORS.add(self)

    def clone(self, stream: object = None) -> Predictor:
        """A predictor with tensors and hooks of its own, on the same copy of the weights."""
        other = Predictor.__new__(Predictor)
        other._start(self._native.clone_on(stream), self._lender if stream is None else stream)
        return other

    def set_exec_stream(self, stream: object) -> None:
        """Changes the stream between runs. `None` is its own, on which it waits for each run."""
        self._native.set_stream(stream)
        self._lender = stream

    def get_input_names(self) -> list[str]:
        return [handle._name for handle in self._inputs]

    def get_output_names(self) -> list[str]:
        return [handle._name for handle in self._outputs]

    def get_input_handle(self, name: str) -> Tensor:
        return self._inputs[self._native.input_position(name)]

    def get_output_handle(self, name: str) -> Tensor:
        return self._outputs[self._native.output_position(name)]

    @overload
    def run(self) -> None: ...

    @overload
    def run(self, inputs: Sequence[Any]) -> list[Any]: ...

    def run(self, inputs: Sequence[Any] | None = None) -> list[Any] | None:
        """Runs on what the handles hold, or from a list of arrays to a list of arrays."""
        if inputs is not None:
            return self._run_list(inputs)
        self._staging.run(self._execute)
        return None

    def _run_list(self, inputs: Sequence[Any]) -> list[Any]:
        # Both have a length and can be walked, which would give names or rows as the inputs.
        if isinstance(inputs, (Mapping, np.ndarray)):
            raise TypeError(f"run takes a list of arrays, not {type(inputs).__name__}")
        if len(inputs) != len(self._inputs):
            raise Error(f"the model takes {len(self._inputs)} inputs, found {len(inputs)}", "input")
        named = zip(self.get_input_names(), inputs)
        given = {name: as_input(name, value) for name, value in named}
        outputs = self._staging.run(self._execute, given)
        return [_as_paddles(outputs[name]) for name in self.get_output_names()]

    def _execute(self, inputs: Arrays, lods: Lods) -> tuple[Arrays, Lods]:
        for hook in self._input_hooks:
            for name, array in inputs.items():
                hook("feed", name, _as_paddles(array))
        outputs, lods = self._native.run(inputs, lods)
        for hook in self._output_hooks:
            for name, array in outputs.items():
                hook("fetch", name, _as_paddles(array))
        return outputs, lods

    def register_input_hook(self, hook: Hook) -> None:
        """Calls `hook("feed", name, array)` for each of the model's inputs, before each run."""
        self._input_hooks.append(hook)

    def register_output_hook(self, hook: Hook) -> None:
        """Calls `hook("fetch", name, array)` for each of the model's outputs, after each run."""
        self._output_hooks.append(hook)

    def clear_intermediate_tensor(self) -> None:
        """Has no effect: a run leaves none behind."""

    def try_shrink_memory(self) -> int:
        """Frees idle working memory and gives the bytes. Repeated, it keeps a small arena."""
        freed = self._native.try_shrink()
        if freed:
            for handle in (*self._inputs, *self._outputs):
                handle._copies.shrink()
        return freed


def create_predictor(config: Config) -> Predictor:
    return Predictor(config)


class PredictorPool:
    """Predictors that share one copy of the weights."""

    def __init__(self, config: Config, size: int) -> None:
        if size < 1:
            raise ValueError(f"a pool needs at least 1 predictor, found {size}")
        first = Predictor(config)
        self._predictors = [first, *(first.clone() for _ in range(size - 1))]

    def retrieve(self, index: int) -> Predictor:
        if not 0 <= index < len(self._predictors):
            raise ValueError(f"the pool has {len(self._predictors)} predictors, so none is {index}")
        return self._predictors[index]
