"""Where ONNX Runtime defines its session."""

from scull.onnxruntime import InferenceSession, IOBinding, OrtDevice, OrtValue
from scull.onnxruntime._providers import check_and_normalize_provider_args

__all__ = [
    "IOBinding",
    "InferenceSession",
    "OrtDevice",
    "OrtValue",
    "check_and_normalize_provider_args",
]
