"""Optimizes an ONNX model in its own ops, so that all else in it stays as it is. It needs the `onnx` extra."""
