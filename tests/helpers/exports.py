"""Exporting takes most of a small run's time, so tests that do not look into a .pt2 file do without."""

from pathlib import Path
from types import SimpleNamespace

import torch


def keep_in_memory(monkeypatch):
    """A .pt2 file then holds only a number, for which torch.export.load gives the policy as it was."""
    programs = []

    def export(policy, *_, **__):
        return SimpleNamespace(graph=SimpleNamespace(nodes=[]), module=lambda: policy)

    def save(program, file, **_):
        file.write(str(len(programs)).encode())
        programs.append(program)

    monkeypatch.setattr(torch.export, "export", export)
    monkeypatch.setattr(torch.export, "save", save)
    monkeypatch.setattr(torch.export, "load", lambda path: programs[int(Path(path).read_bytes())])
