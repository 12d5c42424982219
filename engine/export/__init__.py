"""Writes a graph as an ONNX model, from the primitives that it gives when traced on symbolic sizes."""
