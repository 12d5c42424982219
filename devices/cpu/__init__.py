"""The `cpu` device: kernels in plain C, built by a C compiler and run on threads of this process."""
