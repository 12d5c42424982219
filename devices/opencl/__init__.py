"""The OpenCL device: a compiler from Programs to fused kernels."""
