"""A file appears whole or not at all."""

from pathlib import Path

import numpy as np

from plainrl.data.loader import load_dataset
from tests.helpers.commands import plainrl, random_log


def test_two_converts_to_one_output_leave_one_whole_file(monkeypatch):
    """The second starts and ends while the first is writing."""
    np.savez("first.npz", **random_log(rows=120))
    np.savez("second.npz", **random_log(rows=400))
    savez = np.savez
    rows = []

    def interrupted(file, **arrays):
        monkeypatch.setattr(np, "savez", savez)
        assert plainrl("convert", "second.npz", "out.npz") == 0
        rows.append(len(load_dataset("out.npz").obs))
        savez(file, **arrays)

    monkeypatch.setattr(np, "savez", interrupted)
    assert plainrl("convert", "first.npz", "out.npz") == 0
    rows.append(len(load_dataset("out.npz").obs))
    assert rows == [400, 120]
    assert sorted(path.name for path in Path().iterdir()) == ["first.npz", "out.npz", "second.npz"]
