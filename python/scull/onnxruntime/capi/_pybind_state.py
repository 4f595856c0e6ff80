"""The same names as its neighbour."""

from scull.onnxruntime.capi.onnxruntime_pybind11_state import *  # noqa: F403
