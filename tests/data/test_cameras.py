"""--image-encoder: frames become features in convert, and export puts the same encoder in front of the policy."""

import io
import json
import re
import subprocess
import sys
import tracemalloc
from pathlib import Path

import gymnasium as gym
import imageio_ffmpeg
import numpy as np
import onnxruntime
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from PIL import Image

import toy_encoders
from plainrl.data.cameras import encoder
from tests.helpers.converting import notes, plainrl, refusal, run, write_hdf5
from tests.helpers.recordings import lerobot
from tests.helpers.support import policy, small_run, trained_agent

COLOURS, TINY = "toy_encoders:Colours", "toy_encoders:tiny"
LENGTHS, TOP = (5, 7, 4), "observation.images.top"
ROWS = np.arange(1, 1 + sum(LENGTHS))
EPISODES = np.split(ROWS, np.cumsum(LENGTHS)[:-1])
KEPT = np.concatenate([rows[:-1] for rows in EPISODES])


def colours(rows):
    return np.stack([12 * rows, 250 - 12 * rows, 0 * rows + 90, 0 * rows + 60, 0 * rows + 60, 0 * rows + 60], -1)


def frames(rows, height=64, width=96):
    """The left half's colour tells the row."""
    return colours(rows).astype(np.uint8).reshape(-1, 1, 2, 3).repeat(height, 1).repeat(width // 2, 2)


def steps(rows):
    return {"actions": np.stack([np.sin(rows), rows / 20], 1), "rewards": rows / 10, "q": rows[:, None] * [1.0, -1.0]}


def film(path, rows, codec="libx264", fps=30, **size):
    path.parent.mkdir(parents=True, exist_ok=True)
    pictures = frames(rows, **size)
    source = f"-v error -y -f rawvideo -pix_fmt rgb24 -s {pictures.shape[2]}x{pictures.shape[1]} -r {fps} -i -"
    options = f"-c:v {codec} -pix_fmt yuv420p -g 2 -crf 10 -movflags faststart"
    command = [imageio_ffmpeg.get_ffmpeg_exe(), *source.split(), *options.split(), path]
    subprocess.run(command, input=pictures.tobytes(), check=True, capture_output=True)


def filmed(folder, version, codec="libx264"):
    """A LeRobot folder with a camera. In v3 the first video holds episode 1, two stray frames, and episode 0."""
    lerobot(folder, version, [steps(rows) | {"observations": steps(rows)["q"]} for rows in EPISODES])
    info = json.loads((folder / "meta/info.json").read_text()) | {"chunks_size": 2}
    info["features"][TOP]["shape"] = [64, 96, 3] if version == "v3.0" else [3, 64, 96]
    if version == "v3.0":
        info["video_path"] = "videos/{video_key}/chunk-{chunk_index:03d}/file-{file_index:03d}.mp4"
        film(folder / f"videos/{TOP}/chunk-000/file-000.mp4", np.r_[EPISODES[1], 20, 20, EPISODES[0]], codec)
        film(folder / f"videos/{TOP}/chunk-000/file-001.mp4", EPISODES[2], codec)
        start = np.array([9, 0, 0])
        listed = {"chunk_index": [0] * 3, "file_index": [0, 0, 1], "from_timestamp": start / 30}
        listed = {f"videos/{TOP}/{k}": v for k, v in (listed | {"to_timestamp": (start + LENGTHS) / 30}).items()}
        (folder / "meta/episodes/chunk-000").mkdir(parents=True)
        table = pa.table(listed | {"episode_index": [0, 1, 2]})
        pq.write_table(table, folder / "meta/episodes/chunk-000/file-000.parquet")
    else:
        info["video_path"] = "videos/chunk-{episode_chunk:03d}/{video_key}/episode_{episode_index:06d}.mp4"
        for number, rows in enumerate(EPISODES):
            film(folder / f"videos/chunk-{number // 2:03}/{TOP}/episode_{number:06}.mp4", rows, codec)
    (folder / "meta/info.json").write_text(json.dumps(info))
    return folder


def assert_lined_up(found, name, rows=KEPT, tolerance=1e-3):
    """The camera's columns tell the same row as the actions, and the others are q."""
    (camera,) = [each for each in notes(found)["image_encoder"]["cameras"] if each["name"] == name]
    np.testing.assert_allclose(found["actions"][:, 1] * 20, rows, atol=1e-4)
    for key, wanted in ("observations", rows), ("next_observations", rows + 1):
        np.testing.assert_allclose(found[key][:, slice(*camera["columns"])], colours(wanted), atol=tolerance)


@pytest.mark.parametrize("version, codec", [("v2.1", "libx264"), ("v3.0", "libsvtav1")])
def test_lerobot_videos_line_up_with_the_rows(tmp_path, version, codec):
    found = run(folder := filmed(tmp_path / "arm", version, codec), image_encoder=COLOURS)
    assert_lined_up(found, TOP, tolerance=5)  # Rows are 12 apart.
    assert found["obs_names"].tolist() == ["joint0.pos", "joint1.pos", *(f"{TOP}_{i}" for i in range(6))]
    assert notes(found)["image_encoder"]["cameras"][0]["shape"] == [64, 96, 3]
    assert run(folder, image_encoder=COLOURS, obs=("*top",))["observations"].shape[1] == 6

    last = max(folder.glob("videos/**/*.mp4"))
    whole = last.read_bytes()
    for spoil, message in [
        (lambda: last.write_bytes(whole[:-30]), "cut off"),
        (lambda: last.write_bytes(whole[:100]), "cut off"),
        (lambda: film(last, EPISODES[2][:-1]), "gives 3 frames where its episodes have 4"),
        (lambda: film(last, EPISODES[0]), "gives 5 frames where its episodes have 4"),
        (lambda: film(last, EPISODES[2], height=32), "32x96"),
        (lambda: film(last, EPISODES[2], fps=15), "at 15 a second"),
        (last.unlink, "is missing"),
    ]:
        spoil()
        assert re.search(f"{last.name} .*{message}", refusal(folder, image_encoder=COLOURS))


def test_lerobot_times_must_fit_the_rows(tmp_path):
    listing = filmed(tmp_path / "arm", "v3.0") / "meta/episodes/chunk-000/file-000.parquet"
    table = pq.read_table(listing)
    pq.write_table(table.set_column(2, table.column_names[2], [[8 / 30, 0, 0]]), listing)
    assert "has 5 rows and 6 frames" in refusal(tmp_path / "arm", image_encoder=COLOURS)
    pq.write_table(table[:2], listing)
    assert "does not list episode 2" in refusal(tmp_path / "arm", image_encoder=COLOURS)


def test_lerobot_images_in_parquet(tmp_path):
    folder = filmed(tmp_path / "arm", "v2.1")
    (folder / "meta/info.json").write_text((folder / "meta/info.json").read_text().replace('"video"', '"image"'))
    for path, rows in zip(sorted(folder.glob("data/*/*")), EPISODES, strict=True):
        cells = []
        for frame in frames(rows):
            Image.fromarray(frame).save(content := io.BytesIO(), "PNG")
            cells.append({"bytes": content.getvalue(), "path": "frame.png"})
        pq.write_table(pq.read_table(path).append_column(TOP, [cells]), path)
    assert_lined_up(run(folder, image_encoder=COLOURS), TOP)


def episode(rows, group="obs"):
    seen = {"q": steps(rows)["q"], "top": frames(rows, 6, 8), "depth": np.ones((len(rows), 6, 8, 1))}
    return {f"{group}/{key}": values for key, values in seen.items()}


def acts(rows):
    return {key: values for key, values in steps(rows).items() if key != "q"}


@pytest.mark.parametrize("layout", ["files", "folders", "groups", "padded", "steps first", "robomimic"])
def test_arrays_line_up_and_each_frame_is_encoded_once(tmp_path, layout):
    (source := tmp_path / "logs").mkdir()
    each, flags, name, kept = [episode(rows) | acts(rows) for rows in EPISODES], {}, "obs/top", KEPT
    for number, arrays in enumerate(each):
        if layout == "files":
            np.savez_compressed(source / f"episode_{number}.npz", **arrays)
        elif layout == "folders":
            (source / f"{number}").mkdir()
            flags, name = {"obs": ("top", "q")}, "top"
            for key, values in arrays.items():
                np.save(source / f"{number}" / key.removeprefix("obs/"), values)
    if layout == "groups":
        source = write_hdf5(source / "a.h5", {f"ep_{i}/{k}": v for i, own in enumerate(each) for k, v in own.items()})
    elif layout == "robomimic":
        each = [own | episode(rows + 1, "next_obs") for own, rows in zip(each, EPISODES, strict=True)]
        demos = {f"data/demo_{i}/{k}": v for i, own in enumerate(each) for k, v in own.items()}
        source, name, kept = write_hdf5(source / "a.h5", demos), "top", ROWS
    elif layout in ("padded", "steps first"):
        grid = {key: np.zeros((3, 8, *values.shape[1:]), values.dtype) for key, values in each[0].items()}
        for number, arrays in enumerate(each):
            for key, values in arrays.items():
                grid[key][number, : len(values)] = values
        flags = {"steps_first": layout != "padded"}
        source = write_hdf5(
            source / "a.h5", {k: v if layout == "padded" else v.swapaxes(0, 1) for k, v in grid.items()}
        )
    toy_encoders.Colours.frames = 0
    found = run(source, tmp_path, image_encoder=COLOURS, episode_ends="cut", **flags)
    assert_lined_up(found, name, kept)
    assert found["observations"].shape[1] == 8  # Without the depths.
    assert toy_encoders.Colours.frames == len(ROWS) + (layout == "robomimic") + 2  # A probe, and a black frame.


def test_channels_first_grey_and_floats(tmp_path):
    last = frames(ROWS, 6, 8)
    cameras = {"first": last.transpose(0, 3, 1, 2), "grey": last[..., 0], "unit": last / 255}
    np.savez("a.npz", **cameras, fortran=np.asfortranarray(last), **steps(ROWS))
    found = run(tmp_path / "a.npz", image_encoder=COLOURS, obs=("first", "q", "grey", "unit", "fortran"))
    for name in "first", "unit", "fortran":
        assert_lined_up(found, name, ROWS[:-1])
    np.testing.assert_allclose(found["observations"][:, 8:14], colours(ROWS[:-1])[:, [0, 0, 0, 3, 3, 3]], atol=1e-3)
    assert [each["shape"][2] for each in notes(found)["image_encoder"]["cameras"]] == [3, 1, 3, 3]


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_minari_and_ogbench(tmp_path, monkeypatch):
    import minari

    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    buffers = []
    for rows in EPISODES:
        obs, end = {"odd": rows % 2, "top": frames(rows, 6, 8)}, rows[1:] == rows[-1]
        done = {"terminations": end & False, "truncations": end}
        buffers.append(minari.data_collector.EpisodeBuffer(observations=obs, **acts(rows[:-1]), **done))
    space = gym.spaces.Dict(odd=gym.spaces.Discrete(2), top=gym.spaces.Box(0, 255, (6, 8, 3), np.uint8))
    spaces = {"observation_space": space, "action_space": gym.spaces.Box(-1, 1, (2,), float)}
    minari.create_dataset_from_buffers("arm-v0", buffers, **spaces)
    assert_lined_up(run(tmp_path / "arm-v0", image_encoder=COLOURS), "obs/top")

    last = ~np.isin(ROWS, KEPT)
    np.savez("og.npz", observations=frames(ROWS, 6, 8), actions=steps(ROWS)["actions"], terminals=last)
    found = run(tmp_path / "og.npz", image_encoder=COLOURS, reward="none")
    assert_lined_up(found, notes(found)["image_encoder"]["cameras"][0]["name"])


@pytest.mark.parametrize("save", [write_hdf5, lambda path, arrays: np.savez(path, **arrays)])
def test_frames_are_streamed(tmp_path, save):
    rows = np.arange(1000)
    save(tmp_path / "a.npz", {"obs": (pictures := frames(rows % 20))} | acts(rows))
    tracemalloc.start()
    run(tmp_path / "a.npz", image_encoder=COLOURS, trust_rows=True)  # Its colours jump every 20 rows.
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < pictures.nbytes / 5


def test_refusals(tmp_path, monkeypatch):
    np.savez(path := tmp_path / "a.npz", **episode(ROWS), **acts(ROWS), rgbd=np.ones((16, 6, 8, 4), np.uint8))
    np.savez("far.npz", obs=frames(ROWS) * 1.0, **acts(ROWS))
    assert "finds no camera" in refusal(path, image_encoder=COLOURS, obs=("q",))
    assert "grey or RGB" in refusal(path, image_encoder=COLOURS, obs=("rgbd",))
    assert "outside 0 to 1" in refusal(tmp_path / "far.npz", image_encoder=COLOURS)
    assert "[batch, 3, 6, 8]" in refusal(path, image_encoder="toy_encoders:misfit")
    assert "no function absent; check --image-encoder" in refusal(path, image_encoder="toy_encoders:absent")
    for name in TINY, "toy_encoders:retrained":
        run(path, image_encoder=name)
        Path("converted.npz").rename(f"{name[13:]}.npz")
    assert "differ in their image encoder" in refusal(tmp_path / "tiny.npz", more_sources=("retrained.npz",))

    Path("timm.py").write_text("raise RuntimeError('operator torchvision::nms does not exist')")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "timm", raising=False)
    assert "install torch and torchvision together" in refusal(path, image_encoder="resnet18.a1_in1k")


def test_resizing_is_torchs_own():
    picture, eye = encoder.test_frames((2, 30, 9, 3)), encoder.Eye(toy_encoders.tiny(), (30, 9, 3))
    eye.network = torch.nn.Identity()
    wanted = torch.nn.functional.interpolate(picture.movedim(3, 1) / 255, (12, 12), mode="bilinear", antialias=True)
    torch.testing.assert_close(eye(picture), ((wanted - eye.mean) / eye.std).flatten(1))


def trained(tmp_path, script, network=TINY, obs=("top", "q", "wrist"), **options):
    """The raw inputs of a recording with two cameras, and its converted observations, on which a run has trained."""
    torch.manual_seed(0)
    raw = {"top": encoder.test_frames((41, 20, 30, 3)), "wrist": encoder.test_frames((41, 8, 8, 1))}
    raw = {name: values.numpy() for name, values in raw.items()} | steps(np.arange(41.0))
    np.savez("log.npz", **raw | ({"actions": np.arange(41) % 3} if script == "bcq_discrete" else {}))
    found = run(tmp_path / "log.npz", image_encoder=network, obs=obs)
    small_run(script, dataset="converted.npz", env_id=None, **options)
    return {"top": raw["top"][:40], "wrist": raw["wrist"][:40], "obs": raw["q"][:40].astype("f")}, found["observations"]


@pytest.mark.long
def test_the_exported_files_give_the_policys_actions_from_raw_frames(tmp_path, capsys):
    inputs, obs = trained(tmp_path, "iql")
    wanted = policy()(obs)
    assert wanted.std(0).min() > 0.01
    assert not plainrl("export", "run", "--image-encoder", TINY)
    assert "top: uint8 [batch, 20, 30, 3]" in capsys.readouterr().out
    session = onnxruntime.InferenceSession("run/policy.onnx")
    np.testing.assert_allclose(session.run(None, inputs)[0], wanted, atol=1e-5)
    assert json.loads(session.get_modelmeta().custom_metadata_map["plainrl"])["image_encoder"]["name"] == TINY
    assert not plainrl("export", "run", "--image-encoder", TINY, "--out", "seeing.pt2")
    found = torch.export.load("seeing.pt2").module()(*map(torch.from_numpy, inputs.values()))
    np.testing.assert_allclose(found, wanted, atol=1e-5)

    for words, message in [
        ("--out a.onnx --image-encoder", f"if you trust it, give --image-encoder {TINY}"),
        ("--out a.onnx --image-encoder toy_encoders:retrained", "other weights"),
        ("--out a.onnx --image-encoder toy_encoders:rewired", "gives other features"),
        (f"--out run/policy.pt2 --overwrite --image-encoder {TINY}", "the run's own policy"),
    ]:
        assert plainrl("export", "run", *words.split()) == 2 and message in capsys.readouterr().err


@pytest.mark.parametrize("script", ["iql", "dql", "bcq_discrete"])
def test_a_feature_that_barely_stirs_is_not_magnified(tmp_path, without_export, capsys, script):
    inputs, obs = trained(tmp_path, script)
    assert "features of top hardly change" in capsys.readouterr().out
    eye = encoder.Eye(encoder.load_network(TINY), inputs["top"].shape[1:])
    features = eye(torch.from_numpy(inputs["top"])).numpy()  # As a deployed policy gets them.
    quiet = np.flatnonzero(features.std(0) < 1e-4)
    assert features[:, quiet].std(0).any()
    obs[:, : features.shape[1]] = features
    obs[:, quiet] += 0.2
    assert trained_agent(script).policy.standardize(torch.from_numpy(obs)).abs().max() < 10


def test_nor_is_it_in_a_file_that_an_earlier_release_converted(tmp_path, without_export):
    """That left such a feature as it was, beside a state_std that is no longer read."""
    _, obs = trained(tmp_path, "iql")
    arrays = dict(np.load("converted.npz"))
    quiet = np.ptp(obs, axis=0) == 0
    for name in "observations", "next_observations":
        arrays[name] += 1e-5 * quiet * np.sin(arrays[name].sum(1, keepdims=True))
    np.savez("earlier.npz", **arrays, state_mean=obs.mean(0), state_std=np.ones(obs.shape[1]))
    assert not plainrl("iql", "--dataset", "earlier.npz", "--steps", 2, "--no-compile", "--run-dir", "again")
    woken = torch.from_numpy(obs + np.float32(0.2) * quiet)
    assert trained_agent("iql", "again").policy.standardize(woken).abs().max() < 10


@pytest.mark.long
def test_a_history_of_frames_and_no_other_observation(tmp_path):
    inputs, obs = trained(tmp_path, "dql", obs=("top",), cond_steps=2, horizon_steps=3)
    assert not plainrl("export", "run/checkpoints/step_40.pt", "--image-encoder", TINY, "--out", "seeing.pt2")
    actions = []
    for module, given in (torch.export.load("seeing.pt2").module(), inputs["top"]), (trained_agent("dql").policy, obs):
        torch.manual_seed(1)
        actions.append(module(torch.from_numpy(given).unflatten(0, (20, 2))))
    torch.testing.assert_close(*actions, atol=1e-4, rtol=0)


@pytest.mark.long
@pytest.mark.parametrize("script, options", [("dql", {"cond_steps": 2}), ("bcq_discrete", {})])
def test_the_other_scripts_in_onnx(tmp_path, capsys, script, options):
    inputs, obs = trained(tmp_path, script, **options)
    assert not plainrl("export", "run", "--out", "features.onnx")
    assert f"For raw frames, add --image-encoder {TINY}" in capsys.readouterr().out
    assert not plainrl("export", "run", "--image-encoder", TINY)
    noise = {}
    if script == "dql":
        obs, inputs = obs.reshape(20, 2, -1), {k: v.reshape(20, 2, *v.shape[1:]) for k, v in inputs.items()}
        drawn = trained_agent("dql").policy.draw_noise(torch.from_numpy(obs))
        noise = {"noise": drawn[0].numpy(), "uniform": drawn[1].numpy()}
    (wanted,) = onnxruntime.InferenceSession("features.onnx").run(None, {"obs": obs} | noise)
    (found,) = onnxruntime.InferenceSession("run/policy.onnx").run(None, inputs | noise)
    np.testing.assert_allclose(found, wanted, atol=1e-4)


@pytest.mark.long
def test_resnet18(tmp_path):
    timm = pytest.importorskip("timm")
    inputs, obs = trained(tmp_path, "iql", "resnet18.a1_in1k")
    model = timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=0).eval()
    prepare = timm.data.create_transform(**timm.data.resolve_model_data_config(model) | {"crop_pct": 1.0})
    picture = Image.fromarray(inputs["top"][0]).resize((224, 224), Image.Resampling.BILINEAR)
    assert np.corrcoef(model(prepare(picture)[None])[0].detach(), obs[0, :512])[0, 1] > 0.9

    assert not plainrl("export", "run", "--image-encoder")
    (found,) = onnxruntime.InferenceSession("run/policy.onnx").run(None, inputs)
    np.testing.assert_allclose(found, policy()(obs), atol=1e-4)
    assert not plainrl("export", "run", "--image-encoder", "--out", "seeing.pt2")
    found = torch.export.load("seeing.pt2").module()(*map(torch.from_numpy, inputs.values()))
    np.testing.assert_allclose(found, policy()(obs), atol=1e-4)


@pytest.mark.parametrize("where, mark", [("info", "is_depth_map"), ("video_info", "video.is_depth_map")])
def test_a_lerobot_depth_camera_is_left_out(tmp_path, capsys, where, mark):
    path = filmed(tmp_path / "arm", "v3.0") / "meta/info.json"
    info = json.loads(path.read_text())
    info["features"]["observation.images.depth"] = {"dtype": "video", "shape": [64, 96, 1], where: {mark: True}}
    path.write_text(json.dumps(info))
    found = run(tmp_path / "arm", image_encoder=COLOURS)
    assert [camera["name"] for camera in notes(found)["image_encoder"]["cameras"]] == [TOP]
    assert "Leaving out: observation.images.depth" in capsys.readouterr().out
