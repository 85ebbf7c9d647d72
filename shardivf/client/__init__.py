"""The handles that users hold. Only `embedded` imports Numba."""
