"""Writes kernels as text."""
