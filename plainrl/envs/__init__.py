"""Adapters that present games and recorded environments to the scripts."""
