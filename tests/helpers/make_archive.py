"""Write the archive of today's format, and note the scripts' checksums in plainrl/runs/released.txt.

Run python -m tests.helpers.make_archive just before a release, after the last change to a script or a recipe.
"""

import json
import os
import shutil
import tempfile
from pathlib import Path

import torch

from plainrl import scripts
from plainrl.runs.stored import FORMAT_VERSION
from tests.helpers.commands import ROOT, checkpoint
from tests.helpers.policy_fixtures import exported, train
from tests.helpers.released import RELEASED


def write_archive(archive):
    assert not archive.exists(), f"{archive.name} exists; remove it only if its format has never been released"
    start = Path.cwd()
    with tempfile.TemporaryDirectory() as folder:
        for name in scripts.NAMES:
            Path(folder, name).mkdir()
            os.chdir(Path(folder, name))
            train(name)
            obs = torch.randn(4, checkpoint()["spaces"]["obs_dim"])
            torch.manual_seed(0)
            Path("actions.json").write_text(json.dumps({"obs": obs.tolist(), "actions": exported(obs).tolist()}))
            for events in Path("run").glob("events.*"):  # Their names hold the machine's.
                events.unlink()
        os.chdir(start)
        shutil.make_archive(archive.with_suffix(""), "zip", folder)


def add_checksums(file):
    """Of each script and recipe, with either kind of line end."""
    known = file.read_text().split()
    for name in scripts.STOCK:
        text = scripts.path(name).read_bytes()
        known += [scripts.checksum(text), scripts.checksum(text.replace(b"\n", b"\r\n"))]
    file.write_text("\n".join(dict.fromkeys(known)) + "\n")


if __name__ == "__main__":
    write_archive(RELEASED / f"format_{FORMAT_VERSION}.zip")
    add_checksums(ROOT / "plainrl" / "runs" / "released.txt")
