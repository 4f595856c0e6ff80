"""The methods of `Config` that have an effect or are refused. `scull-paddle` has their rules."""

from __future__ import annotations

import copy
import dataclasses
import os
import warnings
from collections.abc import Callable, Iterable
from typing import NoReturn, Union

from scull import _native
from scull.inference._inert import InertSettings
from scull.inference._types import PrecisionType, XpuConfig

FilePath = Union[str, "os.PathLike[str]"]


def _refused(name: str, feature: str) -> Callable[..., NoReturn]:
    def refuse(*arguments: object, **options: object) -> NoReturn:
        """Refused."""
        raise _native.refusal(f"Config.{name}", feature)

    return refuse


def _copied(xpu: XpuConfig) -> XpuConfig:
    """A copy that shares what is only borrowed."""
    return dataclasses.replace(xpu, quant_post_dynamic_op_types=[*xpu.quant_post_dynamic_op_types])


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
        # Kept for their getters alone.
        self._openvino = False
        self._tensorrt_precision: PrecisionType | None = None
        self._xpu = XpuConfig()
        self._native = _native.Config(None)
        # What the native half was told, for a pickle to tell it again.
        self._calls: tuple[tuple[str, tuple[object, ...]], ...] = ()
        if isinstance(model, Config):
            shared = {id(part): part for part in (model._xpu, model._calls)}
            vars(self).update(copy.deepcopy(model.__getstate__(), shared))
            self._native = _native.Config(model._native)
        elif model is not None:
            self.set_model(model, params)

    def _apply(self, method: str, *arguments: object) -> None:
        getattr(self._native, method)(*arguments)
        self._calls += ((method, arguments),)

    def __copy__(self) -> Config:
        return Config(self)

    def __deepcopy__(self, memo: dict[int, object]) -> Config:
        return Config(self)

    def __getstate__(self) -> dict[str, object]:
        return {name: value for name, value in vars(self).items() if name != "_native"}

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update(state, _native=_native.Config(None))
        for method, arguments in self._calls:
            getattr(self._native, method)(*arguments)

    def set_model(self, model: FilePath, params: FilePath | None = None, /) -> None:
        self._apply("set_model", model, params)

    def set_prog_file(self, path: FilePath) -> None:
        self._apply("__setattr__", "prog_file", os.fspath(path))

    def set_params_file(self, path: FilePath) -> None:
        self._apply("__setattr__", "params_file", os.fspath(path))

    def set_model_buffer(
        self, graph: bytes | str, graph_size: int, params: bytes | str, params_size: int
    ) -> None:
        self._apply("set_model_buffer", _prefix(graph, graph_size), _prefix(params, params_size))

    def model_dir(self) -> str:
        return self._native.model_dir

    def prog_file(self) -> str:
        return self._native.prog_file

    def params_file(self) -> str:
        return self._native.params_file

    def model_from_memory(self) -> bool:
        return self._native.model_from_memory

    def set_cpu_math_library_num_threads(self, threads: int) -> None:
        """As in Paddle, a count below 1 stands for 1."""
        self._apply("__setattr__", "threads", threads)

    def cpu_math_library_num_threads(self) -> int:
        return self._native.threads

    def enable_onednn_bfloat16(self) -> None:
        """Selects bf16 on a CPU that has it. Any other warns and stays in f32, as in Paddle."""
        self._apply("enable_cpu_bfloat16")

    enable_mkldnn_bfloat16 = enable_onednn_bfloat16

    def enable_openvino_engine(
        self, inference_precision: PrecisionType = PrecisionType.Float32
    ) -> None:
        """Selects bf16 on the CPU if that is the precision. Half and Int8 change nothing."""
        self._apply("enable_openvino", PrecisionType(inference_precision))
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
        precision = PrecisionType(precision_mode)
        self._apply("enable_use_gpu", int(memory_pool_init_size_mb), device_id, precision)

    def disable_gpu(self) -> None:
        self._apply("__setattr__", "use_gpu", False)

    def use_gpu(self) -> bool:
        return self._native.use_gpu

    def gpu_device_id(self) -> int:
        return self._native.gpu_id

    def memory_pool_init_size_mb(self) -> int:
        return self._native.pool_mebibytes

    def fraction_of_gpu_memory_for_pool(self) -> float:
        return 0.0

    def set_exec_stream(self, stream: object) -> None:
        """Makes a predictor on a GPU queue its runs on this stream, and not wait for them."""
        self._apply("set_stream", stream)

    def set_context_option(self, name: str, value: bool | int | str) -> None:
        """See `scull.Context.set_context_option`. An unknown name is an error."""
        self._apply("set_context_option", name, str(value))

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
        self._apply("enable_tensorrt", PrecisionType(precision_mode))
        self._tensorrt_precision = PrecisionType(precision_mode)

    def tensorrt_engine_enabled(self) -> bool:
        return self._tensorrt_precision is not None

    def tensorrt_precision_mode(self) -> PrecisionType:
        return self._tensorrt_precision or PrecisionType.Float32

    def exp_disable_mixed_precision_ops(self, operators: Iterable[str]) -> None:
        """Inputs and outputs always keep their types. Naming more is refused below f32."""
        self._apply("keep_in_f32", list(operators))

    def enable_low_precision_io(self, x: bool = True) -> None:
        if x:
            raise _native.refusal("Config.enable_low_precision_io", "low_precision_io")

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
        xpu = dataclasses.replace(
            self._xpu,
            l3_size=l3_size,
            conv_autotune_level=int(conv_autotune),
            conv_autotune_file=conv_autotune_file,
            transformer_encoder_adaptive_seqlen=transformer_encoder_adaptive_seqlen,
        )
        self.set_xpu_config(xpu)
        self._apply("__setattr__", "use_xpu", True)

    def set_xpu_config(self, config: XpuConfig) -> None:
        xpu = _copied(config)
        self._apply("set_xpu", xpu)
        self._xpu = xpu

    def set_xpu_device_id(self, device_id: int = 0) -> None:
        self.set_xpu_config(dataclasses.replace(self._xpu, device_id=device_id))

    def use_xpu(self) -> bool:
        return self._native.use_xpu

    def xpu_config(self) -> XpuConfig:
        return _copied(self._xpu)

    def xpu_device_id(self) -> int:
        return self._xpu.device_id

    enable_custom_device = _refused("enable_custom_device", "custom_device")
    enable_ipu = _refused("enable_ipu", "ipu")
    load_ipu_config = _refused("load_ipu_config", "ipu")
    set_ipu_config = _refused("set_ipu_config", "ipu")
    set_ipu_custom_info = _refused("set_ipu_custom_info", "ipu")
    enable_tensorrt_dla = _refused("enable_tensorrt_dla", "dla")
    to_native_config = _refused("to_native_config", "native_config")

    def tensorrt_dla_enabled(self) -> bool:
        return False

    def summary(self) -> str:
        """The settings that have an effect, one to a line."""
        return self._native.summary()
