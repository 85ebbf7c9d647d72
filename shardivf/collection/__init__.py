"""One open index, and the catalog of open indexes."""
