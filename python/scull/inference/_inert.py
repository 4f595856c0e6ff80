"""The methods of `Config` that have no effect. Their getters give back what was set."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

Shapes = Mapping[str, Sequence[int]]


class PassBuilder:
    """Two lists of names that nothing reads: Scull's passes are not Paddle's."""

    def __init__(self) -> None:
        self._passes: list[str] = []
        self._analysis_passes: list[str] = []

    def all_passes(self) -> list[str]:
        return list(self._passes)

    def analysis_passes(self) -> list[str]:
        return list(self._analysis_passes)

    def append_analysis_pass(self, name: str) -> None:
        self._analysis_passes.append(name)

    def append_pass(self, name: str) -> None:
        self._passes.append(name)

    def insert_pass(self, index: int, name: str) -> None:
        self._passes.insert(index, name)

    def delete_pass(self, name: str) -> None:
        self._passes = [other for other in self._passes if other != name]

    def set_passes(self, names: Iterable[str]) -> None:
        self._passes = list(names)

    def debug_string(self) -> str:
        return "\n".join(self._passes)

    def turn_on_debug(self) -> None:
        """Has no effect."""


class InertSettings:
    """Settings that choose between Paddle's engines, passes and allocators."""

    def __init__(self) -> None:
        self._pass_builder = PassBuilder()
        self._ir_optim = True
        self._new_ir = False
        self._glog_disabled = False
        self._specify_input_name = False
        self._onednn = True
        self._onednn_int8 = False
        self._explicit_quantization = False
        self._onnxruntime = False
        self._shape_range_path = ""
        self._collects_shapes = False
        self._tuned_shapes = False
        self._builds_at_runtime = False
        self._dynamic_shapes = False
        self._tensorrt_inspector = False
        self._tensorrt_level = 3
        self._tensorrt_varseqlen = False

    def _ignore(self, *arguments: Any, **options: Any) -> None:
        """Has no effect."""

    disable_mkldnn_fc_passes = _ignore
    disable_onednn_fc_passes = _ignore
    enable_cinn = _ignore
    enable_custom_passes = _ignore
    enable_memory_optim = _ignore
    enable_new_executor = _ignore
    enable_ort_optimization = _ignore
    enable_profile = _ignore
    enable_save_optim_model = _ignore
    enable_tensorrt_memory_optim = _ignore
    exp_disable_tensorrt_dynamic_shape_ops = _ignore
    exp_disable_tensorrt_ops = _ignore
    exp_disable_tensorrt_subgraph = _ignore
    exp_enable_mixed_precision_ops = _ignore
    exp_enable_use_cutlass = _ignore
    exp_sparse_conv_using_buffer = _ignore
    exp_specify_tensorrt_subgraph_precision = _ignore
    mark_trt_engine_outputs = _ignore
    set_bfloat16_op = _ignore
    set_mkldnn_cache_capacity = _ignore
    set_mkldnn_op = _ignore
    set_onednn_cache_capacity = _ignore
    set_onednn_op = _ignore
    set_optim_cache_dir = _ignore
    set_optimization_level = _ignore
    switch_ir_debug = _ignore
    use_optimized_model = _ignore

    def pass_builder(self) -> PassBuilder:
        return self._pass_builder

    def delete_pass(self, name: str) -> None:
        self._pass_builder.delete_pass(name)

    def switch_ir_optim(self, x: int = True) -> None:
        self._ir_optim = bool(x)

    def ir_optim(self) -> bool:
        return self._ir_optim

    def enable_new_ir(self, x: bool = True) -> None:
        self._new_ir = bool(x)

    def new_ir_enabled(self) -> bool:
        return self._new_ir

    def disable_glog_info(self) -> None:
        self._glog_disabled = True

    def glog_info_disabled(self) -> bool:
        return self._glog_disabled

    def switch_use_feed_fetch_ops(self, x: int = True) -> None:
        """Has no effect, in Paddle either."""

    def use_feed_fetch_ops_enabled(self) -> bool:
        return False

    def switch_specify_input_names(self, x: bool = True) -> None:
        self._specify_input_name = bool(x)

    def specify_input_name(self) -> bool:
        return self._specify_input_name

    def enable_onednn(self) -> None:
        self._onednn = True

    def disable_onednn(self) -> None:
        self._onednn = False

    def onednn_enabled(self) -> bool:
        return self._onednn

    enable_mkldnn = enable_onednn
    disable_mkldnn = disable_onednn
    mkldnn_enabled = onednn_enabled

    def enable_onednn_int8(self, *arguments: Any, **options: Any) -> None:
        """A quantised model runs in 8 bits on the CPU without it."""
        self._onednn_int8 = True

    def onednn_int8_enabled(self) -> bool:
        return self._onednn_int8

    enable_mkldnn_int8 = enable_onednn_int8
    mkldnn_int8_enabled = onednn_int8_enabled

    def enable_tensorrt_explicit_quantization(self, *arguments: Any, **options: Any) -> None:
        self._explicit_quantization = True

    def tensorrt_explicit_quantization_enabled(self) -> bool:
        return self._explicit_quantization

    def enable_onnxruntime(self) -> None:
        self._onnxruntime = True

    def disable_onnxruntime(self) -> None:
        self._onnxruntime = False

    def onnxruntime_enabled(self) -> bool:
        return self._onnxruntime

    def collect_shape_range_info(self, path: str) -> None:
        self._collects_shapes = True
        self._shape_range_path = path

    def shape_range_info_collected(self) -> bool:
        return self._collects_shapes

    def shape_range_info_path(self) -> str:
        return self._shape_range_path

    def enable_tuned_tensorrt_dynamic_shape(
        self, shape_range_info_path: str = "", allow_build_at_runtime: bool = True
    ) -> None:
        self._tuned_shapes = True
        self._shape_range_path = shape_range_info_path
        self._builds_at_runtime = allow_build_at_runtime

    def tuned_tensorrt_dynamic_shape(self) -> bool:
        return self._tuned_shapes

    def trt_allow_build_at_runtime(self) -> bool:
        return self._builds_at_runtime

    def set_trt_dynamic_shape_info(
        self,
        min_input_shape: Shapes | None = None,
        max_input_shape: Shapes | None = None,
        optim_input_shape: Shapes | None = None,
        disable_trt_plugin_fp16: bool = False,
    ) -> None:
        self._dynamic_shapes = bool(min_input_shape)

    def tensorrt_dynamic_shape_enabled(self) -> bool:
        return self._dynamic_shapes

    def enable_tensorrt_inspector(self, inspector_serialize: bool = False) -> None:
        self._tensorrt_inspector = True

    def tensorrt_inspector_enabled(self) -> bool:
        return self._tensorrt_inspector

    def set_tensorrt_optimization_level(self, level: int) -> None:
        self._tensorrt_level = level

    def tensorrt_optimization_level(self) -> int:
        return self._tensorrt_level

    def enable_tensorrt_varseqlen(self) -> None:
        self._tensorrt_varseqlen = True

    def tensorrt_varseqlen_enabled(self) -> bool:
        return self._tensorrt_varseqlen
