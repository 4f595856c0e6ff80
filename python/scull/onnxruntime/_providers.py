"""From a list of execution providers to a device and its settings."""

from __future__ import annotations

import warnings
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from scull import _native
from scull.onnxruntime._errors import InvalidArgument, failure, refusal

CPU, CUDA, TENSORRT = "CPUExecutionProvider", "CUDAExecutionProvider", "TensorrtExecutionProvider"
Chosen = dict[str, dict[str, str]]

# A program may ask for these, and gets the CPU and a warning.
_OTHERS = (
    "MIGraphX ROCM OpenVINO Dnnl VitisAI QNN Nnapi VSINPU Js CoreML Dml Rknpu WebNN WebGpu "
    "Xnnpack CANN Azure"
)
_HONOURED = ("device_id", "user_compute_stream", "use_tf32")
# By their beginnings. They choose among ONNX Runtime's own kernels, allocators and engines.
_WITHOUT_EFFECT = (
    "arena_extend_strategy",
    "cudnn_",
    "do_copy_in_default_stream",
    "enable_cuda_graph",
    "enable_skip_layer_norm_strict_mode",
    "fuse_conv_bias",
    "gpu_mem_limit",
    "has_user_compute_stream",
    "prefer_nhwc",
    "sdpa_kernel",
    "trt_",
    "tunable_op_",
    "use_ep_level_unified_stream",
)
_REFUSED = (
    "gpu_external_alloc",
    "gpu_external_free",
    "gpu_external_empty_cache",
    "trt_dla_enable",
    "trt_extra_plugin_lib_paths",
)
_OFF = ("", "0", "false")


def get_available_providers() -> list[str]:
    return [TENSORRT, CUDA, CPU] if _native.gpus() else [CPU]


def get_all_providers() -> list[str]:
    return [TENSORRT, CUDA, *(f"{name}ExecutionProvider" for name in _OTHERS.split()), CPU]


def get_device() -> str:
    return "GPU" if _native.gpus() else "CPU"


def _is_pair(provider: object) -> bool:
    kinds = [*map(type, provider)] if isinstance(provider, tuple) else []
    return len(kinds) == 2 and issubclass(kinds[0], str) and issubclass(kinds[1], dict)


def check_and_normalize_provider_args(
    providers: Sequence[Any] | None,
    provider_options: Sequence[Mapping[Any, Any]] | None,
    available_provider_names: Sequence[str],
) -> tuple[list[str], list[dict[str, str]]]:
    """Each provider's name once, and its options as text."""
    if providers is None:
        return [], []
    if not all(isinstance(given, Sequence) for given in (providers, provider_options or [])):
        raise ValueError("providers and provider_options must be sequences")
    pairs: list[Any]
    if provider_options is None:
        pairs = [(own, {}) if isinstance(own, str) else own for own in providers]
    elif isinstance(provider_options, Sequence) and len(provider_options) == len(providers):
        pairs = [*zip(providers, provider_options)]
    else:
        raise ValueError("provider_options must have one dict for each provider")
    if not all(map(_is_pair, pairs)):
        raise ValueError("a provider must be a name, with one dict of options at most")
    chosen: Chosen = {}
    for name, options in pairs:
        if name in chosen:
            warnings.warn(f"provider '{name}' is given twice, and the first counts", stacklevel=4)
        elif name not in available_provider_names:
            offered = ", ".join(available_provider_names)
            warnings.warn(f"provider '{name}' is not available: there is {offered}", stacklevel=4)
        chosen.setdefault(name, {str(key): str(value) for key, value in options.items()})
    return [*chosen], [*chosen.values()]


def usable(providers: Sequence[Any] | None, options: Sequence[Mapping[Any, Any]] | None) -> Chosen:
    """Those that are available, in order, and then the CPU."""
    # Asking for the CPU alone does not touch the GPU's driver.
    is_plain = isinstance(providers, (list, tuple)) and all(own == CPU for own in providers)
    available = [CPU] if providers is None or is_plain else get_available_providers()
    pairs = zip(*check_and_normalize_provider_args(providers, options, available))
    chosen = {name: own for name, own in pairs if name in available}
    chosen.setdefault(CPU, {})
    return chosen


class OnGpu(NamedTuple):
    ordinal: int
    # `None` leaves it to the type that the weights are stored in.
    precision: str | None
    stream: int | None


def gpu_settings(provider: str, options: Mapping[str, str]) -> OnGpu:
    def is_on(key: str) -> bool:
        return options.get(key, "").lower() not in _OFF

    def number(key: str) -> int:
        text = options.get(key, "0")
        if not (text.isascii() and text.isdigit()):
            raise failure(InvalidArgument, f"{provider}'s {key} must be a whole number: '{text}'")
        return int(text)

    for key in options:
        if key in _REFUSED:
            if is_on(key):
                raise refusal(f"{provider}'s {key}")
        elif key not in _HONOURED and not key.startswith(_WITHOUT_EFFECT):
            raise failure(InvalidArgument, f"{provider} has no option '{key}'")
    precisions = {"trt_fp16_enable": "f16", "trt_bf16_enable": "bf16", "use_tf32": "tf32"}
    precision = next((own for key, own in precisions.items() if is_on(key)), None)
    return OnGpu(number("device_id"), precision, number("user_compute_stream") or None)
