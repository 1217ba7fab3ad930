"""A reader for each library's layout of arrays."""
