"""Write the archive of today's format. Run python -m tests.helpers.make_archive just before a release."""

import json
import os
import shutil
import tempfile
from pathlib import Path

import torch

from plainrl import scripts
from plainrl.runs.stored import FORMAT_VERSION
from tests.helpers.policy_fixtures import exported, train
from tests.helpers.released import RELEASED


def write_archive(archive):
    assert not archive.exists(), f"{archive.name} exists; remove it only if its format has never been released"
    start = Path.cwd()
    with tempfile.TemporaryDirectory() as folder:
        for name in scripts.NAMES:
            Path(folder, name).mkdir()
            os.chdir(Path(folder, name))
            obs = torch.randn(4, train(name)["observations"][0]["size"])
            torch.manual_seed(0)
            Path("actions.json").write_text(json.dumps({"obs": obs.tolist(), "actions": exported(obs).tolist()}))
            for events in Path("run").glob("events.*"):  # Their names hold the machine's.
                events.unlink()
        os.chdir(start)
        shutil.make_archive(archive.with_suffix(""), "zip", folder)


if __name__ == "__main__":
    write_archive(RELEASED / f"format_{FORMAT_VERSION}.zip")
    print("Add these to RELEASED in plainrl/runs/migrate.py:")
    for name in scripts.NAMES:
        text = scripts.path(name).read_bytes()
        print(name, scripts.checksum(text), scripts.checksum(text.replace(b"\n", b"\r\n")))
