"""A loaded model. NumPy is not imported here, so that the `scull` command starts without it."""

from __future__ import annotations

import operator
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Union

from scull import _native
from scull._context import Arrays, Context, as_dict
from scull._errors import Error
from scull._pending import Pending
from scull._processing import Preparation, Reduction

Source = Union[str, "os.PathLike[str]", bytes, bytearray, memoryview]
FlagValue = Union[bool, int, float, str, "os.PathLike[str]"]


class TensorInfo(NamedTuple):
    """One of a model's inputs or outputs. A size that varies is `None`, as is an unknown rank."""

    name: str
    dtype: str
    shape: tuple[int | None, ...] | None


def _count(threads: int) -> int:
    if not 0 < operator.index(threads) < 2**31:
        raise Error(f"threads must be a count from 1 up, found {threads}", "option")
    return threads


class ThreadPool:
    """CPU threads for several models to share, as their `threads`. The count includes a caller."""

    __module__ = "scull"

    def __init__(self, threads: int) -> None:
        self._native = _native.ThreadPool(_count(threads))
        self._threads = threads

    @property
    def threads(self) -> int:
        return self._threads

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), (self._threads,)


def _flag_text(name: str, value: FlagValue | None) -> str:
    if value is None:
        # As text it would pass for a file's name.
        raise Error(f"flag '{name}' cannot be None: leave it out for its default", "option")
    return os.fspath(value) if isinstance(value, os.PathLike) else str(value)


def flag_texts(flags: Mapping[str, FlagValue]) -> list[tuple[str, str]]:
    return [(name, _flag_text(name, value)) for name, value in flags.items()]


def native_settings(
    device: str,
    precision: str,
    threads: int | ThreadPool | None,
    flags: Mapping[str, FlagValue] | None,
) -> tuple[str, str, _native.ThreadPool | int | None, list[tuple[str, str]]]:
    workers: _native.ThreadPool | int | None = None
    if threads is not None:
        workers = threads._native if isinstance(threads, ThreadPool) else _count(threads)
    return device, precision, workers, flag_texts(flags or {})


def _content_or_path(source: Source) -> bytes | str:
    return (
        bytes(source) if isinstance(source, (bytes, bytearray, memoryview)) else os.fspath(source)
    )


def _anchored(source: bytes | str) -> bytes | str:
    """A source that means the same from any working directory."""
    if isinstance(source, bytes) or source.startswith("hf://"):
        return source
    return str(Path(source).absolute())


class Model:
    """A model, compiled once for any input shape. Any number of threads may share it.

    `path` is a `.onnx`, `.pdmodel` or `.json` file, a folder that holds one model,
    `hf://OWNER/REPO/PATH`, or the bytes of a model file. `params` gives a Paddle model's
    parameters, in the same form, if they are not beside the graph. `flags` override `FLAGS_*`
    variables. `prepare` and `reduce` go by the name or position of an input or output.
    `outputs` names those to compute, if not all are needed.
    A copy shares the loaded model. A pickle holds these arguments and loads the model again, which
    fails if its files have changed.
    """

    __module__ = "scull"

    def __init__(
        self,
        path: Source,
        device: str = "cpu",
        precision: str = "f32",
        threads: int | ThreadPool | None = None,
        *,
        params: Source | None = None,
        flags: Mapping[str, FlagValue] | None = None,
        prepare: Mapping[str, Preparation] | Mapping[int, Preparation] | None = None,
        reduce: Mapping[str, Reduction] | Mapping[int, Reduction] | None = None,
        outputs: Sequence[str] | None = None,
    ) -> None:
        chosen = [outputs] if isinstance(outputs, str) else None if outputs is None else [*outputs]
        graph = _content_or_path(path)
        weights = None if params is None else _content_or_path(params)
        settings = native_settings(device, precision, threads, flags)
        steps = [*(prepare or {}).items()], [*(reduce or {}).items()], chosen
        if isinstance(graph, str) and not isinstance(weights, bytes):
            self._native = _native.Model.load(graph, weights, settings, steps)
        elif isinstance(graph, bytes) and not isinstance(weights, str):
            self._native = _native.Model.from_bytes(graph, weights, settings, steps)
        else:
            raise Error("a model and its parameters must both be paths or both be bytes", "option")
        self._arguments: dict[str, Any] = {
            "path": _anchored(graph),
            "device": device,
            "precision": precision,
            "threads": threads,
            "params": None if weights is None else _anchored(weights),
            "flags": dict(flags or {}),
            "prepare": dict(steps[0]),
            "reduce": dict(steps[1]),
            "outputs": chosen,
        }

    def _described(self, ports: list[tuple[str, str, list[int | None]]]) -> list[TensorInfo]:
        unranked = self._native.unranked()
        return [
            TensorInfo(name, dtype, None if name in unranked else (*shape,))
            for name, dtype, shape in ports
        ]

    @property
    def inputs(self) -> list[TensorInfo]:
        """The inputs. A run needs them all, but for the `.lod` offsets of a single sequence."""
        return self._described(self._native.inputs())

    @property
    def optional_inputs(self) -> list[TensorInfo]:
        """Those that a run may give too: ONNX's optionals, and initializers to override."""
        return self._described(self._native.optional_inputs())

    @property
    def outputs(self) -> list[TensorInfo]:
        """The outputs, in the order that a run gives them."""
        return self._described(self._native.outputs())

    @property
    def gpu(self) -> _native.Gpu | None:
        """The GPU that it runs on, if any."""
        return self._native.gpu()

    @property
    def metadata(self) -> dict[str, str]:
        """The text that an ONNX file carries as `metadata_props`. Paddle's formats have none."""
        return self._native.metadata()

    @property
    def axis_names(self) -> dict[str, tuple[str | None, ...]]:
        """What an ONNX file calls the axes of each input and output, such as `batch`."""
        return {name: (*axes,) for name, axes in self._native.axis_names()}

    def run(self, inputs: Arrays, *, out: Arrays | None = None) -> dict[str, Any]:
        """Runs on NumPy arrays or DLPack tensors, with the GIL released, and waits for the result.

        Dense inputs are read in place, so nothing may write to them meanwhile. The outputs
        are the caller's to keep and change. They are NumPy arrays, unless an input is on the
        model's GPU: then they stay there, each as a `scull.gpu.Tensor`. An output that is named
        in `out` is written to that array or tensor, which must be dense and of its type and shape.
        """
        given = inputs if isinstance(inputs, dict) else as_dict(inputs)
        return self._native.run(given, None if out is None else as_dict(out))

    def submit(self, inputs: Arrays, *, out: Arrays | None = None) -> Pending:
        """Queues a run and returns at once, unless 16 are unfinished: then it waits for one.

        The arrays are in use until the run is done. On a GPU several runs overlap.
        """
        return Pending(self._native.submit(as_dict(inputs), None if out is None else as_dict(out)))

    def context(self) -> Context:
        """Working memory for one caller, which can run on that caller's stream."""
        return Context(self._native.context())

    def shrink(self) -> int:
        """Gives back the working memory that `run` keeps between runs, and returns the bytes."""
        return self._native.shrink()

    def __copy__(self) -> Model:
        copy = object.__new__(type(self))
        copy.__dict__.update(self.__dict__)
        return copy

    def __deepcopy__(self, memo: dict[int, object]) -> Model:
        return self.__copy__()

    def __getstate__(self) -> tuple[dict[str, Any], int]:
        return self._arguments, self._native.digest()

    def __setstate__(self, state: tuple[dict[str, Any], int]) -> None:
        arguments, digest = state
        Model.__init__(self, **arguments)
        if self._native.digest() != digest:
            raise Error(f"'{arguments['path']}' is no longer the model that was pickled", "model")

    def __repr__(self) -> str:
        path, device, precision = (self._arguments[key] for key in ("path", "device", "precision"))
        source = repr(path) if isinstance(path, str) else f"<{len(path)} bytes>"
        return f"scull.Model({source}, device={device!r}, precision={precision!r})"
