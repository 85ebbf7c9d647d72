"""General utilities that do not depend on the index. This package never imports Numba."""
