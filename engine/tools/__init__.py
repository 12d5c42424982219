"""Describing, comparing and benchmarking graphs. Running a step needs none of this."""
