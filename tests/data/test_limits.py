"""Small files that declare huge contents, and names that hold a terminal's codes."""

import gzip
import json
import zipfile
from pathlib import Path

import h5py
import numpy as np
import pytest

from tests.helpers.converting import plainrl, refusal
from tests.helpers.recordings import lerobot, npz
from tests.helpers.support import random_arrays

MANY = 400_000_000


@pytest.mark.parametrize("tool", ["convert {} out.npz", "describe {}"])
@pytest.mark.parametrize(
    "name, shape, dtype",
    [("obs_names", (MANY,), "S1"), ("plainrl", (MANY,), "S1"), ("observations", (120, MANY), "u1")],
)
def test_millions_of_names_are_refused_from_the_header(tool, name, shape, dtype, capsys):
    arrays = {key: values for key, values in random_arrays().items() if key != name}
    with h5py.File("data.h5", "w") as file:
        file.update(arrays)
        file.create_dataset(name, shape, dtype, chunks=True)
    with zipfile.ZipFile(npz(arrays), "a") as archive, archive.open(f"{name}.npy", "w") as member:
        np.lib.format.write_array_header_1_0(member, {"descr": f"|{dtype}", "fortran_order": False, "shape": shape})
    for source in "data.h5", "source.npz":
        assert plainrl(*tool.format(source).split()) == 2 and "400,000,000 values" in capsys.readouterr().err


def test_millions_of_columns_in_a_table_or_a_lerobot_feature():
    Path("log.csv.gz").write_bytes(gzip.compress(b"obs,action,reward" + b"," * 2_000_000))
    assert "1,000,000 is the most" in refusal(Path("log.csv.gz"))
    path = lerobot(Path("arm")) / "meta/info.json"
    info = json.loads(path.read_text())
    info["features"]["observation.state"]["shape"] = [MANY]
    path.write_text(json.dumps(info))
    assert "400,000,000 values" in refusal(Path("arm"))


@pytest.mark.parametrize("words", ["convert log.csv out.npz", "convert log.csv out.npz --obs x", "describe log.csv"])
def test_names_reach_the_terminal_without_escape_codes(words, capsys):
    Path("log.csv").write_text("obs_\x1b[2Jx,action,reward,\x1b]0;run\x07\x9b\n" + "1,0.5,1,0\n1,0.7,2,0\n" * 2)
    plainrl(*words.split())
    printed = "".join(capsys.readouterr())
    assert r"obs_\x1b[2Jx" in printed and printed.replace("\n", "").isprintable()
