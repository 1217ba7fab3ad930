"""Registers Google Research Football's scenarios, for gymnasium.make("plainrl.envs.football:academy_corner-v0")."""

from plainrl.envs.adapters import football, register

register(football.SPECS)
