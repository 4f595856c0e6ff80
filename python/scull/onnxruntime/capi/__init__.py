"""The inner modules of ONNX Runtime that its clients import."""
