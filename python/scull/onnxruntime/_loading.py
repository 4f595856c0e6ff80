"""From a session's arguments to a model, and what ONNX Runtime tells of one."""

from __future__ import annotations

import os
import shutil
import warnings
import weakref
from dataclasses import dataclass
from pathlib import Path

from scull import _native
from scull._context import Context
from scull._errors import Error
from scull._model import Model, TensorInfo, ThreadPool
from scull.onnxruntime import _errors
from scull.onnxruntime._errors import failure, refusal, translated
from scull.onnxruntime._options import SessionOptions
from scull.onnxruntime._providers import CPU, Chosen, gpu_settings
from scull.onnxruntime._values import TYPES

# Sessions share their threads, so that one's spinning workers do not hold up the next.
_POOLS: weakref.WeakValueDictionary[int, ThreadPool] = weakref.WeakValueDictionary()
# How a tensor names its external data file.
_EXTERNAL = b"\n\x08location\x12"


@dataclass(frozen=True)
class NodeArg:
    name: str
    type: str
    shape: list[int | str | None]


@dataclass(frozen=True)
class ModelMetadata:
    producer_name: str
    graph_name: str
    domain: str
    description: str
    graph_description: str
    version: int
    custom_metadata_map: dict[str, str]


def metadata(model: Model) -> ModelMetadata:
    (producer, graph, domain, text, graph_text), version, _ = model._native.header()
    return ModelMetadata(producer, graph, domain, text, graph_text, version, model.metadata)


def ports(model: Model, sizes: dict[str, int]) -> tuple[list[NodeArg], ...]:
    """The inputs, the outputs and the initializers that a run may override."""
    declared = {name: rest for name, *rest in model._native.declarations()}
    names = model.axis_names

    def described(port: TensorInfo, wrapper: str = "{}") -> NodeArg:
        claimed = declared[port.name][0]
        claimed = claimed if isinstance(claimed, list) else []
        shape: list[int | str | None] = [*(claimed if port.shape is None else port.shape)]
        for others in (claimed, names.get(port.name, ())):
            if len(others) == len(shape):
                shape = [other if own is None else own for own, other in zip(shape, others)]
        shape = [sizes.get(own, own) if isinstance(own, str) else own for own in shape]
        return NodeArg(port.name, wrapper.format(f"tensor({TYPES[port.dtype][1]})"), shape)

    optional = [own for own in model.optional_inputs if not declared[own.name][1]]
    return (
        [*map(described, model.inputs), *(described(own, "optional({})") for own in optional)],
        [*map(described, model.outputs)],
        [described(own) for own in model.optional_inputs if own not in optional],
    )


def _pool(threads: int) -> ThreadPool:
    count = threads if threads > 0 else _native.default_threads()
    return _POOLS.get(count) or _POOLS.setdefault(count, ThreadPool(count))


def _on_gpu(
    source: str | bytes, options: SessionOptions, chosen: Chosen
) -> tuple[Model, Context | None]:
    settings = gpu_settings(*next(iter(chosen.items())))
    flags = {"cudnn_deterministic": 1} if options.use_deterministic_compute else {}
    precision = options._entries.get("scull.precision", settings.precision)
    device = f"gpu:{settings.ordinal}"
    model = Model(source, device, precision or "f32", flags=flags)
    stored = {"float16": "f16", "bfloat16": "bf16"}.get(model._native.header()[2] or "")
    if stored and precision is None:
        del model
        model = Model(source, device, stored, flags=flags)
    if settings.stream is None:
        return model, None
    context = model.context()
    context.set_stream(settings.stream)
    return model, context


def load(
    source: str | bytes, options: SessionOptions, chosen: Chosen, may_fall_back: bool
) -> tuple[Model, Context | None, Chosen]:
    """With a context if it runs on the caller's stream, and with the providers that it got."""
    if isinstance(source, str) and not source.startswith("hf://") and not Path(source).exists():
        raise failure(_errors.NoSuchFile, f"cannot open '{source}': no such file")
    try:
        if next(iter(chosen)) != CPU:
            return (*_on_gpu(source, options, chosen), chosen)
        precision = options._entries.get("scull.precision", "f32")
        return Model(source, "cpu", precision, _pool(options.intra_op_num_threads)), None, chosen
    except Error as error:
        if error.kind == "device" and next(iter(chosen)) != CPU and may_fall_back:
            warnings.warn(f"the session runs on the CPU, since {error}", stacklevel=4)
            return load(source, options, {CPU: chosen[CPU]}, False)
        is_unreadable = any(
            sign in str(error) for sign in ("damaged", "not a model", "is empty", "not an ONNX")
        )
        if error.kind == "model" and is_unreadable:
            raise failure(_errors.InvalidProtobuf, error) from None
        raise translated(error) from None


def save_copy(source: str | bytes, target: str | os.PathLike[str]) -> None:
    """Stands for the optimised model, which Scull makes anew at each load."""
    if isinstance(source, bytes):
        Path(target).write_bytes(source)
        return
    original, copy = Path(source).resolve(), Path(target).resolve()
    if original.parent != copy.parent and _EXTERNAL in original.read_bytes():
        raise refusal("optimized_model_filepath in another folder than a model's external data")
    if original != copy:
        shutil.copyfile(original, copy)
