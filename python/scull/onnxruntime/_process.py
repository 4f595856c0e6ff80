"""ONNX Runtime's settings for a whole process. Scull has one allocator and one log of its own."""

from __future__ import annotations

from enum import IntEnum
from typing import Any, NamedTuple

from scull._native import VERSION

# The release whose API this is.
API_VERSION = "1.32.0"


class OrtAllocatorType(IntEnum):
    INVALID = -1
    ORT_DEVICE_ALLOCATOR = 0
    ORT_ARENA_ALLOCATOR = 1


class OrtMemType(IntEnum):
    CPU_INPUT = -2
    CPU_OUTPUT = -1
    CPU = -1
    DEFAULT = 0


class OrtMemoryInfo(NamedTuple):
    name: str
    allocator_type: OrtAllocatorType
    device_id: int
    mem_type: OrtMemType


class OrtArenaCfg:
    """Only remembers its settings."""

    def __init__(self, *settings: Any) -> None:
        order = "max_mem arena_extend_strategy initial_chunk_size_bytes max_dead_bytes_per_chunk"
        vars(self).update(settings[0] if len(settings) == 1 else zip(order.split(), settings))


def get_version_string() -> str:
    return API_VERSION


def get_build_info() -> str:
    return f"Build Info: Scull {VERSION}, with the Python API of ONNX Runtime {API_VERSION}"


def _no_effect(*arguments: object, **named: object) -> None:
    """Has no effect."""


create_and_register_allocator = create_and_register_allocator_v2 = _no_effect
disable_telemetry_events = enable_telemetry_events = preload_dlls = _no_effect
set_default_logger_severity = set_default_logger_verbosity = _no_effect
set_global_thread_pool_sizes = _no_effect
