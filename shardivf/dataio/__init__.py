"""Import and export of users' files."""
