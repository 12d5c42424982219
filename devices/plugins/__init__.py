"""Users' own ops, kernels and devices."""
