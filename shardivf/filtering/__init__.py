"""Evaluation of metadata filters to sets of rows."""
