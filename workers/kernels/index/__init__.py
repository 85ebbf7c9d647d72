"""Clustering, cell assignment and ground truth."""
