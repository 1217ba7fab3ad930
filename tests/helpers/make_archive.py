"""Write the archive of the present format, for test_released.py. Run it from the root, just before a release."""

import json
import os
import shutil
import sys
import tempfile
from pathlib import Path

import torch

from tests.helpers.support import ROOT, SCRIPTS, module, small_run

if __name__ == "__main__":
    sys.path.insert(0, str(ROOT))
    archive = ROOT / "tests" / "released" / f"format_{module('iql').FORMAT_VERSION}.zip"
    assert not archive.exists(), f"{archive.name} exists; remove it only if its format has never been released"
    with tempfile.TemporaryDirectory() as folder:
        for name in SCRIPTS:
            os.chdir(folder)
            os.mkdir(name)
            os.chdir(name)
            summary = small_run(name, steps=20)
            obs = torch.randn(4, summary["observations"][0]["size"])
            policy = torch.export.load("run/policy.pt2").module()
            torch.manual_seed(0)
            Path("actions.json").write_text(json.dumps({"obs": obs.tolist(), "actions": policy(obs).tolist()}))
            for events in Path("run").glob("events.*"):  # Their names hold the machine's.
                events.unlink()
        shutil.make_archive(archive.with_suffix(""), "zip", folder)
