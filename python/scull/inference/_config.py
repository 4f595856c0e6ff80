"""The methods of `Config` that have an effect or are refused, and the model that they describe."""

from __future__ import annotations

import copy
import operator
import os
import warnings
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NoReturn, TypeVar

from scull import _native
from scull._context import Context
from scull._errors import Error
from scull._model import FlagValue, Model
from scull.inference._flags import effective_flags
from scull.inference._inert import InertSettings
from scull.inference._types import PrecisionType, XpuConfig

FilePath = str | os.PathLike[str]
T = TypeVar("T")

_NO_INT8 = "a GPU runs a quantised model in floats, so ask for Half or Float32"
_NO_IPU = "Scull does not run on IPUs"
_PRECISIONS = {
    PrecisionType.Float32: "f32",
    PrecisionType.Half: "f16",
    PrecisionType.Bfloat16: "bf16",
}
_INITIAL_POOL = "FLAGS_initial_gpu_memory_in_mb"


def _unsupported(what: str, reason: str) -> Error:
    return Error(f"{what} is not supported: {reason}", "unsupported")


def _refused(name: str, reason: str) -> Callable[..., NoReturn]:
    def refuse(*arguments: object, **options: object) -> NoReturn:
        raise _unsupported(f"Config.{name}", reason)

    refuse.__doc__ = f"Refused: {reason}."
    return refuse


def _checked(precision: PrecisionType) -> PrecisionType:
    if precision == PrecisionType.Int8:
        raise _unsupported("PrecisionType.Int8", _NO_INT8)
    return PrecisionType(precision)


def _copied(thing: T, xpu: XpuConfig, stream: object = None) -> T:
    """A deep copy that shares what is only borrowed."""
    return copy.deepcopy(thing, {id(lent): lent for lent in (xpu.stream, xpu.l3_ptr, stream)})


def _prefix(buffer: bytes | str, size: int) -> bytes:
    data = buffer.encode() if isinstance(buffer, str) else bytes(memoryview(buffer))
    if not 0 <= size <= len(data):
        raise ValueError(f"a size of {size} was given for a buffer of {len(data)} bytes")
    return data[:size]


class Config(InertSettings):
    """Which model a predictor runs, and where. Unlike Paddle's, one serves many predictors.

    `Config()`, `Config(other)`, `Config(folder)`, `Config(folder, prefix)` or
    `Config(graph_file, params_file)`.
    """

    Precision = PrecisionType
    Float32 = PrecisionType.Float32
    Int8 = PrecisionType.Int8
    Half = PrecisionType.Half
    Bfloat16 = PrecisionType.Bfloat16

    def __init__(
        self, model: Config | FilePath | None = None, params: FilePath | None = None, /
    ) -> None:
        super().__init__()
        self._model_dir = ""
        self._prog_file = ""
        self._params_file = ""
        self._buffers: tuple[bytes, bytes] | None = None
        self._threads = 1
        self._cpu_bf16 = False
        self._openvino = False
        self._use_gpu = False
        self._gpu_id = 0
        self._gpu_precision = PrecisionType.Float32
        self._pool_mb = 100
        self._tensorrt_precision: PrecisionType | None = None
        self._kept_in_f32: set[str] = set()
        self._use_xpu = False
        self._xpu = XpuConfig()
        self._stream: object = None
        self._context_options: dict[str, str] = {}
        if isinstance(model, Config):
            vars(self).update(_copied(vars(model), model._xpu, model._stream))
        elif model is not None:
            self.set_model(model, params)

    def set_model(self, model: FilePath, params: FilePath | None = None, /) -> None:
        self._buffers = None
        self._model_dir = self._prog_file = self._params_file = ""
        if params is None:
            self._model_dir = os.fspath(model)
        elif params and Path(model).is_dir():
            stem = Path(model, params)
            is_legacy = Path(f"{stem}.pdmodel").exists() and not Path(f"{stem}.json").exists()
            self._prog_file = f"{stem}.pdmodel" if is_legacy else f"{stem}.json"
            self._params_file = f"{stem}.pdiparams"
        else:
            self._prog_file, self._params_file = os.fspath(model), os.fspath(params)

    def set_prog_file(self, path: FilePath) -> None:
        self._prog_file = os.fspath(path)

    def set_params_file(self, path: FilePath) -> None:
        self._params_file = os.fspath(path)

    def set_model_buffer(
        self, graph: bytes | str, graph_size: int, params: bytes | str, params_size: int
    ) -> None:
        self._buffers = (_prefix(graph, graph_size), _prefix(params, params_size))

    def model_dir(self) -> str:
        return self._model_dir

    def prog_file(self) -> str:
        return self._prog_file

    def params_file(self) -> str:
        return self._params_file

    def model_from_memory(self) -> bool:
        return self._buffers is not None

    def set_cpu_math_library_num_threads(self, threads: int) -> None:
        """As in Paddle, a count below 1 stands for 1."""
        self._threads = operator.index(threads)

    def cpu_math_library_num_threads(self) -> int:
        return self._threads

    def enable_onednn_bfloat16(self) -> None:
        """Selects bf16 on a CPU that has it. Any other warns and stays in f32, as in Paddle."""
        self._cpu_bf16 = True

    enable_mkldnn_bfloat16 = enable_onednn_bfloat16

    def enable_openvino_engine(
        self, inference_precision: PrecisionType = PrecisionType.Float32
    ) -> None:
        """Selects bf16 on the CPU if that is the precision. Half and Int8 change nothing."""
        self._cpu_bf16 |= PrecisionType(inference_precision) == PrecisionType.Bfloat16
        self._openvino = True

    def openvino_engine_enabled(self) -> bool:
        return self._openvino

    def enable_use_gpu(
        self,
        memory_pool_init_size_mb: int,
        device_id: int = 0,
        precision_mode: PrecisionType = PrecisionType.Float32,
    ) -> None:
        """Selects a GPU and a precision, and the size that its pool starts with."""
        if device_id < 0:
            raise Error(f"there is no GPU {device_id}", "option")
        self._gpu_precision = _checked(precision_mode)
        self._use_gpu, self._gpu_id, self._pool_mb = True, device_id, int(memory_pool_init_size_mb)

    def disable_gpu(self) -> None:
        self._use_gpu = False

    def use_gpu(self) -> bool:
        return self._use_gpu

    def gpu_device_id(self) -> int:
        return self._gpu_id

    def memory_pool_init_size_mb(self) -> int:
        return self._pool_mb

    def fraction_of_gpu_memory_for_pool(self) -> float:
        return 0.0

    def set_exec_stream(self, stream: object) -> None:
        """Makes a predictor on a GPU queue its runs on this stream, and not wait for them."""
        self._stream = stream

    def set_context_option(self, name: str, value: bool | int | str) -> None:
        """See `scull.Context.set_context_option`. An unknown name is an error."""
        _native.check_context_option(name, str(value))
        self._context_options[name] = str(value)

    def enable_tensorrt_engine(
        self,
        workspace_size: int = 1 << 30,
        max_batch_size: int = 1,
        min_subgraph_size: int = 3,
        precision_mode: PrecisionType = PrecisionType.Float32,
        use_static: bool = False,
        use_calib_mode: bool = True,
        use_cuda_graph: bool = False,
    ) -> None:
        """Selects the GPU at `precision_mode`. The other arguments have no effect."""
        self._tensorrt_precision = _checked(precision_mode)
        self._use_gpu = True

    def tensorrt_engine_enabled(self) -> bool:
        return self._tensorrt_precision is not None

    def tensorrt_precision_mode(self) -> PrecisionType:
        return self._tensorrt_precision or PrecisionType.Float32

    def exp_disable_mixed_precision_ops(self, operators: Iterable[str]) -> None:
        """Inputs and outputs always keep their types. Naming more is refused below f32."""
        self._kept_in_f32 = set(operators) - {"feed", "fetch"}

    def enable_low_precision_io(self, x: bool = True) -> None:
        if x:
            reason = "inputs and outputs keep the types that the model declares"
            raise _unsupported("Config.enable_low_precision_io", reason)

    def enable_xpu(
        self,
        l3_size: int = 16 << 20,
        l3_locked: bool = False,
        conv_autotune: bool = False,
        conv_autotune_file: str = "",
        transformer_encoder_precision: str = "int16",
        transformer_encoder_adaptive_seqlen: bool = False,
        enable_multi_stream: bool = False,
    ) -> None:
        """There is no Kunlun backend: this selects the GPU, in f32, and warns that it does."""
        warnings.warn(_native.NO_KUNLUN, RuntimeWarning, stacklevel=2)
        self._use_xpu = True
        self._xpu.l3_size = l3_size
        self._xpu.conv_autotune_level = int(conv_autotune)
        self._xpu.conv_autotune_file = conv_autotune_file
        self._xpu.transformer_encoder_adaptive_seqlen = transformer_encoder_adaptive_seqlen

    def set_xpu_config(self, config: XpuConfig) -> None:
        if config.context:
            raise _unsupported("XpuConfig.context", "Scull has no Kunlun backend")
        self._xpu = _copied(config, config)

    def set_xpu_device_id(self, device_id: int = 0) -> None:
        self._xpu.device_id = device_id

    def use_xpu(self) -> bool:
        return self._use_xpu

    def xpu_config(self) -> XpuConfig:
        return _copied(self._xpu, self._xpu)

    def xpu_device_id(self) -> int:
        return self._xpu.device_id

    enable_custom_device = _refused("enable_custom_device", "Scull runs on CPUs and GPUs")
    enable_ipu = _refused("enable_ipu", _NO_IPU)
    load_ipu_config = _refused("load_ipu_config", _NO_IPU)
    set_ipu_config = _refused("set_ipu_config", _NO_IPU)
    set_ipu_custom_info = _refused("set_ipu_custom_info", _NO_IPU)
    enable_tensorrt_dla = _refused("enable_tensorrt_dla", "Scull does not run on DLA cores")
    to_native_config = _refused("to_native_config", "Scull has only the one kind of predictor")

    def tensorrt_dla_enabled(self) -> bool:
        return False

    def summary(self) -> str:
        """The settings that have an effect, one to a line."""
        device, precision = self._target()
        rows = {
            "model": "in memory" if self._buffers else self._prog_file or self._model_dir,
            "device": device,
            "precision": precision,
            "threads": max(self._threads, 1),
            **self._flags(),
            **self._options(),
        }
        return "".join(f"{name}: {value}\n" for name, value in rows.items())

    def _target(self) -> tuple[str, str]:
        if self._use_gpu:
            # TensorRT at Float32 leaves the precision that enable_use_gpu chose.
            precision = self._tensorrt_precision or self._gpu_precision
            return f"gpu:{self._gpu_id}", _PRECISIONS[precision]
        if self._use_xpu:
            return f"gpu:{self._xpu.device_id}", "f32"
        return "cpu", "bf16" if self._cpu_bf16 else "f32"

    def _flags(self) -> dict[str, FlagValue]:
        flags = effective_flags()
        if self._use_gpu and self._pool_mb > 0 and not os.environ.get(_INITIAL_POOL):
            flags.setdefault(_INITIAL_POOL, self._pool_mb)
        for ours, theirs in (("conv", "conv"), ("matmul", "fc")):
            for setting in ("level", "file", "file_writeback"):
                value = getattr(self._xpu, f"{theirs}_autotune_{setting}")
                if self._use_xpu and value:
                    flags[f"FLAGS_{ours}_autotune_{setting}"] = value
        return flags

    def _options(self) -> dict[str, str]:
        xpu, options = self._xpu, {}
        if self._use_xpu and (xpu.l3_autotune_size or xpu.l3_ptr is not None):
            options["fast_memory_bytes"] = str(xpu.l3_size or xpu.l3_autotune_size)
        if self._use_xpu and xpu.context_gm_size > 0:
            options["initial_arena_bytes"] = str(xpu.context_gm_size)
        return options | self._context_options

    def _context(self, model: Model, *, is_first: bool) -> Context | None:
        """A predictor's own context, unless the model's pool will do."""
        xpu = self._xpu if self._use_xpu else XpuConfig()
        stream = xpu.stream if self._stream is None else self._stream
        if model.gpu is None or (stream is None and not self._options()):
            return None
        context = model.context()
        for name, value in self._options().items():
            context.set_context_option(name, value)
        # Clones run at the same time, so only one predictor can have the caller's buffer.
        if is_first and isinstance(xpu.l3_ptr, int):
            if xpu.l3_ptr:
                context._native.set_fast_memory_at(xpu.l3_ptr, xpu.l3_size)
        elif is_first and xpu.l3_ptr is not None:
            context.set_fast_memory(xpu.l3_ptr)
        context.set_stream(stream)
        return context

    def _load(self) -> Model:
        graph, params = self._buffers or (self._prog_file or self._model_dir, self._params_file)
        if graph == "":
            raise Error("the Config names no model: call set_model first", "option")
        device, precision = self._target()
        if device != "cpu" and precision != "f32" and self._kept_in_f32:
            what = f"keeping {', '.join(sorted(self._kept_in_f32))} in f32"
            raise _unsupported(what, "one precision holds for the whole model")

        def load(precision: str) -> Model:
            threads, flags = max(self._threads, 1), self._flags()
            return Model(graph, device, precision, threads, params=params or None, flags=flags)

        try:
            return load(precision)
        except Error as error:
            if error.kind == "device" and self._use_xpu and not self._use_gpu:
                raise Error(f"{_native.NO_KUNLUN}: {error}", "device") from None
            if (device, precision, error.kind) != ("cpu", "bf16", "option"):
                raise
            model = load("f32")
            warnings.warn(f"running in f32: {error}", RuntimeWarning, stacklevel=3)
            return model
