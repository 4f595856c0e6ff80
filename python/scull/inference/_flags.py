"""Flags for the whole process. They reach the predictors that are created afterwards."""

from collections.abc import Mapping, Sequence

from scull import _native
from scull._errors import Error
from scull._model import FlagValue, flag_texts

# Paddle's flags that inference programs often set and that mean nothing here, with its defaults.
_WITHOUT_EFFECT: dict[str, FlagValue] = {
    "FLAGS_allocator_strategy": "auto_growth",
    "FLAGS_call_stack_level": 1,
    "FLAGS_cudnn_batchnorm_spatial_persistent": False,
    "FLAGS_eager_delete_tensor_gb": 0.0,
    "FLAGS_enable_pir_api": True,
    "FLAGS_enable_pir_in_executor": False,
    "FLAGS_fraction_of_gpu_memory_to_use": 0.92,
    "FLAGS_use_mkldnn": False,
    "FLAGS_use_onednn": False,
}

_given: dict[str, FlagValue] = {}


def effective_flags() -> dict[str, FlagValue]:
    return {name: value for name, value in _given.copy().items() if name not in _WITHOUT_EFFECT}


def _value(name: str, flags: Mapping[str, FlagValue], device: str) -> str:
    if not name.startswith("FLAGS_"):
        raise ValueError(f"a flag's name starts with FLAGS_, found '{name}'")
    try:
        return _native.flag_value(name, device, flag_texts(flags))
    except Error as error:
        if error.kind != "option":
            raise
        raise ValueError(str(error)) from None


def set_flags(flags: Mapping[str, FlagValue]) -> None:
    """Sets all the flags, or raises `ValueError` and sets none."""
    if not isinstance(flags, Mapping):
        raise TypeError("set_flags takes a dict from name to value")
    for name, value in flags.items():
        if name not in _WITHOUT_EFFECT:
            _value(name, {**effective_flags(), name: value}, "cpu")
    _given.update(flags)


def get_flags(flags: str | Sequence[str]) -> dict[str, FlagValue]:
    """The values of one flag or several. Variables are read only for flags that have an effect."""
    return {name: _get(name) for name in ([flags] if isinstance(flags, str) else flags)}


def _get(name: str) -> FlagValue:
    if name in _WITHOUT_EFFECT:
        return _given.get(name, _WITHOUT_EFFECT[name])
    asks_the_gpu = name.endswith("_attn_available") and _native.gpus()
    text = _value(name, effective_flags(), "gpu" if asks_the_gpu else "cpu")
    if name.endswith(("_file", "_gpus")):
        return text
    return text == "true" if text in ("true", "false") else int(text)
