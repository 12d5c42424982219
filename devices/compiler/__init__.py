"""Compiles a Program to kernels, in OpenCL C or in plain C. It needs no driver and no C compiler."""
