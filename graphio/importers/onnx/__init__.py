"""ONNX models. Every module here needs the `onnx` extra."""
