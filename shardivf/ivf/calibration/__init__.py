"""Translation of a recall target into a probe budget."""
