"""Run many settings and seeds, and compare them."""
