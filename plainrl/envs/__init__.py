"""Environments as the tools need them, and adapters for games and batched simulators."""
