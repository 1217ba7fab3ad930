"""The commands behind the published scores, and their curves."""
