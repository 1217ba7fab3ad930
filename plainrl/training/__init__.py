"""Launch a script, fine-tune a run, and collect data."""
