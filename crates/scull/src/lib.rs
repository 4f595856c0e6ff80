//! A fast inference runtime for Paddle and ONNX models, on CPUs and GPUs.
