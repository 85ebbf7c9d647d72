"""The search path, over a read-only view of a collection."""
