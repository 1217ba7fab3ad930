"""Zarr stores in Diffusion Policy's layout."""

import json
import pickle
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import zarr

from tests.helpers.converting import all_cut, assert_same, ends, notes, plainrl, random_episodes, refusal, run
from tests.helpers.converting import without_final_observations as trimmed
from tests.helpers.support import TINY, checkpoint, flags

TRUTH = random_episodes(0)
ROWS = len(TRUTH["rewards"])
CUT = {"episode_ends": "cut"}


def store(version=2, path="demos.zarr", **more):
    arrays = {"state": TRUTH["observations"], "action": TRUTH["actions"], "reward": TRUTH["rewards"]}
    arrays |= {"img": np.full((ROWS, 8, 8, 3), 9, np.uint8), "point_cloud": np.ones((ROWS, 128, 3), "f")}
    root = zarr.open_group(path, mode="w", zarr_format=version)
    for name, values in (arrays | more).items():
        root.create_array(f"data/{name}", data=values, chunks=(16, *values.shape[1:]))
    root.create_array("meta/episode_ends", data=np.flatnonzero(ends(TRUTH)) + 1)
    return Path(path)


@pytest.mark.parametrize("version", [2, 3])
@pytest.mark.parametrize("packing", ["folder", "its parent", "zip", "zip with folders"])
def test_a_store_gives_its_episodes(version, packing):
    source = store(version, "all/demos.zarr")
    if "zip" in packing:
        source = Path(shutil.make_archive("demos.zarr", "zip", *[source] if packing == "zip" else [".", source]))
    assert_same(run(source.parent if packing == "its parent" else source, Path(), **CUT), trimmed(all_cut(TRUTH)))


def test_pictures_and_point_clouds_are_read_only_on_request(capsys):
    source = store()
    found = run(source, image_encoder="toy_encoders:Colours", **CUT)
    assert [camera["name"] for camera in notes(found)["image_encoder"]["cameras"]] == ["img"]
    assert run(source, obs=("point_cloud",), **CUT)["observations"].shape[1] == 384
    for name in "img", "point_cloud":
        about = json.loads((path := source / "data" / name / ".zarray").read_text())
        path.write_text(json.dumps(about | {"compressor": {"id": "imagecodecs_absent"}}))
    for chosen in (), ("state", "i*", "p*"):
        assert run(source, obs=chosen, **CUT)["observations"].shape[1] == 11
    assert "Not used: img, point_cloud" in capsys.readouterr().out


def test_a_pickled_array_is_never_loaded():
    class Bomb:
        def __reduce__(self):
            return Path.touch, (Path("unpickled"),)

    folder = store() / "data" / "action"
    about = json.loads((folder / ".zarray").read_text())
    (folder / ".zarray").write_text(json.dumps(about | {"compressor": {"id": "pickle"}}))
    (folder / "0.0").write_bytes(pickle.dumps(Bomb()))
    assert "is pickled" in refusal(Path("demos.zarr")) and not Path("unpickled").exists()


def test_damage_is_named(capsys, monkeypatch):
    chunk = (source := store(reward=np.zeros(ROWS))) / "data/state/1.0"
    chunk.write_bytes(chunk.read_bytes()[:-4])
    assert "damaged" in refusal(source, **CUT)
    chunk.unlink()
    run(source, **CUT)
    assert (
        "state in demos.zarr lacks 1 of its 3 chunks" in (said := capsys.readouterr().err) and "reward in" not in said
    )
    monkeypatch.setitem(sys.modules, "zarr", None)
    assert "pip install zarr" in refusal(source)


def test_push_t_converts_describes_and_trains(real_data, capsys, without_export):
    assert not plainrl("convert", real_data / "pusht-human/pusht_cchi_v7_replay.zarr", "pusht.npz", "--reward", "none")
    assert not plainrl("describe", "pusht.npz")
    assert not plainrl("dql", "--dataset", "pusht.npz", *flags(TINY | {"steps": 2, "run_dir": "run"}))
    assert capsys.readouterr().out.count("25,444 transitions, 206 episodes") >= 3
    assert np.load("pusht.npz")["observations"].shape[1] == 5 and checkpoint()["notes"]["episodes"] == 206
