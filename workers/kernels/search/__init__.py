"""Routing, posting list scans and re-ranking."""
