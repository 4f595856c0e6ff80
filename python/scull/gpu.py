"""GPUs, their streams and their memory, for a program that has GPU work of its own."""

from __future__ import annotations

from dataclasses import dataclass

from scull._native import Gpu, Stream, Tensor, current_device, devices, from_dlpack, last_error

__all__ = [
    "Gpu",
    "Info",
    "MemoryStats",
    "Stream",
    "Tensor",
    "current_device",
    "devices",
    "from_dlpack",
    "last_error",
]


@dataclass(frozen=True)
class Info:
    """What a GPU is and can do. `stream_priorities` has the most urgent and the least."""

    name: str
    architecture: str
    compute_capability: tuple[int, int]
    tensor_cores: bool
    multiprocessors: int
    threads_per_block: int
    threads_per_multiprocessor: int
    grid_limits: tuple[int, int, int]
    stream_priorities: tuple[int, int]
    memory_bytes: int
    managed_memory: bool
    oversubscription: bool
    fast_memory_bytes: int
    driver_version: str | None
    runtime_version: str | None
    cudnn_version: str | None


@dataclass(frozen=True)
class MemoryStats:
    """A GPU's pool, in bytes. `available` could still be allocated, and `free` is the driver's.

    `pinned` is host memory for tensors on their way to and from the GPU.
    """

    used: int
    peak: int
    reserved: int
    available: int
    smallest_chunk: int
    limit: int | None
    free: int
    pinned: int
