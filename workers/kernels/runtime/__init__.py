"""Numba and LLVM support for the other kernels."""
