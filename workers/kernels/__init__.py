"""All Numba code.

The compile cache is keyed by a hash of this package's source files, so compiled code must not use
a function or a constant that is defined outside it.
"""
