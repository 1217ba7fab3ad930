"""How fast the scripts train, start, load and act."""
