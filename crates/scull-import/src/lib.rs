//! Internal to Scull, with no stable API: Paddle and ONNX importers.
