"""The version calls."""

from scull._native import VERSION

# The release whose interface this is. Clients choose their code paths by it.
PADDLE_VERSION = "3.3.1"


def get_version() -> str:
    return f"version: {PADDLE_VERSION}\ncommit: scull-{VERSION}\nbranch: scull\n"


def get_trt_compile_version() -> tuple[int, int, int]:
    """Zeros, as from a Paddle without TensorRT."""
    return (0, 0, 0)


def get_trt_runtime_version() -> tuple[int, int, int]:
    """Zeros, as from a Paddle without TensorRT."""
    return (0, 0, 0)
