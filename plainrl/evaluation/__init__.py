"""Judge policies, by playing them or from a log."""
