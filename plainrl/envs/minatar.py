"""Registers MinAtar's games, for gymnasium.make("plainrl.envs.minatar:Breakout-v0")."""

from plainrl.envs.adapters import minatar, register

register(minatar.SPECS)
