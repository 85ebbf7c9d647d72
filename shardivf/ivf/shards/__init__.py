"""The processes and memory that hold posting lists on one machine."""
