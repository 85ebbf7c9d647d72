"""Kernels that read and modify records and posting lists in memory."""
