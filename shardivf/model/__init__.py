"""Values that cross the public interface or the network. This package never imports Numba."""
