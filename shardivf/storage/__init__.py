"""Durable storage of records. This package does not depend on the vector index or on search."""
