"""Registers Atari's games, for gymnasium.make("plainrl.envs.atari:Pong-v0")."""

from plainrl.envs.adapters import atari, register

register(atari.SPECS)
