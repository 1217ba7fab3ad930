"""Writers of recordings in other programs' layouts."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from tests.helpers.converting import (
    all_cut,
    ends,
    random_episodes,
    split,
    without_final_observations,
    write_hdf5,
)

TRUTH = random_episodes(0)


def npz(arrays, path="source.npz"):
    np.savez(path, **arrays)
    return Path(path).absolute()


def with_final(episode):
    return np.vstack([episode["observations"], episode["next_observations"][-1:]])


def recording(episode, final):
    obs = with_final(episode) if final else episode["observations"]
    arrays = {"obs/arm/q": obs[:, :2], "obs/speed": obs[:, 2:], "obs/camera": np.zeros((len(obs), 4, 4, 3), np.uint8)}
    arrays |= {"obs/task": np.array([b"reach"] * len(obs)), "action": episode["actions"], "reward": episode["rewards"]}
    return arrays | {"terminated": episode["terminations"][-1], "truncated": episode["truncations"]}


def write_episodes(folder, kind, final=True):
    folder.mkdir()
    episodes = {f"ep{number + 7}": recording(each, final) for number, each in enumerate(split(TRUTH))}
    if kind == "groups":
        return write_hdf5(folder / "all.h5", {f"{ep}/{k}": v for ep, own in episodes.items() for k, v in own.items()})
    for name, arrays in episodes.items():
        if kind in ("npz", "hdf5"):
            npz(arrays, folder / f"{name}.npz") if kind == "npz" else write_hdf5(folder / f"{name}.hdf5", arrays)
            continue
        (folder / name).mkdir()
        (folder / name / "meta.json").write_text(json.dumps({"success": name == "ep8"}))
        np.save(folder / name / "action.npy", arrays.pop("action"))
        npz(arrays, folder / name / "rest.npz")
    return folder


CLEAN = """episode,obs_0,obs_1,action,reward,done,note
1,0.5,1234.5,0.25,-1.5,false,a
1,1.5,-2.5,0.75,0.5,false,b
1,2.5,3.5,-0.25,2.5,true,c
2,3.5,4.5,0.125,1.5,false,d
2,4.5,5.5,0.375,3.5,true,e
"""


def frame(truth, *names, cell=None):
    """Observations, actions, rewards and other arrays: a column per value, or each vector in one cell."""
    columns = {}
    for name in ("observations", "actions", "rewards", *names):
        values = truth[name].astype(float) if truth[name].dtype.kind == "f" else truth[name]
        if values.ndim == 1 or cell:
            columns[name] = values if values.ndim == 1 else [cell(row) for row in values]
        else:
            columns |= {f"{name}_{index}": column for index, column in enumerate(values.T)}
    return pd.DataFrame(columns)


def save(table, path):
    if path.suffix == ".xlsx":
        table.to_excel(path, index=False)
    elif path.suffix == ".parquet":
        table.to_parquet(path)
    else:
        table.to_csv(path, index=False, sep="\t" if path.suffix == ".tsv" else ",")
    return path


def episode_ids(truth):
    return np.cumsum(ends(truth)) - ends(truth)


TIANSHOU = {"obs": "observations", "act": "actions", "rew": "rewards", "obs_next": "next_observations"}
TIANSHOU |= {"terminated": "terminations", "truncated": "truncations"}


def ring(truth, size):
    """A ring buffer after all these rows were added, the index of its newest row, and the rows that it still holds."""
    rows = len(truth["rewards"])
    stored = {f"_meta/{key}": np.zeros((size, *truth[n].shape[1:]), truth[n].dtype) for key, n in TIANSHOU.items()}
    for row in range(rows):
        for key, name in TIANSHOU.items():
            stored[f"_meta/{key}"][row % size] = truth[name][row]
    held = {name: values[-size:].copy() for name, values in truth.items()}
    held["truncations"][-1] = not held["terminations"][-1]
    return stored, (rows - 1) % size, held


def tianshou(folder, truth, spare=5, drop=()):
    truth = {name: values[:-1] for name, values in truth.items()}  # Stop within an episode.
    rows = len(truth["rewards"])
    stored, newest, held = ring(truth, rows + spare)
    stored = {name: values for name, values in stored.items() if name not in drop} | {"last_index": [newest]}
    path = write_hdf5(folder / "a.hdf5", stored, _size=len(held["rewards"]), _index=rows % (rows + spare))
    return path, held, {}


def tianshou_wrapped(folder, truth):
    path, held, _ = tianshou(folder, truth, spare=-2, drop=["_meta/obs_next"])
    return path, without_final_observations(held), {}


def tianshou_from_data(folder, truth):
    stored, _, held = ring(truth, len(truth["rewards"]))
    return write_hdf5(folder / "a.hdf5", stored | {"last_index": [0]}, _size=len(held["rewards"]), _index=0), held, {}


def tianshou_vector(folder, truth):
    size = len(truth["rewards"]) - 3
    rings = [ring({name: values[:stop] for name, values in truth.items()}, size) for stop in (4, -1, -3)]
    stored, held = ({key: np.concatenate([r[part][key] for r in rings]) for key in rings[0][part]} for part in (0, 2))
    offsets = size * np.arange(3)
    stored |= {"_offset": offsets, "_lengths": [len(r[2]["rewards"]) for r in rings]}
    return write_hdf5(folder / "a.hdf5", stored | {"last_index": offsets + [r[1] for r in rings]}, _size=0), held, {}


def d3rlpy2(folder, truth, as_tuple=False):
    stored = {"columns": [b"observations"], "num_episodes": len(split(truth))}
    for number, episode in enumerate(split(truth)):
        obs = episode["observations"]
        members = {"_0": obs[:, :1], "_1": obs[:, 1:]} if as_tuple and obs.shape[1] > 1 else {"": obs}
        stored |= {f"observations_{number}{suffix}": values for suffix, values in members.items()}
        stored |= {f"{key}_{number}": episode[key].reshape(len(obs), -1) for key in ("actions", "rewards")}
        stored[f"terminated_{number}"] = episode["terminations"][-1]
    return write_hdf5(folder / "a.h5", stored), without_final_observations(truth), {}


def d3rlpy2_tuple(folder, truth):
    return d3rlpy2(folder, truth, as_tuple=True)


def d4rl(folder, truth):
    stored = {name: truth[name] for name in ("observations", "actions", "rewards")}
    stored |= {"terminals": truth["terminations"], "timeouts": truth["truncations"]}
    return write_hdf5(folder / "a.hdf5", stored), without_final_observations(truth), {}


def imitation(folder, truth):
    episodes = split(truth)
    obs = np.concatenate([np.vstack([each["observations"], each["next_observations"][-1:]]) for each in episodes])
    stored = {"obs": obs, "acts": truth["actions"], "rews": truth["rewards"], "infos": np.array([{}], dtype=object)}
    stored |= {"indices": np.flatnonzero(ends(truth))[:-1] + 1, "terminal": truth["terminations"][ends(truth)]}
    np.savez(folder / "a.npz", **stored)
    return folder / "a.npz", truth, {}


def robomimic(folder, truth):
    stored = {"mask/valid": [b"demo_1"]}
    for number, episode in enumerate(split(truth)):
        steps = len(episode["rewards"])
        demo = {"actions": episode["actions"], "rewards": episode["rewards"], "dones": np.arange(steps) > 0}
        demo |= {"obs/eef": episode["observations"], "next_obs/eef": episode["next_observations"]}
        demo |= {"obs/camera": np.zeros((steps, 2, 2, 3), np.uint8), "states": np.zeros((steps, 2))}
        stored |= {f"data/demo_{number}/{name}": values for name, values in demo.items()}
    return write_hdf5(folder / "a.hdf5", stored), all_cut(truth), {}


def dppo(folder, truth):
    stored, scaling = {"rewards": truth["rewards"], "terminals": truth["terminations"]}, {}
    for key, role, values in ("states", "obs", truth["observations"]), ("actions", "action", truth["actions"]):
        low, high = scaling[f"{role}_min"], scaling[f"{role}_max"] = values.min(0), values.max(0)
        stored[key] = 2 * (values - low) / (high - low + 1e-6) - 1
    np.savez(folder / "normalization.npz", **scaling)
    np.savez_compressed(folder / "a.npz", **stored, traj_lengths=[len(each["rewards"]) for each in split(truth)])
    return folder / "a.npz", without_final_observations(truth), {}


def ogbench(folder, truth, rewarded=slice(None)):
    np.savez(folder / "a.npz", observations=truth["observations"], actions=truth["actions"], terminals=ends(truth))
    np.savez(folder / "rewards.npz", rewards=truth["rewards"][rewarded])
    return folder / "a.npz", without_final_observations(all_cut(truth)), {"rewards_file": folder / "rewards.npz"}


def ogbench_rewards_per_transition(folder, truth):
    return ogbench(folder, truth, ~ends(truth))


def ogbench_compact(folder, truth):
    stored, last = {name: truth[name] for name in ("observations", "actions", "rewards")}, ends(truth)
    np.savez(folder / "a.npz", **stored, terminals=last | np.roll(last, -1), valids=~last)
    return folder / "a.npz", without_final_observations(all_cut(truth)), {}


KINDS = [tianshou, d3rlpy2, d4rl, imitation, robomimic, dppo, ogbench]


JOINTS = [f"joint{number}.pos" for number in range(11)]


def lerobot(folder, version="v3.0", episodes=None, names=JOINTS):
    """As lerobot 0.3.3 (v2.1) and 0.4.4 (v3.0) write it, with a video that is absent."""
    episodes, tables = episodes or split(TRUTH), []
    for number, episode in enumerate(episodes):
        steps = np.arange(len(episode["actions"]))
        vectors = {"action": episode["actions"], "observation.state": episode["observations"]}
        columns = {
            name: pa.FixedSizeListArray.from_arrays(v.astype("f").ravel(), v.shape[1]) for name, v in vectors.items()
        }
        columns |= {"next.reward": episode["rewards"]} if "rewards" in episode else {}
        columns |= {"next.done": steps >= steps[-2], "next.success": (steps == steps[-1]) & (number % 2 == 0)}
        tables.append(
            pa.table(columns | {"timestamp": steps / 30, "frame_index": steps, "episode_index": steps * 0 + number})
        )
    features = {name: {"dtype": "float32", "shape": [1], "names": None} for name in tables[0].column_names}
    features |= {
        name: {"dtype": "float32", "shape": [v.shape[1]], "names": names[: v.shape[1]]} for name, v in vectors.items()
    }
    features["observation.images.top"] = {
        "dtype": "video",
        "shape": [480, 640, 3],
        "names": ["height", "width", "channels"],
    }
    (folder / "data" / "chunk-000").mkdir(parents=True)
    (folder / "meta").mkdir()
    totals = {"total_episodes": len(tables), "total_frames": sum(map(len, tables))}
    info = {"codebase_version": version, "fps": 30, "features": features} | totals
    (folder / "meta" / "info.json").write_text(json.dumps(info))
    files = {f"episode_{number:06}": table for number, table in enumerate(tables)}
    if version == "v3.0":
        files = {"file-000": pa.concat_tables(tables[:2]), "file-001": pa.concat_tables(tables[2:])}
    for name, table in files.items():
        pq.write_table(table, folder / "data" / "chunk-000" / f"{name}.parquet")
    return folder
