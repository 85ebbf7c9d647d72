"""The inverted file index: cells, routing and posting lists."""
