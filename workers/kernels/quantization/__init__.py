"""Encoding of vectors, and dot products with their codes."""
