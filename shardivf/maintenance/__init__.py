"""Background work: the tasks that keep an index fast and small, and their scheduler."""
