"""Runs Paddle and ONNX models on a CPU or a GPU."""

from scull import gpu, ocr
from scull._context import Context
from scull._errors import Error
from scull._model import Model, TensorInfo, ThreadPool
from scull._native import VERSION
from scull._pending import Pending
from scull._processing import ArgMax, Preparation, Threshold, TopK

__all__ = [
    "ArgMax",
    "Context",
    "Error",
    "Model",
    "Pending",
    "Preparation",
    "TensorInfo",
    "ThreadPool",
    "Threshold",
    "TopK",
    "__version__",
    "gpu",
    "ocr",
]

__version__ = VERSION
