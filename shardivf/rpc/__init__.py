"""The wire protocol, addresses and keys that clients and servers share. It never imports Numba."""
