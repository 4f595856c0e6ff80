"""Runs Paddle and ONNX models on a CPU or an NVIDIA GPU."""

from scull._errors import Error
from scull._model import Model, TensorInfo
from scull._native import VERSION

__all__ = ["Error", "Model", "TensorInfo", "__version__"]

__version__ = VERSION
